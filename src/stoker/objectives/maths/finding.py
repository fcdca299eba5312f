"""Finding the final answer in a text. Whatever was marked as LaTeX is returned between `$`s."""

import re

from stoker.inference.reasoning import tagged_answer
from stoker.objectives.maths.numbers import DIGITS, SCALE

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"(?<!\\)[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[(),]|\\quad|\\text|[{}]|and|or|或|和)*")
# `####` before a word is a heading in Markdown.
_HASHES = re.compile(r"####(?=\s*(?:[-$€£¥.(\[]*[\d\\]|[$(\[]))|####(?=\s*\S+\s*\Z)")
_ANNOUNCED = re.compile(r"(?:answer(?: is:?|:)|答案(?:[是为]:?|:))\s*(.+)\s*\Z", re.IGNORECASE)

# Prices are no LaTeX: a `$` opens nothing after a digit, and closes nothing before one.
_LATEX = (
    r"\$\$(?s:(?P<display>.+?))\$\$|\\\[(?s:(?P<bracketed>.+?))\\\]|\\\((?P<round>.+?)\\\)"
    r"|(?<![\\\d])\$(?P<inline>(?! )(?:\\.|[^$\\\n])+(?<! )|(?!\d)(?:\\.|[^$\\\n])+)\$(?!\d)"
)
_GROUP = r"\{(?:[^{}]|\{[^{}]*\})*\}|\([^()\n]*\)"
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
    """Outside formulas. A Chinese character counts as a word."""
    return len(_WORDS.findall(_COMMANDS.sub(" ", _LATEX_SPANS.sub(" ", text))))


def formulas(text: str) -> list[str]:
    """Each number with all that it is part of: the 2 of `\\sqrt{2}` is never taken alone."""
    return list(filter(None, map(_formula_of, _FORMULAS.finditer(text))))


def _formula_of(match: re.Match[str]) -> str:
    if match.lastgroup:
        return f"${match[match.lastgroup].strip()}$"
    return match[0] if re.search(r"[\d\\π]", match[0]) else ""


def marked_answer(text: str) -> str | None:
    """What is in the last `\\boxed{}`, or else in `<answer>` tags, or after `####`."""
    if boxes := _last_boxes(text):
        return f"${', '.join(boxes)}$"
    if (tagged := tagged_answer(text)) is not None:
        return tagged.strip()
    *before, last = _HASHES.split(text)
    return last.strip().split("\n")[0] if before else None


def announced_answer(text: str) -> str | None:
    """What follows "the answer is" on the last line."""
    found = _ANNOUNCED.search(text.replace("**", ""))
    return found[1].strip() if found else None


def final_answer(text: str) -> str:
    """The marked answer; or else the text, if it is one formula; or else its last formula."""
    if (marked := marked_answer(text)) is not None:
        if not count_words(marked):
            return marked
        if "\n" not in marked:
            return next(iter(formulas(marked)), marked)
        text = marked  # The tags hold the working too.
    text = text.strip()
    whole = text if "\\" in text else text.rpartition("\n")[2]
    for bare in (announced_answer(text), whole.strip("* ")):
        if bare and not count_words(bare) and re.search(r"\w", bare):
            return bare
    return _last_formulas(text)


def _last_formulas(text: str) -> str:
    """The last formula, with those that "or" joins to it: two roots, or two guesses."""
    chain: list[re.Match[str]] = []
    for match in filter(_formula_of, _FORMULAS.finditer(text)):
        is_joined = chain and OR.fullmatch(text, chain[-1].end(), match.start())
        chain = [*chain, match] if is_joined else [match]
    found = list(map(_formula_of, chain))
    if len(found) < 2:
        return "".join(found)
    return "$" + r" \text{ or } ".join(formula.strip("$") for formula in found) + "$"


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
