"""What a log says, whichever trainer wrote it.

Each format's reader adds rows to a `Collector`, which turns them into `Curves`. A tag is our name
for a metric, such as `val_loss`, and `tags_of` maps other trainers' names to tags.
"""

import re
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.i18n import Message

# A larger value counts as not finite, so that sums and squares of the rest never overflow.
MAX_FINITE = 1e100
STEP_LIMIT = 2**53  # Steps pass through float64, which holds every integer below this.

DAMAGED_LINES = Message("unfinished or damaged lines")
SUPERSEDED = Message("losses of steps that were logged again, or undone by a restart")

LOSSES = {"loss", "val_loss"}
MAX_NAME_LENGTH = 200
_TRAIN, _VAL = "(train|training|trn)", "(val|valid|validation|eval|evaluation|dev)"
_NOT_TRAINING_LOSS = "val|eval|dev_|test|scale|ppl|aux|z_loss|train_train|best|local|_m(in|ax)$"
# For each of our tags, its spellings with the best first. They are matched after `_normalize`.
# `trl` and `tel` are llm.c's training and validation loss.
_SPELLINGS = {
    "step": [
        "(.*_)?global_?steps?",
        f"(({_TRAIN}|current|optimizer)_)?(steps?|iters?|iterations?|it)(_(num|number|no|id))?",
        "(num_)?updates?|(训练|迭代)?(步数?|步骤)|迭代(次数)?",
    ],
    "loss": [
        "(lm_)?loss|trl",
        f"{_TRAIN}_?(lm_)?loss(_step)?|loss_{_TRAIN}|loss_step|(训练)?损失值?",
        f"(?!.*({_NOT_TRAINING_LOSS}))(.*_)?loss(_.*)?(?<!epoch)",
        f"(?!.*({_NOT_TRAINING_LOSS}))(.*_)?loss_epoch|{_TRAIN}",
    ],
    "val_loss": [
        f"{_VAL}_?(lm_)?loss(_epoch)?|(lm_)?loss_({_VAL}|value)|tel|val|验证集?损失值?",
        f"(?!.*(ppl|best|_step$|_m(in|ax)$))((.*_)?{_VAL}_(.*_)?loss.*|.*loss_{_VAL})",
    ],
    "lr": ["(.*_)?(lr|learning_?rate)|学习率", "(lr|learning_rate)_(?!.*(momentum|decay)).*"],
    "grad_norm": [
        f"({_TRAIN}_)?((total|global)_)?grad(ient)?_?norm|(global_|total_|g)?norm|梯度范数",
        "grad_2(_0)?_norm_total(_step)?",
    ],
    "loss_scale": ["(.*_)?loss_scale"],
    "epoch": [f"({_TRAIN}_)?epochs?"],
    "tokens": ["(.*_)?num_input_tokens_seen|tokens"],
    "tokens_per_s": ["tok(ens)?_(per_)?s(ec|econd)?"],
    # The metrics of DPO and GRPO, under our names and TRL's.
    "reward_accuracy": ["(train_)?(reward_accuracy|rewards_accuracies)"],
    "reward_margin": ["(train_)?(reward_margin|rewards_margins)"],
    "val_reward_accuracy": [f"{_VAL}_(reward_accuracy|rewards_accuracies)"],
    "val_reward_margin": [f"{_VAL}_(reward_margin|rewards_margins)"],
    "chosen_reward": ["(train_)?(chosen_reward|rewards_chosen)"],
    "rejected_reward": ["(train_)?(rejected_reward|rewards_rejected)"],
    "val_reward": [f"{_VAL}_reward"],
    "reward": ["(train_)?reward"],
    "reward_std": ["(train_)?reward_std"],
    "flat_groups": ["(train_)?(flat_groups|frac_reward_zero_std)"],
    "entropy": ["(train_)?entropy"],
    "completion_tokens": ["(train_)?(completion_tokens|completions?_(mean_)?length)"],
    "cut_answers": ["(train_)?(cut_answers|completions_clipped_ratio)"],
}

NO_STEP = Message("rows without a step")


