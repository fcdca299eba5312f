"""The text of a corpus, document by document, with a count of all that is left out."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from stoker import console
from stoker.config.settings import DataSettings
from stoker.data.account import Account
from stoker.data.column_template import BadRow, ColumnTemplate, text_problem
from stoker.data.pretrain.framing import Framing
from stoker.data.readers import Columns, Record, is_plain_text, read_records
from stoker.data.tokenizer.base import Tokenizer
from stoker.errors import StokerError

EXAMPLES_KEPT = 3
SAMPLED_FILES, SAMPLED_TEXTS = 20, 100


class Text(NamedTuple):
    """A document, or one part of a long one."""

    text: str
    ends_document: bool


@dataclass
class LeftOut:
    empty: int = 0
    broken: int = 0
    examples: list[str] = field(default_factory=list)

    def describe(self) -> console.Text | None:
        en, zh = [], []
        if self.empty:
            en.append(f"{self.empty:,} empty document(s)")
            zh.append(f"{self.empty:,} 篇空文档")
        if self.broken:
            en.append(f"{self.broken:,} broken line(s)")
            zh.append(f"{self.broken:,} 行损坏的数据")
        if not en:
            return None
        examples = "".join(f"\n  {example}" for example in self.examples)
        return console.Text(
            f"Left out {' and '.join(en)}, for example:{examples}",
            f"跳过了 {'和 '.join(zh)}，例如：{examples}",
        )


class Documents:
    def __init__(self, files: Sequence[Path], settings: DataSettings) -> None:
        self.files, self.settings = files, settings
        self.bytes_on_disk = sum(file.stat().st_size for file in files)
        self.template = ColumnTemplate(settings.text)
        self.left_out, self.account = LeftOut(), Account()

    def read(self, label: str) -> Iterator[Text]:
        """One pass over the files."""
        self.left_out, self.account = LeftOut(), Account()
        done, found_text = 0, False
        with console.progress_bar(label, self.bytes_on_disk) as show:
            for file in self.files:
                for text in self._read_file(
                    file, lambda position, done=done: show(done + position)
                ):
                    found_text = True
                    yield text
                done += file.stat().st_size
        if not found_text:
            others = " or the other files" if len(self.files) > 1 else ""
            reason = self.left_out.describe() or ""
            raise StokerError(f"There is no text in {self.files[0]}{others}. {reason}".strip())

    def sample_account(self, tokenizer: Tokenizer | None) -> Account:
        """From the start of the first files, for a plan that does not read them all."""
        framing = Framing(tokenizer, self.settings.reader_version) if tokenizer else None
        for file in self.files[:SAMPLED_FILES]:
            texts = list(itertools.islice(self._read_file(file, lambda at: None), SAMPLED_TEXTS))
            if framing:
                list(framing.passages(texts, self.account))  # for what it counts
        return self.account

    def _read_file(self, file: Path, on_position: Callable[..., None]) -> Iterator[Text]:
        inside_document, names, data = False, self.template.columns, self.settings
        if len(names) > 1 and is_plain_text(file, data):
            raise StokerError(f"{file} is plain text, and has none of the columns of data.text.")
        bare = names[0] if len(names) == 1 else None
        remedy = "choose with --data.text"
        columns = Columns([names], remedy, bare=bare, nested=data.reader_version > 1)
        columns.holds = dict.fromkeys(names, "lines" if self.template.is_one_column else "part")
        listed = None
        for record in read_records(file, columns, data, on_position):
            if record.columns is not listed:
                listed = record.columns
                self.account.add_columns(listed.found.values(), listed.others)
            try:
                text = self._text(record)
            except BadRow as problem:
                refuse_unless_skipping(data, file, record.place, str(problem))
                self.left_out.broken += record.lines
                self._remember(f"{file}, {record.place}: {problem}")
                continue
            if inside_document or record.continues or text.strip():
                inside_document = record.continues
                yield Text(text, not record.continues)
            else:
                self.left_out.empty += 1
                self._remember(f"{file}, {record.place}: no text")

    def _text(self, record: Record) -> str:
        if record.problem:
            raise BadRow(record.problem)
        if self.template.is_one_column:
            value = record.values[self.settings.text]
            is_lines = isinstance(value, list) and self.settings.reader_version > 1
            # A number as a whole document is a sign of the wrong column.
            if not (is_lines or isinstance(value, str)) and (problem := text_problem(value)):
                raise BadRow(problem)
        return self.template.fill(record.values)

    def _remember(self, example: str) -> None:
        if len(self.left_out.examples) < EXAMPLES_KEPT:
            self.left_out.examples.append(example)


def refuse_unless_skipping(settings: DataSettings, file: Path, place: str, problem: str) -> None:
    if not settings.skip_broken:
        raise StokerError(
            f"{file}, {place}: {problem}. "
            "To skip and count such lines, add --data.skip_broken true."
        )
