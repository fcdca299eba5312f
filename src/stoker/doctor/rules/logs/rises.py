"""A rising loss: divergence, spikes and overfitting."""

from collections.abc import Iterator

import numpy as np

from stoker.doctor.findings import Finding, Severity, Skipped, sentences
from stoker.doctor.rules.logs import measures
from stoker.doctor.rules.logs.measures import Values, causes
from stoker.i18n import Message
from stoker.runs.logs.curves import Curves, Series

SETTLING_STEPS = 100
BLOCKS_REMEMBERED = 5

_LR_TOO_HIGH = Message("the learning rate is too high, or its warm-up too short")
_UNCLIPPED = Message("gradients are not clipped, or overflow in fp16: clip at 1.0 and prefer bf16")
_BAD_DATA = Message("a stretch of damaged or very different data")


def divergence(curves: Curves) -> Iterator[Finding]:
    if not (rise := measures.lasting_rise(curves)):
        return
    message = Message(
        "The loss left its best level of {best:.2f} at step {step:,}, reached {peak:.2f}, and is "
        "still {end:.2f}. The steps since have made the model worse.",
        best=rise.best,
        step=rise.step,
        peak=rise.peak,
        end=rise.end,
    )
    if rise.best >= (uniform := curves.baselines.get("uniform_loss", np.inf)):
        never = Message("It never got below uniform guessing ({uniform:.2f}).", uniform=uniform)
        message = sentences(message, never)
    then = Message(
        "Go back to before step {step:,} with a third of the learning rate: a rise at the same "
        "step points to the data. `stoker doctor SCRIPT.py ARGS` measures the size of the updates.",
        step=rise.step,
    )
    is_severe = rise.end - rise.best > min(0.5 * rise.best + 0.25, 1.0)
    fix = causes(_LR_TOO_HIGH, _UNCLIPPED, _BAD_DATA, then=then)
    yield Finding("divergence", "error" if is_severe else "warning", message, fix, {**vars(rise)})


def spike(curves: Curves) -> Iterator[Finding]:
    loss = measures.training_loss(curves, at_least=12)
    if rise := measures.lasting_rise(curves):
        loss = loss.where(loss.steps < rise.step)
    level, limit = _level_and_limit(loss.values)
    edges = np.flatnonzero(np.diff(loss.values > limit, prepend=False, append=False))
    spans = edges.reshape(-1, 2).tolist()
    if not spans:
        return
    start, end = max(spans, key=lambda span: (loss.values[slice(*span)] - level[span[0]]).sum())
    top = start + int(loss.values[start:end].argmax())
    step, peak, before = int(loss.steps[top]), float(loss.values[top]), float(level[start])
    is_settling = step <= SETTLING_STEPS and before > 0.7 * loss.values[0] > 4
    is_one_batch = end - start == 1 and (peak < max(2 * before, before + 2) or len(spans) > 5)
    # Batches sorted by length swing by the same small amount again and again.
    heights = [loss.values[slice(*span)].max() - level[span[0]] for span in spans]
    is_routine = len(spans) > 1 and max(heights) < min(1.2, 1.5 * np.median(heights))
    severity: Severity = "note" if is_settling or is_one_batch or is_routine else "warning"
    after = Message("has not come back yet")
    if end < len(loss):
        after = Message("was back by step {step:,}", step=loss.steps[end])
    norm = _gradient_norm(curves, int(loss.steps[start]), int(loss.steps[end - 1]))
    message = Message(
        "The loss jumped from {before:.2f} to {peak:.2f} at step {step:,}, and {after}.{norm} "
        "Spikes in the log: {count:,}. A rare one does little harm; growing ones come before a "
        "divergence.",
        before=before,
        peak=peak,
        step=step,
        after=after,
        norm=norm,
        count=len(spans),
    )
    then = Message(
        "Run that stretch again with another data order: a spike that moves with the data comes "
        "from it. `stoker.Monitor` skips such steps and names the layer."
    )
    order = (_BAD_DATA, _LR_TOO_HIGH) if end - start == 1 else (_LR_TOO_HIGH, _BAD_DATA)
    evidence = {"step": step, "peak": peak, "before": before, "spikes": len(spans)}
    yield Finding("spike", severity, message, causes(*order, _UNCLIPPED, then=then), evidence)


