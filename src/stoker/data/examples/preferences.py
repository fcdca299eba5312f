"""Preference pairs: one prompt, with a chosen and a rejected answer."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.data.column_template import BadRow, ColumnTemplate, as_text
from stoker.data.examples import shapes, version_2
from stoker.data.examples.building import Example, ExampleBuilder
from stoker.data.examples.encoding import Encoded
from stoker.data.examples.rows import Row
from stoker.data.examples.shapes import Parsed, Shapes
from stoker.data.examples.transcripts import is_transcript, transcript_messages
from stoker.data.examples.turns import Turn, holds_something
from stoker.data.readers import Columns
from stoker.errors import StokerError

SIDES = [
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("response", "rejected_response"),  # ms-swift, as are the next
    ("messages", "rejected_response"),
    ("messages", "rejected_messages"),
]
SHORT_START = 16  # characters
_NAME = re.compile(r"[\w./:@#+-]*", re.ASCII)  # of a data set or a site, as a `source` may hold
REMEDY = (
    "name the prompt and its two answers with --data.source, --data.target (the chosen one) "
    "and --data.rejected"
)


class PreferenceShapes(Shapes):
    """Each side of a pair is read as a row for SFT would be."""

    def _columns(self) -> Columns:
        data = self.data
        version = max(data.reader_version, 2)
        self._side = Shapes(replace(data, source=None, target=None, reader_version=version))
        self._prompts = shapes.PROMPTS if self.is_current else version_2.PROMPTS
        self._named = ColumnTemplate(data.source) if data.source else None
        sides = SIDES
        if data.target or data.rejected:
            sides = [(data.target or "chosen", data.rejected or "rejected")]
        optional = [*shapes.CHAT_EXTRAS] if data.format != "pairs" else []
        if self._named:
            return Columns([(*each, *self._named.columns) for each in sides], REMEDY, optional)
        optional = [*self._prompts, "source", *shapes.BESIDE_SOURCE, *optional]
        return Columns(sides, REMEDY, optional)

    def turns(self, values: Mapping[str, Any], others: Sequence[str]) -> Parsed:
        shape = self.shape_of(values)
        answers = [values[name] for name in shape[:2]]
        context = {name: value for name, value in values.items() if name not in shape}
        if self._named:
            context["prompt"] = self._named.value(values)
        elif shape[0] == "messages" and (messages := self._as_turns(answers[0])):
            context["prompt"], answers[0] = messages[:-1], messages[-1:]
        source = next((n for n in self._prompts if holds_something(context.get(n))), None)
        if self.is_current and self.data.format != "pairs":
            prompt, answers = _from_transcripts(context.get(source or ""), answers)
            context |= {source: prompt} if source else {}
        if source is None and not any(map(self._as_turns, answers)):
            start, *answers = _split_texts(*map(as_text, answers))
            # Two answers often open alike. That is no prompt where a column could hold one.
            may_be_elsewhere = others or not _NAME.fullmatch(str(context.get("source") or ""))
            is_short = may_be_elsewhere and len(start) < SHORT_START
            is_chance = context.keys() & self._prompts or is_short
            context["prompt"] = "" if is_chance else start
        # The other columns that could be the prompt hold the same in another form, if anything.
        rivals = [n for n in self._prompts if n != source and n not in shapes.BESIDE_SOURCE]
        left = {name: context.pop(name) for name in rivals if source and name in context}
        chosen, rejected = (self._one_side(context, source, each, others) for each in answers)
        prompt = _shared_turns(chosen.turns, rejected.turns)
        return Parsed(
            [*prompt, *chosen.turns[len(prompt) :]],
            left | chosen.left,
            chosen.unused_fields,
            [*prompt, *rejected.turns[len(prompt) :]],
        )

    def _one_side(
        self, context: Mapping[str, Any], source: str | None, answer: Any, others: Sequence[str]
    ) -> Parsed:
        row = dict(context)
        if source == "instruction":
            return self._side.turns(row | {"output": answer}, others)
        if source is None and "prompt" not in row:
            return self._side.turns(row | {"messages": answer}, others)
        prompt = row.pop(source or "prompt")
        parsed = self._side.turns(row | {"prompt": prompt, "completion": answer}, others)
        *before, last = parsed.turns
        if source == "prompt" and before and before[-1].is_answer and before[-1].is_plain:
            # As in TRL, the answer goes on from a prompt that ends with the assistant's words.
            whole = last._replace(content=before.pop().content + last.content)
            return parsed._replace(turns=[*before, whole])
        return parsed

    def framing(self, values: Mapping[str, Any]) -> dict[str, Any]:
        framing = super().framing(values)
        if (
            self.is_current
            and self.data.format is None
            and any(map(is_transcript, values.values()))
        ):
            return {"format": "chat"}
        has_prompt = self._named or any(holds_something(values.get(n)) for n in self._prompts)
        if framing["format"] == "pairs" and not has_prompt:
            framing["separator"] = ""  # Such texts are already framed.
        return framing


def _from_transcripts(prompt: Any, answers: list[Any]) -> tuple[Any, list[Any]]:
    """`Human:` and `Assistant:` as messages, in both answers or in the prompt before them."""
    if not all(map(is_transcript, answers)):
        if not (is_transcript(prompt) and all(isinstance(text, str) for text in answers)):
            return prompt, answers
        answers = [prompt + text for text in answers]
    sides = [transcript_messages(text) for text in answers]
    return sides[0][:1] if is_transcript(prompt) else prompt, sides


def _split_texts(chosen: str, rejected: str) -> tuple[str, str, str]:
    """TRL's implicit prompt is how both texts begin. It ends before a word, not inside one."""
    shared = os.path.commonprefix([chosen.rstrip()[:-1], rejected.rstrip()[:-1]])  # noqa: RUF071
    end = len(shared) - re.match(r"[A-Za-z0-9]* ?", shared[::-1]).end()  # type: ignore[union-attr]
    return shared[:end], chosen[end:], rejected[end:]


