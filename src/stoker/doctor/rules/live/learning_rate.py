"""The size of the optimizer's steps."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from stoker.doctor.findings import Finding, Skipped
from stoker.doctor.rules.live.run import Run
from stoker.i18n import Message

# An update's size against its matrix's initial size, in the median matrix.
HIGH_RATIO, ERROR_RATIO, NEGLIGIBLE_RATIO = 0.6, 1.2, 1e-7
# Limits at width 64. The same step disturbs a wider layer more, by the root of the width.
HIGH_FOR_PRETRAINED, HIGH_FOR_ADAPTER = 0.2, 0.1
STANDSTILL = 0.02  # the least change that all the planned steps together should make
CLIPPED_AWAY = 1e-3  # the gradient at the step, as a fraction of that after the backward pass


def learning_rate(run: Run) -> Iterator[Finding]:
    steps = [step for step in run.need_steps(1) if step["rates"]]
    if not steps:
        raise Skipped("the optimizer states no learning rate")
    lowest, highest = min(min(s["rates"]) for s in steps), max(max(s["rates"]) for s in steps)
    negative = [lr for lr in run.fast_forward.get("rates", ()) if lr < -1e-3 * highest]
    lowest = min([lowest, *negative])
    # An adapter's matrices start at zero. What counts is the change in the layer that it adapts.
    ratio = max(step.get("adapted_ratio") or step["ratio"] for step in steps)
    peak = max((param.get("rate", 0.0) for param in run.parameters), default=highest)
    evidence = {"lowest": lowest, "highest": highest, "peak": peak, "update_ratio": ratio}
    in_fp32 = all(param["dtype"] == "float32" for param in run.parameters)
    is_zero = highest == 0 or (in_fp32 and highest < 1e-8 and ratio < NEGLIGIBLE_RATIO)
    if lowest < 0:
        message = Message(
            "The learning rate goes to {lowest:.2g}. Below zero, each step raises the loss.",
            lowest=lowest,
        )
        fix = Message("Clamp the schedule at zero, and check its total number of steps.")
    elif len(steps) > 2 and is_zero:
        message = Message(
            "The optimizer's own learning rate is {highest:.2g} in all {count} steps, so the "
            "weights do not move.",
            highest=highest,
            count=len(steps),
        )
        fix = Message(
            "A warm-up starts at zero: step its scheduler after every optimizer step. Otherwise "
            "check what sets the learning rate."
        )
    elif ratio > HIGH_RATIO or _damages_pretrained_model(run, ratio):
        message = Message(
            "At the peak learning rate of {peak:.2g}, one step changes a typical matrix by "
            "{ratio:.0%} of its initial size, where about {typical} is usual. Steps that large "
            "undo what was learned.",
            peak=peak,
            ratio=ratio,
            typical="0.1%" if run.is_pretrained else "1%",
        )
        fix = Message(
            "With AdamW, try 3e-4 to 3e-3 from scratch, 1e-5 to 1e-4 to fine-tune, and 1e-4 to "
            "1e-3 for LoRA with alpha at most twice its rank, after a warm-up."
        )
        if run.is_pretrained:
            is_error = _has_risen(run) or ratio > HIGH_RATIO
        else:
            is_error = ratio > ERROR_RATIO
        if not is_error:
            yield Finding("learning-rate", "warning", message, fix, evidence)
            return
    else:
        causes = _clipped_away(steps), _decay_dominates(steps), _too_low(run, ratio, evidence)
        yield from itertools.islice(itertools.chain(*causes), 1)
        return
    yield Finding("learning-rate", "error", message, fix, evidence)


def _clipped_away(steps: list[dict[str, Any]]) -> Iterator[Finding]:
    """Between the backward pass and the step, gradients shrink to the size of Adam's epsilon."""
    kept = [
        step["largest_gradient"] * step["backwards"][-1]["scale"] / arrived
        for step in steps
        if step["backwards"] and (arrived := max(step["backwards"][-1]["after"], default=0))
    ]
    largest = max(step["largest_gradient"] for step in steps)
    if len(kept) > 2 and 0 < max(kept) < CLIPPED_AWAY and largest < 1e-4:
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
        yield Finding("learning-rate", "warning", message, fix, {"gradient_kept": max(kept)})


def _decay_dominates(steps: list[dict[str, Any]]) -> Iterator[Finding]:
    if (ratio := min(step.get("decay_to_gradient", 0) for step in steps)) > 1:
        message = Message(
            "Adam adds its weight decay to the gradient, and in a typical matrix the decay is "
            "{ratio:.1f} times the gradient. Most of each step only shrinks the weights.",
            ratio=ratio,
        )
        fix = Message("Use AdamW, for which such values are meant.")
        yield Finding("learning-rate", "warning", message, fix, {"decay_to_gradient": ratio})


def _too_low(run: Run, ratio: float, evidence: dict[str, Any]) -> Iterator[Finding]:
    if run.is_pretrained or run.task in ("preference", "policy") or not run.planned_steps:
        return
    is_rounded = any(p.get("lost", 0) > 0.5 and p["dtype"] != "float32" for p in run.parameters)
    if 0 < (reach := ratio * run.planned_steps) < STANDSTILL and not is_rounded:
        message = Message(
            "At the peak learning rate of {peak:.2g}, all {planned_steps:,} steps together can "
            "change a typical matrix by {reach:.2%} at most. A new model needs far more.",
            peak=evidence["peak"],
            planned_steps=run.planned_steps,
            reach=reach,
        )
        fix = Message(
            "With AdamW, try 3e-4 to 3e-3; SGD needs a learning rate a hundred times that. Check "
            "that the schedule gives a factor and not a learning rate, and that clipping or "
            "epsilon does not swamp the gradient."
        )
        yield Finding("learning-rate", "warning", message, fix, evidence)


def _has_risen(run: Run) -> bool:
    """Whether the loss after the step at the peak learning rate is above the earlier ones."""
    *earlier, last = [reading["loss"] for reading in run.losses if "loss" in reading] or [0.0]
    return len(earlier) > 3 and last > 1.03 * max(earlier[: len(earlier) // 2])


def _damages_pretrained_model(run: Run, ratio: float) -> bool:
    losses = [reading["loss"] for reading in run.losses if "loss" in reading]
    is_wrecked = len(losses) > 3 and min(losses[-3:]) > max(1.5 * losses[0], losses[0] + 2)
    has_adapter = any(step.get("adapted_ratio") for step in run.steps)
    limit = HIGH_FOR_ADAPTER if has_adapter else HIGH_FOR_PRETRAINED
    limit /= math.sqrt(max(run.record.get("width", 64) / 64, 1))
    return run.is_pretrained and (ratio > limit or is_wrecked)
