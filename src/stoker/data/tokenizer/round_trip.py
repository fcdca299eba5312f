"""Whether a tokenizer gives back the text that it is given. Case and spacing may be normalised."""

import re
import unicodedata
from collections.abc import Sequence

import tokenizers

from stoker.errors import StokerError

_WORDS = ("Hello", "world", "the", "cat", "sees", "a", "river", "你好", "世界")
_RARE = "\N{EGYPTIAN HIEROGLYPH A001}"  # It shows what becomes of text outside the vocabulary.
# Between them, these hold every byte that UTF-8 uses for text.
_SAMPLE = [*range(0x21, 0x7F), *range(0xC0, 0x100), *range(0xA1, 0x800, 0x40)]
_SAMPLE += [*range(0x0705, 0x10000, 0x1000), 0x0905, 0x1F600, ord(_RARE)]


def garbled(backend: tokenizers.Tokenizer) -> tuple[str, str] | None:
    """A text within the vocabulary and what becomes of it, if that is another text."""
    unknown = _round_trip(backend, _RARE)
    known = [
        word
        for word in _WORDS
        if not (unknown and unknown in _round_trip(backend, word)) and not _dropped(backend, word)
    ]
    back = _round_trip(backend, text := " ".join(known))
    return None if _folded(back) == _folded(text) else (text, back)


def require_round_trip(backend: tokenizers.Tokenizer, name: object) -> None:
    if found := garbled(backend):
        raise StokerError(
            f"The tokenizer of {name} fails a round trip: {found[0]!r} comes back as {found[1]!r}. "
            "Mend its tokenizer.json, whose pre_tokenizer and decoder must fit its vocabulary, "
            "or use another tokenizer."
        )


class LostCharacters:
    """A tokenizer with a small alphabet and no unknown token drops other characters, silently."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend, self._kept = backend, set[str]()
        self._loses_any = any(self._loses(chr(code)) for code in _SAMPLE)

    def require_none(self, texts: Sequence[str]) -> None:
        for text in texts if self._loses_any else ():
            if not self._kept.issuperset(text):
                self._check(text)

    def _check(self, text: str) -> None:
        if lost := {character for character in set(text) - self._kept if self._loses(character)}:
            # An added token may hold characters that are not tokens by themselves.
            added = self.backend.get_added_tokens_decoder().values()
            for token in added:
                if not (token.special and self.backend.encode_special_tokens):
                    text = text.replace(token.content, " ")
        self._kept |= set(text) - lost
        if found := [character for character in dict.fromkeys(text) if character in lost]:
            at = text.index(found[0])
            raise StokerError(
                f"The tokenizer would drop {' '.join(found[:10])} from the text "
                f"{text[max(at - 20, 0) : at + 20]!r}: its vocabulary lacks these characters, and "
                "it has no unknown token. Use a model or tokenizer that covers this text, add "
                "them with --tokenizer.add_tokens when training, or take them out of the text."
            )

    def _loses(self, character: str) -> bool:
        """White space, and what a normaliser removes, are dropped on purpose."""
        normalizer = self.backend.normalizer
        if not (normalizer.normalize_str(character) if normalizer else character).strip(" ▁"):
            return False
        if character.isspace() or not character.isprintable():
            return False
        back = _round_trip(self.backend, character)
        return not back or (back != character and "\N{REPLACEMENT CHARACTER}" in back)


def _round_trip(backend: tokenizers.Tokenizer, text: str) -> str:
    try:
        ids = backend.encode(text, add_special_tokens=False).ids
    except Exception:  # Some models raise at text outside the vocabulary, with no narrower type.
        return "\N{REPLACEMENT CHARACTER}"
    return backend.decode(ids, skip_special_tokens=False).strip()


def _dropped(backend: tokenizers.Tokenizer, text: str) -> list[str]:
    return [character for character in text if not _round_trip(backend, character)]


def _folded(text: str) -> list[str]:
    """Latin words whole, and other characters one by one, since spaces mean nothing among those."""
    return re.findall(r"[a-z]+|\S", unicodedata.normalize("NFKC", text).casefold())
