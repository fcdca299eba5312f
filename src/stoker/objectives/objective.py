"""What a kind of training supplies: its data, its defaults, its batches and its loss."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from stoker.config.recipe import DataFacts
from stoker.config.settings import DataSettings, Settings
from stoker.console import Text
from stoker.data.batches import Batch, Collator, MicroBatch
from stoker.data.cache import Cache
from stoker.data.formats import choose_format
from stoker.data.tokenizer.base import Tokenizer
from stoker.distributed.layout import Layout
from stoker.model.decoder import Decoder
from stoker.objectives.loss import Loss, Score, next_token_loss, sum_losses

Part = Literal["validation", "test"]


class RunData(Protocol):
    """A run's tokenised data, as the trainer sees it."""

    tokenizer: Tokenizer

    @property
    def stores(self) -> Sequence[Any]:
        """Each has a `prefix`, which says where it is on disk."""

    def facts(self) -> DataFacts: ...

    def identity(self) -> dict[str, object]:
        """Fingerprints that must stay the same for a run to resume."""

    def counts(self) -> dict[str, object]:
        """What was read and left out, for the run's `data.json`."""


class Description(NamedTuple):
    """What a run says before its first step."""

    data: str
    run: str
    notes: list[str]
    normal: str = ""  # the loss to expect


class Start(NamedTuple):
    """What an objective is offered each time that a run begins, resumes or rolls back."""

    layout: Layout
    folder: Path  # the run's
    upcoming: range  # the indices into the training order that the remaining steps will take
    first_model: Callable[[], Decoder]  # the run's own, set to the weights of step 0 for now
    frozen_copy: Callable[[], Decoder]  # a second model, which keeps those weights
    key: str | None  # of the run's base, data and settings: a derived file must have the same


class Objective(ABC):
    formats: ClassVar[tuple[str, ...]]  # the values of `data.format` that it reads
    has_full_sequences: ClassVar[bool] = False  # of `train.seq_len`, so that FLOPs can be counted
    uses_dropout: ClassVar[bool] = True
    # Between a prompt and its answer, for a model that has only ever seen running text.
    first_separator: ClassVar[str] = "\n"
    # Defaults that are needed before the data is opened, and differ from the usual ones.
    own_defaults: ClassVar[Mapping[str, Any]] = {}
    shown_metrics: ClassVar[Mapping[str, Text]] = {}  # in the progress line, with their labels

    # Before the settings are resolved.

    @staticmethod
    def with_format(data: DataSettings) -> DataSettings:
        """With `data.format` as the files' columns imply."""
        return choose_format(data)

    @staticmethod
    def wanted_seq_len(draft: Settings, tokenizer: Tokenizer) -> int:
        """What the data asks for, where a pretrained model's context is short and can grow."""
        return draft.train.seq_len

    @staticmethod
    @abstractmethod
    def open_data(draft: Settings, tokenizer: Tokenizer | None, cache: Cache) -> RunData:
        """Tokenises what is not in the cache. With no `tokenizer`, it finds or trains one."""

    @staticmethod
    @abstractmethod
    def estimate_data(draft: Settings, tokenizer: Tokenizer | None) -> DataFacts:
        """For `stoker plan`, which keeps no file."""

    @staticmethod
    @abstractmethod
    def defaults(settings: Settings, facts: DataFacts) -> Settings:
        """Pure. Fills in `train.batch_size`, `train.steps`, `eval.tokens`, and any own rates."""

    # In the run, once on each rank.

    def __init__(self, settings: Settings, data: RunData, collate: Collator) -> None:
        self.settings, self.tokenizer, self.collate = settings, data.tokenizer, collate
        self._facts = data.facts

    def batches_an_epoch(self) -> float:
        """After so many steps, the model meets data that it has met before."""
        facts, train = self._facts(), self.settings.train
        return facts.training_tokens / facts.step_tokens(train.batch_size, train.seq_len)

    def follow(self, step: int, tokens: int) -> None:  # noqa: B027
        """Is told how far the run is, before each step and each validation."""

    def before_training(self, start: Start) -> None:  # noqa: B027
        """For an objective that compares the model with what it was."""

    @abstractmethod
    def batch(self, numbers: range) -> Batch:
        """This rank's part of the batch made of these indices into the training order.

        It is made ahead of time, on another thread.
        """

    def roll_out(self, batch: Batch, model: Decoder, layout: Layout) -> Batch:
        """Adds what depends on the current weights, such as the model's own answers."""
        return batch

    def trial_micro_batch(self, numbers: range) -> MicroBatch:
        """For the check of the fast path."""
        return self.batch(numbers).micro_batches[0]

    def loss(self, model: Decoder, micro_batch: MicroBatch) -> Loss:
        return Loss(next_token_loss(model, micro_batch))

    def weight(self, micro_batch: MicroBatch) -> float:
        """The number of terms that `loss` sums, such as target tokens. It normalises the loss."""
        return len(micro_batch.targets)

    def held_out(self, part: Part, done: int) -> Iterable[Batch]:
        """`done` counts the earlier validations."""
        return ()

    def validate(self, model: Decoder, layout: Layout, part: Part, done: int) -> Score | None:
        """The same on every rank. None where nothing is held out."""
        with layout.evaluating(model):
            own = sum_losses(
                model, self.held_out(part, done), self.tokenizer, self.loss, self.weight
            )
        return score_of_ranks(own, layout)

    def state_dict(self) -> dict[str, Any]:
        """JSON values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """An empty `state` is that of step 0."""

    # For the user to read.

    @abstractmethod
    def describe(self) -> Description:
        """It may print details first, such as the table of kept and dropped rows."""

    @abstractmethod
    def origin(self, numbers: range) -> dict[str, Any]:
        """Where those sequences are in the user's data, for the event of a skipped step."""

    @abstractmethod
    def sample_prompt(self) -> tuple[str, list[int], list[int]]:
        """The text that a sample is shown after, the prompt's tokens, and those that end it."""

    def describe_score(self, score: Score, loss_before: float | None) -> str | None:
        """The line of a validation, where the loss is no cross-entropy."""
        return None

    def ranked_samples(self) -> list[dict[str, Any]]:
        """The best and the worst of late, for `events.jsonl` and the report."""
        return []

    def summary(self) -> str | None:
        """A line for the end of the run."""
        return None

    def baselines(self) -> dict[str, float]:
        """Losses that the run's own is judged against."""
        return {"uniform_loss": math.log(self.settings.model.vocab_size)}


def score_of_ranks(own: Mapping[str, float], layout: Layout) -> Score | None:
    """From each rank's `sum_losses`."""
    score = Score.of(dict(zip(own, layout.total(*own.values()), strict=True)))
    return score if score.tokens else None