def _level_and_limit(values: Values) -> tuple[Values, Values]:
    """For each point, the level of the blocks before it, and how high noise could carry it."""
    size = max(measures.window(values), 5)
    if len(values) <= size:
        return values, values
    rows = measures.blocks(values, size)
    levels = np.pad(np.median(rows, axis=1), (BLOCKS_REMEMBERED - 1, 0), mode="edge")
    lowest = np.lib.stride_tricks.sliding_window_view(levels, BLOCKS_REMEMBERED).min(axis=1)
    level = np.repeat(np.append(np.inf, lowest), size)[: len(values)]
    # The losses of small batches have a long upper tail, which the logarithm evens out.
    ratio = max(1.25, np.exp(min(6 * measures.noise(np.log(values)), 100)))
    return level, np.maximum(level * ratio, level + max(0.5, 8 * measures.noise(values)))


def _gradient_norm(curves: Curves, first: int, last: int) -> Message:
    if (norms := curves.series.get("grad_norm")) is None:
        return Message("")
    during = norms.values[(first <= norms.steps) & (norms.steps <= last)]
    if np.isnan(during).any():
        return Message(" The gradient norm was not finite there.")
    if len(during) and during.max() > 3 * (median := np.nanmedian(norms.values)):
        return Message(
            " The gradient norm reached {peak:.3g}, against a usual {median:.3g}.",
            peak=during.max(),
            median=median,
        )
    return Message("")


def overfit(curves: Curves) -> Iterator[Finding]:
    val = measures.finite(curves, "val_loss")
    if len(val) < 3:
        raise Skipped("the log has fewer than 3 validation losses")
    loss = measures.training_loss(curves, at_least=3)
    best_at = int(val.values.argmin())
    step, best, last = int(val.steps[best_at]), float(val.values[best_at]), float(val.values[-1])
    margin = max(0.05 * best, 0.03, 5 * measures.noise(val.values) if len(val) >= 8 else 0)
    # One bad validation could be chance.
    is_rising = last > best + margin and val.values[-2] > best + margin / 4
    if not is_rising and not (len(val) < 8 and last > best + 4 * margin):
        return
    then, now = _level_at(loss, step), _level_at(loss, int(val.steps[-1]))
    if now > 0.97 * then:
        return
    message = Message(
        "The validation loss was lowest at step {step:,} ({best:.2f}) and has risen to "
        "{last:.2f}, while the training loss fell from {earlier:.2f} to {later:.2f}. The model is "
        "memorising its training data.",
        step=step,
        best=best,
        last=last,
        earlier=then,
        later=now,
    )
    fix = causes(
        Message("too many epochs over too little data"),
        Message("workers or ranks repeat the same rows"),
        Message("the validation text is of another kind"),
        then=Message(
            "Use the checkpoint nearest step {step:,}. `stoker doctor SCRIPT.py ARGS` finds "
            "repeated rows.",
            step=step,
        ),
    )
    evidence = {"best_step": step, "best_val_loss": best, "val_loss": last, "loss": now}
    is_severe = last > max(1.3 * best, best + 0.3)
    yield Finding("overfit", "error" if is_severe else "warning", message, fix, evidence)


def _level_at(loss: Series, step: int) -> float:
    at = min(int(np.searchsorted(loss.steps, step)), len(loss) - 1)
    reach = measures.window(loss.values) // 2 if len(loss) >= 10 else 0
    return float(np.median(loss.values[max(at - reach, 0) : at + reach + 1]))
