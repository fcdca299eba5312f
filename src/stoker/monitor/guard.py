"""The guard: it decides from a step's loss and gradient norm whether to skip it or roll back.

A spike is a loss or gradient norm far above its running median (the docs' "level"), and is skipped.
Divergence is a median loss far above the lowest so far, and is rolled back. "Far" is measured in
standard deviations from step to step. The median is used since one spike would inflate a mean, and
hide the next. The guard sees only all-reduced values, so every rank decides alike.
"""

import itertools
import math
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any, NamedTuple

from stoker import console
from stoker.config.settings import MonitorSettings
from stoker.errors import GuardError
from stoker.i18n import Message, tr
from stoker.runs.log_writer import RunLog

HISTORY = 64  # The standard deviation is of this many accepted steps.
MEDIAN_STEPS = 16  # The running median is of this many accepted steps.
RECENT_STEPS = 8  # Divergence is judged by the median of this many losses.
FIRST_STEPS = 3  # The lowest median is tracked from this step on: an easy batch may come first.
# However small the standard deviation, a spike's gradient norm is this many times the median.
MIN_NORM_FACTOR, MIN_NORM_FACTOR_NEAR_ZERO = 5.0, 20.0  # The second is for `loss_near_zero`.
# Likewise, a loss must exceed its median by both this amount and this fraction.
MIN_LOSS_RISE, MIN_RELATIVE_RISE = 0.4, 0.15
DIVERGENCE_DEVIATIONS = 4.0
# A diverging loss also fluctuates more, which widens its own limit. So the rise that is tolerated
# is capped at the lowest median (the loss has doubled), or at this if that median is smaller.
MIN_RISE_CAP = 2.0
STABLE_BELOW = 0.5  # Weights are safe to roll back to until the loss is halfway to divergence.
# For Gaussian x and y with standard deviation 1, the median of |x - y| is 0.6745 * sqrt(2).
STD_PER_MEDIAN_DIFFERENCE = 1.048  # 1 / (0.6745 * sqrt(2))
MAX_LOG_NORM = 700.0  # `math.exp` overflows a little above it.


class Verdict(NamedTuple):
    skip: str | None = None  # The reason to skip it: overflow, non_finite or spike.
    rollback_reason: Message | None = None  # Set after divergence, or too many skips in a row.
    explanation: Message = Message("")


@dataclass
class _History:
    """The guard's state, which is saved in checkpoints under these names."""

    losses: list[float] = field(default_factory=list)
    log_norms: list[float] = field(default_factory=list)  # ln(gradient norm)
    best_level: float | None = None  # the lowest running median of `losses`
    highest_log_norm: float | None = None  # the highest running median of `log_norms`
    skips: int = 0  # consecutive steps skipped as spikes or as not finite
    skips_at_fixed_norm: int = 0  # consecutive steps at `global_norm_spike_threshold` or above


