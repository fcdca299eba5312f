"""Reading logs that are tables with a step and a loss column: CSV, TSV, Markdown and JSON."""

import itertools
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from stoker.data.readers.tables import csv_rows, split_line
from stoker.i18n import Message
from stoker.runs.logs.curves import DAMAGED_LINES, LOSSES, NO_STEP, Collector, Omissions, tags_of
from stoker.runs.logs.text import LogText, parse_json

MAX_COLUMNS = 16_384  # This is Excel's limit.
_ABOVE = Message("lines above the header")
_UNNAMED = Message("cells under no column name")
_NO_NUMBERS = Message("columns without numbers")
_NO_LOSS = Message("steps whose loss is empty")
_NOT_NUMBERS = Message("cells that are not numbers")
_NO_OBJECTS = Message("entries that are not objects")
_UNALIGNED = Message("lists that are not as long as the steps")

# A space must stay last. It counts only above rows of numbers, or any sentence would be a header.
DELIMITERS = ",\t;| "
_NO_NAME = re.compile(r"[-+\d.,/e]+$|.*[:=] ?[\d.]")  # a number, or `name: number`
_BLANKS = ("", "-", "–", "—", "--", "na", "n/a", "#n/a", "none", "null")
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")  # 1,234.5
_AROUND_AN_OBJECT = re.compile(r"^[^{]+|,(?=\s*+\}?\s*$)")  # a logger's prefix, a trailing comma

Row = Mapping[str, Any]


class Cells(NamedTuple):
    """One row of a table, with the number of its first line."""

    line: int
    texts: list[str]

    @property
    def is_empty(self) -> bool:
        """Markdown's rule under the header counts as empty."""
        return not "".join(self.texts).strip("-: ")


def _looks_like_header(row: Cells) -> bool:
    return 1 < len(row.texts) <= MAX_COLUMNS and not any(map(_NO_NAME.match, row.texts))


def find_header(top: Iterable[Cells], needs_numbers: bool = True) -> Cells | None:
    """The last row above the numbers that names a step and a loss, since a title may too."""
    header, step_column = None, 0
    for row in top:
        tags = tags_of(row.texts) if _looks_like_header(row) else {}
        if "step" in tags and tags.keys() & LOSSES:
            header, step_column = row, row.texts.index(tags["step"])
        elif (
            header and len(row.texts) > max(step_column, 1) and row.texts[step_column][:1].isdigit()
        ):
            return header
    return None if needs_numbers else header


def guess_column_names(top: Iterable[Cells]) -> list[str]:
    """Guesses the column names, for the error about a table with no step or loss."""
    for row, below in itertools.pairwise(top):
        is_aligned = len(row.texts) == len(below.texts)
        if is_aligned and _looks_like_header(row) and not _looks_like_header(below):
            return [name for name in row.texts if name]
    return []


def named_rows(
    rows: Iterable[Cells], header: Cells, omissions: Omissions
) -> Iterator[dict[str, str]]:
    seen: Counter[str] = Counter()
    names = []
    for name in header.texts:
        seen[name] += 1
        names.append(f"{name} ({seen[name]})" if name and seen[name] > 1 else name)
    unnamed = [column for column, name in enumerate(names) if not name]
    for row in rows:
        if row.is_empty or row.texts == header.texts:
            continue
        if row.line < header.line:
            omissions.add(_ABOVE)
        elif any(row.texts[len(names) :]):
            omissions.add(DAMAGED_LINES, line=row.line)
        else:
            omissions.add(_UNNAMED, sum(any(row.texts[column : column + 1]) for column in unnamed))
            yield {name: text for name, text in zip(names, row.texts, strict=False) if name}


