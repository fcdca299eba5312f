"""Judging each step by its loss and gradient norm. Ranks that see the same numbers decide alike."""

import itertools
import math
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any, NamedTuple

from stoker.config.settings import MonitorSettings
from stoker.console import Text
from stoker.errors import GuardError

# Medians, over accepted steps only: a spike would inflate a mean and hide the next spike.
HISTORY, LEVEL_STEPS, RECENT_STEPS, FIRST_STEPS = 64, 16, 8, 3
MIN_NORM_FACTOR, MIN_NORM_FACTOR_NEAR_ZERO = 5.0, 20.0
MIN_LOSS_RISE, MIN_RELATIVE_RISE = 0.4, 0.15
DIVERGENCE_DEVIATIONS = 4.0
LARGEST_LOG = 700.0  # `math.exp` overflows a little above it.


class Verdict(NamedTuple):
    skip: str | None = None  # why: overflow, non_finite or spike
    rollback_reason: Text | None = None  # why skipping is not enough
    explanation: Text = Text("")


@dataclass
class _Memory:
    losses: list[float] = field(default_factory=list)
    log_norms: list[float] = field(default_factory=list)
    best_level: float | None = None
    highest_log_norm: float | None = None  # of the levels so far
    skips: int = 0
    skips_at_fixed_norm: int = 0


