"""A tokenizer of the `tokenizers` library, and the files that one can be read from."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from stoker import files, hub
from stoker.data.tokenizer.base import Tokenizer, templates_by_name
from stoker.data.tokenizer.round_trip import LostCharacters, garbled
from stoker.errors import StokerError
from stoker.i18n import Message

_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<eod>", "[EOS]", "[SEP]")
# In Transformers 4, these tokenizer classes let `add_bos_token` override tokenizer.json.
_CLASSES_WITH_ADD_BOS = ("Llama", "CodeLlama", "Gemma")
_SENTINEL = "\U0010fffe"  # a Unicode noncharacter, added as a token to stand before a text
# These edits to tokenizer.json stop it from putting a space or `▁` before a text.
_NO_PREFIX = {
    r'\{"type": "Prepend", [^}]*\}': '{"type": "Sequence", "normalizers": []}',
    '"prepend_scheme": "always"': '"prepend_scheme": "never"',
    '"add_prefix_space": true': '"add_prefix_space": false',
}

_MODEL_OPTIONS = (
    *("byte_fallback", "ignore_merges", "fuse_unk", "unk_token"),
    *("continuing_subword_prefix", "end_of_word_suffix"),
)


class HuggingFaceTokenizer(Tokenizer):
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        end_token: str,
        start_token: str | None = None,
        add_start: bool = False,
    ) -> None:
        self.backend = backend
        super().__init__(max(backend.get_vocab().values()) + 1, end_token, start_token, add_start)
        backend.no_padding()
        backend.no_truncation()
        # An exported tokenizer must begin a prompt the way that training began a document.
        prefix_token = start_token if add_start else None
        backend.post_processor = _post_processor(prefix_token, self.opening_ids)
        backend.encode_special_tokens = True
        self.unknown_token: str | None = None
        self.vocabulary_files: dict[str, bytes] = {}  # the vocabulary in other programs' formats

    def encode(self, text: str) -> list[int]:
        self._refuse_dropped_characters([text])
        # One text is not worth waking the thread pool for.
        return self.backend.encode(text, add_special_tokens=False).ids

    def _encode_spelling(self, token: str) -> list[int]:
        return self.backend.encode(token, add_special_tokens=False).ids

    @cached_property
    def _lost_characters(self) -> LostCharacters:
        return LostCharacters(self.backend)

    def _refuse_dropped_characters(self, texts: Sequence[str]) -> None:
        if not self.may_drop_characters:
            self._lost_characters.require_none(texts)

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        self._refuse_dropped_characters(texts)
        return _batch_ids(self.backend, texts)

    def encode_inner(self, texts: Sequence[str]) -> list[list[int]]:
        self._refuse_dropped_characters(texts)
        marked = [
            _SENTINEL + text.replace(_SENTINEL, "\N{REPLACEMENT CHARACTER}") for text in texts
        ]
        return [ids[1:] for ids in _batch_ids(self._with_sentinel, marked)]

    def encode_continued(self, texts: Sequence[str]) -> list[list[int]]:
        if self._without_prefix is None:
            return self.encode_inner(texts)
        self._refuse_dropped_characters(texts)
        self._without_prefix.encode_special_tokens = self.backend.encode_special_tokens
        return _batch_ids(self._without_prefix, texts)

    @cached_property
    def _without_prefix(self) -> tokenizers.Tokenizer | None:
        """Returns a copy of the backend that puts no space before a text. None if none is put."""
        rules = json.loads(self.backend.to_str())
        steps = {name: json.dumps(rules[name]) for name in ("normalizer", "pre_tokenizer")}
        edited = dict(steps)
        for pattern, replacement in _NO_PREFIX.items():
            edited = {name: re.sub(pattern, replacement, text) for name, text in edited.items()}
        if edited == steps:
            return None
        rules |= {name: json.loads(text) for name, text in edited.items()}
        return tokenizers.Tokenizer.from_str(json.dumps(rules))

    @cached_property
    def stripping_ids(self) -> tuple[set[int], set[int]]:
        added = self.backend.get_added_tokens_decoder()
        return {n for n in added if added[n].lstrip}, {n for n in added if added[n].rstrip}

    @cached_property
    def _with_sentinel(self) -> tokenizers.Tokenizer:
        """Returns a copy that knows the sentinel. Text after it gets no start-of-text prefix."""
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.add_tokens([tokenizers.AddedToken(_SENTINEL, normalized=False)])
        backend.encode_special_tokens = self.backend.encode_special_tokens
        return backend

    def _parse_special_tokens(self, parse: bool) -> None:
        self.backend.encode_special_tokens = not parse  # True encodes them as plain text.
        vars(self).pop("_with_sentinel", None)

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    def _id_of(self, token: str) -> int | None:
        return self.backend.token_to_id(token)

    def _special_tokens(self) -> list[str]:
        return [added.content for added in self.backend.get_added_tokens_decoder().values()]

    def _count_bytes(self) -> np.ndarray:
        byte_level = self.backend.decoder is not None and self.backend.decoder.decode(["Ġ"]) == " "
        lengths = np.zeros(self.vocab_size, np.int64)
        for token, token_id in self.backend.get_vocab().items():
            if byte_level:
                lengths[token_id] = len(token)
            elif token.startswith("<0x"):
                lengths[token_id] = 1
            else:
                lengths[token_id] = len(token.removeprefix("##").replace("▁", " ").encode())
        for token_id, added in self.backend.get_added_tokens_decoder().items():
            lengths[token_id] = 0 if added.special else len(added.content.encode())
        return lengths

    def _rules(self) -> list[Any]:
        description = json.loads(self.backend.to_str())
        model = description["model"]
        added = {token["content"]: token["id"] for token in description["added_tokens"]}
        splitting = [description["normalizer"], description["pre_tokenizer"]]
        return [model["vocab"], model.get("merges"), added, splitting]

    def cache_key(self) -> list[Any]:
        model, added = self.backend.model, self.backend.get_added_tokens_decoder()
        options = [type(model).__name__, *(getattr(model, name, None) for name in _MODEL_OPTIONS)]
        return [self.fingerprint, options, [added[id_].__getstate__() for id_ in sorted(added)]]

    def _save_vocabulary(self, folder: Path) -> dict[str, Any]:
        files.write_text(folder / "tokenizer.json", self.backend.to_str())
        for name, content in self.vocabulary_files.items():
            (folder / name).write_bytes(content)
        special = self._special_tokens()
        # With these, Transformers reads the folder too. It makes any token named here a special
        # one, so an ordinary token must not be.
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "pad_token": self.pad_token if self.pad_token in special else self.end_token,
            "add_bos_token": self.add_start,
            "add_eos_token": False,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        if self.unknown_token in special:
            config["unk_token"] = self.unknown_token
        if getattr(self.backend.pre_tokenizer, "add_prefix_space", False):
            config["add_prefix_space"] = True  # Transformers 4 would turn it off.
        if self.vocabulary_files:  # Their readers look for the added tokens here.
            added = sorted(self.backend.get_added_tokens_decoder().items())
            config["added_tokens_decoder"] = {str(i): token.__getstate__() for i, token in added}
        return config


def _batch_ids(backend: tokenizers.Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]


def _post_processor(start_token: str | None, ids: list[int]) -> processors.TemplateProcessing:
    if start_token is None:
        return processors.TemplateProcessing(single=["$A"], special_tokens=[])
    # `gguf` knows the entry by the token's name, but `:` and `$` are the template's own syntax.
    name = "start" if ":" in start_token or start_token.startswith("$") else start_token
    return processors.TemplateProcessing(
        single=[name, "$A"],
        pair=[name, "$A", "$B:1"],
        special_tokens=[{"id": name, "ids": ids, "tokens": [start_token]}],
    )


def add_tokens(backend: tokenizers.Tokenizer, tokens: Sequence[str]) -> None:
    """Adds ordinary tokens, not special ones, so their spelling in any text becomes the token."""
    if not all(token.strip() for token in tokens):
        raise StokerError("tokenizer.add_tokens has an empty token.")
    new = [token for token in tokens if backend.token_to_id(token) is None]
    backend.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in new])


def read_json_backend(path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # The library raises no narrower type.
        raise StokerError(
            "{path} is not a Hugging Face tokenizer.json: {error}\n"
            "If it is GPT-2's vocab.json, name its merges file with --tokenizer.merges.",
            path=path,
            error=error,
        ) from None


def read_gpt2_backend(vocab: Path, merges: Path) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
    except Exception as error:  # The library raises no narrower type.
        raise StokerError(
            "{vocab} and {merges} could not be read as GPT-2's vocabulary and merges: {error}",
            vocab=vocab,
            merges=merges,
            error=error,
        ) from None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_common_end_tokens_in(backend))
    return backend


class Pretrained(NamedTuple):
    backend: tokenizers.Tokenizer
    start_token: str | None
    end_token: str | None
    adds_start: bool
    chat_templates: dict[str, str]
    prompting: dict[str, Any]


def read_pretrained(name: str) -> Pretrained:
    """Loads through Transformers, from a folder or a hub name."""
    local = hub.local_files_only(name)
    from transformers import AutoTokenizer, PreTrainedTokenizerFast
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    try:
        loaded = AutoTokenizer.from_pretrained(
            name, trust_remote_code=False, local_files_only=local
        )
        # Transformers 5 builds the rules of the class that is named, whatever tokenizer.json says.
        if garbled(loaded.backend_tokenizer):
            loaded = PreTrainedTokenizerFast.from_pretrained(name, local_files_only=local)
        backend = loaded.backend_tokenizer
        config = get_tokenizer_config(name, local_files_only=local)
    except Exception as error:  # Hub, file and conversion errors share no base class.
        raise StokerError(
            "No tokenizer could be loaded from {name}: {reason}\n"
            "Give a tokenizer.json, a folder or a hub name. HF_ENDPOINT selects a hub mirror.",
            name=name,
            reason=str(error).strip().splitlines()[0],
        ) from None
    if len(loaded) <= len(loaded.all_special_ids):
        raise StokerError("{name} holds no tokenizer files.", name=name)
    adds_start = loaded("a").input_ids[:1] == [loaded.bos_token_id]
    # Transformers 5 ignores this key beside a tokenizer.json, and DeepSeek's rule is nowhere else.
    declared = config.get("add_bos_token")
    can_turn_off = str(config.get("tokenizer_class")).startswith(_CLASSES_WITH_ADD_BOS)
    if loaded.bos_token and (declared is True or (declared is False and can_turn_off)):
        adds_start = declared
    templates = templates_by_name(loaded.chat_template)
    end = loaded.eos_token or loaded.sep_token
    prompting = loaded.init_kwargs.get("stoker_prompting", {})
    return Pretrained(backend, loaded.bos_token, end, adds_start, templates, prompting)


def guess_end_token(backend: tokenizers.Tokenizer, name: object) -> str:
    candidates = _common_end_tokens_in(backend)
    if len(candidates) == 1:
        return candidates[0]
    examples = Message(", for example {tokens}", tokens=Message(" or ").join(candidates))
    raise StokerError(
        "{name} does not say which token ends a document. Name it with "
        "--tokenizer.end_token{examples}.",
        name=name,
        examples=examples if candidates else "",
    )


def _common_end_tokens_in(backend: tokenizers.Tokenizer) -> list[str]:
    return [token for token in _END_TOKENS if backend.token_to_id(token) is not None]