def read_table(rows: Iterable[Row], collector: Collector) -> None:
    """Adds the rows to the collector. Below, a column is a dict from row index to cell."""
    columns: dict[str, dict[int, Any]] = defaultdict(dict)
    count = 0
    for count, row in enumerate(rows, 1):
        for name, cell in _flat(row):
            columns[name][count] = cell
    collector.columns = list(columns) or collector.columns
    tags = tags_of(columns)
    if "step" not in tags:
        return
    steps = _steps(columns.pop(tags["step"]))
    collector.omissions.add(NO_STEP, count - len(steps))
    numbers = {}
    for name, cells in columns.items():
        numbers[name], invalid = _numbers(cells, is_small=name in tags.values())
        if numbers[name]:
            collector.omissions.add(_NOT_NUMBERS, invalid)
        elif invalid:
            collector.omissions.add(_NO_NUMBERS)
    if "loss" in tags:
        loss, val = numbers[tags["loss"]], numbers.get(tags.get("val_loss", ""), {})
        loss_cells = columns[tags["loss"]]
        _drop_fillers(loss, val)
        loss |= dict.fromkeys(_hidden_nans(loss_cells, loss, val, steps), math.nan)
        empty = {steps.get(index) for index, cell in loss_cells.items() if _is_blank(cell)}
        collector.omissions.add(_NO_LOSS, len(empty - {None, *map(steps.get, loss | val)}))
    by_row: dict[int, dict[str, float]] = defaultdict(dict)
    for name, column in numbers.items():
        for index, value in column.items():
            by_row[index][name] = value
    for index, step in steps.items():
        collector.add(step, by_row[index])