class Guard:
    """The rule for skipping is written twice, and `tests/monitor/test_guard.py` compares the two.

    `will_skip` runs on the device, so that the optimizer can step without waiting for the GPU.
    `check_step` runs on the host once the values arrive, gives the reason, and updates the history.
    """

    def __init__(self, settings: MonitorSettings, batches_per_epoch: float = math.inf) -> None:
        self.settings, self.batches_per_epoch = settings, batches_per_epoch
        self._history = _History()

    def check_step(self, step: int, loss: float, grad_norm: float, scaled: bool = False) -> Verdict:
        """`scaled`: fp16 loss scaling is on, so a non-finite gradient alone is just an overflow."""
        settings, history = self.settings, self._history
        if scaled and math.isfinite(loss) and not math.isfinite(grad_norm):
            return Verdict("overflow", explanation=Message("the fp16 loss scale is too high"))
        finite = math.isfinite(loss) and math.isfinite(grad_norm)
        loss_and_norm = Message(
            "loss {loss:.4g}, gradient norm {grad_norm:.4g}", loss=loss, grad_norm=grad_norm
        )
        if not finite and settings.check_for_nan_in_loss_and_grad:
            raise GuardError(
                "Step {step:,} is not finite ({numbers}), and check_for_nan_in_loss_and_grad is "
                "on.",
                step=step,
                numbers=loss_and_norm,
            )
        # This option skips at a constant gradient norm, with or without `settings.guard`. It comes
        # from MindFormers, MindSpore's library for training language models.
        has_threshold = settings.use_skip_data_by_global_norm
        at_threshold = has_threshold and grad_norm >= settings.global_norm_spike_threshold
        history.skips_at_fixed_norm = history.skips_at_fixed_norm + 1 if at_threshold else 0
        self._require_few_threshold_skips(step, grad_norm)
        if at_threshold:
            reached = Message("{numbers}: at global_norm_spike_threshold", numbers=loss_and_norm)
            return Verdict("spike", explanation=reached)
        if not settings.guard:
            is_skipped = has_threshold and not finite
            return Verdict("non_finite", explanation=loss_and_norm) if is_skipped else Verdict()

        explanation = self._explain_spike(loss, grad_norm) if finite else loss_and_norm
        if not explanation:
            return self._accept(loss, grad_norm)
        history.skips += 1
        rollback_reason = None
        if history.skips >= settings.max_skips:
            rollback_reason = Message("{skips} steps in a row were skipped", skips=history.skips)
        elif finite and history.skips >= self.batches_per_epoch:
            # A whole epoch was skipped, so the weights have not changed, and the next epoch would
            # be skipped too. Clearing the norms lifts both spike limits until they are relearned.
            history.log_norms, history.highest_log_norm = [], None
        return Verdict("spike" if finite else "non_finite", rollback_reason, explanation)

    def _accept(self, loss: float, grad_norm: float) -> Verdict:
        """Adds a step to the history, and asks for a rollback if the loss has diverged."""
        history = self._history
        history.skips = 0
        if self.settings.loss_near_zero:
            self._record_norm_only(grad_norm)
            return Verdict()
        history.losses = [*history.losses, loss][-HISTORY:]
        history.log_norms = [*history.log_norms, math.log(max(grad_norm, 1e-30))][-HISTORY:]
        median_loss, lowest = median(history.losses[-MEDIAN_STEPS:]), history.best_level
        if lowest is None or len(history.losses) <= FIRST_STEPS or median_loss < lowest:
            history.best_level = median_loss
        if self._divergence() > 1:
            reason = Message(
                "the loss has risen from {best_level:.3g} to {recent:.3g}",
                best_level=history.best_level,
                recent=median(history.losses[-RECENT_STEPS:]),
            )
            return Verdict(rollback_reason=reason)
        return Verdict()

    def _record_norm_only(self, grad_norm: float) -> None:
        """With `loss_near_zero`, as in DPO and GRPO, only the gradient norm can reveal a spike.

        The gradient there fades, or is zero for many steps. The next batch with a real signal must
        not count as a spike, so norms are compared with their highest running median so far.
        """
        history = self._history
        if grad_norm > 0:
            history.log_norms = [*history.log_norms, math.log(grad_norm)][-HISTORY:]
        if len(history.log_norms) >= MEDIAN_STEPS:
            latest, highest = median(history.log_norms[-MEDIAN_STEPS:]), history.highest_log_norm
            history.highest_log_norm = latest if highest is None else max(latest, highest)

    @property
    def skips(self) -> int:
        """The number of consecutive steps just skipped."""
        return self._history.skips

    @property
    def is_stable(self) -> bool:
        """Whether the weights look safe to roll back to."""
        return self._history.skips == 0 and self._divergence() < STABLE_BELOW

    def reset(self) -> None:
        """Forgets the history, for when the loss is expected to jump."""
        self._history = _History()

    def _require_few_threshold_skips(self, step: int, grad_norm: float) -> None:
        skips = self._history.skips_at_fixed_norm
        if skips >= self.settings.global_norm_spike_count_threshold:
            raise GuardError(
                "Up to step {step:,}, {skips} steps in a row had a gradient norm of "
                "at least global_norm_spike_threshold ({threshold:g}); the last had "
                "{grad_norm:.4g}. Raise that threshold, or lower the learning rate.",
                step=step,
                skips=skips,
                threshold=self.settings.global_norm_spike_threshold,
                grad_norm=grad_norm,
            )

    def will_skip(self, loss: Any, grad_norm: Any, scaled: bool = False) -> Any:
        """Whether `check_step` will skip the step. The loss, norm and result are device tensors."""
        settings = self.settings
        skip = loss.isfinite() & ~grad_norm.isfinite() & scaled
        has_threshold = settings.use_skip_data_by_global_norm
        if settings.guard or settings.check_for_nan_in_loss_and_grad or has_threshold:
            skip |= ~(loss.isfinite() & grad_norm.isfinite())
        if has_threshold:
            skip |= grad_norm >= settings.global_norm_spike_threshold
        if settings.guard:
            loss_limit, norm_limit = self._spike_limits()
            skip |= (loss > loss_limit) | (grad_norm > norm_limit)
        return skip

    def _spike_limits(self) -> tuple[float, float]:
        """The highest loss and gradient norm that do not count as a spike."""
        history, deviations = self._history, self.settings.spike_deviations
        if len(history.log_norms) < MEDIAN_STEPS:
            return math.inf, math.inf
        loss, log_norm = self._medians()
        factor = MIN_NORM_FACTOR_NEAR_ZERO if self.settings.loss_near_zero else MIN_NORM_FACTOR
        log_margin = max(deviations * _robust_std(history.log_norms), math.log(factor))
        norm_limit = math.exp(min(log_norm + log_margin, MAX_LOG_NORM))
        if self.settings.loss_near_zero or len(history.losses) < MEDIAN_STEPS:
            return math.inf, norm_limit
        return loss + _loss_margin(loss, deviations * _robust_std(history.losses)), norm_limit

    def _medians(self) -> tuple[float, float]:
        """The loss and the ln(gradient norm) that a step is compared with."""
        history = self._history
        log_norm = median(history.log_norms[-MEDIAN_STEPS:])
        if self.settings.loss_near_zero or not history.losses:
            return 0.0, log_norm if history.highest_log_norm is None else history.highest_log_norm
        return median(history.losses[-MEDIAN_STEPS:]), log_norm

    def _explain_spike(self, loss: float, grad_norm: float) -> Message | None:
        loss_limit, norm_limit = self._spike_limits()
        if loss > loss_limit:
            level = self._medians()[0]
            return Message("loss {loss:.4g}, where {level:.4g} is usual", loss=loss, level=level)
        if grad_norm > norm_limit:
            return Message(
                "gradient norm {grad_norm:.4g}, where {level:.4g} is usual",
                grad_norm=grad_norm,
                level=math.exp(self._medians()[1]),
            )
        return None

    def _divergence(self) -> float:
        """The loss's rise above its lowest median, over the rise tolerated. Above 1 is diverged."""
        losses, best = self._history.losses, self._history.best_level
        if best is None or len(losses) < RECENT_STEPS or self.settings.loss_near_zero:
            return 0.0
        rise = min(DIVERGENCE_DEVIATIONS * _robust_std(losses), max(abs(best), MIN_RISE_CAP))
        return (median(losses[-RECENT_STEPS:]) - best) / _loss_margin(best, rise)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._history)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history = _History(**state)