def _shared_turns(chosen: Sequence[Turn], rejected: Sequence[Turn]) -> list[Turn]:
    """The prompt. Earlier answers in it are the same on both sides, and carry no loss."""
    sides = ([turn._replace(trained=False) for turn in side[:-1]] for side in (chosen, rejected))
    same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*sides, strict=False))
    return [turn for turn, _ in same]


class PreferenceBuilder(ExampleBuilder):
    """Each pair becomes two examples in a row, the chosen one first."""

    shapes = PreferenceShapes
    examples_a_row = 2

    def recipe(self) -> list[object]:
        return [*super().recipe(), "preferences", self.data.rejected]

    def examples(self) -> Iterator[Example]:
        found = False
        for row, sides in self._each_row(self._pair):
            found = True
            yield from (Example(row, side) for side in sides)
        if self.tally.counts.get("no_prompt", 0) > self.tally.rows / 2:
            raise StokerError(
                f"Most rows of {self.files[0]} have no prompt, in a column or as a start that both "
                "answers share. Name its column with --data.source."
            )
        if not found:
            raise self._nothing_is_left(f"Check its columns, and train.seq_len ({self.seq_len:,}).")

    def _pair(self, row: Row) -> tuple[Row, list[Encoded]] | None:
        sides = row.turns, row.rejected
        if fate := _why_useless(*sides):
            self.tally.add(fate, self.place(row))
            return None
        prompt = list(itertools.takewhile(lambda turn: not turn.is_target, row.turns))
        if any(len(side) <= len(prompt) or list(side[: len(prompt)]) != prompt for side in sides):
            raise BadRow("chosen and rejected differ in their prompts, not only in their answers")
        pieces, are_vast = zip(*(self._pieces(row, side) for side in sides), strict=True)
        encoded = self.encoder.encode_all(pieces)
        length = max(len(each.ids) for each in encoded)
        self.tally.add_length(length, is_exact=not any(are_vast))
        is_long = length > self.seq_len or any(are_vast)
        if is_long and not self._may_shorten(row, length):
            return None
        encoded = self._cut(prompt, encoded) if is_long else encoded
        if np.array_equal(encoded[0].ids, encoded[1].ids):
            self.tally.add("equal_once_cut" if is_long else "equal", self.place(row))
            return None
        if is_long:
            self.tally.add("shortened", self.place(row))
        return row, encoded

    def _cut(self, prompt: Sequence[Turn], sides: Sequence[Encoded]) -> list[Encoded]:
        """The prompt gives way first, down to half of the room. Then the answers lose their end."""
        starts = [int(side.loss_mask.argmax()) for side in sides]
        longest = max(len(side.ids) - at for side, at in zip(sides, starts, strict=True))
        room = max(self.seq_len - longest, self.seq_len // 2)
        opening = sides[0].ids[: starts[0]]
        if len(opening) > room:
            opening = np.array(self.encoder.fitted_prompt(prompt, room, self.data.too_long)[0])
        return [
            Encoded(
                np.append(opening, ids[at:])[: self.seq_len],
                np.append(np.zeros(len(opening), bool), loss_mask[at:])[: self.seq_len],
            )
            for (ids, loss_mask), at in zip(sides, starts, strict=True)
        ]


def _why_useless(chosen: Sequence[Turn], rejected: Sequence[Turn]) -> str | None:
    """A key of `FATES`."""
    if not all(side and side[-1].is_target for side in (chosen, rejected)):
        return "no_answer"
    if not all(side[-1].content.strip() or side[-1].functions for side in (chosen, rejected)):
        return "empty_target"
    texts = [[t._replace(content=t.content.strip()) for t in side] for side in (chosen, rejected)]
    if texts[0] == texts[1]:
        return "equal"
    return None if any(turn.content.strip() for turn in chosen[:-1]) else "no_prompt"
