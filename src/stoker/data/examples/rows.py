"""The rows of fine-tuning files, each as a list of turns."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from stoker import console
from stoker.config.settings import DataSettings
from stoker.data.account import Account
from stoker.data.column_template import BadRow, ColumnTemplate
from stoker.data.examples import shapes, transcripts
from stoker.data.examples.shapes import Shapes, WrongKindOfData
from stoker.data.examples.template_kwargs import KWARGS_COLUMNS, with_row_kwargs
from stoker.data.examples.turns import Turn, holds_something, looks_like_turns
from stoker.data.pretrain.documents import refuse_unless_skipping
from stoker.data.readers import Columns, Record, is_plain_text, read_records
from stoker.data.readers.base import from_json_cell
from stoker.errors import StokerError

# This much is searched for a row that makes chats of pairs.
FILES_LOOKED_AT, ROWS_LOOKED_AT = 8, 10_000


class Row(NamedTuple):
    file: Path
    place: str
    turns: Sequence[Turn] = ()
    problem: str | None = None
    lines: int = 1
    rejected: Sequence[Turn] = ()
    columns: Mapping[str, Any] = {}

    @property
    def whole_place(self) -> str:
        return f"{console.printable(self.file.name)} {self.place}"


def has_columns(file: Path, named: DataSettings, data: DataSettings) -> bool:
    """Whether a file, read as `data` says, has the columns that an earlier run `named`."""
    if not (named.source or named.target or named.format == "pairs") or is_plain_text(file, data):
        return False
    return first_record(file, Shapes(named).columns, data) is not None


def first_record(file: Path, columns: Columns, data: DataSettings) -> Record | None:
    """None if it cannot be read. The reason is reported when all of the file is."""
    with (
        contextlib.suppress(StokerError),
        contextlib.closing(read_records(file, columns, data)) as records,
    ):
        return next((each for each in itertools.islice(records, 1) if not each.problem), None)
    return None


def detect_format(files: Sequence[Path], data: DataSettings) -> str:
    """From each file's first readable row. Example columns win, unless `data.text` was set."""
    tables = [file for file in files if not is_plain_text(file, data)]
    if data.source or data.target:
        first = first_record(tables[0], Shapes(data).columns, data) if tables else None
        return "chat" if first and data.reader_version > 1 and _has_turns(first) else "pairs"
    if not tables:
        return "text"
    known = Shapes(data)
    examples, text = known.columns, tuple(ColumnTemplate(data.text).columns)
    choices = list(examples.choices)
    is_usual = data.text == DataSettings.text
    choices.insert(len(shapes.CONVERSATIONS + shapes.PAIRS) if is_usual else 0, text)
    remedy = f"{shapes.REMEDY}, or plain text with --data.text"
    extras = [name for name in examples.optional if name in shapes.CHAT_EXTRAS]
    bare = text[0] if len(text) == 1 else None
    columns = Columns(choices, remedy, extras, bare, examples.nested, holds=examples.holds)
    columns.last_resorts = [*examples.last_resorts, text]
    formats, is_empty = {"text"}, len(tables) == len(files)
    for file in tables:
        with contextlib.closing(read_records(file, columns, data)) as records:
            for record in records:
                is_empty = False
                if not record.problem:
                    formats.add(own := _format_of(record, text))
                    if own == "pairs" and known.is_current and file in tables[:FILES_LOOKED_AT]:
                        formats.add(_later_format(records, lambda r: _format_of(r, text)))
                    break
                refuse_unless_skipping(data, file, record.place, record.problem)
    if is_empty:
        others = " or the other files" if len(files) > 1 else ""
        raise StokerError(f"There is no text in {files[0]}{others}: no row holds anything.")
    return next(each for each in ("chat", "pairs", "text") if each in formats)


def detect_framing(file: Path, known: Shapes) -> dict[str, Any]:
    """The settings that a file of prompts or preferences implies."""
    data = known.data
    if is_plain_text(file, data) or not (first := first_record(file, known.columns, data)):
        return {"format": "pairs"}
    framing = known.framing(first.values)
    if framing["format"] == "pairs" and known.is_current:
        with contextlib.closing(read_records(file, known.columns, data)) as records:
            if _later_format(records, lambda r: known.framing(r.values)["format"]) == "chat":
                return {"format": "chat"}
    return framing


def _later_format(records: Iterator[Record], format_of: Callable[[Record], str]) -> str:
    """A table has a column that any row has, such as `system`. So later rows count in JSON too."""
    with contextlib.suppress(StokerError):  # It is reported when the rows are checked.
        readable = (row for row in itertools.islice(records, ROWS_LOOKED_AT) if not row.problem)
        if "chat" in map(format_of, readable):
            return "chat"
    return "pairs"


def _format_of(record: Record, text: Sequence[str]) -> str:
    if record.values.keys() >= set(text):
        return "text"
    of_chats = {"instruction", *(name for (name,) in shapes.CONVERSATIONS), *shapes.CHAT_EXTRAS}
    of_chats |= {shape[0] for shape in transcripts.MOSS_SHAPES}
    return "chat" if _has_turns(record) or record.values.keys() & of_chats else "pairs"


def _has_turns(record: Record) -> bool:
    return looks_like_turns(from_json_cell(next(iter(record.values.values()))))


def read_rows(
    files: Sequence[Path], known: Shapes, account: Account, label: str
) -> Generator[Row, None, None]:
    data, done = known.data, 0
    with console.progress_bar(label, sum(file.stat().st_size for file in files)) as show:
        for file in files:
            if is_plain_text(file, data):
                raise StokerError(f"{file} is plain text, with no source and target to learn from.")
            for record in read_records(file, known.columns, data, lambda at: show(done + at)):  # noqa: B023
                try:
                    yield _row(file, record, known, account)
                except BadRow as error:
                    yield Row(file, record.place, problem=str(error), lines=record.lines)
                except WrongKindOfData as error:
                    raise StokerError(f"{file} cannot be used as it is: {error}.") from None
            done += file.stat().st_size


def _row(file: Path, record: Record, known: Shapes, account: Account) -> Row:
    if record.problem:
        raise BadRow(record.problem)
    found, others = record.columns.found, record.columns.others
    turns, left, fields, rejected, columns = known.turns(record.values, others)
    if known.reads_template_kwargs:
        turns, rejected = (list(with_row_kwargs(side, record.values)) for side in (turns, rejected))
        left = {column: value for column, value in left.items() if column not in KWARGS_COLUMNS}
    used = [name for column, name in found.items() if column not in left]
    # A reward function is given even the empty ones.
    unused = [found[column] for column, value in left.items() if columns or holds_something(value)]
    unused = [name for name in unused if name not in used]
    if columns and record.tagged:
        given = {c: record.tagged[n] for c, n in found.items() if c.casefold() == n.casefold()}
        columns = {**columns, "row": {c: given.get(c, v) for c, v in columns["row"].items()}}
    account.add_columns(used, [*others, *unused, *(f"{used[0]}.{field}" for field in fields)])
    return Row(file, record.place, turns, rejected=rejected, columns=columns)
