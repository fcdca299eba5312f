"""Reading rows under a header: CSV, TSV and Excel's .xlsx."""

import contextlib
import csv
import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from typing import IO, Any, NamedTuple, cast

from stoker import console
from stoker.data.readers.base import (
    MAX_RECORD_CHARS,
    Columns,
    ColumnUse,
    RawRow,
    Record,
    Rows,
    Unreadable,
    bounded_lines,
    place_message,
)
from stoker.i18n import Message, tr

HEADER_SEARCH_LINES = 30

MAX_UNPACKED_BYTES = 2_000_000_000


class CsvRow(NamedTuple):
    line: int  # where the row starts, counted from 0
    lines: list[str]
    cells: list[str]
    error: str | None = None  # A quote is not closed, or not doubled.


def split_line(line: str, delimiter: str, skip_spaces: bool = False) -> list[str]:
    """Splits one line into cells, and forgives stray quotes."""
    with _long_cells():
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=skip_spaces), [])


def csv_rows(lines: Iterable[str], delimiter: str, skip_spaces: bool = False) -> Iterator[CsvRow]:
    """Yields each row with the lines that it took, since a quoted cell may span several."""
    row_lines: list[str] = []

    def recorded_lines() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    reader = csv.reader(
        recorded_lines(), delimiter=delimiter, skipinitialspace=skip_spaces, strict=True
    )
    while True:
        first = reader.line_num
        cells, problem = list[str](), None
        try:
            with _long_cells():
                cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problem = str(error)
        yield CsvRow(first, row_lines.copy(), cells, problem)
        row_lines.clear()


@contextlib.contextmanager
def _long_cells() -> Iterator[None]:
    """csv's field size limit is global to the process, so it is restored afterwards."""
    before = csv.field_size_limit(MAX_RECORD_CHARS)
    try:
        yield
    finally:
        csv.field_size_limit(before)


class Header:
    def __init__(self, names: list[str], columns: Columns) -> None:
        self.names, self._folded_names = names, _folded(names)
        self.use = columns.find(names) or ColumnUse()
        for name in self.use.name_in_file.values():
            if names.count(name) > 1:
                raise Unreadable(Message("two columns are named {name!r}. Rename one.", name=name))

    def record(self, place: str, cells: list[str]) -> RawRow | Record | None:
        """Returns None for an empty row, and for the repeated header of concatenated files."""
        if not any(cell.strip() for cell in cells):
            return None
        if len(cells) == len(self.names) > 1:
            folded = _folded(cells)
            if folded == self._folded_names:
                return None
            if sorted(folded) == sorted(self._folded_names):
                at = place_message(place)
                raise Unreadable(
                    Message("{place}: the header comes again, in another order.", place=at)
                )
        if any(name.strip() for name in self.names[len(cells) :]):
            cause = Message(
                "a text that holds a line break needs quotes, and an empty cell its delimiter"
            )
        elif any(cell.strip() for cell in cells[len(self.names) :]):
            cause = Message("a text that holds the delimiter needs quotes")
        else:
            return RawRow(place, dict(zip(self.names, cells, strict=False)), self.use)
        problem = Message(
            "{cells} cell(s) under {columns} column(s); {cause}",
            cells=len(cells),
            columns=len(self.names),
            cause=cause,
        )
        return Record(place, problem=problem)


def _folded(cells: list[str]) -> list[str]:
    return [cell.strip(" \ufeff").casefold() for cell in cells]


def is_header(cells: list[str], above: Iterable[list[str]], columns: Columns) -> bool:
    """A header names the wanted columns, and has only titles (fewer filled cells) above it."""
    if columns.find(cells) is None:
        return False
    *widths, width = (sum(bool(cell.strip()) for cell in row) for row in [*above, cells])
    return all(other < max(width, 2) for other in widths)


def read_delimited(file: IO[str], columns: Columns) -> Rows:
    cast(io.TextIOWrapper, file).reconfigure(newline="")  # A CR inside a cell may be text.
    yield from delimited_rows(file, columns)


def delimited_rows(file: IO[str], columns: Columns) -> Rows:
    lines = bounded_lines(file)
    blank_lines, first = next(((n, line) for n, line in enumerate(lines) if line.strip()), (0, ""))
    if not first:
        return
    # In a file whose lines end in LF, a CR inside a cell is part of its text.
    if first.endswith(("\r\n", "\r")):
        first, lines = _with_lf(first), map(_with_lf, lines)
    top = [first, *itertools.islice(lines, HEADER_SEARCH_LINES - 1)]
    header_end, delimiter, names = _find_header(top, columns)
    skipped = blank_lines + header_end
    header = Header(names, columns)
    # Leading spaces are text, unless the header shows that they belong to the delimiter.
    skip_spaces = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
    body = itertools.chain(top[header_end:], lines)
    for number, row in enumerate(csv_rows(body, delimiter, skip_spaces), skipped + 1):
        line = skipped + row.line + 1
        # After a quoted line break, a spreadsheet and an editor number the same row differently.
        place = f"line {line}" if number == line else f"line {line} (row {number})"
        if row.error:
            problem = Message("a quote is not closed or not doubled ({reason})", reason=row.error)
            yield Record(place, problem=problem, lines=len(row.lines))
        elif record := header.record(place, row.cells):
            yield record


