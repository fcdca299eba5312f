"""The interface of prompt templates: turns become pieces of text that say where the loss falls."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from stoker.data.examples.turns import Turn
from stoker.data.tokenizer.base import Tokenizer, any_of


class Piece(NamedTuple):
    """A stretch of an example's text.

    A "frame" is text from a template. Special tokens are parsed only there, and only if one piece
    spells the whole token. A "source" or "target" is the user's text, and stays plain text. The
    loss falls on "target" and "target_frame".
    """

    text: str
    kind: Literal["frame", "source", "target", "target_frame"]


class Rendered(NamedTuple):
    """The text of one example. `Turn.trained` marks the answers that have a loss in it."""

    turns: Sequence[Turn]
    pieces: list[Piece]


class Template(ABC):
    full_source = ""  # the Jinja text, adapted to write system prompts and tools

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.special = any_of(tokenizer.special_ids)

    @abstractmethod
    def pieces(self, turns: Sequence[Turn]) -> list[Piece]:
        """Renders through the last answer's end token, or as a prompt if a question is last."""

    def examples(self, turns: Sequence[Turn]) -> list[Rendered]:
        """Renders the fewest examples in which each answer follows its inference prompt."""
        return [Rendered(turns, self.pieces(turns))]

    def needs_full_source(self, turns: Sequence[Turn]) -> bool:
        return not all(turn.is_plain for turn in turns)

    def is_templated(self, turns: Sequence[Turn]) -> bool:
        """Tells whether the question is already a prompt in the model's chat template."""
        return False

    def without_start_and_end(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        """Strips start and end tokens from the turns' text, as the template adds them."""
        return turns

    def thinking_switch(self) -> str | None:
        """Returns the template's variable that turns reasoning on, if it is off by default."""
        return None

    def _end_tokens(self) -> Sequence[str]:
        return ()

    @cached_property
    def stop_ids(self) -> list[int]:
        """Lists the tokens that end an answer or a tool call, and the base model's EOS ids."""
        tokenizer = self.tokenizer
        ends = [tokenizer.special_ids[end] for end in self._end_tokens()] or [tokenizer.end_id]
        return list(dict.fromkeys([*ends, *tokenizer.base_end_ids, tokenizer.end_id]))

    @cached_property
    def stop_tokens(self) -> list[str]:
        ids, stop_ids = self.tokenizer.special_ids, self.stop_ids
        return [token for token in ids if ids[token] in stop_ids and token.strip()]

    def _stripped(self, turns: Sequence[Turn], start: str) -> list[Turn]:
        stripped = list(turns)
        for index, turn in enumerate(turns):
            text = turn.content if index else without_start(turn.content, start)
            text = without_endings(text, self.stop_tokens) if turn.is_answer else text
            if len(text) < len(turn.content):
                stripped[index] = turn._replace(content=text)
        return stripped


def without_start(text: str, start: str) -> str:
    while start and text.startswith(start):
        text = text.removeprefix(start)
    return text


def without_endings(text: str, endings: Sequence[str]) -> str:
    """Strips any of these endings, and the white space between and after them."""
    trimmed = text.rstrip()
    while ending := next((ending for ending in endings if ending and trimmed.endswith(ending)), ""):
        text = trimmed.removesuffix(ending)
        trimmed = text.rstrip()
    return text


def with_loss_if(trained: bool, answer: Sequence[Piece]) -> Sequence[Piece]:
    if trained:
        return answer
    return [Piece(text, "source" if kind == "target" else "frame") for text, kind in answer]
