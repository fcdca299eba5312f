"""Statistics of a curve that are robust to noise and outliers."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stoker.doctor.findings import Skipped
from stoker.i18n import Message
from stoker.runs.logs.curves import Curves, Series

# Uniform guessing over the largest vocabularies in use, for a log that does not give its own.
MAX_UNIFORM_LOSS = math.log(262_144)
MIN_POINTS = 8
TELL_APART = Message("`stoker doctor SCRIPT.py ARGS` tests each of these.")

Values = NDArray[np.float64]


def causes(first: Message, *others: Message, then: Message) -> Message:
    """Numbers the likely causes, likeliest first. `then` says how to tell them apart."""
    listed = "(1) " + first
    for number, cause in enumerate(others, 2):
        listed = Message("{causes}; ({number}) {cause}", causes=listed, number=number, cause=cause)
    return Message("Likely causes, in order: {causes}. {advice}", causes=listed, advice=then)


def finite(curves: Curves, tag: str) -> Series:
    series = curves.series.get(tag, Series(np.empty(0, np.int64), np.empty(0)))
    return series.where(np.isfinite(series.values))


def skipped_steps(curves: Curves) -> list[int]:
    """Steps whose update a guard or fp16 refused, so that their loss did no harm."""
    fractions = finite(curves, "skipped_share")
    refused = [e.step for e in curves.events if e.kind == "skip" and not e.abandoned]
    return refused + fractions.steps[fractions.values == 1].tolist()


def training_loss(curves: Curves, at_least: int) -> Series:
    """Returns the loss curve without NaN, exact zeros and skipped steps."""
    loss = finite(curves, "loss")
    loss = loss.where((loss.values > 0) & ~np.isin(loss.steps, skipped_steps(curves)))
    require_losses(loss, at_least)
    return loss


def require_losses(loss: Series, at_least: int) -> None:
    if len(loss) < at_least:
        raise Skipped("the log has too few training losses to tell")


def shows_start(curves: Curves) -> bool:
    """Whether the log begins at the start of the run. That of a resumed run does not."""
    steps = curves.series["loss"].steps
    interval = np.median(np.diff(steps)) if len(steps) > 1 else 0
    first = min(series.steps[0] for series in curves.series.values() if len(series))
    return bool(first <= max(1.5 * interval, 10))


def noise(values: Values) -> float:
    """Estimates the standard deviation about the trend, from second differences."""
    # For Gaussian noise, the median |second difference| is 0.6745 * sqrt(6) = 1 / 0.605 sigmas.
    return 0.605 * float(np.median(np.abs(np.diff(values, 2)))) if len(values) > 2 else 0.0


def window(values: Values) -> int:
    return min(max(len(values) // 10, 3 if len(values) < 20 else 5), 50)


def end_level(values: Values) -> float:
    return float(np.median(values[-window(values) :]))


def blocks(values: Values, size: int) -> Values:
    """Reshapes into rows of `size` values, and drops what is left over."""
    return values[: len(values) // size * size].reshape(-1, size)


def fall(values: Values) -> tuple[float, float]:
    """Returns the drop from the first quarter to the last, and how much noise could explain."""
    count = max(len(values) // 4, 1)
    drop = float(np.median(values[:count]) - np.median(values[-count:]))
    return drop, 3.5 * noise(values) / math.sqrt(count)


def has_fallen(values: Values) -> bool:
    """Whether the loss fell beyond noise, overall or right after its first two points.

    Fine-tuning often makes most of its gain at once.
    """
    drop, uncertainty = fall(values)
    level = float(np.median(values[len(values) // 2 :]))
    early = float(np.mean(values[:2])) - level
    return drop > max(uncertainty, 0.005 * level) or early > max(2 * noise(values), 0.02 * level)


@dataclass(frozen=True)
class Rise:
    """The loss left its best level at `step`, and has not come back."""

    step: int
    best: float
    peak: float
    end: float


def lasting_rise(curves: Curves) -> Rise | None:
    loss = training_loss(curves, at_least=MIN_POINTS)
    values, size = loss.values, window(loss.values)
    levels = np.median(blocks(values, size), axis=1)
    best, end = float(levels.min()), end_level(values)
    settled = values[: (int(levels.argmin()) + 2) * size]
    scatter = max(noise(settled[-10 * size :]), noise(values))
    # From few points, the noise itself is known only roughly.
    margin = max(0.2 * best, 0.25, (8 + 120 / len(values)) * scatter / math.sqrt(size))
    if end - best <= margin:
        return None
    lows = np.flatnonzero(values[: -size // 2] <= best + margin / 2)
    onset = int(lows[-1]) + 1 if len(lows) else 1
    # Batches sorted by length or by source swing as widely all along.
    typical = np.quantile(values[onset // 2 : onset], 0.8)
    if end < min(typical + margin / 2, 1.2 * values[:2].mean()):
        return None
    val = finite(curves, "val_loss")
    since = val.values[val.steps >= loss.steps[-size // 2]]
    if len(val) > 1 and len(since) and since[-1] <= 1.02 * val.values[:-1].min():
        return None  # The batches got harder, and the model no worse.
    return Rise(int(loss.steps[onset]), best, float(values[onset:].max()), end)
