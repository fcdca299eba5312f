"""Whether a row's other columns are the choices of a multiple-choice question."""

import re
from collections.abc import Mapping
from typing import Any

from stoker.data.examples.turns import holds_something
from stoker.data.readers.base import from_json_cell

CHOICE_COLUMN = re.compile(
    r"(?P<list>choices|options)|(?P<named>(choice|option|op|选项)[_ ]?[a-j\d])|(?P<letter>[a-j])",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+]?[\d.,/]+")


def choices_in(row: Mapping[str, Any], question: str, answer: str) -> list[str]:
    """Empty where the columns hold nothing, or a sum's operands, as `a` and `b` may."""
    found: dict[str | None, dict[str, Any]] = {"list": {}, "named": {}, "letter": {}}
    for name, value in row.items():
        if (match := CHOICE_COLUMN.fullmatch(name.strip())) and holds_something(value):
            found[match.lastgroup][name.strip()] = value
    for value in found["list"].values():
        if choices := _listed(from_json_cell(value)):
            return choices
    if len(found["named"]) > 1:
        return list(map(str, found["named"].values()))
    names, choices = {name.lower() for name in found["letter"]}, list(found["letter"].values())
    if not names >= {"a", "b"}:
        return []
    choices = list(map(str, choices))
    are_variables = names == found["letter"].keys() and all(map(_NUMBER.fullmatch, choices))
    are_operands = are_variables or not are_hidden(choices, question)
    return [] if are_operands and answer.strip().lower() not in names else choices


def are_hidden(choices: list[str], prompt: str) -> bool:
    return not all(choice.strip() in prompt for choice in choices)


def _listed(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = value.get("text", list(value.values()))
    items = value if isinstance(value, list) else [value]
    texts = (item.get("text", item) if isinstance(item, dict) else item for item in items)
    return [str(text) for text in texts if holds_something(text)]
