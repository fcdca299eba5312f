"""Pretraining: predicting every token of running text.

Files -> `data.pretrain.corpus` -> shuffled windows -> `Pretraining.batch` -> `next_token_loss`.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from stoker import console
from stoker.config.presets import parameter_count, preset_of
from stoker.config.recipe import MAX_EPOCHS, DataFacts
from stoker.config.settings import Settings, fill
from stoker.console import tr
from stoker.data.batches import Batch, Collator
from stoker.data.cache import Cache
from stoker.data.pretrain.corpus import (
    Corpus,
    default_vocab_size,
    find_sources,
    named_tokenizer,
    open_corpus,
)
from stoker.data.pretrain.documents import Documents
from stoker.data.pretrain.prepare import estimated_text_bytes
from stoker.data.pretrain.store import Store
from stoker.data.pretrain.windows import Sequences
from stoker.data.tokenizer.base import Tokenizer
from stoker.doctor.checks.data import batch_against_model
from stoker.objectives.objective import Description, Objective, Part

TOKENS_PER_PARAMETER = 20  # Hoffmann et al., 2022
MIN_STEPS = 1000
BYTES_PER_TOKEN = 3.6


class Pretraining(Objective):
    formats = ("text",)
    has_full_sequences = True

    @staticmethod
    def open_data(draft: Settings, tokenizer: Tokenizer | None, cache: Cache) -> Corpus:
        corpus = open_corpus(
            draft.data, draft.tokenizer, cache, tokenizer, _named_vocab_size(draft)
        )
        corpus.require_enough_text(draft.train.seq_len)
        return corpus

    @staticmethod
    def estimate_data(draft: Settings, tokenizer: Tokenizer | None) -> DataFacts:
        """Raw text is judged by its size, and not tokenised."""
        sources = find_sources(draft.data.path, draft.data)[0] if draft.data.path else []
        raw = [source for source in sources if isinstance(source, Documents)]
        stores = [source for source in sources if isinstance(source, Store)]
        tokens = sum(len(store.tokens) for store in stores)
        tokens += round(sum(map(estimated_text_bytes, raw)) / BYTES_PER_TOKEN)
        if draft.model.init_from:
            vocab_size = None
        elif draft.tokenizer.path:
            tokenizer = named_tokenizer(draft.tokenizer.path, draft.tokenizer)
            vocab_size = tokenizer.vocab_size
        elif stores:
            vocab_size = stores[0].info.vocab_size if stores[0].info.tokenizer_fingerprint else None
        else:
            vocab_size = (
                draft.tokenizer.vocab_size or _named_vocab_size(draft) or default_vocab_size(raw)
            )
        for documents in raw:
            documents.sample_account(tokenizer).show()
        return DataFacts(vocab_size, tokens, is_estimate=bool(raw))

    @staticmethod
    def defaults(settings: Settings, facts: DataFacts) -> Settings:
        train, corpus_tokens = settings.train, facts.training_tokens or math.inf
        compute_optimal = TOKENS_PER_PARAMETER * parameter_count(settings.model)
        asked_for = train.tokens or (train.epochs and round(train.epochs * corpus_tokens))
        budget = asked_for or min(compute_optimal, MAX_EPOCHS * corpus_tokens)
        batch_tokens = min(4 * math.sqrt(compute_optimal), max(budget / MIN_STEPS, 2048))
        train = fill(train, batch_size=2 ** max(round(math.log2(batch_tokens / train.seq_len)), 0))
        step_tokens = train.batch_size * train.seq_len
        train = fill(train, steps=math.ceil(budget / step_tokens))
        return replace(settings, train=train).filled({"eval.tokens": max(32_768, 8 * step_tokens)})

    def __init__(self, settings: Settings, corpus: Corpus, collate: Collator) -> None:
        super().__init__(settings, corpus, collate)
        self.corpus = corpus
        self.order = corpus.shuffled(corpus.training, settings.train.seq_len, settings.train.seed)

    def batch(self, numbers: range) -> Batch:
        return self.collate.rank_batch(self.order, numbers)

    def held_out(self, part: Part, done: int) -> Iterable[Batch]:
        train, streams = self.settings.train, getattr(self.corpus, part)
        count = math.ceil(self.settings.eval.tokens / train.seq_len)
        if count == 0 or not any(len(stream) > 1 for stream in streams):
            return ()
        if self.settings.eval.fresh:
            order = self.corpus.shuffled(streams, train.seq_len, train.seed)
            return text_batches(order, range(done * count, (done + 1) * count), self.collate)
        windows = self.corpus.fixed(streams, train.seq_len, count)
        return text_batches(windows, range(len(windows)), self.collate)

    def describe(self) -> Description:
        train, model, corpus = self.settings.train, self.settings.model, self.corpus
        tokens = train.steps * train.batch_size * train.seq_len
        streams = zip(corpus.probabilities, corpus.training, strict=True)
        epochs = [tokens * probability / len(stream) for probability, stream in streams]
        training = console.count(corpus.training_tokens)
        validation = console.count(sum(map(len, corpus.validation)))
        batch, in_all = f"{train.batch_size} x {train.seq_len}", console.count(tokens)
        passes = tr(" and ", "、").join(f"{each:.2g}" for each in epochs)
        uniform, unigram = math.log(model.vocab_size), corpus.unigram_entropy
        normal = tr(
            f"from random weights the loss starts near {uniform:.2f} (uniform guessing) and soon "
            f"passes {unigram:.2f} (unigram entropy)",
            f"从随机权重开始，损失起初约为 {uniform:.2f}（均匀猜测），"
            f"很快会低于 {unigram:.2f}（一元熵）",
        )
        return Description(
            data=tr(
                f"{training} tokens to train on, {validation} to validate on",
                f"训练 {training} 个 token，验证 {validation} 个",
            ),
            run=tr(
                f"{train.steps:,} steps of {batch} tokens: {in_all} in all, {passes} epochs",
                f"{train.steps:,} 步，每步 {batch} 个 token：共 {in_all} 个，{passes} 轮",
            ),
            notes=list(self._notes(max(epochs))),
            normal="" if model.init_from else normal,
        )

    def _notes(self, epochs: float) -> Iterator[str]:
        train, parameters = self.settings.train, parameter_count(self.settings.model)
        if epochs > 1.1 * MAX_EPOCHS:
            yield tr(
                f"Text is read {epochs:,.0f} times over; expect it to be memorised.",
                f"文本会被读 {epochs:,.0f} 遍，模型很可能把它背下来。",
            )
        if self.corpus.training_tokens > 5 * TOKENS_PER_PARAMETER * parameters:
            yield tr(
                "This corpus could feed a far larger model: see --model.preset.",
                "这份语料足以训练大得多的模型：见 --model.preset。",
            )
        if not self.settings.model.init_from:
            for finding in batch_against_model(train.batch_size * train.seq_len, parameters):
                yield tr(
                    f"{finding.code}: {finding.message} Raise --train.batch_size.",
                    f"{finding.code}：{finding.message.zh}请调大 --train.batch_size。",
                )

    def origin(self, numbers: range) -> dict[str, Any]:
        return {"documents": self.corpus.documents_in(self.order, numbers)}

    def sample_prompt(self) -> tuple[str, list[int], list[int]]:
        text = self.settings.log.sample_prompt
        return text, self.tokenizer.encode_prompt(text), [self.tokenizer.end_id]

    def baselines(self) -> dict[str, float]:
        return super().baselines() | {"unigram_entropy": self.corpus.unigram_entropy}


def text_batches(sequences: Sequences, numbers: range, collate: Collator) -> Iterator[Batch]:
    stride = collate.micro_batch_size * collate.data_size
    for start in range(0, len(numbers), stride):
        yield collate.rank_batch(sequences, numbers[start : start + stride])


def _named_vocab_size(draft: Settings) -> int | None:
    model = draft.model
    return model.vocab_size or (preset_of(model)["vocab_size"] if model.preset else None)
