"""Excel's .xlsx. Each cell is read as the text that its sheet shows."""

import contextlib
import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from typing import IO, Any

from stoker import console
from stoker.console import tr
from stoker.data.readers.base import Columns, Rows, Unreadable
from stoker.data.readers.tables import HEADER_SEARCH_LINES, Header, is_header

MAX_UNPACKED_BYTES = 2_000_000_000


@contextlib.contextmanager
def open_sheets(source: IO[bytes], most_bytes: int) -> Iterator[list[Any]]:
    """For training data and for the doctor's logs. Any damage met inside is `Unreadable`."""
    import openpyxl

    try:
        if sum(part.file_size for part in zipfile.ZipFile(source).infolist()) > most_bytes:
            raise Unreadable(f"it unpacks to over {console.size(most_bytes)}. Save it as CSV.")
        with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
            sheets = openpyxl.load_workbook(source, read_only=True, data_only=True).worksheets
        for sheet in sheets:
            sheet.reset_dimensions()  # Some writers state a size that is too small.
        yield sheets
    except Unreadable:
        raise
    except Exception as error:  # Zip, XML and openpyxl's own errors share no base class.
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise Unreadable(f"not a readable .xlsx workbook ({reason})") from None


def read_workbook(file: IO[str], columns: Columns) -> Rows:
    """Every sheet that has the columns."""
    source = file.buffer  # type: ignore[attr-defined]
    with open_sheets(source, MAX_UNPACKED_BYTES) as sheets:
        yield from _records(sheets, columns, getattr(source, "name", ""))


def _records(sheets: list[Any], columns: Columns, file_name: str) -> Rows:
    found, widest, passed_over = False, list[str](), []
    for sheet in sheets:
        rows = enumerate(([_shown(cell) for cell in row] for row in sheet.iter_rows()), 1)
        above: list[list[str]] = []
        for _, cells in itertools.islice(rows, HEADER_SEARCH_LINES):
            if is_header(cells, above, columns):
                found, header = True, Header(cells, columns)
                break
            above.append(cells)
            if len(widest) < 2:
                widest = max(widest, [cell for cell in cells if cell.strip()], key=len)
        else:
            if any(map(any, above)):
                passed_over.append(sheet.title)
            continue
        of_sheet = f" of sheet {sheet.title}" if len(sheets) > 1 else ""
        for number, cells in rows:
            cells = (cells + [""] * len(header.names))[: len(header.names)]
            if record := header.record(f"row {number}{of_sheet}", cells):
                yield record
    if not found and widest:
        raise Unreadable(columns.missing(widest) + ".")
    if passed_over:
        titles = ", ".join(passed_over)
        console.note(
            tr(
                f"{file_name}: passed over sheets of other columns: {titles}.",
                f"{file_name}：跳过了列名不符的工作表：{titles}。",
            )
        )


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, str):
        unescaped = re.sub(r"_x(00[01][0-9A-F])_", lambda code: chr(int(code[1], 16)), value)
        return unescaped.replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(
            Decimal(value if isinstance(value, int) else f"{value:.15g}"), cell.number_format
        )
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)


def _number(value: Decimal, number_format: str) -> str:
    """Digits, grouping and percent signs. Any other format gives the plain number."""
    without_spacing = re.sub(r"_.", "", number_format.split(";")[0])
    if not (form := re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", without_spacing)):
        return format(value, "f")
    grouped, whole, decimals, percent = form.groups("")
    width = len(whole) + bool(decimals) + len(decimals)
    with localcontext(rounding=ROUND_HALF_UP):
        return format(value, f"0{width}{',' if grouped else ''}.{len(decimals)}{percent or 'f'}")
