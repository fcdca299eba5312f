"""What SFT, DPO and GRPO share: rows that are checked before step 1, and drawn in random order."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from stoker.config.recipe import LONGEST_DEFAULT_SEQUENCE, MAX_EPOCHS, DataFacts
from stoker.config.settings import Settings
from stoker.console import tr
from stoker.data.batches import Collator
from stoker.data.cache import Cache
from stoker.data.examples import audit
from stoker.data.examples.building import ExampleBuilder
from stoker.data.examples.sets import ExampleSet, Selection, open_examples, sampled_lengths
from stoker.data.tokenizer.base import Tokenizer
from stoker.errors import StokerError
from stoker.objectives.objective import Objective

MOST_VALIDATION_TOKENS = 1 << 18
EXAMPLES_AT_ONCE = 256
TOO_LONG = ("shortened", "too_long", "long_target", "long_tools", "equal_once_cut")


class Tuning(Objective):
    formats = ("pairs", "chat")
    builder: ClassVar[type[ExampleBuilder]] = ExampleBuilder

    @classmethod
    def wanted_seq_len(cls, draft: Settings, tokenizer: Tokenizer) -> int:
        return cls._holding_most_rows(draft, tokenizer, spare=0)

    @classmethod
    def _holding_most_rows(cls, draft: Settings, tokenizer: Tokenizer, spare: int) -> int:
        """A power of two that holds 95% of the first rows, if over 10% would be too long."""
        lengths = sampled_lengths(draft.data, tokenizer, LONGEST_DEFAULT_SEQUENCE, cls.builder)
        if not lengths or np.percentile(lengths, 90) + spare <= draft.train.seq_len:
            return draft.train.seq_len
        return 2 ** math.ceil(math.log2(np.percentile(lengths, 95) + spare))

    @classmethod
    def open_data(cls, draft: Settings, tokenizer: Tokenizer | None, cache: Cache) -> ExampleSet:
        return cls._examples(draft, tokenizer, cache)

    @classmethod
    def _examples(cls, draft: Settings, tokenizer: Tokenizer | None, cache: Cache) -> ExampleSet:
        if tokenizer is None:
            raise StokerError(
                "Pairs and chats are for a pretrained model. Name one with --model.init_from, or "
                "to train from random weights all the same, a tokenizer with --tokenizer.path."
            )
        return open_examples(draft, tokenizer, cache, cls.builder)

    @classmethod
    def estimate_data(cls, draft: Settings, tokenizer: Tokenizer | None) -> DataFacts:
        """Checks every row, as the run would."""
        with tempfile.TemporaryDirectory() as scratch:
            examples = cls._examples(draft, tokenizer, Cache(Path(scratch)))
            audit.show(examples)
            return examples.facts()

    def __init__(self, settings: Settings, examples: ExampleSet, collate: Collator) -> None:
        super().__init__(settings, examples, collate)
        self.examples = examples
        self.validation = examples.validation.thinned(settings.eval.tokens)

    def _at(self, numbers: range) -> Selection:
        return self.examples.training.shuffled(numbers, self.settings.train.seed)

    def _notes(self, epochs: float) -> Iterator[str]:
        settings, tally = self.settings, self.examples.training.store.tally
        seq_len = settings.train.seq_len
        if not len(self.validation) and settings.eval.tokens:
            yield tr(
                "There are too few different sources to hold any out: see --data.eval_path.",
                "不同的输入太少，无法留出验证集：见 --data.eval_path。",
            )
        if too_long := sum(tally.counts.get(fate, 0) for fate in TOO_LONG):
            yield tr(
                f"{too_long:,} of {tally.rows:,} rows do not fit in {seq_len:,} tokens, "
                "and are shortened or dropped. To keep more, raise --train.seq_len.",
                f"{tally.rows:,} 行中有 {too_long:,} 行超过 {seq_len:,} 个 token，"
                "已截断或丢弃。要保留更多，请调大 --train.seq_len。",
            )
        if epochs > 2.5 * MAX_EPOCHS:
            yield tr(
                f"Each example is read {epochs:,.0f} times; expect it to be memorised.",
                f"每条样本会被读 {epochs:,.0f} 遍，模型很可能把它背下来。",
            )
        if not self.uses_dropout and settings.without_dropout() != settings:
            yield tr(
                "Dropout is off in this kind of training: it would add noise to every reward.",
                "这种训练不使用 dropout：它会给每个奖励带来噪声。",
            )

    def origin(self, numbers: range) -> dict[str, Any]:
        chosen = self._at(numbers)
        return {"rows": [chosen.store.place(number) for number in sorted(chosen.numbers)]}

    def sample_prompt(self) -> tuple[str, list[int], list[int]]:
        """The answer to `log.sample_prompt`, or else to the first validation example."""
        encoder, validation = self.examples.encoder, self.examples.validation
        if text := self.settings.log.sample_prompt:
            return "", encoder.prompt(text), encoder.template.stop_ids
        prompt, _ = validation.store.read(validation.numbers[0]).prompt_and_answer()
        return "", prompt, encoder.template.stop_ids


def default_batch_size(rows: int) -> int:
    return min(max(2 ** int(math.log2(rows) / 2 - 2), 8), 128, rows)


def steps_for(settings: Settings, facts: DataFacts, rows_a_step: float, usual_epochs: float) -> int:
    train = settings.train
    epochs = train.tokens / facts.training_tokens if train.tokens else train.epochs
    return math.ceil((epochs or usual_epochs) * facts.examples / rows_a_step)


def in_strides(examples: Selection, collate: Collator) -> Iterator[Selection]:
    """Parts that are small enough to read at once."""
    stride = max(EXAMPLES_AT_ONCE, collate.micro_batch_size * collate.data_size)
    return (examples[start : start + stride] for start in range(0, len(examples), stride))
