"""What every prompt template gives: turns as text, in pieces that say where the loss falls."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from stoker.data.examples.turns import Turn
from stoker.data.tokenizer.base import Tokenizer, any_of


class Piece(NamedTuple):
    """Special tokens are parsed only in a frame, and only where one piece spells all of one."""

    text: str
    kind: Literal["frame", "source", "target", "target_frame"]


class Rendered(NamedTuple):
    """The text of one example. Its turns say which answers it trains."""

    turns: Sequence[Turn]
    pieces: list[Piece]


class Template(ABC):
    full_source = ""  # Jinja text that can write whatever a row may hold

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.special = any_of(tokenizer.special_ids)

    @abstractmethod
    def pieces(self, turns: Sequence[Turn]) -> list[Piece]:
        """Up to the last answer's end token; or, after a question, to where its answer starts."""

    def examples(self, turns: Sequence[Turn]) -> list[Rendered]:
        """As few as train every answer after the prompt that it would be served with."""
        return [Rendered(turns, self.pieces(turns))]

    def needs_full_source(self, turns: Sequence[Turn]) -> bool:
        return not all(turn.is_plain for turn in turns)

    def is_templated(self, turns: Sequence[Turn]) -> bool:
        """Whether the question is a prompt that the model's chat template has already written."""
        return False

    def without_spelled_ends(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        """Without the spellings of start and end tokens that the template writes as tokens."""
        return turns

    def thinking_switch(self) -> str | None:
        """The template's variable that allows reasoning, if its usual prompt forbids it."""
        return None

    def _end_tokens(self) -> Sequence[str]:
        return ()

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end an answer or a tool call, and all that the base model stops at."""
        tokenizer = self.tokenizer
        ends = [tokenizer.special_ids[end] for end in self._end_tokens()]
        return list(
            dict.fromkeys(
                [*(ends or [tokenizer.end_id]), *tokenizer.base_end_ids, tokenizer.end_id]
            )
        )

    @cached_property
    def stop_tokens(self) -> list[str]:
        ids, stop_ids = self.tokenizer.special_ids, self.stop_ids
        return [token for token in ids if ids[token] in stop_ids and token.strip()]

    def _stripped(self, turns: Sequence[Turn], start: str) -> list[Turn]:
        stripped = list(turns)
        for at, turn in enumerate(turns):
            text = turn.content if at else without_start(turn.content, start)
            text = without_endings(text, self.stop_tokens) if turn.is_answer else text
            if len(text) < len(turn.content):
                stripped[at] = turn._replace(content=text)
        return stripped


def without_start(text: str, start: str) -> str:
    while start and text.startswith(start):
        text = text.removeprefix(start)
    return text


def without_endings(text: str, endings: Sequence[str]) -> str:
    """White space between and after them goes too."""
    trimmed = text.rstrip()
    while ending := next((ending for ending in endings if ending and trimmed.endswith(ending)), ""):
        text = trimmed.removesuffix(ending)
        trimmed = text.rstrip()
    return text


def with_loss_if(trained: bool, answer: Sequence[Piece]) -> Sequence[Piece]:
    if trained:
        return answer
    return [Piece(text, "source" if kind == "target" else "frame") for text, kind in answer]
