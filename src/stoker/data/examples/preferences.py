"""Preference pairs: one prompt, with a chosen and a rejected answer."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.data.column_template import BadRow, as_text
from stoker.data.examples import shapes
from stoker.data.examples.building import Example, ExampleBuilder
from stoker.data.examples.encoding import Encoded
from stoker.data.examples.messages import is_transcript, transcript_messages
from stoker.data.examples.rows import Row
from stoker.data.examples.shapes import ParsedRow, Shapes
from stoker.data.examples.turns import Turn, holds_something
from stoker.data.readers import Columns
from stoker.errors import StokerError
from stoker.i18n import Message

SIDES = [
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("response", "rejected_response"),  # This and the next two are ms-swift's.
    ("messages", "rejected_response"),
    ("messages", "rejected_messages"),
]
MIN_SHARED_PROMPT_CHARS = 16
# A `source` column may hold only the name of the data set or site that the row came from.
_ORIGIN_NAME = re.compile(r"[\w./:@#+-]*", re.ASCII)
REMEDY = Message(
    "name the prompt and its two answers with --data.source, --data.target (the chosen one) "
    "and --data.rejected"
)


class PreferenceShapes(Shapes):
    """Each side of a pair is read as a row for SFT would be."""

    prompt_columns: Sequence[str] = shapes.PROMPTS
    side_class: type[Shapes] = Shapes

    def _columns(self) -> Columns:
        data = self.data
        self._side = self.side_class(replace(data, source=None, target=None))
        self._named_prompt = self.source if data.source else None
        sides = SIDES
        if data.target or data.rejected:
            sides = [(data.target or "chosen", data.rejected or "rejected")]
        extras = shapes.CHAT_EXTRAS if self.allows_chat else ()
        if self._named_prompt:
            return Columns([(*pair, *self._named_prompt.columns) for pair in sides], REMEDY, extras)
        optional = [*self.prompt_columns, "source", *shapes.BESIDE_SOURCE, *extras]
        return Columns(sides, REMEDY, optional)

    def turns(self, values: Mapping[str, Any], unread: Sequence[str]) -> ParsedRow:
        shape = self.shape_of(values)
        answers = [values[name] for name in shape[:2]]
        context = {name: value for name, value in values.items() if name not in shape}
        if self._named_prompt:
            context["prompt"] = self._named_prompt.value(values)
        elif shape[0] == "messages" and (messages := self._as_turns(answers[0])):
            context["prompt"], answers[0] = messages[:-1], messages[-1:]
        source = next((n for n in self.prompt_columns if holds_something(context.get(n))), None)
        if self.allows_chat:
            prompt, answers = self._from_transcripts(context.get(source or ""), answers)
            if source:
                context[source] = prompt
        if source is None and not any(map(self._as_turns, answers)):
            start, *answers = _split_texts(*map(as_text, answers))
            context["prompt"] = start if self._is_prompt(start, context, unread) else ""
        # Any other prompt column, such as `messages` beside `prompt`, only repeats the prompt.
        other_prompts = [
            n for n in self.prompt_columns if n != source and n not in shapes.BESIDE_SOURCE
        ]
        unused = {name: context.pop(name) for name in other_prompts if source and name in context}
        chosen, rejected = (self._one_side(context, source, answer, unread) for answer in answers)
        prompt = _shared_turns(chosen.turns, rejected.turns)
        return ParsedRow(
            [*prompt, *chosen.turns[len(prompt) :]],
            unused | chosen.unused,
            chosen.unused_fields,
            [*prompt, *rejected.turns[len(prompt) :]],
        )

    def _is_prompt(self, start: str, context: Mapping[str, Any], unread: Sequence[str]) -> bool:
        """Tells whether the start that both answers share is their prompt, and not chance."""
        if context.keys() & self.prompt_columns:
            return False
        may_be_elsewhere = unread or not _ORIGIN_NAME.fullmatch(str(context.get("source") or ""))
        return not may_be_elsewhere or len(start) >= MIN_SHARED_PROMPT_CHARS

    def _is_transcript(self, value: Any) -> bool:
        return is_transcript(value)

    def _from_transcripts(self, prompt: Any, answers: list[Any]) -> tuple[Any, list[Any]]:
        """Makes messages of `Human:` and `Assistant:`, in both answers or in their prompt."""
        if not all(map(self._is_transcript, answers)):
            if not (self._is_transcript(prompt) and all(isinstance(text, str) for text in answers)):
                return prompt, answers
            answers = [prompt + text for text in answers]
        sides = [transcript_messages(text) for text in answers]
        return sides[0][:1] if self._is_transcript(prompt) else prompt, sides

    def _one_side(
        self, context: Mapping[str, Any], source: str | None, answer: Any, unread: Sequence[str]
    ) -> ParsedRow:
        row = dict(context)
        if source == "instruction":
            return self._side.turns(row | {"output": answer}, unread)
        if source is None and "prompt" not in row:
            if not self.allows_chat:
                raise shapes.WrongKindOfData(
                    Message(
                        "its answers are conversations, which need a chat template. Leave out "
                        "--data.format pairs"
                    )
                )
            return self._side.turns(row | {"messages": answer}, unread)
        prompt = row.pop(source or "prompt")
        parsed = self._side.turns(row | {"prompt": prompt, "completion": answer}, unread)
        *before, last = parsed.turns
        if source == "prompt" and before and before[-1].is_answer and before[-1].is_plain:
            # As in TRL, the answer continues a prompt that ends with the assistant's words.
            whole = last._replace(content=before.pop().content + last.content)
            return parsed._replace(turns=[*before, whole])
        return parsed

    def implied_settings(self, values: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().implied_settings(values)
        if self.data.format is None and any(map(self._is_transcript, values.values())):
            return {"format": "chat"}
        prompts = map(values.get, self.prompt_columns)
        has_prompt = self._named_prompt or any(map(holds_something, prompts))
        if settings["format"] == "pairs" and not has_prompt:
            settings["separator"] = ""  # Each text holds its prompt and separator already.
        return settings


def _split_texts(chosen: str, rejected: str) -> tuple[str, str, str]:
    """Splits off TRL's implicit prompt, the start that both texts share, at a word's edge."""
    shared = os.path.commonprefix([chosen.rstrip()[:-1], rejected.rstrip()[:-1]])  # noqa: RUF071
    # Back up over a partial word and its space: "The sky is bl" -> "The sky is".
    end = len(shared) - re.match(r"[A-Za-z0-9]* ?", shared[::-1]).end()  # type: ignore[union-attr]
    return shared[:end], chosen[end:], rejected[end:]


def _shared_turns(chosen: Sequence[Turn], rejected: Sequence[Turn]) -> list[Turn]:
    """Returns the prompt. Earlier answers in it are the same on both sides, and have no loss."""
    sides = ([turn._replace(trained=False) for turn in side[:-1]] for side in (chosen, rejected))
    same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*sides, strict=False))
    return [turn for turn, _ in same]


class PreferenceBuilder(ExampleBuilder):
    """Each pair becomes two consecutive examples, the chosen one first."""

    shapes = PreferenceShapes
    examples_per_row = 2

    def cache_key(self) -> list[object]:
        return [*super().cache_key(), "preferences", self.data.rejected]

    def _examples(self) -> Iterator[Example]:
        for row, sides in self._map_rows(self._pair):
            yield from (Example(row, side) for side in sides)
        if self.tally.counts.get("no_prompt", 0) > self.tally.rows / 2:
            raise StokerError(
                "Most rows of {file} have no prompt, in a column or as a start that both answers "
                "share. Name its column with --data.source.",
                file=self.files[0],
            )

    def _remedy(self) -> str:
        return Message("Check its columns, and train.seq_len ({seq_len:,}).", seq_len=self.seq_len)

    def _pair(self, row: Row) -> tuple[Row, list[Encoded]] | None:
        sides = row.turns, row.rejected
        if outcome := _reason_to_drop(*sides):
            self.tally.add(outcome, self.place(row))
            return None
        prompt = list(itertools.takewhile(lambda turn: not turn.is_target, row.turns))
        if any(len(side) <= len(prompt) or list(side[: len(prompt)]) != prompt for side in sides):
            raise BadRow(
                Message("chosen and rejected differ in their prompts, not only in their answers")
            )
        pieces, are_huge = zip(*(self._pieces(row, side) for side in sides), strict=True)
        encoded = self.encoder.encode_all(pieces)
        length = max(len(side.ids) for side in encoded)
        self.tally.add_length(length, is_exact=not any(are_huge))
        is_long = length > self.seq_len or any(are_huge)
        if is_long and not self._apply_too_long(row, length):
            return None
        encoded = self._truncate(prompt, encoded) if is_long else encoded
        if np.array_equal(encoded[0].ids, encoded[1].ids):
            self.tally.add("equal_once_cut" if is_long else "equal", self.place(row))
            return None
        if is_long:
            self.tally.add("shortened", self.place(row))
        return row, encoded

    def _truncate(self, prompt: Sequence[Turn], sides: Sequence[Encoded]) -> list[Encoded]:
        """Truncates the prompt first, down to half of `seq_len`, and then the answers' ends."""
        starts = [int(side.loss_mask.argmax()) for side in sides]
        longest = max(len(side.ids) - start for side, start in zip(sides, starts, strict=True))
        room = max(self.seq_len - longest, self.seq_len // 2)
        prompt_ids = sides[0].ids[: starts[0]]
        if len(prompt_ids) > room:
            prompt_ids = np.array(
                self.encoder.truncated_prompt(prompt, room, self.data.too_long)[0]
            )
        return [
            Encoded(
                np.append(prompt_ids, ids[start:])[: self.seq_len],
                np.append(np.zeros(len(prompt_ids), bool), loss_mask[start:])[: self.seq_len],
            )
            for (ids, loss_mask), start in zip(sides, starts, strict=True)
        ]


def _reason_to_drop(chosen: Sequence[Turn], rejected: Sequence[Turn]) -> str | None:
    """Returns a key of `OUTCOMES`, or None if the pair can be trained on."""
    if not all(side and side[-1].is_target for side in (chosen, rejected)):
        return "no_answer"
    if not all(side[-1].content.strip() or side[-1].functions for side in (chosen, rejected)):
        return "empty_target"
    texts = [[t._replace(content=t.content.strip()) for t in side] for side in (chosen, rejected)]
    if texts[0] == texts[1]:
        return "equal"
    return None if any(turn.content.strip() for turn in chosen[:-1]) else "no_prompt"