@dataclass(frozen=True)
class Series:
    """One metric's values in order of step. A value that was not finite is NaN."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]

    @classmethod
    def of(cls, steps: NDArray[Any], values: NDArray[np.float64]) -> "Series":
        """Takes points in the order they were written. A repeated step keeps its last value."""
        steps, last = np.unique(steps[::-1].astype(np.int64), return_index=True)
        values = values[::-1][last]
        return cls(steps, np.where(np.abs(values) < MAX_FINITE, values, np.nan))

    def __len__(self) -> int:
        return len(self.steps)

    def where(self, kept: NDArray[np.bool_]) -> "Series":
        return Series(self.steps[kept], self.values[kept])


@dataclass(frozen=True)
class Event:
    step: int
    kind: str
    details: dict[str, Any] = field(default_factory=dict)
    abandoned: bool = False  # A later rollback or resume restarted from before this step.


@dataclass(frozen=True)
class Sample:
    step: int
    text: str
    abandoned: bool = False


@dataclass
class Curves:
    """Everything that was read from one log. `series` is keyed by tag."""

    name: str
    series: dict[str, Series] = field(default_factory=dict)
    # `uniform_loss`, `unigram_entropy` and `val_loss_before_tuning`, where they are known.
    baselines: dict[str, float] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    notes: list[Message] = field(default_factory=list)  # what the reader skipped
    source: str = "Stoker"
    planned_steps: int | None = None
    nan_shows_as_zero: bool = False  # The Transformers Trainer logs a NaN loss as 0.


class Omissions:
    """Counts what a reader skipped, so that the user can be told."""

    def __init__(self) -> None:
        self._counts: Counter[Message] = Counter()
        self._first_lines: dict[Message, int] = {}

    def add(self, what: Message, count: int = 1, line: int | None = None) -> None:
        if count:
            self._counts[what] += count
            if line:
                self._first_lines.setdefault(what, line)

    def notes(self) -> list[Message]:
        notes = []
        for what, count in self._counts.items():
            if line := self._first_lines.get(what):
                what = Message("{what}, first at line {line:,}", what=what, line=line)
            notes.append(Message("Left out ({count:,}): {what}.", count=count, what=what))
        return notes


def tags_of(names: Iterable[str]) -> dict[str, str]:
    """Maps each tag to the name that matches it best. A tie goes to the first name."""
    normalized = {name: _normalize(name) for name in names}
    tags: dict[str, str] = {}
    for tag, spellings in _SPELLINGS.items():
        matches = (
            name
            for pattern in spellings
            for name in normalized
            if re.fullmatch(pattern, normalized[name])
        )
        if name := next((name for name in matches if name not in tags.values()), None):
            tags[tag] = name
    return tags


def _normalize(name: str) -> str:
    # Weights & Biases exports `run name - train/loss`, and people add a unit in brackets.
    name = unicodedata.normalize("NFKC", name.rpartition(" - ")[2].strip()[:MAX_NAME_LENGTH])
    name = re.sub(r"\s[(\[].*[)\]]$", "", name)
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


class Collector:
    """Gathers a log's rows in the order they were written, and makes `Curves` of them."""

    def __init__(self, name: str, source: str) -> None:
        self.curves = Curves(name, source=source)
        self.omissions = Omissions()
        self.columns: list[str] = []  # A table's columns, for the error if it has no loss.
        # For each name, flat triples of (row number, step, value).
        self._points: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self._row_count = 0

    def add(self, step: float, values: Mapping[str, float]) -> None:
        if not 0 <= step < STEP_LIMIT:
            self.omissions.add(NO_STEP)
            return
        self._row_count += 1
        for name, value in values.items():
            self._points[name].extend((self._row_count, step, value))

    @property
    def has_loss(self) -> bool:
        return not tags_of(self._points).keys().isdisjoint(LOSSES)

    def finish(self) -> Curves:
        tags = tags_of(self._points)
        # A column whose name collides with one of our tags is renamed.
        renamed = {tag: f"{tag} (2)" for tag in tags} | {name: tag for tag, name in tags.items()}
        tables = {
            renamed.get(name, name): np.array(points).reshape(-1, 3)
            for name, points in self._points.items()
        }
        tables.pop("step", None)
        restarts = _restarts(tables.get("loss", np.empty((0, 3))))
        # Each launch's points are kept only up to the step at which a later launch restarted.
        limits = np.append(np.minimum.accumulate(restarts[::-1, 1])[::-1], np.inf)
        for tag, table in tables.items():
            launch = np.searchsorted(restarts[:, 0], table[:, 0], side="right")
            _, steps, values = table[table[:, 1] <= limits[launch]].T
            if series := Series.of(steps, values):
                self.curves.series[tag] = series
            if tag in LOSSES:
                self.omissions.add(SUPERSEDED, len(table) - len(series))
        self.curves.events += [Event(int(step), "start") for step in restarts[:, 1]]
        self.curves.notes += self.omissions.notes()
        return self.curves


def _restarts(loss: NDArray[np.float64]) -> NDArray[np.float64]:
    """The points where the step decreases, unless the log is merely unsorted."""
    decreases = np.flatnonzero(np.diff(loss[:, 1]) < 0) + 1
    distinct_steps = len(np.unique(loss[:, 1]))
    is_unsorted = distinct_steps == len(loss) or len(decreases) > distinct_steps / 4
    return loss[:0] if is_unsorted else loss[decreases]