class Guard:
    def __init__(self, settings: MonitorSettings, batches_an_epoch: float = math.inf) -> None:
        self.settings, self.batches_an_epoch = settings, batches_an_epoch
        self._memory = _Memory()

    def judge(self, step: int, loss: float, grad_norm: float, scaled: bool = False) -> Verdict:
        """`scaled` says that a loss scale may be to blame for a gradient that is not finite."""
        if scaled and math.isfinite(loss) and not math.isfinite(grad_norm):
            too_high = Text("the fp16 loss scale is too high", "fp16 的 loss scale 过高")
            return Verdict("overflow", explanation=too_high)
        finite = math.isfinite(loss) and math.isfinite(grad_norm)
        numbers = Text(
            f"loss {loss:.4g}, gradient norm {grad_norm:.4g}",
            f"损失 {loss:.4g}，梯度范数 {grad_norm:.4g}",
        )
        if not finite and self.settings.check_for_nan_in_loss_and_grad:
            raise GuardError(
                f"Step {step:,} is not finite ({numbers}), "
                "and check_for_nan_in_loss_and_grad is on."
            )
        if self._reaches_fixed_norm(step, grad_norm):
            reached = Text(
                f"{numbers}: at global_norm_spike_threshold",
                f"{numbers.zh}，达到了 global_norm_spike_threshold",
            )
            return Verdict("spike", explanation=reached)
        if not self.settings.guard:
            fixed_rule_skips = not finite and self.settings.use_skip_data_by_global_norm
            return Verdict("non_finite", explanation=numbers) if fixed_rule_skips else Verdict()

        memory = self._memory
        if explanation := self._spike(loss, grad_norm) if finite else numbers:
            memory.skips += 1
            rollback_reason = None
            if memory.skips >= self.settings.max_skips:
                rollback_reason = Text(
                    f"{memory.skips} steps in a row were skipped", f"已连续跳过 {memory.skips} 步"
                )
            elif finite and memory.skips >= self.batches_an_epoch:
                # All the data has been refused at these weights, and would be again. So this is
                # the run's new level and no spike: the limits are learned anew.
                memory.log_norms, memory.highest_log_norm = [], None
            return Verdict("spike" if finite else "non_finite", rollback_reason, explanation)
        memory.skips = 0
        if self.settings.loss_near_zero:
            self._remember_norm(grad_norm)
            return Verdict()
        memory.losses = [*memory.losses, loss][-HISTORY:]
        memory.log_norms = [*memory.log_norms, math.log(max(grad_norm, 1e-30))][-HISTORY:]
        level = median(memory.losses[-LEVEL_STEPS:])
        # The first few steps cannot set the best level: one may have had an easy batch.
        if (
            memory.best_level is None
            or len(memory.losses) <= FIRST_STEPS
            or level < memory.best_level
        ):
            memory.best_level = level
        if self._rise() > 1:
            recent = median(memory.losses[-RECENT_STEPS:])
            return Verdict(
                rollback_reason=Text(
                    f"the loss has risen from {memory.best_level:.3g} to {recent:.3g}",
                    f"损失从 {memory.best_level:.3g} 升到了 {recent:.3g}",
                )
            )
        return Verdict()

    def _remember_norm(self, grad_norm: float) -> None:
        """A loss on rewards says little, and its gradient fades or is zero for steps on end.

        The next batch with something to teach is then no spike, so the highest level is the bar.
        """
        memory = self._memory
        if grad_norm > 0:
            memory.log_norms = [*memory.log_norms, math.log(grad_norm)][-HISTORY:]
        if len(memory.log_norms) >= LEVEL_STEPS:
            level, highest = median(memory.log_norms[-LEVEL_STEPS:]), memory.highest_log_norm
            memory.highest_log_norm = level if highest is None else max(level, highest)

    @property
    def skips(self) -> int:
        """The number of consecutive steps just skipped."""
        return self._memory.skips

    @property
    def is_calm(self) -> bool:
        """Whether the weights look safe to roll back to."""
        return self._memory.skips == 0 and self._rise() < 0.5

    def forget(self) -> None:
        """Resets the history, for when the loss is expected to change level."""
        self._memory = _Memory()

    def _reaches_fixed_norm(self, step: int, grad_norm: float) -> bool:
        settings, memory = self.settings, self._memory
        threshold = settings.global_norm_spike_threshold
        reached = settings.use_skip_data_by_global_norm and grad_norm >= threshold
        memory.skips_at_fixed_norm = memory.skips_at_fixed_norm + 1 if reached else 0
        if memory.skips_at_fixed_norm >= settings.global_norm_spike_count_threshold:
            raise GuardError(
                f"Up to step {step:,}, {memory.skips_at_fixed_norm} steps in a row had a gradient "
                f"norm of at least global_norm_spike_threshold ({threshold:g}); "
                f"the last had {grad_norm:.4g}. Raise that threshold, or lower the learning rate."
            )
        return reached

    def will_skip(self, loss: Any, grad_norm: Any, scaled: bool = False) -> Any:
        """Whether `judge` will skip the step, as a tensor, so that no GPU sync is needed."""
        settings = self.settings
        skip = loss.isfinite() & ~grad_norm.isfinite() & scaled
        by_fixed_norm = settings.use_skip_data_by_global_norm
        if settings.guard or settings.check_for_nan_in_loss_and_grad or by_fixed_norm:
            skip |= ~(loss.isfinite() & grad_norm.isfinite())
        if by_fixed_norm:
            skip |= grad_norm >= settings.global_norm_spike_threshold
        if settings.guard:
            loss_limit, norm_limit = self._spike_limits()
            skip |= (loss > loss_limit) | (grad_norm > norm_limit)
        return skip

    def _spike_limits(self) -> tuple[float, float]:
        """The highest loss and gradient norm that are no spike."""
        memory, deviations = self._memory, self.settings.spike_deviations
        if len(memory.log_norms) < LEVEL_STEPS:
            return math.inf, math.inf
        level, log_norm = self._levels()
        factor = MIN_NORM_FACTOR_NEAR_ZERO if self.settings.loss_near_zero else MIN_NORM_FACTOR
        allowed = max(deviations * _noise(memory.log_norms), math.log(factor))
        norm_limit = math.exp(min(log_norm + allowed, LARGEST_LOG))
        if self.settings.loss_near_zero or len(memory.losses) < LEVEL_STEPS:
            return math.inf, norm_limit
        return level + _margin(level, deviations * _noise(memory.losses)), norm_limit

    def _levels(self) -> tuple[float, float]:
        memory = self._memory
        if self.settings.loss_near_zero or not memory.losses:
            highest = memory.highest_log_norm
            return 0.0, median(memory.log_norms[-LEVEL_STEPS:]) if highest is None else highest
        return median(memory.losses[-LEVEL_STEPS:]), median(memory.log_norms[-LEVEL_STEPS:])

    def _spike(self, loss: float, grad_norm: float) -> Text | None:
        loss_limit, norm_limit = self._spike_limits()
        if loss > loss_limit:
            usual = self._levels()[0]
            return Text(
                f"loss {loss:.4g}, where {usual:.4g} is usual",
                f"损失为 {loss:.4g}，平时约为 {usual:.4g}",
            )
        if grad_norm > norm_limit:
            usual = math.exp(self._levels()[1])
            return Text(
                f"gradient norm {grad_norm:.4g}, where {usual:.4g} is usual",
                f"梯度范数为 {grad_norm:.4g}，平时约为 {usual:.4g}",
            )
        return None

    def _rise(self) -> float:
        """How far the loss stands above its best level, where 1 is divergence."""
        losses, best = self._memory.losses, self._memory.best_level
        if best is None or len(losses) < RECENT_STEPS or self.settings.loss_near_zero:
            return 0.0
        # A loss that blows up is noisy too, and that must not excuse it.
        noise = min(DIVERGENCE_DEVIATIONS * _noise(losses), max(abs(best), 2.0))
        return (median(losses[-RECENT_STEPS:]) - best) / _margin(best, noise)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._memory)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._memory = _Memory(**state)


def _noise(values: list[float]) -> float:
    """A standard deviation from the median successive difference, which is robust to a trend."""
    return 1.048 * median(abs(after - before) for before, after in itertools.pairwise(values))


def _margin(level: float, noise: float) -> float:
    return max(noise, MIN_RELATIVE_RISE * abs(level), MIN_LOSS_RISE)
