"""Tokenising turns, and truncating rows that are too long."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stoker.data.examples.pieces import Piece, Template
from stoker.data.examples.shortening import MOST_CHARS_A_TOKEN, Sources
from stoker.data.examples.turns import Turn


class Encoded(NamedTuple):
    ids: np.ndarray
    loss_mask: np.ndarray  # True for the tokens that count in the loss

    def prompt_and_answer(self) -> tuple[list[int], list[int]]:
        start = int(self.loss_mask.argmax()) or len(self.ids)
        return self.ids[:start].tolist(), self.ids[start:].tolist()


class _Run(NamedTuple):
    """Text that is tokenised in one go, or a special token's id."""

    content: str | int
    has_loss: bool
    is_source: bool = False


class Encoder:
    is_version_1 = False  # That version tokenised an answer as if it followed a special token.

    def __init__(self, template: Template) -> None:
        self.template, self.tokenizer = template, template.tokenizer

    def encode(self, turns: Sequence[Turn]) -> Encoded:
        return self.encode_all([self.template.pieces(turns)])[0]

    def prompt(self, question: str) -> list[int]:
        return self.encode([Turn("user", question)]).ids.tolist() or [self.tokenizer.end_id]

    def fitted_prompt(self, turns: Sequence[Turn], most: int, cut: str) -> tuple[list[int], bool]:
        """The prompt for an answer to the last turn, and whether it was truncated."""
        if not turns or self._fits(turns, most):
            ids = self.encode(turns).ids.tolist() if turns else []
            return ids or [self.tokenizer.end_id], False
        # The oldest exchanges go first, whichever end a source is cut at.
        fewer = self._fewer_exchanges(self.as_context(turns), most, cut_start=True)
        encoded = self._with_sources_cut(fewer, most, cut) or self.encode(fewer)
        return encoded.ids[-most:].tolist(), True

    def encode_all(self, rows: Sequence[Sequence[Piece]]) -> list[Encoded]:
        runs = [list(self._runs(pieces, sources_apart=False)) for pieces in rows]
        return [joined(row, ids) for row, ids in zip(runs, self._ids(runs), strict=True)]

    def shortened(self, turns: Sequence[Turn], most: int, cut: str) -> tuple[Encoded | None, int]:
        """At `most` tokens, or None if the target leaves no room; and the answers that were lost.

        A conversation first loses whole exchanges, since an answer makes no sense without its
        question. Then the longest sources are cut, where `cut`, a value of `data.too_long`, says.
        """
        fewer = self._exchanges_to_train(turns, most, cut)
        lost = sum(turn.is_target for turn in turns) - sum(turn.is_target for turn in fewer)
        if not any(turn.is_target for turn in fewer):
            return None, lost
        return self._with_sources_cut(fewer, most, cut), lost

    def as_context(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        return [turn._replace(trained=False) for turn in turns]

    def _exchanges_to_train(self, turns: Sequence[Turn], most: int, cut: str) -> Sequence[Turn]:
        fewer = self._fewer_exchanges(turns, most, cut_start=cut == "cut_start")
        if any(turn.is_target for turn in fewer):
            return fewer
        return self._fewer_exchanges(turns, most, cut_start=True)  # The rest was only context.

    def _with_sources_cut(self, turns: Sequence[Turn], most: int, cut: str) -> Encoded | None:
        """The shorter text goes through the template again, so the prompt is still as served."""
        if len(turns) > 2 and self._fits(turns, most):
            return self.encode(turns)
        if any(turn.is_target and turn.chars > most * MOST_CHARS_A_TOKEN for turn in turns):
            return None
        sources = Sources(turns, self.tokenizer, most, cut)
        # Tokens merge where texts meet, so the room is an estimate until the whole is encoded.
        room = min(most - len(self.encode(sources.emptied()).ids) + sources.count, sources.tokens)
        while shorter := sources.within(room):
            encoded = self.encode(shorter)
            if len(encoded.ids) <= most:
                return encoded
            room -= len(encoded.ids) - most
        return None

    def _fits(self, turns: Sequence[Turn], most: int) -> bool:
        is_vast = any(turn.chars > most * MOST_CHARS_A_TOKEN for turn in turns)
        return not is_vast and len(self.encode(turns).ids) <= most

    def _fewer_exchanges(self, turns: Sequence[Turn], most: int, cut_start: bool) -> Sequence[Turn]:
        system = list(itertools.takewhile(lambda turn: turn.role in ("tools", "system"), turns))
        ends = [at + 1 for at, turn in enumerate(turns[:-1]) if turn.is_answer]
        ends = [end for end in ends if turns[end].role == "user"]

        def without(count: int) -> Sequence[Turn]:
            if count == 0:
                return turns
            return [*system, *turns[ends[count - 1] :]] if cut_start else turns[: ends[-count]]

        low, high = min(1, len(ends)), len(ends)
        while low < high:
            middle = (low + high) // 2
            fits = self._fits(without(middle), most)
            low, high = (low, middle) if fits else (middle + 1, high)
        return without(low)

    def _runs(self, pieces: Sequence[Piece], sources_apart: bool) -> Iterator[_Run]:
        """Splits text only where inference would: at special tokens, and before an answer."""
        parts: list[_Run] = []
        for text, kind in pieces:
            has_loss = kind in ("target", "target_frame")
            split = (
                self.template.special.split(text) if kind in ("frame", "target_frame") else [text]
            )
            for number, part in enumerate(split):
                content = self.tokenizer.special_ids[part] if number % 2 else part
                if part:
                    parts.append(_Run(content, has_loss, sources_apart and kind == "source"))
        if not self.is_version_1:
            left, right = self.tokenizer.stripping_ids
            parts = _stripped(_stripped(parts[::-1], left, str.rstrip)[::-1], right, str.lstrip)
        for (is_text, *role), alike in itertools.groupby(
            parts, lambda run: (isinstance(run.content, str), run.has_loss, run.is_source)
        ):
            if is_text:
                yield _Run("".join(str(run.content) for run in alike), *role)
            else:
                yield from alike

    def _ids(self, rows: Sequence[Sequence[_Run]]) -> list[list[list[int]]]:
        """A text is tokenised by what it follows: nothing, a special token, or other text."""
        tokenizer = self.tokenizer
        after_text = tokenizer.encode_inner if self.is_version_1 else tokenizer.encode_continued
        ways = {type(None): tokenizer.encode_batch, int: tokenizer.encode_inner, str: after_text}
        placed = [
            [
                (type(runs[at - 1].content if at else None), run.content)
                for at, run in enumerate(runs)
            ]
            for runs in rows
        ]
        texts = [each for row in placed for each in row if isinstance(each[1], str)]
        ids = {
            kind: iter(encode([str(text) for before, text in texts if before is kind]))
            for kind, encode in ways.items()
        }
        return [
            [[own] if isinstance(own, int) else next(ids[before]) for before, own in row]
            for row in placed
        ]


def _stripped(runs: list[_Run], ids: set[int], strip: Callable[[str], str]) -> list[_Run]:
    """Without the white space that follows any of these tokens, as Phi-3's swallow it."""
    kept, swallows = [], False
    for run in runs:
        if swallows and isinstance(run.content, str):
            if not (text := strip(run.content)):
                continue
            run = run._replace(content=text)
        kept.append(run)
        swallows = run.content in ids
    return kept


def joined(runs: Sequence[_Run], ids: Sequence[list[int]]) -> Encoded:
    tokens = np.fromiter(itertools.chain.from_iterable(ids), np.int64)
    loss_mask = np.repeat(
        np.array([run.has_loss for run in runs], bool), [len(each) for each in ids]
    )
    loss_mask[:1] = False  # The first token has no context to be predicted from.
    return Encoded(tokens, loss_mask)
