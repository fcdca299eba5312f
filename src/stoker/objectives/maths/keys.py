"""A row's right answer, its key, as a number, a formula or words; and which answers equal it."""

import importlib.util
import re
from typing import NamedTuple

from stoker.objectives.maths import expressions, finding
from stoker.objectives.maths.numbers import Number, normalised, plain_number

# Only a worked solution ends with its answer. "2 hours and 30 minutes" is not 30.
_WORKING = re.compile(r"=|[.!?]\s+\S|\n|\b(?:so|thus|therefore|hence)\b|所以|因此", re.IGNORECASE)
_LAYOUT = re.compile(
    r"\\(?:left|right|displaystyle|quad|[,;:! ()\[\]])|(?<=\\)[dt](?=frac)|\*\*|[$~]"
    r"|(?<!\d)\s|\s(?!\d)"
)
_TEXT = re.compile(r"\\(?:text[a-z]*|mathrm|mbox)\{([^{}]*)\}")
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")  # GSM8K's
# A label, quotes, brackets or an exclamation mark around a number in plain text.
_DECORATION = re.compile(r"^(?:[A-Za-z]:|[\s`\"'“(≈*])+|[\s`\"'”)!*.]+$")
_NEEDS_WORKING_OUT = re.compile(r"[\\^√*×+/]|sqrt")


class Key(NamedTuple):
    written: str  # the final answer alone
    whole: str = ""  # with any words around it
    number: Number | None = None
    is_formula: bool = False

    def accepts(self, text: str) -> bool:
        text = normalised(text)
        answer = finding.final_answer(text)
        if self.number and _is_number(answer, self.number):
            return True
        stated = finding.marked_answer(text) or finding.announced_answer(text) or text
        if {_spelling(self.written), _spelling(self.whole or self.written)} & {
            _spelling(stated),
            _spelling(text),
        }:
            return True
        return self.is_formula and (
            _spelling(self.written) == _spelling(answer)
            or (bool(answer) and expressions.are_equal(self.written, answer))
        )


def read_key(text: str) -> Key | None:
    """`text` is the answer alone, or a worked solution."""
    text = normalised(text).strip()
    if number := plain_number(text):
        return Key(text, number=number)
    marked = finding.marked_answer(text)
    announced = finding.announced_answer(text)
    written = marked if marked is not None else announced or text
    if not _spelling(written):
        return None
    whole = written
    if finding.count_words(written) and not plain_number(written):
        # A lone letter is what the words are about, as in "$A$ is not invertible".
        found = [each for each in finding.formulas(written) if not _spelling(each).isalpha()]
        is_solution = bool(found and _WORKING.search(written)) and "\\" not in written
        if not (len(found) == 1 or (is_solution and plain_number(found[-1]))):
            return Key(written)
        written = found[-1]
    if number := plain_number(written):
        return Key(written, whole, number)
    is_word = re.fullmatch(r"[A-Za-z]|[a-z]{3,}", _spelling(written))
    return Key(written, whole, is_formula=not is_word or _is_product(written))


def _is_product(letters: str) -> bool:
    return bool(re.fullmatch(r"\$[a-z](?: ?[a-z])+\$", letters))


def _is_number(answer: str, number: Number) -> bool:
    if len(guesses := finding.OR.split(answer)) > 1:  # "50% or 0.5" is right, and "1 or 2" is not.
        return all(_is_number(guess.strip("$ "), number) for guess in guesses)
    answer = _CALCULATOR_NOTE.sub("", answer)
    if "," not in re.sub(r"\d,\d|\{,\}|,\\!|\\,", "", answer):  # `x=1, y=2` is not 2.
        is_latex = answer.startswith("$") and answer.endswith("$") and "=" in answer
        answer = "$" * is_latex + answer.rpartition("=")[2].strip()
    if number.has_decimal_comma:
        answer = answer.strip("$")
    if given := plain_number(answer) or plain_number(_DECORATION.sub("", answer)):
        return number.equals(given)
    # Without the library, a model still earns the reward by working the number out.
    return (
        bool(_NEEDS_WORKING_OUT.search(answer))
        and _has_library()
        and expressions.are_equal(str(number.value * number.scale), answer)
    )


def _has_library() -> bool:
    return importlib.util.find_spec("math_verify") is not None


def _spelling(text: str) -> str:
    """The same for two texts that differ only in layout. Case counts in formulas, not in words."""
    text = _TEXT.sub(r"\1", _LAYOUT.sub("", text)).rstrip(".")
    if letter := re.fullmatch(r"\(([A-Z])\)", text):
        return letter[1]
    return text.lower() if text.isalpha() and len(text) > 1 else text
