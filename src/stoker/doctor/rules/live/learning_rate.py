"""The size of the optimizer's steps."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from stoker.doctor.findings import Finding, Skipped
from stoker.doctor.observe.record import Step
from stoker.doctor.rules.live import limits
from stoker.doctor.rules.live.run import Run, first, severity_of
from stoker.i18n import Message


class _Steps(NamedTuple):
    """The range of the learning rate, and the largest change that it makes in a typical matrix."""

    lowest: float
    highest: float  # in the watched steps
    peak: float
    update_ratio: float


def learning_rate(run: Run) -> Iterator[Finding]:
    steps = [step for step in run.need_steps(1) if step.lrs]
    if not steps:
        raise Skipped("the optimizer states no learning rate")
    highest, later = max(run.lrs), run.fast_forward.lrs
    lowest = min(
        [*(min(step.lrs) for step in steps), *(lr for lr in later if lr < -1e-3 * highest)]
    )
    # An adapter's matrices start at zero. What counts is the change in the layer that it adapts.
    ratio = max(step.adapted_ratio or step.update_ratio for step in steps)
    peak = max((param.lr for param in run.parameters), default=highest)
    if (
        0 < peak < max(later, default=0)
    ):  # With no scheduler to ask, the true peak shows only later.
        ratio, peak = ratio * max(later) / peak, max(later)
    sizes = _Steps(lowest, highest, peak, ratio)
    causes = _clipped_away(run, steps), _decay_dominates(steps), _odd_settings(run, steps, peak)
    yield from first(
        [_not_positive(run, sizes), _too_high(run, sizes), *causes, _too_low(run, sizes)]
    )


def _not_positive(run: Run, sizes: _Steps) -> Iterator[Finding]:
    in_fp32 = all(param.dtype == "float32" for param in run.parameters)
    is_negligible = sizes.highest < 1e-8 and sizes.update_ratio < limits.NEGLIGIBLE_UPDATE
    if sizes.lowest < 0:
        message = Message(
            "The learning rate goes to {lowest:.2g}. Below zero, each step raises the loss.",
            lowest=sizes.lowest,
        )
        fix = Message("Clamp the schedule at zero, and check its total number of steps.")
    elif len(run.lrs) > 2 and (sizes.highest == 0 or (in_fp32 and is_negligible)):
        message = Message(
            "The optimizer's own learning rate is {highest:.2g} in all {count} steps, so the "
            "weights do not move.",
            highest=sizes.highest,
            count=len(run.lrs),
        )
        fix = Message(
            "A warm-up starts at zero: step its scheduler after every optimizer step. Otherwise "
            "check what sets the learning rate."
        )
    else:
        return
    place = run.places.scheduler if any(group.lr for group in run.groups) else None
    yield Finding("learning-rate", "error", message, fix, sizes._asdict(), place)


def _too_high(run: Run, sizes: _Steps) -> Iterator[Finding]:
    ratio = sizes.update_ratio
    if ratio <= limits.UPDATE[0] and not _damages_pretrained_model(run, ratio):
        return
    message = Message(
        "At the peak learning rate of {peak:.2g}, one step changes a typical matrix by "
        "{ratio:.0%} of its initial size, where about {typical} is usual. Steps that large "
        "undo what was learned.",
        peak=sizes.peak,
        ratio=ratio,
        typical="0.1%" if run.is_pretrained else "1%",
    )
    fix = Message(
        "With AdamW, try 3e-4 to 3e-3 from scratch, 1e-5 to 1e-4 to fine-tune, and 1e-4 to "
        "1e-3 for LoRA with alpha at most twice its rank, after a warm-up."
    )
    severity = severity_of(ratio, limits.UPDATE)
    if run.is_pretrained and (_has_risen(run) or ratio > limits.UPDATE[0]):
        severity = "error"
    built = max((group.lr or 0 for group in run.groups), default=sizes.peak)
    place = run.places.scheduler if sizes.peak > limits.PEAK_LR[1] * built else None
    yield Finding("learning-rate", severity, message, fix, sizes._asdict(), place)


def _clipped_away(run: Run, steps: list[Step]) -> Iterator[Finding]:
    """Between the backward pass and the step, gradients shrink to the size of Adam's epsilon."""
    kept = [
        step.largest_gradient * step.backwards[-1].scale / arrived
        for step in steps
        if step.backwards and (arrived := max(step.backwards[-1].after, default=0))
    ]
    largest = max(step.largest_gradient for step in steps)
    if len(kept) > 2 and 0 < max(kept) < limits.CLIPPED_AWAY and largest < 1e-4:
        message = Message(
            "Gradients reach the optimizer at {kept:.1g} of their true size, {largest:.1g} at "
            "most. Beside Adam's epsilon that makes each step far smaller than the learning rate "
            "says.",
            kept=max(kept),
            largest=largest,
        )
        fix = Message(
            "With a GradScaler, call scaler.unscale_(optimizer) before clipping. Clip at about 1."
        )
        yield Finding(
            "learning-rate", "warning", message, fix, {"gradient_kept": max(kept)}, run.places.clip
        )


