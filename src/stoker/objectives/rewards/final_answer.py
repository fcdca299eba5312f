"""Finding the final answer in a text: a plain number, or LaTeX, which is returned between `$`s."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

from stoker.inference.reasoning import tagged_answer

MAX_NUMBER_CHARS = 200

_SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_SIGNS = str.maketrans({"\N{MINUS SIGN}": "-", "\N{FRACTION SLASH}": "/", "。": ". "})

_FRACTION = r"\\[dtc]?frac\s*(?:\{\s*(-?\d+)\s*\}|(\d))\s*(?:\{\s*(\d+)\s*\}|(\d))"
_PLAIN_SPELLINGS = [
    (re.compile(latex), plain)
    for latex, plain in {
        r"\{,\}|,\\!\s*": ",",
        r"\\[,;: ]|~": " ",
        r"\\!|\\left|\\right|\\displaystyle|\^\s*\{?\\circ\}?|°[CF]?|\\?\$|[€£¥₹]": "",
        r"\\%": "%",
        r"\\(?:text|math)[a-z]*\s*\{([-\d.,\s]+)\}": r"\1",
        _FRACTION: r" \1\2/\3\4",
        r"\s*(?:\\times|\\cdot|[×*])\s*10\s*\^\s*\{?\s*([-+]?\d+)\s*\}?": r"e\1",
        r"\s+": " ",
    }.items()
]
# Letters after a number are its unit, unless they can be a variable, a constant or a function.
_UNIT = (
    r"(?:\\(?:text|textrm|mathrm|mbox)\s*\{(?!\s*(?:[ei]\s*\}|or\b))[^{}\d]*\}"
    r"|(?!sin\b|cos\b|tan\b|log\b)[A-Za-z]{3,}|[ckm]m|[km]g|m[lL]|ft|in|lb|oz|hr|st|nd|rd|th"
    r"|[\u4e00-\u9fff]+)(?:\^\{?[23]\}?)?"
)
_UNITS = re.compile(rf"(?:[ /]*(?>{_UNIT})\.?|/[hs]\b| ?[ap]\.?m\b)*")
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {"千万": 10**7, "百万": 10**6, "万亿": 10**12, "万": 10**4, "亿": 10**8}

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"(?<!\\)[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[(),]|\\quad|\\text|[{}]|and|or|或|和)*")
# `####` before a word is a heading in Markdown.
_HASHES = re.compile(r"####(?=\s*(?:[-$€£¥.(\[]*[\d\\]|[$(\[]))|####(?=\s*\S+\s*\Z)")
_ANNOUNCED = re.compile(r"(?:answer(?: is:?|:)|答案(?:[是为]:?|:))\s*(.+)\s*\Z", re.IGNORECASE)

# Prices are not LaTeX: a `$` opens nothing after a digit, and closes nothing before one.
_LATEX = (
    r"\$\$(?s:(?P<display>.+?))\$\$|\\\[(?s:(?P<bracketed>.+?))\\\]|\\\((?P<round>.+?)\\\)"
    r"|(?<![\\\d])\$(?P<inline>(?! )(?:\\.|[^$\\\n])+(?<! )|(?!\d)(?:\\.|[^$\\\n])+)\$(?!\d)"
)
_GROUP = r"\{(?:[^{}]|\{[^{}]*\})*\}|\([^()\n]*\)"  # an argument: {a{b}} or (a)

SCALE = rf"(?:{'|'.join(_SCALES)})(?![a-z])"
_SCALE = re.compile(rf" ?(?:\\(?:text|mathrm) ?\{{ ?)?({SCALE})")
_SHORT_UNIT = re.compile(r" ?[mgshL](?:/[sh])?(?:\^\{?[23]\}?)?")

# Longer forms come first, since the first that fits is taken.
DIGITS = (
    r"(?:\d+ \d+/[1-9]\d*|\d+/[1-9]\d*"  # 2 1/2 and 1/2
    r"|[1-9]\d{0,2}(?:,\d{3})+(?!\d)(?:\.\d+)?"  # 1,234.5
    r"|[1-9]\d{0,2}(?:[ ']\d{3})+(?!\d)(?:[.,]\d+)?"  # 1 234,5 and 1'234.5
    r"|[1-9]\d{0,2}(?:\.\d{3})+,\d+|[1-9]\d{0,2}(?:\.\d{3}){2,}"  # 1.234,5 and 1.234.567
    r"|(?:\d+(?:[.,]\d+)?|\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?)"  # 12, 1.5, 1,5 and .5e-3
)
_NUMBER = re.compile(rf"(?P<sign>[-+]?) ?(?P<digits>{DIGITS})(?P<percent> ?%)?(?P<rest>.*)")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:(?:,\d{3})+(?:\.\d+)?|(?:\.\d{3}){2,})")


class Number(NamedTuple):
    value: Fraction
    is_percent: bool
    has_decimal_comma: bool
    scale: int = 1  # the value of a word after the number, such as "million"

    def equals(self, other: "Number") -> bool:
        """50% equals 50 and 0.5. 5 equals "5 million", since a question may ask in millions."""
        if self.scale != other.scale:
            in_that_unit = self.scale == 1 and self.value == other.value
            return in_that_unit or self.value * self.scale == other.value * other.scale
        if self.value == other.value or self.is_percent == other.is_percent:
            return self.value == other.value
        percent, plain = (self, other) if self.is_percent else (other, self)
        return percent.value == 100 * plain.value


def normalised(text: str) -> str:
    """Full-width forms become ASCII. Unicode's own rule would also turn 2² into 22."""
    if text.isascii():
        return text
    text = _VULGAR_FRACTION.sub(r" \g<0>", _SUPERSCRIPTS.sub(r"^{\g<0>}", text))
    return unicodedata.normalize("NFKC", text).translate(_SIGNS)


