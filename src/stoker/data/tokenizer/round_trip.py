"""Checking that a tokenizer decodes to the text that it encoded. Case and spacing may change."""

import re
import unicodedata
from collections.abc import Sequence

import tokenizers

from stoker.errors import StokerError

_WORDS = ("Hello", "world", "the", "cat", "sees", "a", "river", "你好", "世界")
_RARE = "\N{EGYPTIAN HIEROGLYPH A001}"  # It shows what becomes of text outside the vocabulary.
# Code points that sample the bytes of UTF-8: ASCII, continuation bytes and lead bytes.
_SAMPLE = [*range(0x21, 0x7F), *range(0xC0, 0x100), *range(0xA1, 0x800, 0x40)]
_SAMPLE += [*range(0x0705, 0x10000, 0x1000), 0x0905, 0x1F600, ord(_RARE)]


def garbled(backend: tokenizers.Tokenizer) -> tuple[str, str] | None:
    """Returns a text of known words and what it comes back as, or None if it comes back intact."""
    unknown = _round_trip(backend, _RARE)
    known = [
        word
        for word in _WORDS
        if not (unknown and unknown in _round_trip(backend, word))
        and all(_round_trip(backend, character) for character in word)
    ]
    decoded = _round_trip(backend, text := " ".join(known))
    return None if _folded(decoded) == _folded(text) else (text, decoded)


def require_round_trip(backend: tokenizers.Tokenizer, name: object) -> None:
    if failure := garbled(backend):
        raise StokerError(
            "The tokenizer of {name} fails a round trip: {text!r} comes back as {decoded!r}. Fix "
            "its tokenizer.json, whose pre_tokenizer and decoder must fit its vocabulary, or use "
            "another tokenizer.",
            name=name,
            text=failure[0],
            decoded=failure[1],
        )


class LostCharacters:
    """A tokenizer with a small alphabet and no unknown token drops other characters, silently."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend, self._known_good = backend, set[str]()
        self._loses_any = any(self._loses(chr(code)) for code in _SAMPLE)

    def require_none(self, texts: Sequence[str]) -> None:
        for text in texts if self._loses_any else ():
            if not self._known_good.issuperset(text):
                self._check(text)

    def _check(self, text: str) -> None:
        if lost := set(filter(self._loses, set(text) - self._known_good)):
            # An added token may hold characters that are not tokens by themselves.
            for token in self.backend.get_added_tokens_decoder().values():
                if not (token.special and self.backend.encode_special_tokens):
                    text = text.replace(token.content, " ")
        self._known_good |= set(text) - lost
        if dropped := [character for character in dict.fromkeys(text) if character in lost]:
            index = text.index(dropped[0])
            raise StokerError(
                "The tokenizer would drop {dropped} from the text {text!r}: its vocabulary lacks "
                "these characters, and it has no unknown token. Use a model or tokenizer that "
                "covers this text, add them with --tokenizer.add_tokens when training, or take "
                "them out of the text.",
                dropped=" ".join(dropped[:10]),
                text=text[max(index - 20, 0) : index + 20],
            )

    def _loses(self, character: str) -> bool:
        """White space, and what a normaliser removes, are dropped on purpose."""
        normalizer = self.backend.normalizer
        if not (normalizer.normalize_str(character) if normalizer else character).strip(" ▁"):
            return False
        if character.isspace() or not character.isprintable():
            return False
        decoded = _round_trip(self.backend, character)
        return not decoded or (decoded != character and "\N{REPLACEMENT CHARACTER}" in decoded)


def _round_trip(backend: tokenizers.Tokenizer, text: str) -> str:
    try:
        ids = backend.encode(text, add_special_tokens=False).ids
    except Exception:  # Some models raise at text outside the vocabulary, with no narrower type.
        return "\N{REPLACEMENT CHARACTER}"
    return backend.decode(ids, skip_special_tokens=False).strip()


def _folded(text: str) -> list[str]:
    """Splits into Latin words and single other characters, among which spaces mean nothing."""
    return re.findall(r"[a-z]+|\S", unicodedata.normalize("NFKC", text).casefold())
