"""What every reader is asked for, and what it gives back."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, Literal, NamedTuple

MAX_RECORD_CHARS = 100_000_000
BLOCK_CHARS = 1 << 20
BOM = "\ufeff"

# What a column is read for. That decides whether text in it may be a printed list.
Holds = Literal[
    "text",  # or messages
    "lines",  # text, or a list of its lines
    "part",  # of a template: text, lines or a list of numbers
    "key",  # the answer that a reward expects, or a list of those that it accepts
    "structure",  # always a list or an object
    "anything",  # a reward function's own
]


class Unreadable(Exception):
    """The rest of the file cannot be read."""


class ColumnUse(NamedTuple):
    """In the file's own spelling."""

    found: Mapping[str, str] = {}  # wanted column -> the file's column that holds it
    others: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    holds: tuple[tuple[str, Holds], ...] = ()  # each column that is read, once
    is_verbatim: bool = False  # Each is wanted whole, and under the file's own name.


@dataclass(slots=True)
class RawRow:
    """A row as its format has it. `normalising` makes a `Record` of it."""

    place: str
    cells: Mapping[str, Any]
    use: ColumnUse
    has_tags: bool = False  # of `python_values`


@dataclass(slots=True)
class Record:
    """The wanted columns of one row, or the reason why the row cannot be read."""

    place: str
    values: Mapping[str, Any] = field(default_factory=dict)
    columns: ColumnUse = field(default_factory=ColumnUse)
    problem: str | None = None
    continues: bool = False  # A text file comes in blocks; the next record is more of this one.
    lines: int = 1  # An unclosed quote takes the following lines with it.
    tagged: Mapping[str, Any] | None = None  # the cells with their dates, sets and so on


Rows = Iterator[RawRow | Record]  # what a reader gives; a `Record` for text, or for a problem


@dataclass
class Columns:
    """The first of the `choices` that a file has is read, with any `optional` columns beside it."""

    choices: Sequence[Sequence[str]]
    remedy: str
    optional: Sequence[str] = ()
    bare: str | None = None  # the name that a text outside any column goes by
    nested: bool = True  # whether `doc.text` and `{"data": [rows]}` are looked into
    everything: bool = False  # Every other column is read too, under its own name.
    holds: Mapping[str, Holds] = field(default_factory=dict)  # for those that are not "text"
    matching: re.Pattern[str] | None = None  # Columns of such names are optional too.
    # A row with empty cells does not turn to these choices.
    last_resorts: Collection[Sequence[str]] = ()
    # The columns' names for a table that has no header, from its first rows, if they show them.
    implied_header: Callable[[Sequence[list[str]]], list[str] | None] | None = None
    reader_version: int = 3  # `read_records` sets it.

    def __post_init__(self) -> None:
        self._find = functools.lru_cache(256)(self._find_anew)  # JSON asks for every row.

    def find(self, names: Iterable[str]) -> ColumnUse | None:
        return self._find(tuple(names))

    def find_filled(self, cells: Mapping[str, Any]) -> ColumnUse | None:
        """In a table of several shapes, a row's empty cells are columns that it does not have."""
        empty = tuple(name for name, cell in cells.items() if cell is None or cell == "")
        return self._find(tuple(cells), empty)

    def candidates(self, names: Sequence[str]) -> list[str]:
        """The columns that some row of a file may be read by."""
        uses = (self._use(each, names) for each in self.choices if self._has(each, names))
        return list(dict.fromkeys(name for use in uses for name in use.found.values()))

    def _find_anew(self, names: tuple[str, ...], empty: tuple[str, ...] = ()) -> ColumnUse | None:
        filled = [name for name in names if name not in empty]
        for required in self.choices:
            if self._has(required, filled) and not (empty and required in self.last_resorts):
                return self._use(required, names, empty)
        return None

    def _has(self, required: Sequence[str], names: Sequence[str]) -> bool:
        return all(self._holder(column, names) is not None for column in required)

    def _use(
        self, required: Sequence[str], names: Sequence[str], empty: Sequence[str] = ()
    ) -> ColumnUse:
        names = [name for name in names if name not in empty or self.everything]
        holders = {column: self._holder(column, names) for column in (*required, *self.optional)}
        found = {column: name for column, name in holders.items() if name is not None}
        holds: dict[str, Holds] = {}
        for column, name in found.items():
            is_whole = _alike(column, name)
            holds.setdefault(name, self.holds.get(column, "text") if is_whole else "structure")
        for name in filter(str.strip, names):
            if self.everything or (self.matching and self.matching.fullmatch(name.strip())):
                found[name] = name
                holds.setdefault(name, "anything")
        others = tuple(name for name in names if name.strip() and name not in holds)
        is_verbatim = all(column == name for column, name in found.items())
        needed = tuple(found[column] for column in required)
        return ColumnUse(found, others, needed, tuple(holds.items()), is_verbatim)

    def _holder(self, wanted: str, names: Sequence[str]) -> str | None:
        name = _spelling(wanted, names)
        return _spelling(_path(wanted)[0], names) if name is None and self.nested else name

    def missing(self, names: Iterable[str]) -> str:
        names = list(names)
        absent = next(column for column in self.choices[0] if self._holder(column, names) is None)
        what = f"there is no column {absent!r}"
        if len(self.choices) > 1:
            what = "it is not clear which columns to read"
        return f"{what}. The columns are {_listed(names)}; {self.remedy}"