def _flat(row: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, cell in row.items():
        if isinstance(cell, dict):
            yield from _flat(cell, f"{prefix}{name}/")
        elif name:
            yield prefix + name, cell


def _steps(cells: dict[int, Any]) -> dict[int, int]:
    """Parses the step column. `2.000` is two thousand if other steps have no point."""
    texts = {index: str(cell).partition("/")[0].strip() for index, cell in cells.items()}
    marks = r"[,.'’\s_]" if any(text.isdigit() for text in texts.values()) else r"[,'’\s_]"
    grouped = re.compile(rf"[1-9]\d{{0,2}}({marks}\d{{3}})+")
    steps = {}
    for index, text in texts.items():
        step = _number(re.sub(marks, "", text) if grouped.fullmatch(text) else text, True)
        if step is not None and step.is_integer():
            steps[index] = int(step)
    return steps


def _is_blank(cell: Any) -> bool:
    return str(cell).strip().lower() in _BLANKS


def _numbers(cells: dict[int, Any], is_small: bool) -> tuple[dict[int, float], int]:
    """Returns a column's numbers by row, and the count of cells that held something else.

    In a column that `is_small`, such as a loss or a learning rate, `2,500` means 2.5.
    """
    filled = {index: cell for index, cell in cells.items() if not _is_blank(cell)}
    texts = [cell for cell in filled.values() if isinstance(cell, str)]
    decimal_comma = any("," in text and not _GROUPED.fullmatch(text) for text in texts) or (
        is_small and not any("." in text for text in texts)
    )
    parsed = {index: _number(cell, decimal_comma) for index, cell in filled.items()}
    numbers = {index: value for index, value in parsed.items() if value is not None}
    return numbers, len(filled) - len(numbers)


def _number(cell: Any, decimal_comma: bool) -> float | None:
    if isinstance(cell, str):
        cell = unicodedata.normalize("NFKC", cell)
        cell = re.sub(r"^tensor\(([^,)]*).*|[\s'’]", r"\1", cell).replace("−", "-")
        if "," in cell:
            is_decimal = decimal_comma and cell.count(",") == 1
            cell = cell.replace(".", "").replace(",", ".") if is_decimal else cell.replace(",", "")
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        return None


def _drop_fillers(loss: dict[int, float], val: dict[int, float]) -> None:
    """Removes the NaNs with which some writers fill the unmeasured cells of a sparse table."""
    measured = [index for index, value in val.items() if not math.isnan(value)]
    gaps = [index for index, value in val.items() if math.isnan(value)]
    if measured and gaps and gaps[0] < measured[-1] and len(gaps) >= len(measured):
        for index in gaps:
            del val[index]
        for index in measured:
            if math.isnan(loss.get(index, 0)):
                del loss[index]


def _hidden_nans(
    cells: dict[int, Any], loss: dict[int, float], val: dict[int, float], steps: dict[int, int]
) -> list[int]:
    """The rows whose blank loss stands for NaN, rather than for a loss that was not logged.

    JSON writes NaN as null, and pandas as an empty cell. But sparse tables have those too.
    """
    logged = sorted({steps[index] for index in loss if index in steps})
    if not logged:
        return []
    known = set(logged)
    blank = [i for i in cells if i in steps and steps[i] not in known and i not in val]
    gap = max((after - before for before, after in itertools.pairwise(logged)), default=math.inf)
    # If the loss ends long before the table does, it became NaN and stayed so.
    if any(steps[index] > logged[-1] + 2 * gap for index in blank):
        return [index for index in blank if steps[index] > logged[-1]]
    # Otherwise a JSON null is a NaN only where nulls are rare.
    return [index for index in blank if cells[index] is None] if len(blank) < len(loss) / 4 else []


def read_delimited(log: LogText, collector: Collector) -> None:
    top = log.top()
    if re.match(r'\s*+[\[{]\s*+["{]', "".join(top)):
        return  # JSON has commas too.
    # The numbers may begin only after the `top` lines, so the last resort is a header alone.
    attempts = [(delimiter, True) for delimiter in DELIMITERS]
    attempts += [(delimiter, False) for delimiter in DELIMITERS[:-1]]
    for delimiter, needs_numbers in attempts:
        if header := find_header(_rows(top, delimiter, Omissions()), needs_numbers):
            collector.columns = header.texts
            rows = _rows(list(log.lines()), delimiter, collector.omissions)
            read_table(named_rows(rows, header, collector.omissions), collector)
            return
    guesses = (guess_column_names(_rows(top, each, Omissions())) for each in DELIMITERS[:-1])
    collector.columns = max(guesses, key=len)


def _rows(lines: Sequence[str], delimiter: str, omissions: Omissions) -> Iterator[Cells]:
    previous: list[str] = []
    for first, last, cells in _split(lines, delimiter):
        row = Cells(first + 1, [cell.strip() for cell in cells or ()])
        if cells is None or (not lines[last].endswith("\n") and _looks_truncated(row, previous)):
            omissions.add(DAMAGED_LINES, line=row.line)
        elif not row.is_empty:
            previous = row.texts
            yield row


def _split(lines: Sequence[str], delimiter: str) -> Iterator[tuple[int, int, list[str] | None]]:
    """Each row's first and last line, and its cells. A quote left open costs its own line only."""
    for row in csv_rows((line.strip(" \n") + "\n" for line in lines), delimiter, skip_spaces=True):
        if not row.error:
            yield row.line, row.line + len(row.lines) - 1, row.cells
            continue
        for number, line in enumerate(row.lines, row.line):
            cells = split_line(line, delimiter, skip_spaces=True)
            has_open_quote = bool(cells) and cells[-1].endswith("\n")
            yield number, number, None if has_open_quote else cells


def _looks_truncated(row: Cells, previous: list[str]) -> bool:
    """Whether this last row is still being written."""
    if row.is_empty:
        return False
    if len(row.texts) != len(previous):
        return len(row.texts) < len(previous)
    return len(row.texts[-1]) < min(len(previous[-1]) - 1, 3) and previous[-1][:1].isdigit()


def read_json(log: LogText, collector: Collector) -> None:
    if not re.match(r'\s*+(\{\s*"|\[\s*[\[{])', "".join(log.top())):
        return
    document = parse_json("".join(log.lines()), log.path) or []
    entries = _from_columns(document, collector) if isinstance(document, dict) else document
    rows = [entry for entry in entries if isinstance(entry, dict)]
    collector.omissions.add(_NO_OBJECTS, len(entries) - len(rows))
    read_table(rows, collector)


def _from_columns(document: dict[str, Any], collector: Collector) -> list[dict[str, Any]]:
    """Makes rows from a document such as {"step": [...], "loss": [...]}."""
    lists = {name: values for name, values in document.items() if isinstance(values, list)}
    collector.columns = list(lists)
    count = len(lists.get(tags_of(lists).get("step", ""), ()))
    columns = {name: values for name, values in lists.items() if len(values) == count}
    collector.omissions.add(_UNALIGNED, len(lists) - len(columns))
    return [{name: values[index] for name, values in columns.items()} for index in range(count)]


def read_json_lines(log: LogText, collector: Collector) -> None:
    if re.search(r'\{\s*"', "".join(log.top())):
        read_table(_objects(log, collector), collector)


def _objects(log: LogText, collector: Collector) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(log.lines(), 1):
        if line.strip() in ("", "[", "]"):
            continue
        row = parse_json(_AROUND_AN_OBJECT.sub("", line), log.path, number)
        if isinstance(row, dict):
            yield row
        else:
            collector.omissions.add(DAMAGED_LINES, line=number)
