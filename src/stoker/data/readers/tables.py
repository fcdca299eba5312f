"""Files of rows under a header."""

import io
import itertools
from collections.abc import Iterable
from typing import IO, cast

from stoker.data.readers.base import (
    Columns,
    ColumnUse,
    RawRow,
    Record,
    Rows,
    Unreadable,
    bounded_lines,
)
from stoker.data.readers.csv_rows import csv_rows, split_line

HEADER_SEARCH_LINES = 30


class Header:
    def __init__(self, names: list[str], columns: Columns) -> None:
        self.names = names
        self.use = columns.find(names) or ColumnUse()
        for name in self.use.found.values():
            if names.count(name) > 1:
                raise Unreadable(f"two columns are named {name!r}. Rename one.")

    def record(self, place: str, cells: list[str]) -> RawRow | Record | None:
        """None for an empty row, and for the header that each of several joined files brings."""
        if not any(cell.strip() for cell in cells):
            return None
        if len(cells) == len(self.names) > 1:
            spelled, names = (
                [c.strip(" \ufeff").casefold() for c in r] for r in (cells, self.names)
            )
            if spelled == names:
                return None
            if sorted(spelled) == sorted(names):
                raise Unreadable(f"{place}: the header comes again, in another order.")
        counts = f"{len(cells)} cell(s) under {len(self.names)} column(s)"
        if any(name.strip() for name in self.names[len(cells) :]):
            cause = "a text that holds a line break needs quotes, and an empty cell its delimiter"
            return Record(place, problem=f"{counts}; {cause}")
        if any(cell.strip() for cell in cells[len(self.names) :]):
            return Record(place, problem=f"{counts}; a text that holds the delimiter needs quotes")
        return RawRow(place, dict(zip(self.names, cells, strict=False)), self.use)


def is_header(cells: list[str], above: Iterable[list[str]], columns: Columns) -> bool:
    """Only a title, with fewer cells, may precede a header. Otherwise this is a row of data."""
    if columns.find(cells) is None:
        return False
    *widths, width = (sum(bool(cell.strip()) for cell in row) for row in [*above, cells])
    return all(other < max(width, 2) for other in widths)


def read_delimited(file: IO[str], columns: Columns) -> Rows:
    if columns.reader_version >= 3:
        cast(io.TextIOWrapper, file).reconfigure(newline="")
    lines = bounded_lines(file)
    blank, first = next(((n, line) for n, line in enumerate(lines) if line.strip()), (0, ""))
    if not first:
        return
    # In a file whose lines end in LF, a CR inside a cell is part of its text.
    if first.endswith(("\r\n", "\r")):
        first, lines = _with_lf(first), map(_with_lf, lines)
    top = [first, *itertools.islice(lines, HEADER_SEARCH_LINES - 1)]
    through_header, delimiter, names = _find_header(top, columns)
    skipped = blank + through_header
    header = Header(names, columns)
    # Leading spaces are text, unless the header shows that they belong to the delimiter.
    spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
    body = itertools.chain(top[through_header:], lines)
    for number, row in enumerate(csv_rows(body, delimiter, spaced), skipped + 1):
        line = skipped + row.line + 1
        # After a quoted line break, a spreadsheet and an editor number the same row differently.
        place = f"line {line}" if number == line else f"line {line} (row {number})"
        if row.error:
            problem = f"a quote is not closed or not doubled ({row.error})"
            yield Record(place, problem=problem, lines=len(row.lines))
        elif record := header.record(place, row.cells):
            yield record


def _without_empty_end(cells: list[str]) -> list[str]:
    return list(itertools.dropwhile(lambda cell: not cell.strip(), reversed(cells)))[::-1]


def _with_lf(line: str) -> str:
    return line.replace("\r\n", "\n").replace("\r", "\n")


def _find_header(top: list[str], columns: Columns) -> tuple[int, str, list[str]]:
    """The first line that names the columns: its number, its delimiter and its cells."""
    widest: list[str] = []
    for number, line in enumerate(top, 1):
        # The unit separator wins ties, so that a file of one column keeps its commas.
        for delimiter in "\x1f,\t;|":
            cells = split_line(line, delimiter)
            above = (split_line(each, delimiter) for each in top[: number - 1])
            if is_header(cells, above, columns):
                return number, delimiter, cells
            if len(widest) < 2 and not line.lower().startswith("sep="):
                widest = max(widest, [cell for cell in cells if cell.strip()], key=len)
    for delimiter in ",\t;":
        # Titles and blank lines have one filled cell at most.
        rows = [row for row in csv_rows(top, delimiter) if sum(map(bool, row.cells)) > 1]
        cells_of_rows = [_without_empty_end(row.cells) for row in rows]
        if rows and columns.implied_header and (names := columns.implied_header(cells_of_rows)):
            return rows[0].line, delimiter, names
    raise Unreadable(columns.missing(widest) + ".")
