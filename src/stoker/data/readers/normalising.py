"""The one step that gives a row the same meaning, whatever held it.

Readers hand over cells as their format has them. From here on nothing knows the container.
"""

import contextlib
import math
import re
from collections.abc import Callable, Generator, Iterator
from decimal import Decimal
from typing import Any

from stoker import console
from stoker.data.readers.base import (
    Columns,
    ColumnUse,
    Holds,
    RawRow,
    Record,
    from_json_cell,
    record_of,
)
from stoker.data.readers.json_texts import are_messages, decoded_items
from stoker.data.readers.literals import Abridged, parse_literal
from stoker.data.readers.padding import is_padded, is_whole_float, without_padding
from stoker.data.readers.python_values import to_json, untagged

_OPENS_A_LIST = re.compile(r" *[\[{]")
_PYTHON_MESSAGES = re.compile(r" *\[?\{(?:'.*?)?'(?:role|from)': '| *\['\{", re.DOTALL)
_JSON_OBJECTS = re.compile(r'[\s\[]*\{\s*"')
_WHOLE_FLOAT = re.compile(r"-?(0|[1-9]\d*)\.0")
ABRIDGED = (
    "NumPy wrote `...` for the middle of a list, so its items are lost. Save the rows as JSON "
    "lines or Parquet"
)


def _is_list_of(value: Any, kinds: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, kinds) for item in value)


def _is_as_written(items: list[Any]) -> bool:
    return decoded_items(items) is items and not is_padded(items)


def _printed_messages(text: str) -> Any:
    value = parse_literal(text) if _PYTHON_MESSAGES.match(text) else None
    value = decoded_items(value) if isinstance(value, list) else value
    return value if are_messages(value) else None


# What each kind of column could have held before a table printed it. Anything else there is text.
_COULD_HOLD: dict[Holds, Callable[[Any], bool]] = {
    "text": lambda value: False,
    "lines": lambda value: _is_list_of(value, str),
    "part": lambda value: _is_list_of(value, str) or _is_list_of(value, int | float),
    # `[1, 2]` is more often one answer, such as an interval, than two.
    "key": lambda value: isinstance(value, dict) or _is_list_of(value, str | dict),
    "anything": lambda value: value is not None,
}


class Normaliser:
    """For one file. Where a cell alone is ambiguous, its whole column decides.

    `reread` gives the file's rows again. It is called only when such a cell is met.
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
                is_ready = is_ready and type(value) is list and _is_as_written(value)
        if is_ready:  # Nearly every row is ordinary text, or messages.
            return Record(row.place, values, use)
        try:
            return self._decoded(row, use)
        except Abridged:
            return Record(row.place, problem=ABRIDGED)
        except RecursionError:
            return Record(row.place, problem="the JSON is nested too deeply")

    def _decoded(self, row: RawRow, use: ColumnUse) -> Record:
        values, has_tags, has_padding = {}, row.has_tags, False
        for name, holds in use.holds:
            value = self._value(name, holds, row.cells[name])
            value = values[name] = decoded_items(value) if isinstance(value, list) else value
            if isinstance(value, list | dict):
                has_tags = has_tags or value is not row.cells[name]  # A printed date is one.
                has_padding = has_padding or is_padded(value)
        if has_padding:
            values = without_padding(values)
        plain = {name: untagged(value) for name, value in values.items()} if has_tags else values
        record = record_of(row.place, plain, use, self._is_in_some_row)
        record.tagged = values if has_tags else None
        return record

    def _value(self, name: str, holds: Holds, value: Any) -> Any:
        if type(value) is str:
            return self._from_text(name, holds, value)
        if isinstance(value, float | Decimal):
            if is_whole_float(value) and self._held_integers(name):
                return int(value)
            if isinstance(value, float) and not math.isinf(value):
                return None if math.isnan(value) else Decimal(repr(value))  # as JSON's are read
        return value

    def _from_text(self, name: str, holds: Holds, text: str) -> Any:
        if not text:
            is_gap = self._is_table and holds == "anything" and self._held_lists(name, holds)
            return None if is_gap else text
        if not _OPENS_A_LIST.match(text):
            is_whole = text.endswith(".0") and _WHOLE_FLOAT.fullmatch(text)
            return text[:-2] if is_whole and self._held_integers(name) else text
        if holds == "structure":  # JSON is left for the code that asks for the structure.
            is_json = _JSON_OBJECTS.match(text) or from_json_cell(text) is not text
            value = None if is_json else parse_literal(text)
        elif messages := _printed_messages(text):
            value = messages
        elif self._is_table and holds != "text" and self._held_lists(name, holds):
            value = parse_literal(text)
        else:
            value = None
        return text if value is None else to_json(value)

    def _held_lists(self, name: str, holds: Holds) -> bool:
        """Whether every filled cell prints a list or an object. One among texts is a text."""

        def prints_one(cell: str) -> bool:
            try:
                return bool(_OPENS_A_LIST.match(cell)) and _COULD_HOLD[holds](parse_literal(cell))
            except Abridged:
                return _COULD_HOLD[holds]([0])

        def judge() -> bool:
            verdicts = map(prints_one, filter(None, self._column(name)))
            return next(verdicts, False) and all(verdicts)

        return self._verdict(name, "lists", judge)

    def _held_integers(self, name: str) -> bool:
        """Whether the column has whole numbers and gaps, of which pandas makes floats."""

        def judge() -> bool:
            has_gaps = False
            for cell in self._column(name):
                if cell is None or cell == "" or (isinstance(cell, float) and math.isnan(cell)):
                    has_gaps = True
                elif not (_WHOLE_FLOAT.fullmatch(cell) if self._is_table else is_whole_float(cell)):
                    return False
            return has_gaps

        return self._verdict(name, "integers", judge)

    def _is_in_some_row(self, wanted: str, name: str) -> bool:
        """A field that other rows have is absent from this one, and not misspelled."""

        def has_it(cell: Any) -> bool:
            try:
                row = {name: self._value(name, "structure", cell)}
            except Abridged:
                return False
            return bool(cell) and not record_of("", row, ColumnUse({wanted: name})).problem

        return self._verdict(wanted, "field", lambda: any(map(has_it, self._column(name))))

    def _column(self, name: str) -> Iterator[Any]:
        with contextlib.closing(self._reread()) as rows:
            yield from (row.cells.get(name) for row in rows)

    def _verdict(self, name: str, question: str, judge: Callable[[], bool]) -> bool:
        if (name, question) not in self._verdicts:
            with console.muted():  # The first pass prints the reader's notes.
                self._verdicts[name, question] = judge()
        return self._verdicts[name, question]
