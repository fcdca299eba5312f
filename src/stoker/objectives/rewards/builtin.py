"""The built-in rewards: `exact_match`, `final_number` and `regex:PATTERN`. Each gives 1 or 0.

Here and in messages, `key` is a row's ground truth (as in "answer key"), and `answer` is what the
model wrote. A row with no usable key gets None.
"""

import atexit
import functools
import importlib.util
import json
import logging
import math
import os
import re
import subprocess
import sys
import threading
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from stoker.errors import StokerError
from stoker.extras import import_needed
from stoker.i18n import Message
from stoker.inference.reasoning import after_reasoning, answer_of, has_reasoning_tags
from stoker.objectives.rewards import final_answer
from stoker.objectives.rewards.final_answer import Number, normalised, plain_number

_HELPER_LOCK = threading.Lock()
# A terminating decimal: "2.5" or ".5", but not "0.1\overline{6}" or "2.5e3".
_DECIMAL = re.compile(r"(?<![\d.])(\d*)\.(\d+)(?!\d|\\overline|\\bar|\\dot|[eE][-+]?\d)")
_LATEX_SPELLINGS = {
    r"(?<!\\)\$|\\[()\[\]](?<!\\\\.)": " ",
    r"\\text\s*\{\s*(?:and|or)\s*\}|,?\s*\b(?:and|or)\b|[或和]": ",",
    r"(?<!\\)(?:sqrt|√)\s*(?:\(([^()]*)\)|(\w+))": r"\\sqrt{\1\2}",
    r"π|(?<![\\A-Za-z])pi\b": r"\\pi ",
    r"\^(-?\d+)": r"^{\1}",
    "×": r"\\times ",
    # This removes a unit. math_verify's own rule would also take the variable off `3 m` and `2 t`.
    r"(?<=[\w})])\s*(?:\\[, ])?\\(?:text|mathrm|mbox)\s*\{[~\s]*(?![ei]\})[A-Za-z][A-Za-z/. ]*\}"
    r"(?:\^\{?[23]\}?)?\s*$": "",
}

# Only a worked solution ends with its answer. "2 hours and 30 minutes" is not 30.
_WORKED_SOLUTION = re.compile(
    r"=|[.!?]\s+\S|\n|\b(?:so|thus|therefore|hence)\b|所以|因此", re.IGNORECASE
)
_LAYOUT = re.compile(
    r"\\(?:left|right|displaystyle|quad|[,;:! ()\[\]])|(?<=\\)[dt](?=frac)|\*\*|[$~]"
    r"|(?<!\d)\s|\s(?!\d)"
)
_TEXT = re.compile(r"\\(?:text[a-z]*|mathrm|mbox)\{([^{}]*)\}")
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")  # as in GSM8K: <<48/2=24>>
# A label, quotes, brackets or an exclamation mark around a number in plain text.
_DECORATION = re.compile(r"^(?:[A-Za-z]:|[\s`\"'“(≈*])+|[\s`\"'”)!*.]+$")
_HAS_OPERATOR = re.compile(r"[\\^√*×+/]|sqrt")

# What a spreadsheet leaves where a formula failed, or where a column was too narrow.
_ERROR_CELL = re.compile(r"#(?:DIV/0!|N/A|[A-ZÄÖÜ_¡¿]+[!?]|NV|#+)|Err:\d{3}")
_NO_NUMBER = re.compile(r"nan|n/a|null|<na>|[-?]+", re.IGNORECASE)
_THOUSANDS_OR_DECIMALS = re.compile(r"-?[1-9]\d{0,2},\d{3}")  # "1,234" is 1234 or 1.234.
_FLOAT_DIGITS = 15


def _import_math_verify(purpose: str = "") -> Any:
    return import_needed("math_verify", purpose or Message("Comparing formulas"), "math-verify")


@functools.lru_cache(maxsize=4096)
def are_equal(key: str, answer: str) -> bool:
    """Compares two formulas with math_verify. One that takes over a few seconds counts as False."""
    if threading.current_thread() is threading.main_thread():
        return _compare(key, answer)
    # math_verify times out by signals, which need the main thread, so a subprocess compares.
    with _HELPER_LOCK:
        helper = _helper_process()
        print(json.dumps([key, answer]), file=helper.stdin, flush=True)
        return json.loads(helper.stdout.readline())


def _compare(key: str, answer: str) -> bool:
    # math_verify warns of each timeout, with the model's whole text.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return _import_math_verify().verify(_parse_formula(key), _parse_formula(answer))


