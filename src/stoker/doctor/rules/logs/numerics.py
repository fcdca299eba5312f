"""Values that are no loss at all: NaN, infinity and zero."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from stoker.doctor.findings import Finding, Severity, Skipped
from stoker.doctor.rules.logs import measures
from stoker.doctor.rules.logs.measures import causes
from stoker.i18n import Message
from stoker.runs.logs.curves import Curves, Series

# fp16 halves a loss scale of 2^32 for up to 32 steps before its first update.
MAX_OVERFLOW_STEPS = 50

_NO_TARGETS = Message("a batch has no target, as when truncation leaves only the masked prompt")
_NOT_FINITE = causes(
    Message("fp16 overflows: train in bf16, with fp32 weights"),
    Message("the learning rate is too high, or gradients are not clipped"),
    _NO_TARGETS,
    then=Message(
        "`stoker doctor SCRIPT.py ARGS` names the first module with such a value, and `stoker "
        "doctor CHECKPOINT` tells whether saved weights are still sound."
    ),
)


def non_finite(curves: Curves) -> Iterator[Finding]:
    if not curves.series.keys() & {"loss", "val_loss"}:
        raise Skipped("the log has no loss")
    for check in (_in_loss, _shown_as_zero, _in_gradients, _in_validation, _intermittent):
        if problem := check(curves):
            severity, step, message = problem
            yield Finding("non-finite", severity, message, _NOT_FINITE, {"step": step})
            return


_Found = tuple[Severity, int, Message] | None  # with the step at which the problem began


def _since(series: Series, holds: NDArray[np.bool_]) -> Series:
    """Returns the unbroken stretch at the end of the series in which `holds` is true."""
    return series.where(np.logical_and.accumulate(holds[::-1])[::-1])


def _final_nans(curves: Curves, tag: str) -> NDArray[np.int64]:
    series = curves.series.get(tag)
    return _since(series, np.isnan(series.values)).steps if series else np.empty(0, np.int64)


def _in_loss(curves: Curves) -> _Found:
    steps = _final_nans(curves, "loss")
    is_guarded = len(steps) < 3 and np.isin(steps, measures.skipped_steps(curves)).all()
    if not len(steps) or (is_guarded and all(e.kind != "give_up" for e in curves.events[-1:])):
        return None
    step = int(steps[0])
    message = Message(
        "From step {step:,} on the loss is NaN or infinite, or is missing from the log, which is "
        "how some trainers show that. Nothing has been learned since.",
        step=step,
    )
    return "error", step, message


def _sudden_zeros(curves: Curves) -> NDArray[np.int64]:
    """The steps of the exact zeros that end the log, unless the loss sank there by degrees."""
    loss = measures.finite(curves, "loss")
    zeros = _since(loss, loss.values == 0).steps
    before = loss.values[: len(loss) - len(zeros)][-5:]
    is_gradual = len(before) > 0 and np.median(before) < 0.01
    is_lasting = len(zeros) >= (2 if curves.nan_shows_as_zero else 3)
    has_nan = len(_final_nans(curves, "grad_norm")) > 0
    return zeros if (is_lasting or has_nan) and not is_gradual else zeros[:0]


def _shown_as_zero(curves: Curves) -> _Found:
    zeros, norms = _sudden_zeros(curves), curves.series.get("grad_norm")
    has_nan = any(len(_final_nans(curves, tag)) for tag in ("grad_norm", "val_loss"))
    # A policy's loss is often exactly 0.
    may_hide = curves.nan_shows_as_zero and norms is None and "reward_std" not in curves.series
    if not len(zeros) or not (has_nan or may_hide):
        return None
    step = int(zeros[0])
    message = Message(
        "From step {step:,} on the loss reads 0.0, which is how the Transformers Trainer shows a "
        "NaN (logging_nan_inf_filter). Nothing has been learned since.",
        step=step,
    )
    return "error", step, message


def _in_gradients(curves: Curves) -> _Found:
    fractions = measures.finite(curves, "skipped_share")
    for steps in (_final_nans(curves, "grad_norm"), _since(fractions, fractions.values == 1).steps):
        if len(steps) >= 4 and steps[-1] - steps[0] >= MAX_OVERFLOW_STEPS:
            message = Message(
                "From step {first_step:,} to {last_step:,} no logged step has finite gradients. "
                "fp16 skips a few steps while its loss scale settles, but never so many.",
                first_step=steps[0],
                last_step=steps[-1],
            )
            return "error", int(steps[0]), message
    return None


def _in_validation(curves: Curves) -> _Found:
    if not len(steps := _final_nans(curves, "val_loss")):
        return None
    message = Message(
        "From step {step:,} on the validation loss is not finite, so it can neither choose a "
        "checkpoint nor show overfitting.",
        step=steps[0],
    )
    return "warning" if "loss" in curves.series else "error", int(steps[0]), message


def _intermittent(curves: Curves) -> _Found:
    if (loss := curves.series.get("loss")) is None:
        return None
    steps = np.setdiff1d(loss.steps[np.isnan(loss.values)], measures.skipped_steps(curves))
    if not len(steps):
        return None
    message = Message(
        "{count:,} of {total:,} logged losses are not finite, first at step {step:,}. The run "
        "went on, but one such update can ruin the weights.",
        count=len(steps),
        total=len(loss),
        step=steps[0],
    )
    return "warning", int(steps[0]), message


def zero_loss(curves: Curves) -> Iterator[Finding]:
    loss = measures.finite(curves, "loss")
    measures.require_losses(loss, 3)
    zeros, final = loss.steps[loss.values == 0], _sudden_zeros(curves)
    if len(final) or (len(zeros) > max(2, 0.02 * len(loss)) and np.median(loss.values) > 0.2):
        step = int((final if len(final) else zeros)[0])
        message = Message(
            "{count:,} of {total:,} logged losses are exactly 0, from step {step:,}. "
            "Cross-entropy on real text is never 0, so those steps teach the model nothing.",
            count=len(zeros),
            total=len(loss),
            step=step,
        )
        hidden = Message("the loss is NaN, and the logger hides it")
        order = (hidden, _NO_TARGETS) if _shown_as_zero(curves) else (_NO_TARGETS, hidden)
        then = Message("`stoker doctor SCRIPT.py ARGS` checks both.")
        severity: Severity = "error" if len(final) else "warning"
        evidence = {"step": step, "zeros": len(zeros)}
        yield Finding("zero-loss", severity, message, causes(*order, then=then), evidence)
    else:
        yield from _too_good(curves, loss)


def _too_good(curves: Curves, loss: Series) -> Iterator[Finding]:
    first, end = float(loss.values[0]), measures.end_level(loss.values)
    val, epochs = (measures.finite(curves, tag).values for tag in ("val_loss", "epoch"))
    # Fine-tuning on short, predictable answers does get low, but it does not start high.
    if not 0 <= end < (0.1 if first > 4 else 0.001):
        return
    if (len(val) and val[-1] > 0.5) or (len(epochs) and epochs[-1] > 3):
        return  # Memorised, which is the business of `overfit`.
    message = Message(
        "The loss fell from {first:.2f} to {end:.2g}. The best models stay above 1 on ordinary "
        "text, so unless the task is trivial, the model can see its answers.",
        first=first,
        end=end,
    )
    fix = causes(
        Message("the labels are not shifted, so the model copies"),
        Message("attention is not causal"),
        Message("the loss is mostly padding, or a few rows repeat"),
        then=measures.TELL_APART,
    )
    severity: Severity = "error" if first > 4 and end < 0.05 else "warning"
    yield Finding("zero-loss", severity, message, fix, {"first_loss": first, "loss": end})
