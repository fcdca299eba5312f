"""Plain numbers, as people, LaTeX and spreadsheets write them. They are compared exactly."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

MOST_CHARACTERS = 200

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
SCALE = rf"(?:{'|'.join(_SCALES)})(?![a-z])"
_SCALE = re.compile(rf" ?(?:\\(?:text|mathrm) ?\{{ ?)?({SCALE})")
_SHORT_UNIT = re.compile(r" ?[mgshL](?:/[sh])?(?:\^\{?[23]\}?)?")

# Longer forms come first, since the first that fits is taken.
DIGITS = (
    r"(?:\d+ \d+/[1-9]\d*|\d+/[1-9]\d*"
    r"|[1-9]\d{0,2}(?:,\d{3})+(?!\d)(?:\.\d+)?"
    r"|[1-9]\d{0,2}(?:[ ']\d{3})+(?!\d)(?:[.,]\d+)?"
    r"|[1-9]\d{0,2}(?:\.\d{3})+,\d+|[1-9]\d{0,2}(?:\.\d{3}){2,}"
    r"|(?:\d+(?:[.,]\d+)?|\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?)"
)
_NUMBER = re.compile(rf"(?P<sign>[-+]?) ?(?P<digits>{DIGITS})(?P<percent> ?%)?(?P<rest>.*)")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:(?:,\d{3})+(?:\.\d+)?|(?:\.\d{3}){2,})")


class Number(NamedTuple):
    value: Fraction
    is_percent: bool
    has_decimal_comma: bool
    scale: int = 1  # of a word after it, such as "million"

    def equals(self, other: "Number") -> bool:
        """50% is 50, and also 0.5. A key of 5 takes "5 million", as a question may ask for."""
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
    """The number that `text` is, apart from a currency or a unit. None for anything more."""
    if len(text) > MOST_CHARACTERS:
        return None
    if text.isdecimal():
        return Number(Fraction(int(text)), False, False)
    is_latex = text.startswith("$") and text.endswith("$")  # There `5 m` is a product.
    for latex, plain in _PLAIN_SPELLINGS:
        text = latex.sub(plain, text)
    if not (found := _NUMBER.fullmatch(text.strip().removesuffix("."))):
        return None
    rest, digits = found["rest"], found["digits"]
    if not (_UNITS.fullmatch(rest) or (not is_latex and _SHORT_UNIT.fullmatch(rest))):
        return None
    has_decimal_comma = "," in digits and not _THOUSANDS.fullmatch(digits)
    if has_decimal_comma and is_latex and "." not in digits:
        # `$2,7$` is a list of two numbers.
        return None
    value = _value(digits, has_decimal_comma)
    value = -value if found["sign"] == "-" else value
    scale = _SCALES[word[1]] if (word := _SCALE.match(rest)) else 1
    return Number(value, bool(found["percent"]), has_decimal_comma, scale)


def _value(digits: str, has_decimal_comma: bool) -> Fraction:
    if "/" in digits:  # with a whole part, in a mixed number
        return sum(map(Fraction, digits.split()), Fraction())
    if has_decimal_comma or digits.count(".") > 1:
        digits = digits.replace(".", "").replace(",", ".")
    return Fraction(re.sub("[, ']", "", digits))
