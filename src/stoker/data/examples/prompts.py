"""Prompts for the model to answer itself, with the rest of each row kept for the rewards."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from stoker.config.settings import Settings
from stoker.data.column_template import ColumnTemplate
from stoker.data.examples import shapes, version_2
from stoker.data.examples.building import Example, ExampleBuilder
from stoker.data.examples.encoding import Encoded, Encoder
from stoker.data.examples.rows import Row
from stoker.data.examples.shapes import Parsed, Shapes, WrongKindOfData
from stoker.data.examples.turns import Turn, holds_something
from stoker.data.readers import Columns
from stoker.data.readers.base import Holds
from stoker.errors import StokerError

# The first that holds something is the key. A final answer comes before a worked one.
GROUND_TRUTHS = ("ground_truth", "reward_model.ground_truth")
ANSWERS = (
    *(*GROUND_TRUTHS, "final_answer", "answer"),
    *("target", "solution", "output", "completion", "response", "label"),
)
# Where no better column is there. Beside one, `source` says where the row came from.
LAST_PROMPTS = ("input", "source")
REMEDY = "name the prompt's column with --data.source, and that of any answer with --data.target"
DEFAULT_ANSWER_TOKENS = 256


def answer_room(settings: Settings) -> int:
    """`grpo.max_new_tokens`, which is needed before the settings are resolved."""
    seq_len = settings.train.seq_len
    room = settings.grpo.max_new_tokens or min(DEFAULT_ANSWER_TOKENS, seq_len // 2)
    if room >= seq_len:
        raise StokerError(
            f"grpo.max_new_tokens ({room:,}) leaves no room for a prompt in train.seq_len "
            f"({seq_len:,}), which holds both. Lower the one or raise the other."
        )
    return room


class PromptShapes(Shapes):
    needs_one_key = False  # whether a built-in reward compares answers with the row's

    def _columns(self) -> Columns:
        data = self.data
        version = max(data.reader_version, 2)
        self._pairs = Shapes(replace(data, source=None, target=None, reader_version=version))
        self._answers = ANSWERS if self.is_current else version_2.ANSWERS
        prompts = (*shapes.PROMPTS, "source") if self.is_current else version_2.PROMPTS
        self._named = ColumnTemplate(data.source) if data.source else None
        sources = [self._named.columns] if self._named else [[name] for name in prompts]
        targets = self.target.columns if data.target else []
        self._context = [*shapes.CHAT_EXTRAS] if data.format != "pairs" else []
        self._context += [] if self._named else shapes.BESIDE_SOURCE
        self._context += ["body"] if self.is_current and not self._named else []
        choices = [(*source, *targets) for source in sources]
        keys = [*self._answers, *(targets if self.target.is_one_column else ())]
        asked = self._named.columns if self._named else ()
        holds: dict[str, Holds] = {name: "key" for name in keys if name not in asked}
        return Columns(
            choices,
            REMEDY,
            [*self._context, *self._answers],
            everything=True,
            holds=holds,
            last_resorts=[(name, *targets) for name in LAST_PROMPTS],
        )

    def shape_of(self, values: Mapping[str, Any]) -> shapes.Shape:
        """Every column is read, so the row's empty ones are among its values too."""
        first = super().shape_of(values)
        if holds_something(values[first[0]]) or not self.is_current:
            return first
        usual = (shape for shape in self.columns.choices if shape not in self.columns.last_resorts)
        filled = (shape for shape in usual if holds_something(values.get(shape[0])))
        return tuple(next(filled, first))

    def turns(self, values: Mapping[str, Any], others: Sequence[str]) -> Parsed:
        source = self.shape_of(values)[0]
        prompt = self._named.value(values) if self._named else values[source]
        key = next((name for name in self._answers if holds_something(values.get(name))), None)
        answer = self.target.value(values) if self.data.target else values.get(key or "")
        context = {n: values[n] for n in self._context if n in values and n != source}
        if self.is_current and source == "prompt":  # As in TRL, the rest is for the rewards.
            context = {name: context[name] for name in context if name in shapes.CHAT_EXTRAS}
        # Read as a row for SFT would be, whose answer is then taken off.
        pair = {"prompt": prompt, "completion": ""}
        if source == "instruction" and not self._named:
            pair = {source: prompt, "output": ""}
        elif source == "question" and "body" in context:
            pair = {source: prompt, "answer": ""}
        (*turns, _), left, *_ = self._pairs.turns(context | pair, ())
        if not self._named:
            self._require_whole_prompt(values, source, turns, str(answer))
        # In `prompt`, as in TRL, the assistant's last words are for the model to go on from.
        if turns[-1].is_answer and source != "prompt":
            answer = turns[-1].content if answer is None else answer
            del turns[-1]
        is_plain = not self._as_turns(prompt)
        messages = [{"role": t.role, "content": t.content} for t in turns if t.role != "tools"]
        row = {name: value for name, value in values.items() if name != "prompt"}
        told = {"prompt": turns[-1].content if is_plain else messages, "answer": answer, "row": row}
        if not self.is_current:
            return Parsed(turns, {}, [], columns=told)
        if self.needs_one_key and key in GROUND_TRUTHS and not self.data.target:
            _require_one_key(values, key)
        read = {*self.shape_of(values), *(context.keys() - left.keys())}
        read |= {key} if key and not self.data.target else set()
        return Parsed(turns, {n: values[n] for n in values if n not in read}, [], columns=told)

    def _require_whole_prompt(
        self, values: Mapping[str, Any], source: str, turns: Sequence[Turn], answer: str
    ) -> None:
        stands_alone = self.is_current and source == "prompt" and not shapes.names_a_choice(answer)
        if not stands_alone and self.hides_choices(values, turns, answer):
            raise WrongKindOfData(shapes.CHOICES)
        for name in ("problem", "query") if self.is_current and source == "instruction" else ():
            if isinstance(text := values.get(name), str) and text.strip() not in turns[-1].content:
                raise WrongKindOfData(
                    f"both `instruction` and `{name}` could be the prompt. Name one with "
                    f"--data.source, or both, as in '{{instruction}}\\n{{{name}}}'"
                )

    def framing(self, values: Mapping[str, Any]) -> dict[str, Any]:
        own = (self.shape_of(values)[0], *self._context)
        return super().framing({name: values[name] for name in own if name in values})


