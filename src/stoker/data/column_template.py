"""A text made of columns: `text`, `doc.text`, or a template such as `{title}\\n{body}`."""

import json
import math
import string
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from stoker.errors import StokerError


class BadRow(Exception):
    """One row cannot be used. The message says why."""


class Joined(str):
    """A text that remembers its parts, so that the longest column gives way when it is cut."""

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
            # A colon is part of a column's name here, and starts no format.
            self._parts = [
                (unescaped(literal), f"{name}:{after_colon}" if after_colon else name)
                for literal, name, after_colon, _ in parsed
            ]
        except ValueError as error:
            raise StokerError(
                f"{spec!r} is no template: {error}. Double a literal brace."
            ) from None
        self.columns = [name for _, name in self._parts if name is not None]
        if not (self.columns and all(self.columns)):
            raise StokerError(f"{spec!r} should name a column in each pair of braces.")

    def value(self, values: Mapping[str, Any]) -> Any:
        """A column's value as it is, which may be a list of turns; or the template, filled."""
        return values.get(self.columns[0]) if self.is_one_column else Joined.of(self._texts(values))

    def fill(self, values: Mapping[str, Any]) -> str:
        """Empty if all its columns are, so that such a row is counted as empty."""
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
    """Inside a sentence, a list of numbers is written out."""
    if (
        isinstance(value, list)
        and value
        and all(isinstance(n, int | float | Decimal) for n in value)
    ):
        return f"[{', '.join(map(as_text, value))}]"
    return as_text(value)


def unescaped(text: str) -> str:
    """A real line break or tab is hard to type in a shell."""
    return text.replace("\\n", "\n").replace("\\t", "\t")


def as_text(value: Any) -> str:
    """Numbers are text, and a list is its lines. NaN is how pandas writes an empty cell."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, Decimal):
        return format(value, "f") if abs(value.adjusted()) < 30 else str(value)
    if isinstance(value, int | float):
        return json.dumps(value)
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "".join(line if line.endswith("\n") else line + "\n" for line in value[:-1]) + (
            "".join(value[-1:])
        )
    if problem := text_problem(value):
        raise BadRow(problem)
    return value


def text_problem(text: object) -> str | None:
    if text is None:
        return None
    if isinstance(text, dict):
        fields = ", ".join(repr(key[:40]) for key in list(text)[:10])
        return f"the column holds an object, not text; name a field ({fields}) as COLUMN.FIELD"
    if not isinstance(text, str):
        return f"the column holds {type(text).__name__}, not text"
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return f"the text holds half of a surrogate pair ({text[error.start]!a})"
    return None
