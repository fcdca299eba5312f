"""Whether the learning-rate schedule fits the length of the run."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from stoker.doctor.findings import Finding, Inapplicable, Severity, Skipped
from stoker.doctor.observe.record import Plan, Schedule
from stoker.doctor.observe.rows import first_peak, rises_for_ever
from stoker.doctor.rules.live import limits
from stoker.doctor.rules.live.run import Run
from stoker.i18n import Message

_SET_TOTAL_STEPS = Message(
    "Give the schedule the run's real number of optimizer steps, counted after accumulation."
)


class Curve:
    """A schedule as (tick, learning rate) points. A tick is one call of `scheduler.step()`."""

    def __init__(self, points: list[tuple[int, float]]) -> None:
        self.points, self.may_cycle = points, True
        self.peak = first_peak([lr for _, lr in points])
        self.warmup = next(tick for tick, lr in points if lr >= 0.97 * self.peak)
        later = [(tick, lr) for tick, lr in points if tick > self.warmup]
        lowest = min((lr for _, lr in later), default=self.peak)
        # `end` is the first tick at the lowest learning rate, or None if there is no decay.
        bottom = max(lowest, 0) + 0.005 * self.peak
        falls = lowest < 0.7 * self.peak
        self.end = next((tick for tick, lr in later if lr <= bottom), None) if falls else None

    def fraction_at(self, tick: float) -> float:
        return min(self.points, key=lambda point: abs(point[0] - tick))[1] / self.peak


def schedule(run: Run) -> Iterator[Finding]:
    run.need_steps(3)
    run.need(run.record.is_described)
    if run.record.stray_scheduler:
        name, place = run.record.stray_scheduler
        message = Message(
            "{scheduler} is stepped, but it belongs to an optimizer that is not. The learning "
            "rate that trains the model never follows it.",
            scheduler=name,
        )
        fix = Message("Make the scheduler anew whenever you make the optimizer anew.")
        yield Finding("schedule", "warning", message, fix, {"scheduler": name}, place)
        return
    if run.record.lr_follows_loss:
        raise Skipped("the learning rate follows the loss")
    declared = run.record.schedule
    if (
        declared is None
        or rises_for_ever(declared.points)
        or not max(lr for _, lr in declared.points) > 0
    ):
        yield from _as_observed(run)
    elif findings := list(_as_declared(run, declared)):
        yield from findings
    elif run.fast_forward.lrs:
        yield from _repeated_warmup(run.fast_forward.lrs)


def _as_observed(run: Run) -> Iterator[Finding]:
    """Checks a schedule that has no scheduler, by the learning rates of the fast-forward."""
    lrs, planned = run.need_fast_forward().lrs, run.planned_steps
    if not max(lrs) > 0:
        raise Inapplicable("the learning rate is never above zero")
    if findings := list(_repeated_warmup(lrs)):
        yield from findings
        return
    curve, is_whole = Curve(list(enumerate(lrs))), len(lrs) >= (planned or math.inf)
    evidence = {"warmup_ticks": curve.warmup, "span_ticks": curve.end, "planned_steps": planned}
    is_rising = lrs[-1] > lrs[-2] > lrs[0]
    if planned and is_whole and is_rising and curve.warmup > 0.9 * planned:
        message = Message(
            "The learning rate is still rising at the last of {planned:,} steps: the warm-up "
            "never ends.",
            planned=planned,
        )
        yield Finding("schedule", "warning", message, _SET_TOTAL_STEPS, evidence)
    elif planned and is_whole and curve.warmup < planned / 2 and _barely_falls(lrs):
        message = Message(
            "The learning rate is falling, yet ends at {fraction:.0%} of its peak, so the "
            "schedule is meant for a much longer run.",
            fraction=lrs[-1] / curve.peak,
        )
        yield Finding("schedule", "warning", message, _SET_TOTAL_STEPS, evidence)
    elif planned and (is_whole or min(lrs[curve.warmup :]) < 0.005 * curve.peak):
        yield from _ends_early(curve, planned, 1, evidence)
    else:
        raise Skipped(
            "no scheduler tells the learning rate, and only its first {count:,} steps were seen",
            count=len(lrs),
        )


def _barely_falls(lrs: list[float]) -> bool:
    return lrs[-3] > lrs[-2] > lrs[-1] > 0.85 * max(lrs)


def _repeated_warmup(lrs: list[float]) -> Iterator[Finding]:
    """Finds a learning rate that drops and then climbs. A planned restart jumps up instead."""
    peak = max(lrs)
    for step, (before, after, later) in enumerate(zip(lrs, lrs[1:], lrs[2:], strict=False)):
        # A resumed optimizer brings its last learning rate along, for one step.
        if step and before > 0.1 * peak and after < 0.4 * before and after < later < before:
            message = Message(
                "At step {step:,} the learning rate drops from {before:.2g} to {after:.2g}, and "
                "the warm-up starts again.",
                step=step + 2,
                before=before,
                after=after,
            )
            fix = Message(
                "Count the schedule's steps over the whole run, and make it once, not each epoch."
            )
            yield Finding("schedule", "warning", message, fix, {"step": step + 2})
            return


def _as_declared(run: Run, declared: Schedule) -> Iterator[Finding]:
    steps = run.steps
    curve, plan = Curve(declared.points), run.record.plan or Plan()
    planned = run.planned_steps
    speed = run.ticks_per_step
    evidence = {
        "ticks_a_step": speed,
        "warmup_ticks": curve.warmup,
        "span_ticks": curve.end,
        "planned_steps": planned,
    }
    span = curve.end or curve.warmup

    if speed == 0:
        epochs = plan.epochs
        is_in_steps = (
            span > 3 * epochs if epochs else curve.fraction_at(steps[-1].ticks or 0) < 0.05
        )
        is_long = span >= limits.MANY_TICKS // 5 and (curve.warmup or span >= limits.MANY_TICKS)
        if is_in_steps and is_long and _has_fixed_length(curve):
            fraction = curve.fraction_at(steps[-1].ticks or 0)
            message = Message(
                "The schedule spans {span:,} scheduler steps and did not advance in {count} "
                "optimizer steps, so the learning rate stays at {fraction:.0%} of its peak. It is "
                "stepped once an epoch, or never.",
                span=span,
                count=len(steps),
                fraction=fraction,
            )
            fix = Message(
                "Call scheduler.step() after each optimizer step. In Lightning, return it with "
                "'interval': 'step'."
            )
            severity: Severity = "error" if fraction < 0.1 else "warning"
            yield Finding("schedule", severity, message, fix, evidence, run.places.step)
        return

    backwards = len(steps[-1].backwards)
    if not planned and speed == backwards > 1:
        # The scheduler is stepped per micro-batch, but its length is nearly always in steps.
        planned = span
    if not planned:
        raise Skipped("the script does not show how long it means to run")
    ticks = planned * speed
    decays_late = (curve.end or 0) > limits.LATE_END * ticks and curve.fraction_at(ticks) > 0.8
    # PyTorch's cosine swings back up after its end, and no one asks for that.
    curve.may_cycle = "CosineAnnealingLR" not in declared.classes
    if findings := list(_ends_early(curve, planned, speed, evidence)):
        yield replace(findings[0], where=run.places.scheduler_step if speed > 1 else None)
    elif curve.warmup > (1 if run.fast_forward.ended == "exit" else limits.LONG_WARMUP) * ticks:
        message = Message(
            "The warm-up takes {warmup:,.0f} steps and the run has {planned:,}, so the learning "
            "rate never passes {fraction:.0%} of its peak.",
            warmup=curve.warmup / speed,
            planned=planned,
            fraction=curve.fraction_at(ticks),
        )
        yield Finding("schedule", "warning", message, _SET_TOTAL_STEPS, evidence)
    elif curve.end and decays_late and curve.warmup < ticks / 2:
        message = Message(
            "The schedule spans about {span:,.0f} steps and the run has {planned:,}, so it ends "
            "at {fraction:.0%} of the peak learning rate and misses the gain that decay brings.",
            span=curve.end / speed,
            planned=planned,
            fraction=curve.fraction_at(ticks),
        )
        yield Finding("schedule", "warning", message, _SET_TOTAL_STEPS, evidence)


def _ends_early(
    curve: Curve, planned: int, speed: float, evidence: dict[str, Any]
) -> Iterator[Finding]:
    ticks = planned * speed
    if curve.end and curve.end < limits.EARLY_END * ticks and not _restarts(curve, ticks):
        message = Message(
            "The schedule advances {speed:g} time(s) per optimizer step and reaches its end after "
            "about {end:,.0f} of {planned:,} steps. The rest of the run trains at {fraction:.0%} "
            "of the peak learning rate, or swings back up.",
            speed=speed,
            end=curve.end / speed,
            planned=planned,
            fraction=curve.fraction_at(curve.end),
        )
        once = Message("Call scheduler.step() once for each optimizer step.")
        is_dead = curve.fraction_at(ticks) < 0.01 and curve.end < 0.3 * ticks
        fix = once if speed > 1 else _SET_TOTAL_STEPS
        yield Finding("schedule", "error" if is_dead else "warning", message, fix, evidence)


def _has_fixed_length(curve: Curve) -> bool:
    """Exponential decay has no fixed length, so it may be stepped at any pace."""
    return bool(curve.warmup) or curve.fraction_at((curve.end or 0) / 2) > 0.3


def _restarts(curve: Curve, ticks: float) -> bool:
    """Whether it restarts by design, with a jump. A cosine that runs past its end climbs slowly."""
    points = [(tick, lr) for tick, lr in curve.points if curve.warmup < tick <= ticks]
    end = curve.end or 0
    climbs_back = any(tick > end and lr > 0.9 * curve.peak for tick, lr in curve.points)
    if not curve.may_cycle:
        return False
    if climbs_back and curve.warmup > 0.4 * end:
        return True  # It rises as long as it falls, again and again: a cyclic schedule.
    # Far out, the points lie so far apart that a slow climb would look like a jump.
    near = max(end / 4, 1)
    return any(
        after - before > 0.5 * curve.peak and later - tick <= near
        for (tick, before), (later, after) in itertools.pairwise(points)
    )