@functools.lru_cache(maxsize=1024)
def _parse_formula(formula: str) -> list[Any]:
    math_verify = _import_math_verify()
    for written, latex in _LATEX_SPELLINGS.items():
        formula = re.sub(written, latex, formula)
    formula = _DECIMAL.sub(_as_fraction, formula)
    normalisation = math_verify.LatexNormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="last"
    )
    config = math_verify.LatexExtractionConfig(
        boxed_match_priority=0, normalization_config=normalisation
    )
    # Only the whole formula is tried: by default, a part of it stands in for one that fails.
    boxed = f"\\boxed{{{formula.strip().removesuffix('.')}}}"
    return math_verify.parse(boxed, [config], extraction_mode="first_match")


def _as_fraction(decimal: re.Match[str]) -> str:
    """2.5 becomes 25/10. math_verify rounds a decimal to six places, and finds 2.5i != 5i/2."""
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
        start_new_session=True,  # Ctrl-C must not reach it. It ends when its input does.
    )
    atexit.register(helper.communicate)
    return helper


def serve() -> None:
    """The helper process's loop: it reads a pair of formulas on each line, and compares them."""
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        print(json.dumps(_compare(*json.loads(line))), file=replies, flush=True)


class Key(NamedTuple):
    """A row's right answer, parsed as a number, a formula or words."""

    written: str  # the final answer alone
    with_words: str = ""  # the final answer with any words around it
    number: Number | None = None
    is_formula: bool = False

    def accepts(self, text: str) -> bool:
        text = normalised(text)
        answer = final_answer.final_answer(text)
        if self.number and _equals_number(answer, self.number):
            return True
        stated = final_answer.marked_answer(text) or final_answer.announced_answer(text) or text
        spellings = {_spelling(self.written), _spelling(self.with_words or self.written)}
        if _spelling(stated) in spellings or _spelling(text) in spellings:
            return True
        return self.is_formula and (
            _spelling(self.written) == _spelling(answer)
            or (bool(answer) and are_equal(self.written, answer))
        )


def read_key(text: str) -> Key | None:
    """Parses a row's right answer, which may stand alone or end a worked solution."""
    text = normalised(text).strip()
    if number := plain_number(text):
        return Key(text, number=number)
    marked = final_answer.marked_answer(text)
    announced = final_answer.announced_answer(text)
    written = marked if marked is not None else announced or text
    if not _spelling(written):
        return None
    with_words = written
    if final_answer.count_words(written) and not plain_number(written):
        # A lone letter is what the words are about, as in "$A$ is not invertible".
        formulas = [f for f in final_answer.formulas(written) if not _spelling(f).isalpha()]
        is_solution = bool(formulas and _WORKED_SOLUTION.search(written)) and "\\" not in written
        if not (len(formulas) == 1 or (is_solution and plain_number(formulas[-1]))):
            return Key(written)
        written = formulas[-1]
    if number := plain_number(written):
        return Key(written, with_words, number)
    is_word = re.fullmatch(r"[A-Za-z]|[a-z]{3,}", _spelling(written))
    is_product = re.fullmatch(r"\$[a-z](?: ?[a-z])+\$", written)  # "$abc$"
    return Key(written, with_words, is_formula=not is_word or bool(is_product))


def _equals_number(answer: str, number: Number) -> bool:
    guesses = final_answer.OR.split(answer)
    if len(guesses) > 1:  # "50% or 0.5" is right, and "1 or 2" is not.
        return all(_equals_number(guess.strip("$ "), number) for guess in guesses)
    answer = _CALCULATOR_NOTE.sub("", answer)
    if "," not in re.sub(r"\d,\d|\{,\}|,\\!|\\,", "", answer):  # `x=1, y=2` is not 2.
        is_latex = answer.startswith("$") and answer.endswith("$") and "=" in answer
        right_side = answer.rpartition("=")[2].strip()
        answer = f"${right_side}" if is_latex else right_side
    if number.has_decimal_comma:
        answer = answer.strip("$")
    if stated := plain_number(answer) or plain_number(_DECORATION.sub("", answer)):
        return number.equals(stated)
    # Without math_verify, a model still earns the reward by working the number out.
    return (
        bool(_HAS_OPERATOR.search(answer))
        and importlib.util.find_spec("math_verify") is not None
        and are_equal(str(number.value * number.scale), answer)
    )


def _spelling(text: str) -> str:
    """Strips spacing and LaTeX layout, for comparing. Case counts in formulas, but not in words."""
    text = _TEXT.sub(r"\1", _LAYOUT.sub("", text)).rstrip(".")
    if letter := re.fullmatch(r"\(([A-Z])\)", text):
        return letter[1]
    return text.lower() if text.isalpha() and len(text) > 1 else text


