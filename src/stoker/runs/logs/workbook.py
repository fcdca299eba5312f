"""Reading a log that is one of Excel's .xlsx files."""

import contextlib
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker.data.readers import require_library
from stoker.data.readers.base import Unreadable
from stoker.data.readers.tables import open_sheets
from stoker.errors import StokerError
from stoker.i18n import Message
from stoker.runs.logs.curves import Collector
from stoker.runs.logs.tables import Cells, find_header, guess_column_names, named_rows, read_table
from stoker.runs.logs.text import TOP_LINES

MAX_BYTES = 1 << 30
MAX_ROWS = 1 << 20  # This is Excel's limit.


def recognises(path: Path) -> bool:
    """A zip file too damaged to list is recognised by its suffix, to tell it from a checkpoint."""
    with path.open("rb") as file:
        if file.read(4) != b"PK\3\4":
            return False
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
        return "xl/workbook.xml" in archive.namelist()
    return path.suffix.lower() == ".xlsx"


def read(path: Path, collector: Collector) -> None:
    """Reads the first sheet that has a step and a loss column."""
    require_library(path, ".xlsx")
    is_read = False
    for title, rows in _sheets(path):
        top = rows[: TOP_LINES + 1]
        if not is_read and (header := find_header(top)):
            read_table(named_rows(rows, header, collector.omissions), collector)
            is_read = True
        elif rows:
            collector.omissions.add(Message("the sheet “{title}”", title=title))
            collector.columns = collector.columns or guess_column_names(top)


def _sheets(path: Path) -> list[tuple[str, list[Cells]]]:
    try:
        # openpyxl warns of styles and charts as it reads the rows, too.
        with (
            path.open("rb") as file,
            open_sheets(file, MAX_BYTES) as sheets,
            warnings.catch_warnings(action="ignore"),
        ):
            return [(sheet.title, list(_rows(sheet))) for sheet in sheets]
    except Unreadable as error:
        raise StokerError("{path}: {error}", path=path, error=error) from None


def _rows(sheet: Any) -> Iterator[Cells]:
    rows = sheet.iter_rows(values_only=True)
    width = 0
    for number, values in enumerate(itertools.islice(rows, MAX_ROWS), 1):
        texts = ["" if value is None else str(value).strip() for value in values]
        if any(texts):
            # A workbook does not store the empty cells that end a row.
            width = max(width, len(texts))
            yield Cells(number, texts + [""] * (width - len(texts)))
    if next(rows, None) is not None:
        raise Unreadable(Message("a sheet has over {limit:,} rows.", limit=MAX_ROWS))
