"""What every tokenizer does, and the tokens that start and end a document."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from stoker import files
from stoker.data.tokenizer.named_templates import to_save
from stoker.errors import StokerError

TOKENIZER_VERSION = 2
CONFIG_FILE = "tokenizer_config.json"


@dataclass
class Prompting:
    """The prompt format that the model was trained on. It is saved with the tokenizer."""

    format: Literal["text", "pairs", "chat"] = "text"
    separator: str = "\n"
    parse_special_tokens: bool = False  # from version 2


class Tokenizer(ABC):
    def __init__(
        self, vocab_size: int, end_token: str, start_token: str | None, add_start: bool
    ) -> None:
        self.vocab_size = vocab_size
        self.end_token, self.start_token, self.add_start = end_token, start_token, add_start
        self.end_id = self._require_id(end_token, "end_token")
        self.start_id = (
            None if start_token is None else self._require_id(start_token, "start_token")
        )
        if add_start and start_token is None:
            raise StokerError(
                "tokenizer.add_start needs a start token, and this tokenizer names none. "
                "Name one with --tokenizer.start_token."
            )
        self.opening_ids = [self.start_id] if add_start and self.start_id is not None else []
        self.chat_template: str | None = None
        self.named_templates: dict[str, str] = {}  # all that the model came with
        self.prompting = Prompting()
        # The model came with its chat template or was tuned under it, and did not just borrow it.
        self.knows_template = False
        self.may_drop_characters = False  # Runs of release 0.2 did, and must resume.
        # What the model's maker advises, under the names of Hugging Face's generation_config.json.
        self.sampling_defaults: dict[str, Any] = {}
        self.base_end_ids: list[int] = []  # where the model that it came with stops
        self.pad_token: str | None = None

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Ids of each text alone. A special token's spelling stays text, unless `use` says not."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def _id_of(self, token: str) -> int | None: ...

    @abstractmethod
    def _special_tokens(self) -> list[str]: ...

    @abstractmethod
    def _count_bytes(self) -> np.ndarray: ...

    @abstractmethod
    def _rules(self) -> list[Any]:
        """Everything that decides the ids of a text, as JSON values."""

    @abstractmethod
    def _save_vocabulary(self, folder: Path) -> dict[str, Any]:
        """Returns the entries that the config file needs for this kind of tokenizer."""

    def use(self, prompting: Prompting) -> None:
        if prompting.parse_special_tokens != self.prompting.parse_special_tokens:
            self._parse_special_tokens(prompting.parse_special_tokens)
            vars(self).pop("spelled_as_text", None)
        self.prompting = prompting

    def _parse_special_tokens(self, parse: bool) -> None:
        raise StokerError("data.parse_special_tokens needs a tokenizer in Hugging Face's format.")

    @cached_property
    def spelled_as_text(self) -> re.Pattern[str]:
        """Finds the special tokens whose spelling in a text does not become the token."""
        ids = self.special_ids
        return any_of(token for token in ids if ids[token] not in self._encode_spelling(token))

    def _encode_spelling(self, token: str) -> list[int]:
        return self.encode(token)

    @property
    def serves_chats(self) -> bool:
        """Whether messages go through the chat template, whatever the latest run trained on."""
        return self.prompting.format == "chat" or bool(self.chat_template and self.knows_template)

    @property
    def pad_id(self) -> int | None:
        return None if self.pad_token is None else self._id_of(self.pad_token)

    def encode(self, text: str) -> list[int]:
        """Ids of the text alone, with no start or end token."""
        return self.encode_batch([text])[0]

    def encode_inner(self, texts: Sequence[str]) -> list[list[int]]:
        """For texts that follow other tokens. Some tokenizers mark where a text begins."""
        return self.encode_batch(texts)

    def encode_continued(self, texts: Sequence[str]) -> list[list[int]]:
        """For texts that follow other text. Some also mark the text after each special token."""
        return self.encode_inner(texts)

    @cached_property
    def stripping_ids(self) -> tuple[set[int], set[int]]:
        """The special tokens that swallow white space on their left, and on their right."""
        return set(), set()

    @cached_property
    def special_ids(self) -> dict[str, int]:
        spellings = filter(None, [*self._special_tokens(), self.end_token, self.start_token])
        return {token: self._require_id(token, "end_token") for token in spellings}

    @cached_property
    def control_tokens(self) -> re.Pattern[str]:
        """Finds what Transformers' `skip_special_tokens` skips. Added text, as `<think>`, stays."""
        return any_of(token for token, at in self.special_ids.items() if not self.token_bytes[at])

    def ids_of(self, tokens: Iterable[str]) -> list[int]:
        return [self._require_id(token, "add_tokens") for token in dict.fromkeys(tokens)]

    def encode_prompt(self, text: str) -> list[int]:
        """An empty prompt becomes the token that precedes a document in training."""
        return self.opening_ids + self.encode(text) or [self.end_id]

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """How many bytes of text each id stands for."""
        return self._count_bytes()

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that turn a document into the same ids."""
        parts = [*self._rules(), self.opening_ids, self.end_id]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]

    def cache_key(self) -> list[Any]:
        """Stores record the fingerprint, so it cannot grow. This adds whatever it leaves out."""
        return [self.fingerprint]

    def save(self, folder: Path) -> None:
        """As files that `open_tokenizer` reads."""
        config = {
            "stoker_version": TOKENIZER_VERSION,
            "bos_token": self.start_token,
            "eos_token": self.end_token,
            "stoker_add_start": self.add_start,
            "chat_template": to_save(self.named_templates, self.chat_template),
            "stoker_prompting": asdict(self.prompting),
            "stoker_generation": {
                "end_ids": self.base_end_ids,
                "pad_token": self.pad_token,
                "sampling": self.sampling_defaults,
                "knows_template": self.knows_template,
            },
        }
        files.write_json(folder / CONFIG_FILE, config | self._save_vocabulary(folder))

    def _require_id(self, token: str, setting: str) -> int:
        if (token_id := self._id_of(token)) is None:
            special = " ".join(self._special_tokens()[:12]) or "(it lists no special tokens)"
            raise StokerError(
                f"The tokenizer has no token {token!r}. Set --tokenizer.{setting} to one of its "
                f"own, such as: {special}"
            )
        return token_id


def token_text(token: str | dict[str, str] | None) -> str | None:
    """Of an entry of tokenizer_config.json."""
    return token["content"] if isinstance(token, dict) else token


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """One group, so that `split` keeps what it finds. With no spellings it matches nothing."""
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '^(?!)'})")
