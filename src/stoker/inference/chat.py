"""Answering a user's prompts: in a conversation, or from a file."""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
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
from stoker.i18n import Message, tr
from stoker.inference.sampling import Sampling
from stoker.inference.text_generator import TextGenerator

# Prompts are answered in chunks of this many, so that the output does not wait for the whole file.
PROMPTS_AT_ONCE = 1024


class Chat:
    """Keeps the history. A model that was not tuned on conversations sees each question alone."""

    def __init__(
        self,
        generator: TextGenerator,
        system: str,
        max_new_tokens: int,
        sampling: Sampling,
        stop: Sequence[str] = (),
    ) -> None:
        self.generator = generator
        self.max_new_tokens, self.sampling, self.stop = max_new_tokens, sampling, stop
        self.turns = self.system = generator.system_turns(system)

    def clear(self) -> None:
        self.turns = self.system

    def answer(self, question: str) -> Generator[str]:
        """The oldest text is dropped when the conversation outgrows the model's context.

        An answer that is interrupted is remembered as far as it got.
        """
        context = self.generator.model.context
        turns = [*self.turns, Turn("user", question)]
        max_prompt_tokens = context - min(self.max_new_tokens, context // 2)
        prompt, is_truncated = self.generator.encode_within(turns, max_prompt_tokens)
        if is_truncated:
            console.note(
                tr(
                    "The model sees only {tokens:,} tokens of this chat; /clear starts anew.",
                    tokens=len(prompt),
                )
            )
        text, is_finished = "", False
        try:
            for part in self.generator.stream(
                prompt, self.max_new_tokens, self.sampling, self.stop
            ):
                text += part
                yield part
            is_finished = True
        finally:
            if self.generator.tokenizer.prompting.format == "chat" and (text or is_finished):
                self.turns = [*turns, Turn("assistant", text)]

    def answer_once(self, question: str) -> Iterator[str]:
        """Answers a single prompt, which is never truncated and does not enter the history."""
        prompt = self.generator.encode([*self.system, Turn("user", question)])
        self.generator.check_context(len(prompt), self.max_new_tokens)
        return self.generator.stream(prompt, self.max_new_tokens, self.sampling, self.stop)


class _PromptsOrTexts(PromptShapes):
    """Accepts GRPO's prompt columns, and also a plain `text` column."""

    def _columns(self) -> Columns:
        columns = super()._columns()
        choices = columns.choices if self.data.source else [*columns.choices, ("text",)]
        remedy = Message("name the prompt with --data.source")
        return replace(columns, choices=choices, remedy=remedy)


def read_prompts(file: Path, data: DataSettings) -> list[Row]:
    """A text file has one prompt on each line. A table is read as GRPO reads its prompts."""
    if not file.is_file():
        raise StokerError(
            "--prompts: there is no file {file}. For one text, use --prompt.", file=file
        )
    if format_of(file, data) not in READERS:
        raise StokerError(
            "{file} is none of {formats}. If it is one of them under another name, give "
            "--data.file_format.",
            file=file,
            formats=", ".join(READERS),
        )
    rows, skipped = [], Counter[str]()
    for row in _rows(file, data):
        if row.problem or row.turns[-1].is_answer:
            problem = row.problem or Message("the prompt ends with the assistant's turn")
            refuse_unless_skipping(data, file, row.place, problem)
            skipped["broken"] += row.lines
        elif any(turn.content.strip() for turn in row.turns if turn.role == "user"):
            rows.append(row)
        else:
            skipped["empty"] += 1
    if not rows:
        raise StokerError("There is no prompt in {file}: no row holds one.", file=file)
    if skipped:
        counts = [
            tr("{rows:,} broken", rows=n) if reason == "broken" else tr("{rows:,} empty", rows=n)
            for reason, n in skipped.items()
        ]
        console.note(
            tr(
                "{file} has {prompts:,} prompt(s); {counts} row(s) are left out.",
                file=file.name,
                prompts=len(rows),
                counts=tr(" and ").join(counts),
            )
        )
    return rows


def _rows(file: Path, data: DataSettings) -> Iterator[Row]:
    if not is_plain_text(file, data):
        yield from read_rows([file], _PromptsOrTexts(data), Account(), tr("Reading"))
        return
    blocks = read_records(file, Columns([["text"]], ""), data)
    text = "".join(block.values["text"] for block in blocks)
    for number, line in enumerate(text.removesuffix("\n").split("\n"), 1):
        place = Message("line {number}", number=number)
        yield Row(file, place, [Turn("user", line)], columns={"prompt": line})


def answer_prompts(chat: Chat, rows: Sequence[Row]) -> Iterator[dict[str, Any]]:
    """Yields the answers in the file's order. All prompts are checked before any is answered."""
    generator, max_new_tokens, sampling = chat.generator, chat.max_new_tokens, chat.sampling
    is_chat = any(len(row.turns) > 1 or row.turns[-1].template_kwargs for row in rows)
    if is_chat and generator.tokenizer.serves_chats:
        generator.use_chat_template()
    prompts = [_encode_row(generator, row, chat.system) for row in rows]
    generator.check_context(max(map(len, prompts)), max_new_tokens)
    for start in range(0, len(rows), PROMPTS_AT_ONCE):
        chunk = slice(start, start + PROMPTS_AT_ONCE)
        seed = None if sampling.seed is None else sampling.seed + start
        answers = generator.complete(
            prompts[chunk], max_new_tokens, replace(sampling, seed=seed), chat.stop
        )
        for row, answer in zip(rows[chunk], answers, strict=True):
            yield {"row": row.place, "prompt": row.columns["prompt"], "completion": answer}


def _encode_row(generator: TextGenerator, row: Row, system: list[Turn]) -> list[int]:
    """The turns in `system` are used only if the row has no system prompt of its own."""
    turns = list(row.turns)
    if len(turns) > 1 and generator.tokenizer.prompting.format != "chat":
        raise StokerError(
            "{place} has a system prompt or earlier turns, which need a chat template: add "
            "--data.format chat.",
            place=row.file_and_place,
        )
    if all(turn.role != "system" for turn in turns):
        after_tools = 1 if turns[0].role == "tools" else 0
        turns[after_tools:after_tools] = system
    try:
        return generator.encode(turns)
    except StokerError as error:
        raise StokerError("{place}: {error}", place=row.file_and_place, error=error) from None
