"""Layouts: what `data.layouts` says of one data set's columns, messages and rows.

A layout gives rows the column names that the rest of the package knows. So data sets whose columns
differ can train together.
"""

import contextlib
import json
import re
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from stoker.config.parsing import parse_value
from stoker.config.settings import DataSettings
from stoker.data.column_template import BadRow, ColumnTemplate
from stoker.data.readers import Columns, Record, is_plain_text, read_records
from stoker.data.readers.base import ColumnUse, from_json_cell
from stoker.errors import StokerError
from stoker.i18n import Message, message_of

OPTIONAL_COLUMNS = ("system", "history", "tools")
_ROWS = re.compile(r"(-?\d+%?)?:(-?\d+%?)?")


@dataclass
class Layout:
    # Our column -> the file's columns or templates. The first whose cells are filled is used.
    columns: Mapping[str, list[str]] = field(default_factory=dict)
    fields: Mapping[str, str] = field(default_factory=dict)  # a message's field: ours -> the file's
    roles: Mapping[str, str] = field(default_factory=dict)  # the file's -> ours, or "drop"
    system: str = ""  # the system prompt of rows that have none
    lines: bool = False  # Each line of a text file is a row.
    rows: str = ":"  # a slice, in rows or in percent
    samples: int | None = None  # a number of rows to draw at random

    @classmethod
    def parse(cls, text: str) -> "Layout":
        try:
            given = cls(**json.loads(text))
            if not _ROWS.fullmatch(given.rows):
                raise ValueError(given.rows)
            return cls(
                {name: _texts(specs) for name, specs in given.columns.items()},
                {ours: _texts(theirs)[0] for ours, theirs in given.fields.items()},
                {theirs.lower(): _texts(ours)[0] for theirs, ours in given.roles.items()},
                _texts(given.system)[0],
                parse_value(given.lines, bool, {}),
                given.rows,
                None if given.samples is None else parse_value(given.samples, int, {"above": 0}),
            )
        except (ValueError, TypeError, AttributeError):
            raise StokerError(
                "{text} is not a layout. Give a JSON object with any of {keys}, such as {example}.",
                text=text,
                keys=", ".join(cls.__dataclass_fields__),
                example='{"columns": {"prompt": "q", "completion": "a"}, "rows": ":10%"}',
            ) from None

    def kept_range(self, total: int) -> range:
        """Applies `rows` to a data set of this many rows, rounding as `datasets` does."""

        def index(bound: str) -> int | None:
            if bound.endswith("%"):
                return round(int(bound[:-1]) * total / 100)
            return int(bound) if bound else None

        return range(total)[slice(*map(index, self.rows.split(":")))]

    def records(
        self,
        file: Path,
        wanted: Columns,
        data: DataSettings,
        on_position: Callable[[int], None] = lambda position: None,
    ) -> Generator[Record]:
        """Works like `read_records`, on the rows as this layout names them."""
        is_text = is_plain_text(file, data)
        renames = bool(self.columns) and not is_text
        columns = self._file_columns(wanted) if renames else wanted
        with contextlib.closing(read_records(file, columns, data, on_position)) as records:
            for record in _lines_of(records) if is_text and self.lines else records:
                if not (record.problem or is_text) and (renames or self._edits_messages):
                    try:
                        record = self._renamed(record, wanted)
                    except BadRow as error:
                        record = Record(record.place, problem=message_of(error))
                yield record

    @property
    def _edits_messages(self) -> bool:
        return bool(self.fields or self.roles or self.system)

    @cached_property
    def _templates(self) -> dict[str, list[ColumnTemplate]]:
        return {name: list(map(ColumnTemplate, specs)) for name, specs in self.columns.items()}

    def _file_columns(self, wanted: Columns) -> Columns:
        required, optional, holds = [], [], {}
        for name, templates in self._templates.items():
            required += [] if name in OPTIONAL_COLUMNS else templates[-1].columns
            for template in templates:
                optional += template.columns
                if template.is_one_column and name in wanted.holds:
                    holds[template.columns[0]] = wanted.holds[name]
        remedy = Message("correct the data set's description, or data.layouts")
        bare = required[0] if wanted.bare and len(required) == 1 else None
        return Columns([required], remedy, optional, bare, holds=holds)

    def _renamed(self, record: Record, wanted: Columns) -> Record:
        values, origins = dict(record.values), dict(record.columns.name_in_file)
        if self.columns:
            values, origins = {}, {}
            for name, templates in self._templates.items():
                if template := _first_filled(templates, record.values, name in OPTIONAL_COLUMNS):
                    values[name] = template.value(record.values)
                    origins[name] = " + ".join(template.columns)
        if self.system and not values.get("system"):
            values["system"] = self.system
            origins["system"] = "data.layouts"
        if self.fields or self.roles:
            values = {name: self._with_our_messages(value) for name, value in values.items()}
        if not self.columns:
            return replace(
                record, values=values, columns=record.columns._replace(name_in_file=origins)
            )
        if (use := wanted.find(values)) is None:
            raise BadRow(wanted.missing(values))
        used = {column: origins[name] for column, name in use.name_in_file.items()}
        others = (*record.columns.others, *(origins[name] for name in use.others))
        values = {column: values[name] for column, name in use.name_in_file.items()}
        return Record(record.place, values, ColumnUse(used, others))

    def _with_our_messages(self, value: Any) -> Any:
        """Renames the fields and roles of a cell's messages. Other cells pass through."""
        parsed = from_json_cell(value)
        messages = parsed if isinstance(parsed, list) else [parsed]
        ours = {theirs: name for name, theirs in self.fields.items()}
        role_fields = {"role", "from", self.fields.get("role")}
        if not messages or not all(isinstance(m, dict) and role_fields & set(m) for m in messages):
            return value
        renamed = [{ours.get(name, name): cell for name, cell in m.items()} for m in messages]
        for message in renamed:
            role = str(message.pop("role", None) or message.pop("from", "")).strip().lower()
            message["role"] = self.roles.get(role, role)
        return [message for message in renamed if message["role"] != "drop"]


def _texts(value: Any) -> list[str]:
    texts = value if isinstance(value, list) else [value]
    if not (texts and all(isinstance(text, str) for text in texts)):
        raise TypeError(value)
    return texts


def _first_filled(
    templates: list[ColumnTemplate], values: Mapping[str, Any], is_optional: bool
) -> ColumnTemplate | None:
    for template in templates:
        if all(values.get(column) not in (None, "") for column in template.columns):
            return template
    return None if is_optional else templates[-1]


def _lines_of(blocks: Iterator[Record]) -> Iterator[Record]:
    number, rest = 0, ""
    for block in blocks:
        ((column, text),) = block.values.items()
        *lines, rest = (rest + text).split("\n")
        if rest and not block.continues:
            lines.append(rest)
        for line in lines:
            number += 1
            yield Record(f"line {number}", {column: line})
