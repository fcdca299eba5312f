"""PanGu-α's tokenizer: jieba finds the words, and SentencePiece splits them into pieces."""

import functools
import hashlib
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stoker.data.tokenizer.base import Tokenizer
from stoker.errors import StokerError
from stoker.extras import import_needed
from stoker.i18n import Message

KIND = "pangu"
SAVED_FILE = "vocab.model"
END_TOKEN = "<eot>"  # The vocabulary has <eod> too, but PanGu's corpora do not use it.

# Spaces separate the words, so real spaces and newlines are escaped as these characters.
_SPACE, _NEWLINE = "\u2582", "\u2583"
_TO_MARKS = str.maketrans({" ": _SPACE, "\n": _NEWLINE})
_FROM_MARKS = str.maketrans({_SPACE: " ", _NEWLINE: "\n", " ": None, "▁": None})
_SPECIAL = re.compile(r"</?[a-z]\w*>")


def split_words(text: str) -> list[str]:
    """Returns words that concatenate to the text. `<` and `>` stand alone, so form no token."""
    return _segmenter().lcut(text)


def optional_library(name: str) -> Any:
    # jieba's source is older than the warnings that Python and setuptools now give.
    with warnings.catch_warnings(action="ignore"):
        return import_needed(name, Message("This vocabulary"))


@functools.cache
def _segmenter() -> Any:
    """Sets jieba up directly. Its own start-up logs, and trusts a cache in the shared /tmp."""
    segmenter = optional_library("jieba").Tokenizer()
    segmenter.FREQ, segmenter.total = segmenter.gen_pfdict(segmenter.get_dict_file())
    segmenter.initialized = True
    return segmenter


class PanguTokenizer(Tokenizer):
    def __init__(
        self,
        path: Path,
        end_token: str | None = None,
        start_token: str | None = None,
        add_start: bool = False,
    ) -> None:
        optional_library("jieba")
        self._model = path.read_bytes()
        self._pieces = optional_library("sentencepiece").SentencePieceProcessor()
        try:
            self._pieces.load_from_serialized_proto(self._model)
        except RuntimeError:
            raise StokerError("{path} is not a SentencePiece model.", path=path) from None
        if self._id_of(END_TOKEN) is None and self._id_of(_SPACE) is None:
            raise StokerError(
                "{path} is a SentencePiece model, but not one of PanGu's kind: it has neither "
                "<eot> nor the space mark. Give its Hugging Face folder or tokenizer.json.",
                path=path,
            )
        super().__init__(len(self._pieces), end_token or END_TOKEN, start_token, add_start)

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        spaced = (" ".join(word.translate(_TO_MARKS) for word in split_words(t)) for t in texts)
        return [self._pieces.encode(text) for text in spaced]

    def decode(self, ids: Sequence[int]) -> str:
        return self._pieces.decode(list(map(int, ids))).translate(_FROM_MARKS)

    def _id_of(self, token: str) -> int | None:
        token_id = self._pieces.piece_to_id(token)
        return token_id if self._pieces.id_to_piece(token_id) == token else None

    def _special_tokens(self) -> list[str]:
        pieces = map(self._pieces.id_to_piece, range(self.vocab_size))
        return [piece for piece in pieces if _SPECIAL.fullmatch(piece)]

    def _count_bytes(self) -> np.ndarray:
        def size(token_id: int) -> int:
            if self._pieces.is_byte(token_id):
                return 1
            text = self.decode([token_id])
            return 0 if _SPECIAL.fullmatch(text) else len(text.encode())

        return np.fromiter(map(size, range(self.vocab_size)), np.int64)

    def _rules(self) -> list[Any]:
        return [KIND, hashlib.sha256(self._model).hexdigest()]

    def _save_vocabulary(self, folder: Path) -> dict[str, Any]:
        (folder / SAVED_FILE).write_bytes(self._model)
        return {"stoker_kind": KIND}
