"""The count of a corpus's rows that gave no document, with a few examples."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from stoker.data.readers.base import place_message
from stoker.i18n import Message, catalogue, current_language

MAX_EXAMPLES = 3


@dataclass
class LeftOut:
    """Counts the rows that gave no document. It is stored in PREFIX.json, in English."""

    empty: int = 0
    broken: int = 0
    examples: list[str] = field(default_factory=list)

    def add_example(self, file: Path, place: str, reason: str) -> None:
        if len(self.examples) < MAX_EXAMPLES:
            self.examples.append(f"{file}, {place}: {reason}")

    def describe(self) -> Message | None:
        counts = []
        if self.empty:
            counts.append(Message("{count:,} empty document(s)", count=self.empty))
        if self.broken:
            counts.append(Message("{count:,} broken line(s)", count=self.broken))
        if not counts:
            return None
        examples = Message().join("\n  " + _example_message(text) for text in self.examples)
        what = Message(" and ").join(counts)
        return Message("Left out {what}, for example:{examples}", what=what, examples=examples)


def _example_message(example: str) -> str:
    """Makes a stored example translatable again."""
    match = re.fullmatch(r"(.*?, )((?:line|row) \d.*?): (.*)", example, re.DOTALL)
    if not match or current_language() == "en":
        return example
    place, reason = place_message(match[2]), _as_message(match[3])
    return match[1] + Message("{path}: {error}", path=place, error=reason)


def _as_message(english: str) -> str:
    """Finds the catalogue's template that gave this text. Other text is returned as it is."""
    for template in sorted(catalogue(current_language()), key=len, reverse=True):
        parts = re.split(r"\{(\w+)\}", template)
        literals, fields = parts[::2], parts[1::2]
        has_words = len("".join(literals)) >= len("no text")  # the shortest reason
        if not (has_words and all(literal in english for literal in literals)):
            continue
        if match := re.fullmatch("(.*?)".join(map(re.escape, literals)), english, re.DOTALL):
            values = dict(zip(fields, map(_as_message, match.groups()), strict=True))
            return Message(template, **values)
    return english
