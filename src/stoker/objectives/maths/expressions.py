"""Whether two formulas are equal, by the `math-verify` library."""

import atexit
import functools
import json
import logging
import os
import re
import subprocess
import sys
import threading
from typing import Any

from stoker.extras import import_needed

_ONE_AT_A_TIME = threading.Lock()
_DECIMAL = re.compile(r"(?<![\d.])(\d*)\.(\d+)(?!\d|\\overline|\\bar|\\dot|[eE][-+]?\d)")
_LATEX_SPELLINGS = {
    r"(?<!\\)\$|\\[()\[\]](?<!\\\\.)": " ",
    r"\\text\s*\{\s*(?:and|or)\s*\}|,?\s*\b(?:and|or)\b|[或和]": ",",
    r"(?<!\\)(?:sqrt|√)\s*(?:\(([^()]*)\)|(\w+))": r"\\sqrt{\1\2}",
    r"π|(?<![\\A-Za-z])pi\b": r"\\pi ",
    r"\^(-?\d+)": r"^{\1}",
    "×": r"\\times ",
    # A unit. The library's own rule for units also takes the variable off `3 m` and `2 t`.
    r"(?<=[\w})])\s*(?:\\[, ])?\\(?:text|mathrm|mbox)\s*\{[~\s]*(?![ei]\})[A-Za-z][A-Za-z/. ]*\}"
    r"(?:\^\{?[23]\}?)?\s*$": "",
}


def import_library(purpose: str = "Comparing formulas") -> Any:
    return import_needed("math_verify", purpose, "math-verify")


@functools.lru_cache(maxsize=4096)
def are_equal(key: str, answer: str) -> bool:
    """A comparison that takes more than a few seconds says no."""
    if threading.current_thread() is threading.main_thread():
        return _compare(key, answer)
    # The library's time limits are signals, which only a process's main thread can have.
    with _ONE_AT_A_TIME:
        helper = _helper_process()
        print(json.dumps([key, answer]), file=helper.stdin, flush=True)
        return json.loads(helper.stdout.readline())


def _compare(key: str, answer: str) -> bool:
    # It warns of each timeout, with the model's whole text.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return import_library().verify(_parsed(key), _parsed(answer))


@functools.lru_cache(maxsize=1024)
def _parsed(formula: str) -> list[Any]:
    library = import_library()
    for written, latex in _LATEX_SPELLINGS.items():
        formula = re.sub(written, latex, formula)
    formula = _DECIMAL.sub(_as_fraction, formula)
    normalisation = library.LatexNormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="last"
    )
    config = library.LatexExtractionConfig(
        boxed_match_priority=0, normalization_config=normalisation
    )
    # Only the whole formula is tried: by default, a part of it stands in for one that fails.
    boxed = f"\\boxed{{{formula.strip().removesuffix('.')}}}"
    return library.parse(boxed, [config], extraction_mode="first_match")


def _as_fraction(decimal: re.Match[str]) -> str:
    """The library rounds a decimal to six places, and finds 2.5i unlike 5i/2."""
    whole, places = decimal.groups()
    return f"{{\\frac{{{(whole + places).lstrip('0') or 0}}}{{1{'0' * len(places)}}}}}"


@functools.cache
def _helper_process() -> Any:
    helper = subprocess.Popen(
        [sys.executable, "-c", f"from {__name__} import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # out of Ctrl-C's reach; it ends when its input does
    )
    atexit.register(helper.communicate)
    return helper


def serve() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        print(json.dumps(_compare(*json.loads(line))), file=replies, flush=True)
