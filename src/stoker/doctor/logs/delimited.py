"""CSV and its kin, with commas, tabs, semicolons, bars or spaces."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence

from stoker.doctor.logs import header, table
from stoker.doctor.logs.collector import Collector
from stoker.doctor.logs.header import Cells
from stoker.doctor.logs.limits import LONGEST_LINE
from stoker.doctor.logs.omissions import DAMAGED_LINES, Omissions
from stoker.doctor.logs.text import LogText

DELIMITERS = ",\t;| "  # Any sentence passes for names between spaces, so guesses omit the last.


def read(log: LogText, into: Collector) -> None:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE + 1))
    top = log.top()
    if re.match(r'\s*+[\[{]\s*+["{]', "".join(top)):
        return  # JSON has commas too.
    # The first row may reach beyond the top, so at last a header will do by itself.
    attempts = [(each, True) for each in DELIMITERS] + [(each, False) for each in DELIMITERS[:-1]]
    for delimiter, needs_numbers in attempts:
        if found := header.find(_rows(top, delimiter, Omissions()), needs_numbers):
            into.columns = found.texts
            rows = _rows(list(log.lines()), delimiter, into.omissions)
            table.read(header.named(rows, found, into.omissions), into)
            return
    guesses = (header.likeliest_names(_rows(top, each, Omissions())) for each in DELIMITERS[:-1])
    into.columns = max(guesses, key=len)


def _rows(lines: Sequence[str], delimiter: str, omissions: Omissions) -> Iterator[Cells]:
    """A quote that never closes costs its own line, and not the rest of the file."""
    at, reached = 0, 0

    def parsed(some: Iterable[str], strict: bool) -> list[str]:
        return next(csv.reader(some, delimiter=delimiter, skipinitialspace=True, strict=strict))

    def onward(start: int) -> Iterator[str]:
        nonlocal reached
        for reached in range(start, len(lines)):
            yield lines[reached].rstrip(" \n") + "\n"

    before: list[str] = []
    while at < len(lines):
        first = at
        cells: list[str] | None = parsed([lines[at].strip(" \n") + "\n"], strict=False)
        if cells and cells[-1].endswith("\n"):  # A quote is open.
            try:
                # Lines that a failed try has been through are not tried again.
                cells = parsed(onward(at), strict=True) if at >= reached else None
            except csv.Error:
                cells = None
            at = at if cells is None else reached
        row = Cells(first + 1, [cell.strip() for cell in cells or ()])
        if cells is None or (not lines[at].endswith("\n") and _looks_cut(row, before)):
            omissions.add(DAMAGED_LINES, line=row.line)
        elif not row.is_empty:
            before = row.texts
            yield row
        at += 1


def _looks_cut(row: Cells, before: list[str]) -> bool:
    """Whether the writer stands in the middle of this last row."""
    if row.is_empty:
        return False
    if len(row.texts) != len(before):
        return len(row.texts) < len(before)
    return len(row.texts[-1]) < min(len(before[-1]) - 1, 3) and before[-1][:1].isdigit()
