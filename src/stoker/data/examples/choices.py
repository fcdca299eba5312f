"""The choices of a multiple-choice question: their columns, and which one an answer names."""

import re
import string
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from stoker.data.examples.turns import holds_something
from stoker.data.readers.base import from_json_cell
from stoker.i18n import Message

CHOICE_COLUMN = re.compile(
    r"(?P<list>choices|options)|(?P<named>(choice|option|op|选项)[_ ]?[a-j\d])|(?P<letter>[a-j])",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+]?[\d.,/]+")

LETTERS = string.ascii_uppercase
FROM_0, FROM_1 = Message("numbers from 0"), Message("numbers from 1")
LABELS = Message("labels")


def choices_in(row: Mapping[str, Any], question: str, answer: str) -> list[str]:
    """Returns the row's choices, or none if `a` and `b` look like the operands of a sum."""
    by_kind: dict[str | None, dict[str, Any]] = {"list": {}, "named": {}, "letter": {}}
    for name, value in row.items():
        if (match := CHOICE_COLUMN.fullmatch(name.strip())) and holds_something(value):
            by_kind[match.lastgroup][name.strip()] = value
    for value in by_kind["list"].values():
        if choices := _listed(from_json_cell(value)):
            return choices
    if len(by_kind["named"]) > 1:
        return list(map(str, by_kind["named"].values()))
    names, choices = {name.lower() for name in by_kind["letter"]}, list(by_kind["letter"].values())
    if not names >= {"a", "b"}:
        return []
    choices = list(map(str, choices))
    are_variables = names == by_kind["letter"].keys() and all(map(_NUMBER.fullmatch, choices))
    are_operands = are_variables or not choices_are_hidden(choices, question)
    return [] if are_operands and answer.strip().lower() not in names else choices


def choices_are_hidden(choices: list[str], prompt: str) -> bool:
    return not all(choice.strip() in prompt for choice in choices)


def _listed(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = value.get("text", list(value.values()))
    items = value if isinstance(value, list) else [value]
    texts = (item.get("text", item) if isinstance(item, dict) else item for item in items)
    return [str(text) for text in texts if holds_something(text)]


class AnswerKey(NamedTuple):
    answer: str
    choices: Sequence[str]
    labels: Sequence[str]  # the file's own names for the choices, such as ARC's A-D or 1-4


class AmbiguousAnswers(Exception):
    """The message names the notations that fit equally well."""


def _normalised(answer: str) -> str:
    """Reads `(b)` and `B.` as B, and a spreadsheet's `2.0` as 2."""
    folded = unicodedata.normalize("NFKC", answer).strip().upper()
    return re.sub(r"\.0+$", "", folded).strip("().、:")


def _index_in(answer: str, names: Iterable[str], key: AnswerKey) -> int | None:
    names = list(names)[: len(key.choices)]
    return names.index(answer) if answer in names else None


def _by_number(key: AnswerKey, first: int) -> int | None:
    numbers = range(first, first + len(key.choices))
    return _index_in(_normalised(key.answer), map(str, numbers), key)


# The ways in which a file may name the right choice. Each gives its index, or None.
NOTATIONS: dict[str, Callable[[AnswerKey], int | None]] = {
    LABELS: lambda key: _index_in(_normalised(key.answer), map(_normalised, key.labels), key),
    Message("letters"): lambda key: _index_in(_normalised(key.answer), LETTERS, key),
    Message("texts of choices"): lambda key: _index_in(
        key.answer.strip(), map(str.strip, key.choices), key
    ),
    FROM_0: lambda key: _by_number(key, 0),
    FROM_1: lambda key: _by_number(key, 1),
}


def read_answers(keys: Sequence[AnswerKey], preferred: str) -> tuple[str, list[int | None]]:
    """Returns the notation that fits most rows (`preferred` wins a tie), and each row's choice."""
    golds = {name: list(map(notation, keys)) for name, notation in NOTATIONS.items()}
    fewest_misses = min(indices.count(None) for indices in golds.values())
    best = [name for name in golds if golds[name].count(None) == fewest_misses]
    chosen = preferred if preferred in best else best[0]
    rival = next((name for name in best if golds[name] != golds[chosen]), None)
    if rival and chosen != preferred:
        raise AmbiguousAnswers(Message(" or ").join([chosen, rival]))
    return chosen, golds[chosen]