def plain_number(text: str) -> Number | None:
    """Parses a number, with any currency or unit. Returns None if `text` holds anything more."""
    if len(text) > MAX_NUMBER_CHARS:
        return None
    if text.isdecimal():
        return Number(Fraction(int(text)), False, False)
    is_latex = text.startswith("$") and text.endswith("$")  # In LaTeX, `5 m` is 5 times m.
    for latex, plain in _PLAIN_SPELLINGS:
        text = latex.sub(plain, text)
    if not (match := _NUMBER.fullmatch(text.strip().removesuffix("."))):
        return None
    rest, digits = match["rest"], match["digits"]
    if not (_UNITS.fullmatch(rest) or (not is_latex and _SHORT_UNIT.fullmatch(rest))):
        return None
    has_decimal_comma = "," in digits and not _THOUSANDS.fullmatch(digits)
    if has_decimal_comma and is_latex and "." not in digits:
        return None  # `$2,7$` is a list of two numbers.
    value = _value(digits, has_decimal_comma)
    value = -value if match["sign"] == "-" else value
    scale = _SCALES[word[1]] if (word := _SCALE.match(rest)) else 1
    return Number(value, bool(match["percent"]), has_decimal_comma, scale)


def _value(digits: str, has_decimal_comma: bool) -> Fraction:
    if "/" in digits:  # with a whole part, in a mixed number
        return sum(map(Fraction, digits.split()), Fraction())
    if has_decimal_comma or digits.count(".") > 1:
        digits = digits.replace(".", "").replace(",", ".")
    return Fraction(re.sub("[, ']", "", digits))


