"""A run's data: its tokenizer, and the training and validation tokens of each corpus."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from stoker import console
from stoker.config.recipe import DataFacts
from stoker.config.settings import DataSettings, TokenizerSettings
from stoker.console import tr
from stoker.data.cache import Cache
from stoker.data.pretrain.documents import Documents
from stoker.data.pretrain.holdout import Span, complement, split_bounds
from stoker.data.pretrain.store import Store, store_file
from stoker.data.pretrain.windows import (
    EvaluationSequences,
    Mixture,
    ShuffledSequences,
    TokenStream,
    TrainingSequences,
)
from stoker.data.shuffle import derive_seed
from stoker.data.sources import Split, find_files, require_paths, store_prefix
from stoker.data.tokenizer import Tokenizer, open_tokenizer
from stoker.errors import StokerError

Source = Store | Documents


@dataclass
class Corpus:
    tokenizer: Tokenizer
    stores: list[Store]
    eval_stores: list[Store]
    settings: DataSettings
    bpe_vocab_size: int | None = None  # where the tokenizer was trained on this corpus

    def __post_init__(self) -> None:
        splits = [self._split(store) for store in self.stores]
        self.training, self.validation, self.test = ([s[part] for s in splits] for part in range(3))
        if self.eval_stores:
            self.validation = [whole(store) for store in self.eval_stores]
        self.training_tokens = sum(map(len, self.training))
        weights = self.settings.weights or [max(len(stream), 1) for stream in self.training]
        self.probabilities = [weight / sum(weights) for weight in weights]

    def _split(self, store: Store) -> list[TokenStream]:
        """Its training, validation and test tokens."""
        if self.settings.split:
            bounds = split_bounds(
                self.settings.split, len(store.index), self.settings.split_rounding
            )
            spans = itertools.pairwise(map(store.index.start, bounds))
            return [TokenStream(store.tokens, [span]) for span in spans]
        held_out = [] if self.eval_stores else store.info.validation_spans
        parts: list[list[Span]] = [complement(held_out, len(store.tokens)), held_out, []]
        return [TokenStream(store.tokens, spans) for spans in parts]

    @property
    def unigram_entropy(self) -> float:
        entropies = (store.info.unigram_entropy for store in self.stores)
        return sum(
            probability * each
            for probability, each in zip(self.probabilities, entropies, strict=True)
        )

    def facts(self) -> DataFacts:
        vocab_size = self.tokenizer.vocab_size
        return DataFacts(vocab_size, self.training_tokens, bpe_vocab_size=self.bpe_vocab_size)

    def counts(self) -> dict[str, object]:
        return {}  # Each store records its own counts.

    def identity(self) -> dict[str, object]:
        """What must stay the same for a run to resume, wherever the files are."""
        return {
            "training": [store.info.fingerprint for store in self.stores],
            "validation": [store.info.fingerprint for store in self.eval_stores],
        }

    def require_enough_text(self, seq_len: int) -> None:
        shortest = min(map(len, self.training))
        can_validate = max(map(len, self.validation)) > 1
        if self.settings.split and not can_validate:
            console.note(
                tr(
                    "data.split leaves no sequence to validate on, so validation is off.",
                    "data.split 没有给验证集留下任何序列，因此不做验证。",
                )
            )
        if shortest <= seq_len or not (can_validate or self.settings.split):
            raise StokerError(
                f"Too little text: {shortest:,} tokens to train on and "
                f"{max(map(len, self.validation)):,} to validate on, where one sequence takes "
                f"{seq_len + 1:,}. Add text, or lower --train.seq_len."
            )

    def shuffled(self, streams: list[TokenStream], seq_len: int, seed: int) -> TrainingSequences:
        """Endless sequences from `self.training`, `self.validation` or `self.test`."""
        weighted = zip(streams, self._weights_of(streams), strict=True)
        parts = {
            ShuffledSequences(stream, seq_len, derive_seed(seed, "data", index)): weight
            for index, (stream, weight) in enumerate(weighted)
            if len(stream)
        }
        return Mixture(list(parts), list(parts.values())) if len(parts) > 1 else next(iter(parts))

    def documents_in(self, sequences: TrainingSequences, numbers: range) -> list[list[int]]:
        """For each store, the documents that these training sequences touch, counted from 0."""
        found: list[set[int]] = [set() for _ in self.stores]
        for _, stream, start in sequences.locate(np.array(numbers)):
            which = self.training.index(stream)
            at = self.stores[which].index.sequence_at
            for first, end in stream.spans(start, sequences.seq_len + 1):
                found[which].update(range(at(first), at(end - 1) + 1))
        return [sorted(documents) for documents in found]

    def fixed(self, streams: list[TokenStream], seq_len: int, most: int) -> EvaluationSequences:
        return EvaluationSequences(streams, seq_len, most, self._weights_of(streams))

    def _weights_of(self, streams: list[TokenStream]) -> Sequence[float]:
        is_separate = self.eval_stores and streams is self.validation
        return [len(stream) for stream in streams] if is_separate else self.probabilities


def whole(store: Store) -> TokenStream:
    return TokenStream(store.tokens, [(0, len(store.tokens))])


def open_corpus(
    data: DataSettings,
    settings: TokenizerSettings,
    cache: Cache,
    tokenizer: Tokenizer | None = None,
    usual_vocab_size: int | None = None,
) -> Corpus:
    """Prepares whatever is still raw text. A resumed run passes its own `tokenizer`."""
    if data.weights and len(data.weights) != len(data.path or ()):
        raise StokerError(
            f"data.weights has {len(data.weights)} weight(s) for {len(data.path or ())} path(s). "
            "Give one for each path, and quote globs so that the shell leaves them whole."
        )
    if data.split and (len(data.split) > 3 or not data.split[0] or data.eval_path):
        raise StokerError(
            "data.split takes up to three parts, for training, validation and test, such as "
            "949 50 1. The first cannot be 0, and it cannot be combined with data.eval_path."
        )
    sources, own_validation = find_sources(data.path, data, apart=bool(data.weights))
    eval_sources: list[Source] = [Documents(own_validation, data)] if own_validation else []
    if data.eval_path:
        eval_sources, _ = find_sources(data.eval_path, data, "validation")
    if both := _raw_files(sources) & _raw_files(eval_sources):
        console.note(
            tr(
                f"{min(both)} is in both data.path and data.eval_path, "
                "so the validation loss will look better than it is.",
                f"{min(both)} 同时出现在 data.path 和 data.eval_path 中，验证损失会虚低。",
            )
        )
    tokenizer, bpe_vocab_size = tokenizer or _existing_tokenizer(sources, settings), None
    if tokenizer is None:
        corpora = [source for source in sources if isinstance(source, Documents)]
        bpe_vocab_size = settings.vocab_size or usual_vocab_size or default_vocab_size(corpora)
        tokenizer = cache.tokenizer(corpora, replace(settings, vocab_size=bpe_vocab_size))
    tokenizer.use(replace(tokenizer.prompting, parse_special_tokens=data.parse_special_tokens))
    stores, eval_stores = (tokenised(each, tokenizer, cache) for each in (sources, eval_sources))
    _serve_as_chat_model(tokenizer, stores)
    return Corpus(tokenizer, stores, eval_stores, data, bpe_vocab_size)


def _serve_as_chat_model(tokenizer: Tokenizer, stores: Sequence[Store]) -> None:
    """Any chat teaches the template. If most documents are chats, prompts go through it too."""
    chats = sum(store.info.account.templated for store in stores)
    if chats and tokenizer.chat_template:
        tokenizer.knows_template = True
        if 2 * chats > sum(store.info.documents for store in stores):
            tokenizer.use(replace(tokenizer.prompting, format="chat"))


def _raw_files(sources: Sequence[Source]) -> set[Path]:
    return {file.resolve() for s in sources if isinstance(s, Documents) for file in s.files}


def find_sources(
    paths: Sequence[str] | None, data: DataSettings, use: Split = "train", apart: bool = False
) -> tuple[list[Source], list[Path]]:
    """Prepared stores, and raw files: a corpus for each path if `apart`, and otherwise one.

    Also returns the files of the folders' own validation splits.
    """
    sources: list[Source] = []
    pooled, validation = [], []

    def add_corpus(patterns: Sequence[str]) -> None:
        found = find_files(patterns, data, use).show(use)
        sources.append(Documents(found.files, data))
        validation.extend(found.validation)

    for path in require_paths(paths):
        if prefix := store_prefix(path):
            sources.append(Store(prefix))
        elif apart:
            add_corpus([path])
        else:
            pooled.append(path)
    if pooled:
        add_corpus(pooled)
    return sources, validation


def tokenised(sources: Sequence[Source], tokenizer: Tokenizer, cache: Cache) -> list[Store]:
    stores = [s if isinstance(s, Store) else cache.store(s, tokenizer) for s in sources]
    for store in stores:
        if store.info.tokenizer_fingerprint not in (None, tokenizer.fingerprint):
            raise StokerError(
                f"The store {store.prefix} was made with another tokenizer, or other start and end "
                "tokens. Use the tokenizer that is saved beside it, or prepare it again."
            )
        if store.info.vocab_size > tokenizer.vocab_size:
            raise StokerError(
                f"The store {store.prefix} holds token id {store.info.vocab_size - 1:,}, and the "
                f"tokenizer has only {tokenizer.vocab_size:,} tokens. Name the one that made it."
            )
        store.info.account.show()
        if left_out := store.info.left_out.describe():
            console.note(left_out.translated())
    return stores


def _existing_tokenizer(sources: Sequence[Source], settings: TokenizerSettings) -> Tokenizer | None:
    stores = [source for source in sources if isinstance(source, Store)]
    if settings.path:
        return named_tokenizer(settings.path, settings)
    if stores:
        beside = store_file(stores[0].prefix, "tokenizer")
        if not beside.is_dir():
            raise StokerError(
                f"The store {stores[0].prefix} has no tokenizer beside it. "
                "Name the one that made it with --tokenizer.path."
            )
        return named_tokenizer(beside, settings)
    return None


def named_tokenizer(name: str | Path, settings: TokenizerSettings) -> Tokenizer:
    tokenizer = open_tokenizer(name, settings)
    if settings.vocab_size not in (None, tokenizer.vocab_size):
        console.note(
            tr(
                f"tokenizer.vocab_size is only for training a tokenizer; {name} is used as it "
                f"is, with {tokenizer.vocab_size:,} tokens.",
                f"tokenizer.vocab_size 只在训练分词器时生效；{name} 将原样使用，"
                f"词表大小为 {tokenizer.vocab_size:,}。",
            )
        )
    return tokenizer


def default_vocab_size(corpora: Sequence[Documents]) -> int:
    """A large vocabulary needs much text before its rare tokens are learned."""
    return 8192 if sum(corpus.bytes_on_disk for corpus in corpora) < 200e6 else 32768
