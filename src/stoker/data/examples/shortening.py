"""Cutting the texts of turns, so that the long one gives way and a question stays whole."""

import re
from collections.abc import Sequence

from stoker.data.examples.turns import Turn
from stoker.data.tokenizer.base import Tokenizer

MOST_CHARS_A_TOKEN = 256
# The longest text gives way alone down to this share of the room. Then all long ones share it.
LEAST_SHARE = 1 / 8
SHORTEST_USEFUL_TOKENS = 16


class Sources:
    """The texts that may be cut: those without loss, each column of a joined source apart."""

    def __init__(self, turns: Sequence[Turn], tokenizer: Tokenizer, most: int, cut: str) -> None:
        """`cut` is a value of `data.too_long`, and says where a text loses tokens."""
        self.turns, self.tokenizer, self.cut = turns, tokenizer, cut
        self.owners, self.texts = list[int](), list[str]()
        for at, turn in enumerate(turns):
            for part in () if turn.is_target else getattr(turn.content, "parts", [turn.content]):
                head, tail = self._kept(chars := most * MOST_CHARS_A_TOKEN)
                self.owners.append(at)
                self.texts.append(part if len(part) <= chars else _ends(part, head, tail))
        self.ids = tokenizer.encode_batch(self.texts)
        self.tokens = sum(map(len, self.ids))
        self.count = sum(bool(text.strip()) for text in self.texts)

    def emptied(self) -> list[Turn]:
        """The turns with one character of each text, to measure the template's frame."""
        return self._turns([text.strip()[:1] for text in self.texts])

    def within(self, room: int) -> list[Turn] | None:
        """None if the room is too small to keep the short texts."""
        lengths = [len(ids) for ids in self.ids]
        if room < sum(map(bool, lengths)):
            return None
        *others, longest = sorted([0, *lengths])
        limits = list(lengths)
        if room >= self.tokens:
            return self._turns(self.texts)
        if room - sum(others) >= max(room * LEAST_SHARE, 1):
            limits[lengths.index(longest)] = room - sum(others)
        else:
            limits = [level(lengths, room)] * len(lengths)
            if limits[0] < min(max(others), SHORTEST_USEFUL_TOKENS):
                return None
        return self._turns(list(map(self._shortened, self.texts, self.ids, limits)))

    def _kept(self, count: int) -> tuple[int, int]:
        """How many of them come from a text's start, and from its end."""
        head = {"cut_end": count, "cut_start": 0}.get(self.cut, count // 2)
        return head, count - head

    def _shortened(self, text: str, ids: list[int], most: int) -> str:
        """The text itself is sliced, since decoding may not give back its spelling."""
        if len(ids) <= most:
            return text
        head, tail = self._kept(most)
        start, end = (
            self.tokenizer.decode(part).strip("\N{REPLACEMENT CHARACTER}")
            for part in (ids[:head], ids[len(ids) - tail :])
        )
        return _ends(text, len(start), len(end))

    def _turns(self, texts: Sequence[str]) -> list[Turn]:
        contents = dict.fromkeys(self.owners, "")
        for at, text in zip(self.owners, texts, strict=True):
            contents[at] += text
        return [t._replace(content=contents.get(at, t.content)) for at, t in enumerate(self.turns)]


def _ends(text: str, head: int, tail: int) -> str:
    start, end = text[:head], text[max(len(text) - tail, head) :]
    if start and end:  # Halves of two words or numbers would join into a new one.
        start = re.sub(r"(?<=\S) [A-Za-z0-9]{0,20}\Z", "", start)
        end = re.sub(r"\A[A-Za-z0-9]{1,20}(?= )", "", end)
    return start + end


def level(lengths: Sequence[int], room: int) -> int:
    """The most tokens that each source may keep, for all to fit in `room`."""
    for shorter, length in enumerate(sorted(lengths)):
        if length * (len(lengths) - shorter) > room:
            return room // (len(lengths) - shorter)
        room -= length
    return max(lengths, default=0)