# 3x, \sqrt{2}, a lone letter, {n}, or a bracket such as (1, 2) or (x + 1)
_OPERAND = (
    rf"(?:\$?{DIGITS}(?:[a-z](?![A-Za-z]))?|(?:\\[A-Za-z]+|sqrt|√|π)(?:{_GROUP})*"
    r"|(?<![A-Za-z])[A-Za-z](?![A-Za-z])|\{[-\w]+\}"
    r"|[(\[][-+\d\w.]+(?:(?:, ?| ?[-+] ?)[-\w.]+)+[)\]])"
)
_JOINER = r" ?[-+*/^×÷] ?|:(?=\d\d?(?!\d))|,(?=\d)"  # an operator, or the sign of a time or a list
# A minus after a word is a hyphen.
_FORMULA = rf"(?:(?<![A-Za-z0-9)])-)?(?>{_OPERAND})(?:(?:{_JOINER})?-?(?>{_OPERAND}))*"
_FORMULA += rf"(?:%| ?{SCALE})?"
_FORMULAS = re.compile(f"{_LATEX}|{_FORMULA}")
OR = re.compile(r",?\s*(?:\\text\{ ?or ?\}|\bor\b|或)\s*(?:[A-Za-z]\s*=\s*)?")
_LATEX_SPANS = re.compile(_LATEX)
_COMMANDS = re.compile(
    r"\\(?:text[a-z]*|math[a-z]+|mbox|begin|end)\s*\{[^{}]*\}(?:\{[lcr|]+\})?|\\[A-Za-z]+"
)
_WORDS = re.compile(
    r"\b(?!(?:and|sqrt|sin|cos|tan|log|exp)\b)[A-Za-z]{3,}|\b(?i:so|is|it|at|if|in|of|to|no|we)\b"
    r"|(?![或和])[^\W\x00-\x7f\u0370-\u03ff]"
)


def count_words(text: str) -> int:
    """Counts the words outside formulas. A Chinese character counts as a word."""
    return len(_WORDS.findall(_COMMANDS.sub(" ", _LATEX_SPANS.sub(" ", text))))


def formulas(text: str) -> list[str]:
    """Returns each number with its whole formula: the 2 of `\\sqrt{2}` is never taken alone."""
    return list(filter(None, map(_formula_of, _FORMULAS.finditer(text))))


def _formula_of(match: re.Match[str]) -> str:
    if match.lastgroup:
        return f"${match[match.lastgroup].strip()}$"
    return match[0] if re.search(r"[\d\\π]", match[0]) else ""


def marked_answer(text: str) -> str | None:
    """Returns what is in the last `\\boxed{}`, or else in `<answer>` tags, or after `####`."""
    if boxes := _last_boxes(text):
        return f"${', '.join(boxes)}$"
    if (tagged := tagged_answer(text)) is not None:
        return tagged.strip()
    *before, last = _HASHES.split(text)
    return last.strip().split("\n")[0] if before else None


def announced_answer(text: str) -> str | None:
    """Returns what follows "the answer is" on the last line."""
    match = _ANNOUNCED.search(text.replace("**", ""))
    return match[1].strip() if match else None


def final_answer(text: str) -> str:
    """Returns the marked answer; or else the text, if it is a formula; or else its last formula."""
    if (marked := marked_answer(text)) is not None:
        if not count_words(marked):
            return marked
        if "\n" not in marked:
            return next(iter(formulas(marked)), marked)
        text = marked  # The tags hold a whole worked solution.
    text = text.strip()
    whole = text if "\\" in text else text.rpartition("\n")[2]
    for bare in (announced_answer(text), whole.strip("* ")):
        if bare and not count_words(bare) and re.search(r"\w", bare):
            return bare
    return _last_formulas(text)


def _last_formulas(text: str) -> str:
    """Returns the last formula, with those that "or" joins to it: two roots, or two guesses."""
    chain: list[re.Match[str]] = []
    for match in filter(_formula_of, _FORMULAS.finditer(text)):
        is_joined = chain and OR.fullmatch(text, chain[-1].end(), match.start())
        chain = [*chain, match] if is_joined else [match]
    alternatives = list(map(_formula_of, chain))
    if len(alternatives) < 2:
        return "".join(alternatives)
    return "$" + r" \text{ or } ".join(formula.strip("$") for formula in alternatives) + "$"


def _last_boxes(text: str) -> list[str]:
    """Boxes side by side are one answer: two roots, or a model that hedges between two guesses."""
    boxes: list[str] = []
    end = 0
    while box := _BOX.search(text, end):
        if not _BETWEEN_BOXES.fullmatch(text, end, box.start()):
            boxes = []
        depth, end = 1, len(text)
        for brace in _BRACE.finditer(text, box.end()):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                end = brace.start()
                break
        boxes.append(text[box.end() : end].strip().strip("$"))
    return list(dict.fromkeys(boxes))