def _decay_dominates(steps: list[Step]) -> Iterator[Finding]:
    if (ratio := min(step.decay_to_gradient for step in steps)) > 1:
        message = Message(
            "Adam adds its weight decay to the gradient, and in a typical matrix the decay is "
            "{ratio:.1f} times the gradient. Most of each step only shrinks the weights.",
            ratio=ratio,
        )
        fix = Message("Use AdamW, for which such values are meant.")
        yield Finding("learning-rate", "warning", message, fix, {"decay_to_gradient": ratio})


def _odd_settings(run: Run, steps: list[Step], peak: float) -> Iterator[Finding]:
    """Finds settings under which a step is not what the learning rate says."""
    groups = run.groups
    betas = next(
        (g.betas for g in groups if len(g.betas) == 2 and g.betas[0] ** 2 > g.betas[1]), None
    )
    decay = max((group.weight_decay or 0 for group in groups), default=0)
    peak = max((g.lr or peak for g in groups if g.weight_decay == decay), default=peak)
    ratio = min(step.epsilon_to_gradient for step in steps)
    # Pairs that cancel leave no gradient, and have a rule of their own.
    if ratio > limits.EPSILON and run.task not in ("preference", "policy"):
        message = Message(
            "Adam's epsilon is {ratio:,.0f} times a typical matrix's gradient, so each step is "
            "that much smaller than the learning rate says.",
            ratio=ratio,
        )
        fix = Message("Use an epsilon of 1e-8, and do not scale the loss down.")
        yield Finding("learning-rate", "warning", message, fix, {"epsilon_to_gradient": ratio})
    elif betas:
        message = Message(
            "Adam's betas are {first:g} and {second:g}. It remembers a gradient for longer than it "
            "remembers its size, so steps can grow without limit.",
            first=betas[0],
            second=betas[1],
        )
        fix = Message("The first beta is the smaller one, as in (0.9, 0.95).")
        yield Finding("learning-rate", "warning", message, fix, {"betas": betas})
    elif decay * peak > limits.DECAY_IN_A_STEP:
        message = Message(
            "A weight decay of {decay:g} removes {share:.1%} of each weight in every step, so the "
            "model forgets within some {steps:.0f} steps.",
            decay=decay,
            share=decay * peak,
            steps=1 / (decay * peak),
        )
        fix = Message("With AdamW, use a weight decay of 0.1 or less.")
        yield Finding("learning-rate", "warning", message, fix, {"weight_decay": decay})


def _too_low(run: Run, sizes: _Steps) -> Iterator[Finding]:
    if run.is_pretrained or run.task in ("preference", "policy") or not run.planned_steps:
        return
    is_rounded = any((p.lost or 0) > 0.5 and p.dtype != "float32" for p in run.parameters)
    if 0 < (reach := sizes.update_ratio * run.planned_steps) < limits.STANDSTILL and not is_rounded:
        message = Message(
            "At the peak learning rate of {peak:.2g}, all {planned_steps:,} steps together can "
            "change a typical matrix by {reach:.2%} at most. A new model needs far more.",
            peak=sizes.peak,
            planned_steps=run.planned_steps,
            reach=reach,
        )
        fix = Message(
            "With AdamW, try 3e-4 to 3e-3; SGD needs a learning rate a hundred times that. Check "
            "that the schedule gives a factor and not a learning rate, and that clipping or "
            "epsilon does not swamp the gradient."
        )
        yield Finding("learning-rate", "warning", message, fix, sizes._asdict())


def _has_risen(run: Run) -> bool:
    """Whether the loss after the step at the peak learning rate is above the earlier ones."""
    *earlier, last = run.losses or [0.0]
    return len(earlier) > 3 and last > 1.03 * max(earlier[: len(earlier) // 2])


def _damages_pretrained_model(run: Run, ratio: float) -> bool:
    losses = run.losses
    is_wrecked = len(losses) > 3 and min(losses[-3:]) > max(1.5 * losses[0], losses[0] + 2)
    has_adapter = any(step.adapted_ratio for step in run.steps)
    limit = limits.UPDATE_OF_ADAPTER if has_adapter else limits.UPDATE_OF_PRETRAINED
    limit /= math.sqrt(max(run.width / 64, 1))
    return run.is_pretrained and (ratio > limit or is_wrecked)
