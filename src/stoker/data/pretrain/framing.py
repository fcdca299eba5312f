"""Documents that spell their own start and end tokens, or that a chat template has written."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from stoker.data.account import Account
from stoker.data.examples.chat_template import ChatTemplate
from stoker.data.examples.encoding import Encoder
from stoker.data.examples.pieces import Piece, without_endings, without_start
from stoker.data.tokenizer.base import Tokenizer, any_of
from stoker.errors import StokerError

EDGE_CHARS = 200


class Passage(NamedTuple):
    """A document, or one part of a long one."""

    text: str
    ends_document: bool
    opening_ids: Sequence[int] = ()  # that go before its tokens
    is_templated: bool = False


class Framing:
    """Gives each document one end token, and no more than one start token."""

    def __init__(self, tokenizer: Tokenizer, reader_version: int) -> None:
        self.tokenizer, self.reads_spellings = tokenizer, reader_version >= 3
        ids = tokenizer.special_ids
        self._special = any_of(filter(str.strip, ids))
        # Where spellings become tokens anyway, the model's other end tokens stay as they are.
        others = () if tokenizer.prompting.parse_special_tokens else tokenizer.base_end_ids
        self._ends = [tokenizer.end_token, *(token for token in ids if ids[token] in others)]

    def recipe(self) -> list[object]:
        """What decides the tokens beside the tokenizer's fingerprint, for the cache's key."""
        tokenizer = self.tokenizer
        own = [tokenizer.chat_template, tokenizer.start_token, sorted(self._ends)]
        return [tokenizer.prompting.parse_special_tokens, *(own if self.reads_spellings else ())]

    @cached_property
    def _chat(self) -> ChatTemplate | None:
        with contextlib.suppress(StokerError):  # Plain text does not need a template that works.
            return ChatTemplate(self.tokenizer)
        return None

    def is_templated(self, text: str) -> bool:
        if not (self.reads_spellings and self.tokenizer.chat_template):
            return False
        # Most text fails this, and then the template is never compiled.
        if not self._special.search(text[:EDGE_CHARS] + text[-EDGE_CHARS:]):
            return False
        return bool(self._chat and self._chat.habits.wrote_chat(text))

    def passages(self, texts: Iterable[tuple[str, bool]], account: Account) -> Iterator[Passage]:
        """`account` counts the templated documents, and the spellings that stay text."""
        is_first = True
        for text, ends_document in texts:
            if is_first and ends_document and self.is_templated(text):
                account.templated += 1
                yield self._templated(text)
                continue
            passage = self._plain(text, is_first, ends_document)
            account.add_text(passage.text, self.tokenizer)
            yield passage
            is_first = ends_document

    def _plain(self, text: str, is_first: bool, is_last: bool) -> Passage:
        tokenizer = self.tokenizer
        opening = tokenizer.opening_ids if is_first else []
        if not self.reads_spellings:
            return Passage(text, is_last, opening)
        if is_last:
            text = without_endings(text, self._ends)
        start = tokenizer.start_token
        is_parsed = tokenizer.prompting.parse_special_tokens
        if is_first and start and text.startswith(start) and not is_parsed:
            text, opening = without_start(text, start), [tokenizer.special_ids[start]]
        return Passage(text, is_last, opening)

    def _templated(self, text: str) -> Passage:
        assert self._chat
        habits = self._chat.habits
        if habits.wrote(text) and (ends := list(self._chat.stop.finditer(text))):
            text = text[: ends[-1].end()]  # An end token after a cue would teach empty answers.
        text = without_endings(habits.with_one_start(text.lstrip()), [habits.end]) + habits.end
        return Passage(text, True, is_templated=True)

    def encode(self, passages: Sequence[Passage]) -> list[list[int]]:
        plain = iter(self.tokenizer.encode_batch([p.text for p in passages if not p.is_templated]))
        chats = [[Piece(p.text, "frame")] for p in passages if p.is_templated]
        templated = iter(Encoder(self._chat).encode_all(chats) if chats and self._chat else ())
        return [
            next(templated).ids.tolist() if p.is_templated else self._framed(p, next(plain))
            for p in passages
        ]

    def _framed(self, passage: Passage, ids: list[int]) -> list[int]:
        parses, end_id = self.tokenizer.prompting.parse_special_tokens, self.tokenizer.end_id
        if not (parses and ids[:1] == passage.opening_ids):
            ids[:0] = passage.opening_ids
        if passage.ends_document and not (parses and ids[-1:] == [end_id]):
            ids.append(end_id)
        return ids
