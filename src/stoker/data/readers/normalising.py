"""Normalising rows, so that the same data means the same in CSV, JSON, Parquet or any format.

Saving data changes it: pandas prints a list as text in a CSV file, and makes floats of integers if
a column has gaps. Readers hand over cells as they are, and `Normaliser` undoes such changes.
"""

import contextlib
import math
import re
from collections.abc import Callable, Generator, Iterator
from decimal import Decimal
from typing import Any

from stoker import console
from stoker.data.readers.arrow import is_padded, is_whole_float, without_padding
from stoker.data.readers.base import (
    ColumnKind,
    Columns,
    ColumnUse,
    RawRow,
    Record,
    from_json_cell,
    record_of,
)
from stoker.data.readers.python_values import Abridged, parse_literal, to_json, untagged
from stoker.i18n import Message

_OPENS_A_LIST = re.compile(r" *[\[{]")
_PYTHON_MESSAGES = re.compile(r" *\[?\{(?:'.*?)?'(?:role|from)': '| *\['\{", re.DOTALL)
_JSON_OBJECTS = re.compile(r'[\s\[]*\{\s*"')
_WHOLE_FLOAT = re.compile(r"-?(0|[1-9]\d*)\.0")
ABRIDGED = Message(
    "NumPy wrote `...` for the middle of a list, so its items are lost. Save the rows as JSON "
    "lines or Parquet"
)

_PARTS_OF_A_TOOL = ("function", "parameters", "properties")


def _is_list_of(value: Any, kinds: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, kinds) for item in value)


def _needs_no_decoding(items: list[Any]) -> bool:
    return decoded_items(items) is items and not is_padded(items)


def _printed_messages(text: str) -> Any:
    value = parse_literal(text) if _PYTHON_MESSAGES.match(text) else None
    value = decoded_items(value) if isinstance(value, list) else value
    return value if are_messages(value) else None


# What each kind of column could have held before a table printed it. Anything else there is text.
_COULD_HOLD: dict[ColumnKind, Callable[[Any], bool]] = {
    "text": lambda value: False,
    "lines": lambda value: _is_list_of(value, str),
    "part": lambda value: _is_list_of(value, str) or _is_list_of(value, int | float),
    # `[1, 2]` is more often one answer, such as an interval, than two.
    "key": lambda value: isinstance(value, dict) or _is_list_of(value, str | dict),
    "anything": lambda value: value is not None,
}


