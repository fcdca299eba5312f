"""The learning rate in a log: its size, its schedule, and what a restart did to the run."""

from collections.abc import Iterator

import numpy as np

from stoker.doctor.findings import Finding, Severity, Skipped
from stoker.doctor.rules.logs import measures
from stoker.doctor.rules.logs.measures import causes
from stoker.i18n import Message
from stoker.runs.logs.curves import Curves, Series

MIN_USEFUL_LR, MAX_TYPICAL_LR = 2e-7, 5e-3
MIN_WARMUP_STEPS = 50

_CHECK_SCRIPT_LR = Message(
    "`stoker doctor SCRIPT.py ARGS` reads the optimizer's own learning rate, and counts the "
    "scheduler's steps."
)
_LR_IS_ZERO = causes(
    Message("the learning rate is set wrongly"),
    Message("a warm-up scheduler is never stepped"),
    Message("the scheduler was given a wrong total of steps"),
    then=_CHECK_SCRIPT_LR,
)
_WRONG_SPAN = causes(
    Message("the schedule's length is not the run's count of optimizer steps"),
    Message("the scheduler is stepped per micro-batch, rank or epoch, not once per optimizer step"),
    then=_CHECK_SCRIPT_LR,
)

POINTS = 8  # on either side of a restart
_TRY_RESUME = Message("`stoker doctor --resume SCRIPT.py ARGS` names what is lost.")
_SCHEDULE = Message("the scheduler's state or the step was not restored")
_MOMENTS = Message("the optimizer's moments were not restored")
_WEIGHTS = Message("some weights did not load, as under strict=False")


def _learning_rates(curves: Curves, at_least: int = 3) -> Series:
    lr = measures.finite(curves, "lr")
    # The schedule stands still while fp16 skips steps.
    lr = lr.where(~np.isin(lr.steps, measures.skipped_steps(curves)))
    if len(lr) < at_least:
        raise Skipped("the log shows no learning rate, or too little")
    return lr


def _is_learning(curves: Curves) -> bool:
    loss = measures.finite(curves, "loss").values
    return len(loss) >= 8 and measures.has_fallen(loss)


def _rise(curves: Curves) -> measures.Rise | None:
    try:
        return measures.lasting_rise(curves)
    except Skipped:
        return None


