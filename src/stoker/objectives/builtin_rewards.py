"""Rewards that need no code. Each gives 1 or 0, or None where a row has no key to check against."""

import functools
import math
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from stoker.errors import StokerError
from stoker.inference.reasoning import after_reasoning, answer_of, has_markers
from stoker.objectives.maths import expressions
from stoker.objectives.maths.keys import Key, read_key

# What a spreadsheet leaves where a formula failed, or where a column was too narrow.
_ERROR_CELL = re.compile(r"#(?:DIV/0!|N/A|[A-ZÄÖÜ_¡¿]+[!?]|NV|#+)|Err:\d{3}")
_NO_NUMBER = re.compile(r"nan|n/a|null|<na>|[-?]+", re.IGNORECASE)
_THOUSANDS_OR_DECIMALS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_FLOAT_DIGITS = 15


def key_texts(key: Any) -> list[str]:
    """A row may have a list of right answers, or its answer as a message."""
    keys = key if isinstance(key, list) else [key]
    values = (item.get("content") if isinstance(item, dict) else item for item in keys)
    texts = (_as_written(value) for value in values if value is not None)
    return [text for text in texts if text.strip() and not _ERROR_CELL.fullmatch(text.strip())]


def _as_written(value: Any) -> str:
    """One empty cell turns whole numbers into floats, and a formula gives 0.30000000000000004."""
    if not isinstance(value, float):
        return str(value)
    if not math.isfinite(value):
        return ""
    return str(int(value)) if value.is_integer() else f"{value:.{_FLOAT_DIGITS}g}"


class Checker(ABC):
    """Compares an answer, without its reasoning, with the row's key."""

    def prepare(self, places: Mapping[str, str]) -> set[str]:
        """Given each distinct key and its first row, returns the keys that cannot be used."""
        return {key for key in places if self.accepts(after_reasoning(key), key) is not True}

    @abstractmethod
    def accepts(self, answer: str, key: str) -> bool | None:
        """None if there is no right answer in `key`."""

    def score(self, answer: str, key: Any) -> float | None:
        """`answer` has lost its reasoning already."""
        verdicts = {self.accepts(answer, written) for written in key_texts(key)} - {None}
        return float(any(verdicts)) if verdicts else None


class ExactMatch(Checker):
    def accepts(self, answer: str, key: str) -> bool | None:
        expected = _plain_text(key)
        return _plain_text(answer) == expected if expected else None


def _plain_text(text: str) -> str:
    """Full-width forms and the amount of white space make no difference."""
    return " ".join(unicodedata.normalize("NFKC", answer_of(text)).split())


class FinalNumber(Checker):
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
            written = keys[formula].written
            expressions.import_library(f"The key {written!r} ({places[formula]}) is a formula, and")
        else:
            _require_one_use_of_commas(keys, places)
        return places.keys() - keys.keys()

    def accepts(self, answer: str, key: str) -> bool | None:
        if not (read := self._read(key)):
            return None
        # Among formulas, `2,7` may be two roots as well as a spreadsheet's 2.7.
        may_be_list = self._has_formulas and read.number and read.number.has_decimal_comma
        return read.accepts(answer) or bool(
            may_be_list and Key(read.written, is_formula=True).accepts(answer)
        )


def _usable_key(text: str) -> Key | None:
    """The key that `text` gives, if `text` itself would earn the reward under it."""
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
            f"The key {keys[decimal].written!r} ({places[decimal]}) has a decimal comma, so the "
            f"comma of {unclear!r} ({places[unclear]}) may mark decimals or thousands. Write the "
            "keys with a decimal point, and with nothing between thousands."
        )


CHECKERS: dict[str, type[Checker]] = {"exact_match": ExactMatch, "final_number": FinalNumber}


def pattern_reward(pattern: str) -> Callable[[str, str], float]:
    """A pattern that names a tag such as `</think>` checks the format, and sees the whole text."""
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise StokerError(f"grpo.reward: {pattern!r} is no regular expression: {error}.") from None
    if has_markers(re.sub(r"[\\?]", "", pattern)):
        return lambda whole, answer: float(compiled.search(whole) is not None)
    return lambda whole, answer: float(compiled.search(answer) is not None)