class Normaliser:
    """Normalises the rows of one file. Where a cell alone is ambiguous, its column decides.

    `reread` yields the file's rows again. It is called only when such a cell is met.
    """

    def __init__(
        self, columns: Columns, reread: Callable[[], Generator[RawRow]], is_table: bool
    ) -> None:
        self.columns, self._reread = columns, reread
        self._is_table = is_table  # Every cell is text.
        self._verdicts: dict[tuple[str, str], bool] = {}

    def record(self, row: RawRow) -> Record:
        cells, use = row.cells, row.use
        for name in use.required:
            if not cells[name] and cells[name] in (None, ""):
                use = self.columns.find_filled(cells) or use
                break
        values, is_ready = {}, use.is_verbatim and not (row.has_tags or self._is_table)
        for name, _ in use.holds:
            value = values[name] = cells[name]
            if type(value) is not str or value[:1] in "[{ ":
                is_ready = is_ready and type(value) is list and _needs_no_decoding(value)
        if is_ready:  # Nearly every row is ordinary text, or messages.
            return Record(row.place, values, use)
        try:
            return self._decoded(row, use)
        except Abridged:
            return Record(row.place, problem=ABRIDGED)
        except RecursionError:
            return Record(row.place, problem=Message("the JSON is nested too deeply"))

    def _decoded(self, row: RawRow, use: ColumnUse) -> Record:
        values, has_tags, has_padding = {}, row.has_tags, False
        for name, kind in use.holds:
            value = self._value(name, kind, row.cells[name])
            value = values[name] = decoded_items(value) if isinstance(value, list) else value
            if isinstance(value, list | dict):
                has_tags = has_tags or value is not row.cells[name]  # Parsing may add tags.
                has_padding = has_padding or is_padded(value)
        if has_padding:
            values = without_padding(values)
        plain = {name: untagged(value) for name, value in values.items()} if has_tags else values
        record = record_of(row.place, plain, use, self._is_in_some_row)
        record.tagged = values if has_tags else None
        return record

    def _value(self, name: str, kind: ColumnKind, value: Any) -> Any:
        if type(value) is str:
            return self._from_text(name, kind, value)
        if isinstance(value, float | Decimal):
            if is_whole_float(value) and self._held_integers(name):
                return int(value)
            if isinstance(value, float) and not math.isinf(value):
                return None if math.isnan(value) else Decimal(repr(value))  # as JSON's are read
        return value

    def _from_text(self, name: str, kind: ColumnKind, text: str) -> Any:
        if not text:
            is_gap = self._is_table and kind == "anything" and self._held_lists(name, kind)
            return None if is_gap else text
        if not _OPENS_A_LIST.match(text):
            is_whole = text.endswith(".0") and _WHOLE_FLOAT.fullmatch(text)
            return text[:-2] if is_whole and self._held_integers(name) else text
        if kind == "structure":  # JSON is left for the code that asks for the structure.
            is_json = _JSON_OBJECTS.match(text) or from_json_cell(text) is not text
            value = None if is_json else parse_literal(text)
        elif messages := _printed_messages(text):
            value = messages
        elif self._is_table and kind != "text" and self._held_lists(name, kind):
            value = parse_literal(text)
        else:
            value = None
        return text if value is None else to_json(value)

    def _held_lists(self, name: str, kind: ColumnKind) -> bool:
        """Tells whether every filled cell is a printed list or object. If not, all are text."""

        def is_printed_list(cell: str) -> bool:
            try:
                return bool(_OPENS_A_LIST.match(cell)) and _COULD_HOLD[kind](parse_literal(cell))
            except Abridged:
                return _COULD_HOLD[kind]([0])

        def judge() -> bool:
            are_lists = map(is_printed_list, filter(None, self._column(name)))
            return next(are_lists, False) and all(are_lists)

        return self._cached(name, "lists", judge)

    def _held_integers(self, name: str) -> bool:
        """Tells whether the column has whole numbers and gaps, of which pandas makes floats."""

        def judge() -> bool:
            has_gaps = False
            for cell in self._column(name):
                if cell is None or cell == "" or (isinstance(cell, float) and math.isnan(cell)):
                    has_gaps = True
                elif not (_WHOLE_FLOAT.fullmatch(cell) if self._is_table else is_whole_float(cell)):
                    return False
            return has_gaps

        return self._cached(name, "integers", judge)

    def _is_in_some_row(self, wanted: str, name: str) -> bool:
        """Tells whether any row has the path `wanted`, which is then not a misspelling."""

        def has_it(cell: Any) -> bool:
            try:
                row = {name: self._value(name, "structure", cell)}
            except Abridged:
                return False
            return bool(cell) and not record_of("", row, ColumnUse({wanted: name})).problem

        return self._cached(wanted, "field", lambda: any(map(has_it, self._column(name))))

    def _column(self, name: str) -> Iterator[Any]:
        with contextlib.closing(self._reread()) as rows:
            yield from (row.cells.get(name) for row in rows)

    def _cached(self, name: str, question: str, judge: Callable[[], bool]) -> bool:
        """Answers a question about a column once, since that reads the whole file again."""
        if (name, question) not in self._verdicts:
            with console.muted():  # The first reading prints the reader's notes.
                self._verdicts[name, question] = judge()
        return self._verdicts[name, question]


def are_messages(value: Any) -> bool:
    def is_message(item: Any) -> bool:
        keys = item.keys() if isinstance(item, dict) else set()
        return bool(keys & {"role", "from"} and keys & {"content", "value", "tool_calls"})

    return all(map(is_message, value if isinstance(value, list) else [value]))


def decoded_items(items: list[Any]) -> list[Any]:
    """Parses messages or tools that are JSON strings. Any other list is returned itself."""
    first = items[0] if items else None
    if type(first) is str and first.startswith('{"'):
        decoded = list(map(from_json_cell, items))
        return decoded if are_messages(decoded) or all(map(_is_tool, decoded)) else items
    if _is_tool(first) and (decoded := list(map(_decoded_tool, items))) != items:
        return decoded
    return items


def _is_tool(value: Any) -> bool:
    return type(value) is dict and ("function" in value or "parameters" in value)


def _decoded_tool(value: Any, key: str = "") -> Any:
    decoded = from_json_cell(value)
    if not isinstance(decoded, dict):
        return value
    parts = [name for name in decoded if key == "properties" or name in _PARTS_OF_A_TOOL]
    return decoded | {name: _decoded_tool(decoded[name], name) for name in parts}
