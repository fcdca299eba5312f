"""Files of rows under a header."""

import csv
import itertools
from collections.abc import Iterator
from typing import IO

from stoker.data.records.base import (
    BLOCK_CHARS,
    MAX_RECORD_CHARS,
    Columns,
    Record,
    Unreadable,
    bounded_lines,
)

HEADER_SEARCH_LINES = 30


def read_delimited(file: IO[str], columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    lines = bounded_lines(file)
    top = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    if not any(line.strip() for line in top):
        return
    skipped, delimiter, header = _find_header(top, columns)
    wanted = {column: header.index(name) for column, name in (columns.find(header) or {}).items()}
    for index in wanted.values():
        if header.count(header[index]) > 1:
            raise Unreadable(f"two columns are named {header[index]!r}. Rename one.")
    # Leading spaces are text, unless the header shows that they belong to the delimiter.
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    body = itertools.chain(top[skipped:], lines)
    rows = csv.reader(body, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    for row in itertools.count(skipped + 1):
        lines_before = rows.line_num
        line = skipped + lines_before + 1
        # After a quoted line break, a spreadsheet and an editor number the same row differently.
        place = f"line {line}" + f" (row {row})" * (row != line)
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            problem = f"a quote is not closed or not doubled ({error})"
            yield Record(place, problem=problem, lines=rows.line_num - lines_before)
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            problem = (
                f"{len(cells)} cells under {len(header)} columns; quote text with {delimiter!r}"
            )
            yield Record(place, problem=problem)
        elif len(header) > 1 and [cell.removeprefix("\ufeff") for cell in cells] == header:
            continue  # Files joined with `cat` keep each part's header.
        elif any(cell.strip() for cell in cells):
            yield Record(place, {c: cells[i] if i < len(cells) else "" for c, i in wanted.items()})


def _find_header(top: list[str], columns: Columns) -> tuple[int, str, list[str]]:
    """The first line that names the columns: its number, its delimiter and its cells."""
    widest: list[str] = []
    for number, line in enumerate(top, 1):
        # The unit separator wins ties, so that a file of one column keeps its commas.
        for delimiter in "\x1f,\t;|":
            cells = next(csv.reader([line], delimiter=delimiter), [])
            has_columns = columns.find(cells) is not None
            if has_columns and not _is_table_row(cells, top[: number - 1], delimiter):
                return number, delimiter, cells
            if len(widest) < 2 and not line.lower().startswith("sep="):
                widest = max(widest, [cell for cell in cells if cell.strip()], key=len)
    raise Unreadable(columns.missing(widest) + ".")


def _is_table_row(cells: list[str], above: list[str], delimiter: str) -> bool:
    """A title is narrower than its header. Below a line as wide, `text` is only a cell's value."""
    rows = [next(csv.reader([line], delimiter=delimiter), []) for line in above]
    *widths, width = (sum(bool(cell.strip()) for cell in row) for row in [*rows, cells])
    return any(other >= max(width, 2) for other in widths)


def read_parquet(file: IO[str], columns: Columns) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        source = file.buffer  # type: ignore[attr-defined]
        table = pyarrow.parquet.ParquetFile(source, buffer_size=BLOCK_CHARS, pre_buffer=False)
        if (keys := columns.find(table.schema_arrow.names)) is None:
            raise Unreadable(columns.missing(table.schema_arrow.names) + ".")
        batches = table.iter_batches(batch_size=256, columns=list(set(keys.values())))
        for number, row in enumerate((row for b in batches for row in b.to_pylist()), 1):
            yield Record(f"row {number}", {column: row[key] for column, key in keys.items()})
    except (pyarrow.ArrowException, OSError) as error:
        raise Unreadable(f"not a readable Parquet file ({error})") from None