def key_texts(key: Any) -> list[str]:
    """Returns a row's right answers as text. Its cell may be a value, a message or a list."""
    keys = key if isinstance(key, list) else [key]
    values = (item.get("content") if isinstance(item, dict) else item for item in keys)
    texts = (_as_written(value) for value in values if value is not None)
    return [text for text in texts if text.strip() and not _ERROR_CELL.fullmatch(text.strip())]


def _as_written(value: Any) -> str:
    """Undoes what tables do to numbers: 7 read as 7.0, or 0.3 computed as 0.30000000000000004."""
    if not isinstance(value, float):
        return str(value)
    if not math.isfinite(value):
        return ""
    return str(int(value)) if value.is_integer() else f"{value:.{_FLOAT_DIGITS}g}"


class Verifier(ABC):
    """Compares an answer, without its reasoning, with the row's key."""

    def prepare(self, places: Mapping[str, str]) -> set[str]:
        """Given each distinct key and its first row, returns the keys that cannot be used."""
        return {key for key in places if self.accepts(after_reasoning(key), key) is not True}

    @abstractmethod
    def accepts(self, answer: str, key: str) -> bool | None:
        """Whether the answer is right. Returns None if `key` holds no right answer."""

    def score(self, answer: str, key: Any) -> float | None:
        """The caller has already removed the reasoning from `answer`."""
        verdicts = {self.accepts(answer, written) for written in key_texts(key)} - {None}
        return float(any(verdicts)) if verdicts else None


class ExactMatch(Verifier):
    def accepts(self, answer: str, key: str) -> bool | None:
        expected = _plain_text(key)
        return _plain_text(answer) == expected if expected else None


def _plain_text(text: str) -> str:
    """Full-width forms and the amount of white space make no difference."""
    return " ".join(unicodedata.normalize("NFKC", answer_of(text)).split())


class FinalNumber(Verifier):
    """Compares the final answer with the key by value, so that 0.5 equals 1/2."""

    def __init__(self) -> None:
        self._has_formulas = False
        self._read = functools.cache(_usable_key)

    def prepare(self, places: Mapping[str, str]) -> set[str]:
        keys = {text: key for text in places if (key := self._read(text))}
        is_maths = (key.number or key.is_formula or len(key.written) == 1 for key in keys.values())
        if not (any(is_maths) or any(re.search(r"[\d\\]", text) for text in keys)):
            return set(places)  # Words alone: this is not the column of a maths problem's keys.
        if formula := next((text for text, key in keys.items() if key.is_formula), None):
            self._has_formulas = True
            _import_math_verify(
                Message(
                    "The key {key!r} ({place}) is a formula, and",
                    key=keys[formula].written,
                    place=places[formula],
                )
            )
        else:
            _require_one_use_of_commas(keys, places)
        return places.keys() - keys.keys()

    def accepts(self, answer: str, key: str) -> bool | None:
        if not (parsed := self._read(key)):
            return None
        if parsed.accepts(answer):
            return True
        # Among formulas, `2,7` may be two roots as well as a spreadsheet's 2.7.
        may_be_list = self._has_formulas and parsed.number and parsed.number.has_decimal_comma
        return bool(may_be_list and Key(parsed.written, is_formula=True).accepts(answer))


def _usable_key(text: str) -> Key | None:
    """Returns the key in `text`, if `text` itself would earn the reward under it."""
    text = after_reasoning(text).strip()
    if _NO_NUMBER.fullmatch(text) or not (key := read_key(text)):
        return None
    return key if key.written == text or key.accepts(text) else None


def _require_one_use_of_commas(keys: Mapping[str, Key], places: Mapping[str, str]) -> None:
    decimal = next(
        (t for t, key in keys.items() if key.number and key.number.has_decimal_comma), ""
    )
    unclear = next(filter(_THOUSANDS_OR_DECIMALS.fullmatch, keys), "")
    if decimal and unclear:
        raise StokerError(
            "The key {key!r} ({place}) has a decimal comma, so the comma of {unclear!r} "
            "({unclear_place}) may mark decimals or thousands. Write the keys with a decimal "
            "point, and with nothing between thousands.",
            key=keys[decimal].written,
            place=places[decimal],
            unclear=unclear,
            unclear_place=places[unclear],
        )


CHECKERS: dict[str, type[Verifier]] = {"exact_match": ExactMatch, "final_number": FinalNumber}


def pattern_reward(pattern: str) -> Callable[[str, str], float]:
    """A pattern sees only the answer, unless it names a tag like `</think>` to check the format."""
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise StokerError(
            "grpo.reward: {pattern!r} is no regular expression: {error}.",
            pattern=pattern,
            error=error,
        ) from None
    if has_reasoning_tags(re.sub(r"[\\?]", "", pattern)):
        return lambda raw_text, answer: float(compiled.search(raw_text) is not None)
    return lambda raw_text, answer: float(compiled.search(answer) is not None)