def _require_one_key(values: Mapping[str, Any], key: str) -> None:
    """A worked answer holds the final one. Two columns that differ otherwise are rivals."""
    truth, answer = values[key], values.get("answer")
    are_texts = all(isinstance(value, str | int | Decimal) for value in (truth, answer))
    if are_texts and answer != truth:
        short, long = sorted(
            (str(text).replace(",", "").strip() for text in (truth, answer)), key=len
        )
        if short not in long:
            raise WrongKindOfData(
                f"`{key}` and `answer` differ, as {str(truth)[:40]!r} and {str(answer)[:40]!r} "
                "do, and either could be the right answer. Name one with --data.target"
            )


class _KeyedPromptShapes(PromptShapes):
    needs_one_key = True


class PromptBuilder(ExampleBuilder):
    shapes: type[Shapes] = PromptShapes  # type: ignore[misc]  # `for_run` may narrow it.
    new_tokens = 0  # the room to leave after each prompt

    @classmethod
    def for_run(cls, files: Sequence[Path], settings: Settings, encoder: Encoder) -> ExampleBuilder:
        builder = cls(files, settings.data, encoder, settings.train.seq_len)
        builder.new_tokens = answer_room(settings)
        if {"exact_match", "final_number"} & set(settings.grpo.reward or ()):
            builder.shapes = _KeyedPromptShapes
        return builder

    def recipe(self) -> list[object]:
        return [*super().recipe(), "prompts", self.new_tokens, self.shapes is PromptShapes]

    def examples(self) -> Iterator[Example]:
        found = False
        for example in self._each_row(self._prompt):
            found = True
            yield example
        if not found:
            raise self._nothing_is_left(f"Check data.source and train.seq_len ({self.seq_len:,}).")

    def _prompt(self, row: Row) -> Example | None:
        if not any(turn.content.strip() for turn in row.turns if turn.role == "user"):
            self.tally.add("no_prompt", self.place(row))
            return None
        pieces, is_vast = self._pieces(row, self.encoder.as_context(row.turns))
        is_begun = row.turns[-1].is_answer
        pieces = pieces[:-1] if is_begun else pieces  # without the answer's end token
        ids, room = self.encoder.encode_all([pieces])[0].ids, self.seq_len - self.new_tokens
        self.tally.add_length(len(ids), is_exact=not is_vast)
        if is_vast or len(ids) > room:
            if not self._may_shorten(row, len(ids) + self.new_tokens):
                return None
            if is_begun:
                self.tally.add("too_long", self.place(row))
                return None
            ids = np.array(self.encoder.fitted_prompt(row.turns, room, self.data.too_long)[0])
            self.tally.add("shortened", self.place(row))
        return Example(row, Encoded(ids, np.zeros(len(ids), bool)), row.columns)