def learning_rate(curves: Curves) -> Iterator[Finding]:
    lr = _learning_rates(curves)
    lowest, peak, last = float(lr.values.min()), float(lr.values.max()), int(lr.steps[-1])
    evidence = {"lowest": lowest, "peak": peak}
    is_stuck = lr.values[-1] <= lr.values[len(lr) // 2] and last >= 40
    if lowest < -1e-6 * abs(peak):
        message = Message(
            "The learning rate is negative from step {step:,}, down to {lowest:.2g}, so each "
            "update raises the loss.",
            step=lr.steps[np.argmax(lr.values < 0)],
            lowest=lowest,
        )
        yield Finding("learning-rate", "error", message, _WRONG_SPAN, evidence)
    # A log may round a small learning rate to 0, or show that of a frozen group.
    elif peak < MIN_USEFUL_LR and is_stuck and not _is_learning(curves):
        message = Message(
            "The learning rate is never above {peak:.2g} up to step {last:,}, and the loss does "
            "not fall. Fine-tuning takes about 1e-5 to 2e-4, and pretraining 1e-4 to 3e-3.",
            peak=peak,
            last=last,
        )
        yield Finding("learning-rate", "error", message, _LR_IS_ZERO, evidence)
    # Muon and SGD take higher learning rates, so the height alone proves nothing.
    elif peak > MAX_TYPICAL_LR and _has_blown_up(curves):
        message = Message(
            "The learning rate peaks at {peak:.2g}, and the loss blew up. Adam is seldom stable "
            "above 3e-3, or Muon above 0.02.",
            peak=peak,
        )
        fix = Message(
            "Try a tenth of it. `stoker doctor SCRIPT.py ARGS` measures the updates against the "
            "weights."
        )
        severity: Severity = "error" if peak >= 0.05 else "warning"
        yield Finding("learning-rate", severity, message, fix, evidence)


def _has_blown_up(curves: Curves) -> bool:
    if (loss := curves.series.get("loss")) is None:
        return False
    last, uniform = loss.values[-3:], curves.baselines.get("uniform_loss")
    ceiling = max(uniform or measures.MAX_UNIFORM_LOSS, 1.5 * loss.values[0])
    return bool(_rise(curves) or np.isnan(last).all() or (last > ceiling).all())


def schedule(curves: Curves) -> Iterator[Finding]:
    lr = _learning_rates(curves)
    if lr.values.max() <= 0:
        return
    for check in (_ends_early, _climbs_again, _outlasts_the_run, _warms_up_too_fast):
        if finding := check(curves, lr):
            finding.evidence |= {"peak": float(lr.values.max()), "last": float(lr.values[-1])}
            yield finding
            return


def _ends_early(curves: Curves, lr: Series) -> Finding | None:
    last_nonzero = int(np.flatnonzero(lr.values > 1e-4 * lr.values.max())[-1])
    if len(lr) - last_nonzero <= 3:
        return None
    step, last = int(lr.steps[last_nonzero + 1]), int(lr.steps[-1])
    if (fraction := 1 - step / last) < 0.2:
        return None
    message = Message(
        "The learning rate is almost 0 from step {step:,}, and the run goes on to step {last:,}: "
        "{fraction:.0%} of its steps change nothing.",
        step=step,
        last=last,
        fraction=fraction,
    )
    severity: Severity = "error" if fraction >= 0.45 else "warning"
    return Finding("schedule", severity, message, _WRONG_SPAN, {"step": step})


def _climbs_again(curves: Curves, lr: Series) -> Finding | None:
    """A cosine past its end climbs as slowly as it fell. A planned restart jumps."""
    peak = lr.values.max()
    top = int(np.argmax(lr.values > 0.9 * peak))
    lows = np.flatnonzero(lr.values[top:] < 0.02 * peak)
    if not len(lows):
        return None
    after = lr.values[top + lows[0] :]
    if after.max() < 0.3 * peak or len(after) < 6 or np.mean(np.diff(after) > 0) < 0.4:
        return None
    step = int(lr.steps[top + lows[0]])
    message = Message(
        "The learning rate is near 0 at step {step:,} and then slowly climbs to {lr:.2g}, as a "
        "cosine does past its end. Unless cycles are meant, that undoes what the decay gained.",
        step=step,
        lr=after.max(),
    )
    return Finding("schedule", "warning", message, _WRONG_SPAN, {"step": step})


def _outlasts_the_run(curves: Curves, lr: Series) -> Finding | None:
    values, step, planned = lr.values, int(lr.steps[-1]), curves.planned_steps
    late = np.diff(values[len(values) // 2 :])
    if step < 100 or len(late) < 2:
        return None
    done, decay = step / planned if planned else 0, 1 - values[-1] / values.max()
    if done >= 0.6 and decay == 0 and (late >= 0).all() and values[-1] > 1.2 * values[-len(late)]:
        message = Message(
            "The learning rate is still warming up at step {step:,} of {planned:,}. A warm-up "
            "should take the first 1% to 10% of a run.",
            step=step,
            planned=planned,
        )
        return Finding("schedule", "warning", message, _WRONG_SPAN, {"step": step})
    epochs = measures.finite(curves, "epoch").values
    is_decaying = (late <= 0).all() and np.mean(late < 0) > 0.5
    has_run_an_epoch = not planned and len(epochs) and epochs[-1] >= 1 and decay < 0.01
    if is_decaying and ((done >= 0.9 and decay < 0.15) or has_run_an_epoch):
        message = Message(
            "The learning rate is decaying, but has lost only {decay:.2%} by step {step:,}. A run "
            "that ends near its peak learning rate misses the last fall of the loss.",
            decay=decay,
            step=step,
        )
        severity: Severity = "warning" if planned else "note"
        return Finding("schedule", severity, message, _WRONG_SPAN, {"step": step})
    return None


def _warms_up_too_fast(curves: Curves, lr: Series) -> Finding | None:
    """Reports a short warm-up only if it did harm, since many runs do well without one."""
    step = int(lr.steps[np.argmax(lr.values >= 0.99 * lr.values.max())])
    rise = _rise(curves)
    if not rise or step >= MIN_WARMUP_STEPS or rise.step > step + MIN_WARMUP_STEPS:
        return None
    message = Message(
        "The learning rate is at its peak of {lr:.2g} by step {step:,}, and the loss blew up "
        "early. Adam's first steps are too large without a longer warm-up.",
        lr=lr.values.max(),
        step=step,
    )
    fix = Message(
        "Warm up over at least a few hundred steps. If the loss still rises, lower the peak."
    )
    return Finding("schedule", "warning", message, fix, {"warmup_steps": step})


def resume(curves: Curves) -> Iterator[Finding]:
    restarts = [event.step for event in curves.events if event.kind == "start" and event.step > 1]
    if not restarts and len(measures.finite(curves, "lr")) < POINTS:
        raise Skipped("the log shows no restart and no learning rate")
    if finding := _warms_up_again(curves) or _jumps(curves, restarts):
        yield finding


def _warms_up_again(curves: Curves) -> Finding | None:
    """Finds a learning rate that drops and then climbs, unlike a planned restart or a cycle."""
    lr = _learning_rates(curves, at_least=0)
    values = lr.values
    if len(values) < 4:
        return None
    before, after, later = values[:-2], values[1:-1], values[2:]
    drops = (before > 0.1 * values.max()) & (after < 0.5 * before) & (later > 1.2 * after)
    if not drops.any():
        return None
    at = int(drops.argmax())
    step = int(lr.steps[at + 1])
    message = Message(
        "At step {step:,} the learning rate drops from {before:.2g} to {after:.2g} and climbs "
        "again, as in a new warm-up.",
        step=step,
        before=before[at],
        after=after[at],
    )
    fix = causes(_SCHEDULE, Message("the schedule is made anew each epoch"), then=_TRY_RESUME)
    return Finding("resume", "warning", message, fix, {"step": step, "lost": "schedule"})


def _jumps(curves: Curves, restarts: list[int]) -> Finding | None:
    loss = measures.finite(curves, "loss")
    for step in restarts:
        at = int(np.searchsorted(loss.steps, step))
        before, after = loss.values[max(at - POINTS, 0) : at], loss.values[at : at + POINTS // 2]
        if len(before) < 3 or len(after) < 2:
            continue
        # The second highest, since one batch may be hard.
        level, peak = float(np.median(before)), float(np.sort(after)[-2])
        if peak > level + max(0.1 * level, 0.1, 5 * measures.noise(loss.values[:at])):
            message = Message(
                "The run restarted at step {step:,}, and its loss jumped from {level:.2f} to "
                "{peak:.2f}. A resumed run should go on along the same curve.",
                step=step,
                level=level,
                peak=peak,
            )
            is_undone = peak > (level + loss.values[0]) / 2 > level
            order = (_WEIGHTS, _MOMENTS) if is_undone else (_MOMENTS, _SCHEDULE, _WEIGHTS)
            evidence = {"step": step, "before": level, "after": peak}
            fix = causes(*order, then=_TRY_RESUME)
            return Finding("resume", "error" if is_undone else "warning", message, fix, evidence)
    return None
