"""Every row is encoded before step 1, and ends up either as an example or in a count."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from stoker.config.settings import DataSettings, Settings
from stoker.console import Text, tr
from stoker.data.account import Account
from stoker.data.column_template import BadRow
from stoker.data.examples.encoding import Encoded, Encoder
from stoker.data.examples.pieces import Piece, Rendered
from stoker.data.examples.rows import Row, read_rows
from stoker.data.examples.shapes import Shapes
from stoker.data.examples.shortening import MOST_CHARS_A_TOKEN
from stoker.data.examples.template_kwargs import given_kwargs
from stoker.data.examples.template_messages import reasoning_of
from stoker.data.examples.turns import Turn
from stoker.data.pretrain.documents import refuse_unless_skipping
from stoker.errors import StokerError

Made = TypeVar("Made")
ROWS_AT_ONCE, PLACES_KEPT = 256, 3
FATES = {
    "shortened": Text("shortened to fit", "已截断"),
    "lost_answers": Text("of those, lost whole exchanges", "其中丢掉整轮对话"),
    "too_long": Text("dropped: too long", "丢弃：过长"),
    "long_target": Text("dropped: target alone too long", "丢弃：仅目标就已过长"),
    "long_tools": Text("dropped: tools and targets too long", "丢弃：工具定义加目标过长"),
    "unwanted": Text("dropped: marked as not to learn", "丢弃：标记为不学习"),
    "empty_target": Text("dropped: empty target", "丢弃：目标为空"),
    "no_answer": Text("dropped: a prompt with no answer", "丢弃：只有提问，没有回答"),
    "no_prompt": Text("dropped: no prompt", "丢弃：没有提示"),
    "equal": Text("dropped: chosen and rejected are equal", "丢弃：chosen 与 rejected 相同"),
    "equal_once_cut": Text("dropped: equal once cut to fit", "丢弃：截断后两者相同"),
    "broken": Text("dropped: cannot be read", "丢弃：无法读取"),
    "empty_source": Text("kept, with an empty source", "保留：输入为空"),
    "unanswered": Text("kept, without an unanswered last turn", "保留：去掉了没有回答的最后一轮"),
    "templated": Text("kept as they are: already templated", "原样保留：已套用模板"),
    "split": Text("split: the template rewrites earlier turns", "已拆分：模板会改写之前的轮次"),
    "greeting": Text("kept, with the opening answer as context", "保留：开场白只作为上下文"),
    "lost_reasoning": Text("kept, but the template omits reasoning", "保留：模板略去了思考过程"),
    "lost_text": Text(
        "kept, but the template omits text by a call", "保留：模板略去了调用旁的文字"
    ),
}


@dataclass
class Tally:
    rows: int = 0
    longest: int = 0  # tokens of a row before it was shortened or dropped
    longest_is_exact: bool = True
    has_tools_or_reasoning: bool = False
    needs_full_template: bool = False
    template_kwargs: dict[str, Any] | None = None  # those that all rows share
    counts: dict[str, int] = field(default_factory=dict)
    places: dict[str, list[str]] = field(default_factory=dict)

    def add(self, fate: str, place: str, count: int = 1) -> None:
        self.counts[fate] = self.counts.get(fate, 0) + count
        self.places[fate] = [*self.places.get(fate, []), place][:PLACES_KEPT]

    def add_kwargs(self, kwargs: Mapping[str, Any]) -> None:
        shared = kwargs if self.template_kwargs is None else self.template_kwargs
        self.template_kwargs = {n: value for n, value in shared.items() if kwargs.get(n) == value}

    def add_length(self, tokens: int, is_exact: bool) -> None:
        self.longest = max(self.longest, tokens)
        self.longest_is_exact &= is_exact


class Example(NamedTuple):
    row: Row
    encoded: Encoded
    columns: Mapping[str, Any] | None = None  # They are stored beside the tokens.

    @property
    def source_hash(self) -> int:
        """Hashes the first user turn, so that branches of one conversation stay in one split."""
        asked = next((turn for turn in self.row.turns if turn.role == "user"), self.row.turns[0])
        return _hash(asked.content.strip())

    @property
    def row_hash(self) -> int:
        return _hash(repr([(t.role, t.content.strip(), *t.functions) for t in self.row.turns]))


class ExampleBuilder:
    """For SFT. Preference pairs and prompts have a subclass each."""

    shapes: ClassVar[type[Shapes]] = Shapes
    examples_a_row: ClassVar[int] = 1

    def __init__(
        self, files: Sequence[Path], data: DataSettings, encoder: Encoder, seq_len: int
    ) -> None:
        self.files, self.data, self.encoder, self.seq_len = files, data, encoder, seq_len
        self.tally, self.account = Tally(), Account()

    @classmethod
    def for_run(
        cls, files: Sequence[Path], settings: Settings, encoder: Encoder
    ) -> "ExampleBuilder":
        return cls(files, settings.data, encoder, settings.train.seq_len)

    def recipe(self) -> list[object]:
        """The settings that shape the examples, for the cache's key."""
        return [self.seq_len, self.data.source, self.data.target, self.data.too_long]

    def examples(self) -> Iterator[Example]:
        usable = self._each_row(self._usable)
        found, has_prompts = False, self.data.reader_version == 1
        while batch := list(itertools.islice(usable, ROWS_AT_ONCE)):
            pieces = [example.pieces for _, examples, _ in batch for example in examples]
            encoded = iter(self.encoder.encode_all(pieces))
            for row, examples, is_vast in batch:
                has_prompts = has_prompts or not all(turn.is_answer for turn in row.turns)
                wholes = [
                    Example(row._replace(turns=turns), next(encoded)) for turns, _ in examples
                ]
                for example in self._fitted(wholes, is_vast):
                    found = True
                    yield example
        if not found:
            remedy = f"Check data.source, data.target and train.seq_len ({self.seq_len:,})."
            if self.tally.counts.keys() == {"no_answer"}:
                remedy = "Its rows are prompts alone, and fine-tuning needs the assistant's turns."
            raise self._nothing_is_left(remedy)
        if not has_prompts:
            raise StokerError(
                f"{self.files[0]} holds the assistant's turns alone, which is text for "
                "pretraining. Name its column, as in --data.text messages.content."
            )

    def _nothing_is_left(self, remedy: str) -> StokerError:
        counts = "".join(f"; {n:,} {FATES[fate]}" for fate, n in self.tally.counts.items())
        return StokerError(
            f"No example is left of {self.files[0]}: it has {self.tally.rows:,} row(s){counts}. "
            f"{remedy}"
        )

    def place(self, row: Row) -> str:
        return row.whole_place if len(self.files) > 1 else row.place

    def _each_row(self, make: Callable[[Row], Made | None]) -> Iterator[Made]:
        """What `make` makes of each row. It counts those that it gives None for."""
        label = tr("Checking rows", "正在检查数据")
        for row in read_rows(self.files, self.shapes(self.data), self.account, label):
            self.tally.rows += row.lines
            try:
                if row.problem:
                    raise BadRow(row.problem)
                if (made := make(self._with_thinking_allowed(row))) is not None:
                    yield made
            except BadRow as error:
                refuse_unless_skipping(self.data, row.file, row.place, str(error))
                self.tally.add("broken", self.place(row), row.lines)

    def _with_thinking_allowed(self, row: Row) -> Row:
        """A row with reasoning turns thinking on, where a template has it off unless asked."""
        switch = self.encoder.template.thinking_switch()
        sides = row.turns, row.rejected
        if not (switch and any(reasoning_of(t) for side in sides for t in side if t.is_target)):
            return row
        kwargs = row.turns[-1].template_kwargs
        if switch in kwargs or switch in given_kwargs(self.data):
            return row
        kwargs = {**kwargs, switch: True}
        turns, rejected = ([t._replace(template_kwargs=kwargs) for t in side] for side in sides)
        return row._replace(turns=turns, rejected=rejected)

    def _usable(self, row: Row) -> tuple[Row, list[Rendered], bool] | None:
        if not (turns := self._answered_turns(row)):
            return None
        clipped, is_vast = self._clipped(turns)
        examples = self.encoder.template.examples(clipped)
        self._account_for(row, clipped, [piece for each in examples for piece in each.pieces])
        if len(examples) > 1:
            self.tally.add("split", self.place(row))
        if sum(_targets(each.turns) for each in examples) < _targets(turns):
            self.tally.add("greeting", self.place(row))
        if is_vast:  # Shortening needs the whole texts, whose ends it may keep.
            examples = [each._replace(turns=_unclipped(each.turns, turns)) for each in examples]
        return row, examples, is_vast

    def _clipped(self, turns: Sequence[Turn]) -> tuple[Sequence[Turn], bool]:
        """A huge text is clipped before tokenising. Also whether one was."""
        chars = self.seq_len * MOST_CHARS_A_TOKEN
        if all(turn.chars <= chars for turn in turns):
            return turns, False
        return [turn.clipped(slice(chars)) for turn in turns], True

    def _pieces(self, row: Row, turns: Sequence[Turn]) -> tuple[list[Piece], bool]:
        """For turns that must stay one sequence: its pieces, and whether a text was clipped."""
        clipped, is_vast = self._clipped(turns)
        pieces = self.encoder.template.pieces(clipped)
        self._account_for(row, clipped, pieces)
        if _targets(turns) > 1 and len(self.encoder.template.examples(clipped)) > 1:
            raise BadRow(
                "one side has several answers, and the chat template rewrites the earlier ones, so "
                "no one sequence has each answer after the prompt that it is served with; end "
                "both sides at the first answer in which they differ"
            )
        return pieces, is_vast

    def _account_for(self, row: Row, turns: Sequence[Turn], pieces: Sequence[Piece]) -> None:
        """Counts special tokens' spellings, and whatever the template left out."""
        template, tally = self.encoder.template, self.tally
        tally.add_kwargs(turns[-1].template_kwargs)
        if template.is_templated(turns):
            if turns is not row.rejected:
                tally.add("templated", self.place(row))
            return
        turns = template.without_spelled_ends(turns)
        for turn in turns:
            for text in (turn.content, turn.reasoning, *map(str, turn.functions)):
                self.account.add_text(text, self.encoder.tokenizer)
        tally.has_tools_or_reasoning |= not all(turn.is_plain for turn in turns)
        tally.needs_full_template |= template.needs_full_source(turns)
        written = "".join(piece.text for piece in pieces)
        answers = [turn for turn in turns if turn.is_target]
        if any(reasoning_of(turn) not in written for turn in answers):
            tally.add("lost_reasoning", self.place(row))
        beside_calls = (
            turn.content.rpartition("</think>")[2] for turn in answers if turn.functions
        )
        if any(text.strip() not in written for text in beside_calls):
            tally.add("lost_text", self.place(row))

    def _answered_turns(self, row: Row) -> Sequence[Turn]:
        answers = [at for at, turn in enumerate(row.turns) if turn.is_target]
        if row.turns and not answers:
            is_answered = any(turn.is_answer for turn in row.turns)
            self.tally.add("unwanted" if is_answered else "no_answer", self.place(row))
            return []
        bare = self.encoder.template.without_spelled_ends(row.turns)
        is_full = (bare[at].content.strip() or bare[at].functions for at in answers)
        if not (answers and all(is_full)):
            self.tally.add("empty_target", self.place(row))
            return []
        if answers[-1] + 1 < len(row.turns):
            self.tally.add("unanswered", self.place(row))
        questions = (turn for turn in row.turns[: answers[-1]] if turn.role == "user")
        has_opening = any(turn.content.strip() for turn in row.turns[: answers[0]])
        if not (has_opening and all(turn.content.strip() for turn in questions)):
            self.tally.add("empty_source", self.place(row))
        return row.turns[: answers[-1] + 1]

    def _may_shorten(self, row: Row, length: int) -> bool:
        """For a row that is too long. Otherwise it is counted as dropped."""
        if self.data.too_long == "stop":
            raise StokerError(
                f"{row.file}, {row.place} has at least {length:,} tokens, and train.seq_len is "
                f"{self.seq_len:,}. Raise that, or set data.too_long to cut_middle or drop."
            )
        if self.data.too_long == "drop":
            self.tally.add("too_long", self.place(row))
        return self.data.too_long != "drop"

    def _fitted(self, wholes: Sequence[Example], is_vast: bool) -> list[Example]:
        """The examples of one row within `seq_len`. The row is counted once."""
        row, length = wholes[0].row, max(len(whole.encoded.ids) for whole in wholes)
        self.tally.add_length(length, is_exact=not is_vast)
        if length <= self.seq_len and not is_vast:
            return list(wholes)
        if not self._may_shorten(row, length):
            return []
        fitted, has_lost = [], False
        for whole in wholes:
            encoded: Encoded | None = whole.encoded
            if is_vast or len(whole.encoded.ids) > self.seq_len:
                turns = whole.row.turns
                encoded, lost = self.encoder.shortened(turns, self.seq_len, self.data.too_long)
                has_lost = has_lost or lost > 0 or encoded is None
            if encoded is not None:
                fitted.append(Example(whole.row, encoded))
        dropped = "long_tools" if row.turns[0].role == "tools" else "long_target"
        self.tally.add("shortened" if fitted else dropped, self.place(row))
        if has_lost and fitted:
            self.tally.add("lost_answers", self.place(row))
        return fitted


def _targets(turns: Sequence[Turn]) -> int:
    return sum(turn.is_target for turn in turns)


def _unclipped(clipped: Sequence[Turn], turns: Sequence[Turn]) -> list[Turn]:
    return [
        whole._replace(trained=part.trained) for part, whole in zip(clipped, turns, strict=False)
    ]


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])