def record_of(
    place: str,
    row: Mapping[str, Any],
    use: ColumnUse,
    may_be_absent: Callable[[str, str], bool] | None = None,
) -> Record:
    """`may_be_absent` is asked about a path that leads nowhere, and the column that it is in."""
    values = {}
    for wanted, name in use.found.items():
        values[wanted] = row[name]
        if wanted != name and not _alike(wanted, name):
            try:
                values[wanted] = functools.reduce(_inside, _path(wanted)[1:], row[name])
            except LookupError as error:
                if not (may_be_absent and may_be_absent(wanted, name)):
                    return Record(place, problem=f"there is no {wanted!r}: {error.args[0]}")
                values[wanted] = None
    return Record(place, values, use)


def from_json_cell(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
    return value


def _path(column: str) -> list[str]:
    """`answers.text[0]` as its three steps."""
    return re.findall(r"[^.\[\]]+", column) or [column]


def _inside(value: Any, step: str) -> Any:
    value = from_json_cell(value)
    if value is None:
        return None
    if isinstance(value, dict):
        if (key := _spelling(step, list(value))) is None:
            raise LookupError(f"the fields there are {_listed(list(value))}")
        return value[key]
    if not isinstance(value, list):
        raise LookupError(f"{step!r} is looked for in a {type(value).__name__}")
    if not step.removeprefix("-").isdecimal():
        return [_inside(item, step) for item in value]
    return value[int(step)] if -len(value) <= int(step) < len(value) else None


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:30]) or "none"


def _alike(one: str, other: str) -> bool:
    return one.strip().casefold() == other.strip().casefold()


def _spelling(wanted: str, names: Sequence[str]) -> str | None:
    if wanted in names:
        return wanted
    alike = [name for name in names if _alike(name, wanted)]
    if len(alike) > 1:
        raise Unreadable(f"columns {alike} could each be {wanted!r}. Spell one exactly.")
    return alike[0] if alike else None


def too_long(line: int) -> Unreadable:
    return Unreadable(
        f"line {line}: the record is over the limit of {MAX_RECORD_CHARS:,} characters. "
        "If it holds many rows, save them as JSON lines."
    )


def bounded_lines(file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(functools.partial(file.readline, MAX_RECORD_CHARS), ""), 1):
        if len(line) >= MAX_RECORD_CHARS:
            raise too_long(number)
        yield line.removeprefix(BOM) if number == 1 else line