def _robust_std(values: list[float]) -> float:
    """Estimated from the differences between neighbours, so a trend or a spike barely moves it."""
    return STD_PER_MEDIAN_DIFFERENCE * median(abs(b - a) for a, b in itertools.pairwise(values))


def _loss_margin(median_loss: float, tolerated_rise: float) -> float:
    return max(tolerated_rise, MIN_RELATIVE_RISE * abs(median_loss), MIN_LOSS_RISE)


def report_skip(log: RunLog, step: int, verdict: Verdict, **details: Any) -> None:
    log.event(step, "skip", reason=verdict.skip, explanation=verdict.explanation, **details)
    # Overflows are routine under dynamic loss scaling, so they are not printed.
    if verdict.skip != "overflow" and log.rank == 0:
        why = verdict.explanation
        if where := details.get("where"):
            module = details["module"]
            why += {
                "weights": Message("; first in the weights of {module}", module=module),
                "output": Message("; first in the output of {module}", module=module),
                "gradient": Message("; first in the gradient of {module}", module=module),
            }[where]
        console.note(tr("Skipped step {step:,}: {why}.", step=step, why=why))


def report_drift(log: RunLog, step: int, parameters: list[str]) -> Message:
    """Logs that data-parallel replicas hold different weights, and returns the message."""
    log.event(step, "replica_drift", parameters=parameters)
    return Message(
        "replicas differ in {count:,} parameter(s), such as {parameter}",
        count=len(parameters),
        parameter=parameters[0],
    )
