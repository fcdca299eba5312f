"""Excel's .xlsx files."""

import contextlib
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker.console import Text
from stoker.data.readers import require_library
from stoker.data.readers.base import Unreadable
from stoker.data.readers.workbooks import open_sheets
from stoker.doctor.logs import header, table
from stoker.doctor.logs.collector import Collector
from stoker.doctor.logs.header import Cells
from stoker.doctor.logs.text import TOP_LINES
from stoker.errors import StokerError

MOST_BYTES = 1 << 30
MOST_ROWS = 1 << 20  # Excel's own limit.


def recognises(path: Path) -> bool:
    """By the name too, so that a damaged workbook is not taken for a damaged checkpoint."""
    with path.open("rb") as file:
        if file.read(4) != b"PK\3\4":
            return False
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
        return "xl/workbook.xml" in archive.namelist()
    return path.suffix.lower() == ".xlsx"


def read(path: Path, into: Collector) -> None:
    """The first sheet that has a step and a loss."""
    require_library(path, ".xlsx")
    is_read = False
    for title, rows in _sheets(path):
        top = rows[: TOP_LINES + 1]
        if not is_read and (found := header.find(top)):
            table.read(header.named(rows, found, into.omissions), into)
            is_read = True
        elif rows:
            into.omissions.add(Text(f"the sheet “{title}”", f"工作表“{title}”"))
            into.columns = into.columns or header.likeliest_names(top)


def _sheets(path: Path) -> list[tuple[str, list[Cells]]]:
    try:
        # openpyxl warns of styles and charts as it reads the rows, too.
        with (
            path.open("rb") as file,
            open_sheets(file, MOST_BYTES) as sheets,
            warnings.catch_warnings(action="ignore"),
        ):
            return [(sheet.title, list(_rows(sheet))) for sheet in sheets]
    except Unreadable as error:
        raise StokerError(f"{path}: {error}") from None


def _rows(sheet: Any) -> Iterator[Cells]:
    rows = sheet.iter_rows(values_only=True)
    width = 0
    for number, values in enumerate(itertools.islice(rows, MOST_ROWS), 1):
        texts = ["" if value is None else str(value).strip() for value in values]
        if any(texts):
            # A workbook does not store the empty cells that end a row.
            width = max(width, len(texts))
            yield Cells(number, texts + [""] * (width - len(texts)))
    if next(rows, None) is not None:
        raise Unreadable(f"a sheet has over {MOST_ROWS:,} rows.")
