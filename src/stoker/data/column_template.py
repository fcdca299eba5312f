"""Making text from a row's columns: `text`, `doc.text`, or a template such as `{title} {body}`."""

import json
import math
import string
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from stoker.errors import StokerError
from stoker.i18n import Message


class BadRow(Exception):
    """One row cannot be used. Its argument is a `Message` that says why."""


class Joined(str):
    """A string that remembers its parts, so that truncation can take from the longest column."""

    parts: tuple[str, ...]

    @classmethod
    def of(cls, parts: Iterable[str], separator: str = "") -> "Joined":
        flat = [text for part in parts for text in (separator, *getattr(part, "parts", [part]))]
        joined = cls("".join(flat[1:]))
        joined.parts = tuple(filter(None, flat[1:]))
        return joined


class ColumnTemplate:
    def __init__(self, spec: str) -> None:
        self.is_one_column = not ("{" in spec and "}" in spec)
        try:
            parsed = (
                [("", spec, "", None)] if self.is_one_column else string.Formatter().parse(spec)
            )
            # `{a:b}` names the column `a:b`. It is not a format spec.
            self._parts = [
                (unescaped(literal), f"{name}:{after_colon}" if after_colon else name)
                for literal, name, after_colon, _ in parsed
            ]
        except ValueError as error:
            raise StokerError(
                "{spec!r} is not a valid template: {error}. Double a literal brace.",
                spec=spec,
                error=error,
            ) from None
        self.columns = [name for _, name in self._parts if name is not None]
        if not (self.columns and all(self.columns)):
            raise StokerError("{spec!r} should name a column in each pair of braces.", spec=spec)

    def value(self, values: Mapping[str, Any]) -> Any:
        """Returns the filled template, or the one column's value as it is, which may be a list."""
        return values.get(self.columns[0]) if self.is_one_column else Joined.of(self._texts(values))

    def fill(self, values: Mapping[str, Any]) -> str:
        """Returns "" if all its columns are empty, so that such a row is counted as empty."""
        return "".join(self._texts(values))

    def _texts(self, values: Mapping[str, Any]) -> list[str]:
        write = as_text if self.is_one_column else _as_part
        texts = {name: write(values[name]) for name in self.columns}
        if not (self.is_one_column or any(text.strip() for text in texts.values())):
            return []
        return [
            text for literal, name in self._parts for text in (literal, texts.get(name or "", ""))
        ]


def _as_part(value: Any) -> str:
    """Works like `as_text`, but also takes a list of numbers, and writes it as `[1, 2]`."""
    is_list = isinstance(value, list) and value
    if is_list and all(isinstance(item, int | float | Decimal) for item in value):
        return f"[{', '.join(map(as_text, value))}]"
    return as_text(value)


def unescaped(text: str) -> str:
    """Turns the escapes for a line break and a tab into the real ones, which are hard to type."""
    return text.replace("\\n", "\n").replace("\\t", "\t")


def as_text(value: Any) -> str:
    """Numbers are text, and a list is its lines. NaN is how pandas writes an empty cell."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, Decimal):  # 1E+3 is written 1000, but 1E+999 is not spelled out.
        return format(value, "f") if abs(value.adjusted()) < 30 else str(value)
    if isinstance(value, int | float):
        return json.dumps(value)
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        ended = [line if line.endswith("\n") else line + "\n" for line in value[:-1]]
        value = "".join(ended + value[-1:])
    if problem := text_problem(value):
        raise BadRow(problem)
    return value


def text_problem(text: object) -> str | None:
    """Says why a value cannot be used as text, or returns None if it can."""
    if text is None:
        return None
    if isinstance(text, dict):
        fields = ", ".join(repr(key[:40]) for key in list(text)[:10])
        return Message(
            "the column holds an object, not text; name a field ({fields}) as COLUMN.FIELD",
            fields=fields,
        )
    if not isinstance(text, str):
        return Message("the column holds {type}, not text", type=type(text).__name__)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return Message(
            "the text holds half of a surrogate pair ({char})", char=ascii(text[error.start])
        )
    return None