def _without_empty_end(cells: list[str]) -> list[str]:
    return list(itertools.dropwhile(lambda cell: not cell.strip(), reversed(cells)))[::-1]


def _with_lf(line: str) -> str:
    return line.replace("\r\n", "\n").replace("\r", "\n")


def _find_header(top: list[str], columns: Columns) -> tuple[int, str, list[str]]:
    """Returns the header's line number, its delimiter and its cells."""
    widest: list[str] = []
    for number, line in enumerate(top, 1):
        # \x1f splits nothing. It is tried first, so that a file of one column keeps its commas.
        for delimiter in "\x1f,\t;|":
            cells = split_line(line, delimiter)
            above = (split_line(earlier, delimiter) for earlier in top[: number - 1])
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
    raise columns.missing_error(widest)


@contextlib.contextmanager
def open_sheets(source: IO[bytes], max_bytes: int) -> Iterator[list[Any]]:
    """Yields the worksheets, and turns any damage that is met inside into `Unreadable`."""
    import openpyxl

    try:
        if sum(part.file_size for part in zipfile.ZipFile(source).infolist()) > max_bytes:
            raise Unreadable(
                Message("it unpacks to over {size}. Save it as CSV.", size=console.size(max_bytes))
            )
        with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
            sheets = openpyxl.load_workbook(source, read_only=True, data_only=True).worksheets
        for sheet in sheets:
            sheet.reset_dimensions()  # Some writers state a size that is too small.
        yield sheets
    except Unreadable:
        raise
    except Exception as error:  # Zip, XML and openpyxl's own errors share no base class.
        reason = str(error).partition("\n")[0] or type(error).__name__
        message = Message("not a readable .xlsx workbook ({reason})", reason=reason)
        raise Unreadable(message) from None


def read_workbook(file: IO[str], columns: Columns) -> Rows:
    """Reads every sheet that has the wanted columns."""
    source = file.buffer  # type: ignore[attr-defined]
    with open_sheets(source, MAX_UNPACKED_BYTES) as sheets:
        yield from _records(sheets, columns, getattr(source, "name", ""))


def _records(sheets: list[Any], columns: Columns, file_name: str) -> Rows:
    has_header, widest, skipped_sheets = False, list[str](), []
    for sheet in sheets:
        rows = enumerate(([_cell_text(cell) for cell in row] for row in sheet.iter_rows()), 1)
        above: list[list[str]] = []
        for _, cells in itertools.islice(rows, HEADER_SEARCH_LINES):
            if is_header(cells, above, columns):
                has_header, header = True, Header(cells, columns)
                break
            above.append(cells)
            if len(widest) < 2:
                widest = max(widest, [cell for cell in cells if cell.strip()], key=len)
        else:
            if any(map(any, above)):
                skipped_sheets.append(sheet.title)
            continue
        sheet_suffix = f" of sheet {sheet.title}" if len(sheets) > 1 else ""
        for number, cells in rows:
            cells = (cells + [""] * len(header.names))[: len(header.names)]
            if record := header.record(f"row {number}{sheet_suffix}", cells):
                yield record
    if not has_header and widest:
        raise columns.missing_error(widest)
    if skipped_sheets:
        titles = ", ".join(skipped_sheets)
        console.note(
            tr(
                "{file_name}: skipped the sheets that have other columns: {titles}.",
                file_name=file_name,
                titles=titles,
            )
        )


def _cell_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, str):
        unescaped = re.sub(r"_x(00[01][0-9A-F])_", lambda code: chr(int(code[1], 16)), value)
        return unescaped.replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        digits = value if isinstance(value, int) else f"{value:.15g}"  # Excel keeps 15 digits.
        return _format_number(Decimal(digits), cell.number_format)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)


def _format_number(value: Decimal, number_format: str) -> str:
    """Applies an Excel format such as `#,##0.00` or `0%`. Other formats give the plain number."""
    without_spacing = re.sub(r"_.", "", number_format.split(";")[0])
    if not (form := re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", without_spacing)):
        return format(value, "f")
    grouped, whole, decimals, percent = form.groups("")
    width = len(whole) + bool(decimals) + len(decimals)
    with localcontext(rounding=ROUND_HALF_UP):
        return format(value, f"0{width}{',' if grouped else ''}.{len(decimals)}{percent or 'f'}")
