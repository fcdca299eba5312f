"""A file of prompts, answered in batches."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from stoker import console
from stoker.config.settings import DataSettings
from stoker.data.account import Account
from stoker.data.examples.prompts import PromptShapes
from stoker.data.examples.rows import Row, read_rows
from stoker.data.examples.turns import Turn
from stoker.data.pretrain.documents import refuse_unless_skipping
from stoker.data.readers import READERS, Columns, format_of, is_plain_text, read_records
from stoker.errors import StokerError
from stoker.inference.chat import Chat
from stoker.inference.text_generator import TextGenerator

# Enough to fill batches of like length. Answers are written after each such part of the file.
PROMPTS_AT_ONCE = 1024


class _PromptsOrTexts(PromptShapes):
    def _columns(self) -> Columns:
        columns = super()._columns()
        choices = columns.choices if self.data.source else [*columns.choices, ("text",)]
        return replace(columns, choices=choices, remedy="name the prompt with --data.source")


def read_prompts(file: Path, data: DataSettings) -> list[Row]:
    """A text file has one on each line. A table is read as GRPO's prompts are."""
    if not file.is_file():
        raise StokerError(f"--prompts: there is no file {file}. For one text, use --prompt.")
    if format_of(file, data) not in READERS:
        raise StokerError(
            f"{file} is none of {', '.join(READERS)}. If it is one of them under another name, "
            "give --data.file_format."
        )
    rows, left_out = [], Counter[str]()
    for row in _rows(file, data):
        if problem := row.problem or _begun_answer(row):
            refuse_unless_skipping(data, file, row.place, problem)
            left_out["broken"] += row.lines
        elif any(turn.content.strip() for turn in row.turns if turn.role == "user"):
            rows.append(row)
        else:
            left_out["empty"] += 1
    if not rows:
        raise StokerError(f"There is no prompt in {file}: no row holds one.")
    if left_out:
        counts = " and ".join(f"{count:,} {why}" for why, count in left_out.items())
        console.note(f"{file.name} has {len(rows):,} prompt(s); {counts} row(s) are left out.")
    return rows


def _begun_answer(row: Row) -> str | None:
    return "the prompt ends with the assistant's turn" if row.turns[-1].is_answer else None


def _rows(file: Path, data: DataSettings) -> Iterator[Row]:
    if not is_plain_text(file, data):
        yield from read_rows([file], _PromptsOrTexts(data), Account(), "Reading")
        return
    blocks = read_records(file, Columns([["text"]], ""), data)
    text = "".join(block.values["text"] for block in blocks)
    for number, line in enumerate(text.removesuffix("\n").split("\n"), 1):
        yield Row(file, f"line {number}", [Turn("user", line)], columns={"prompt": line})


def answer_prompts(chat: Chat, rows: Sequence[Row]) -> Iterator[dict[str, Any]]:
    """Each alone, in the file's order. Every prompt is checked before the first is answered."""
    model, length, sampling = chat.model, chat.max_new_tokens, chat.sampling
    is_chat = any(len(row.turns) > 1 or row.turns[-1].template_kwargs for row in rows)
    if is_chat and model.tokenizer.serves_chats:
        model.expect_turns()
    prompts = [_encoded(model, row, chat.system) for row in rows]
    model.require_room(max(map(len, prompts)), length)
    for start in range(0, len(rows), PROMPTS_AT_ONCE):
        part = slice(start, start + PROMPTS_AT_ONCE)
        seed = None if sampling.seed is None else sampling.seed + start
        answers = model.complete(prompts[part], length, replace(sampling, seed=seed), chat.stop)
        for row, answer in zip(rows[part], answers, strict=True):
            yield {"row": row.place, "prompt": row.columns["prompt"], "completion": answer}


def _encoded(model: TextGenerator, row: Row, system: list[Turn]) -> list[int]:
    """A row's own system prompt wins."""
    turns = list(row.turns)
    if len(turns) > 1 and model.tokenizer.prompting.format != "chat":
        raise StokerError(
            f"{row.whole_place} has a system prompt or earlier turns, which need a chat "
            "template: add --data.format chat."
        )
    if all(turn.role != "system" for turn in turns):
        after_tools = int(turns[0].role == "tools")
        turns[after_tools:after_tools] = system
    try:
        return model.encode(turns)
    except StokerError as error:
        raise StokerError(f"{row.whole_place}: {error}") from None
