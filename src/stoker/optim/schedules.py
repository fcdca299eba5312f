"""The learning rate as a function of the step."""

import math
from dataclasses import replace

from stoker.config.settings import ScheduleSettings


def warmup_steps(schedule: ScheduleSettings, steps: int) -> float:
    """`schedule.warmup` is a number of steps, or a fraction of the run if it is below 1."""
    is_fraction = schedule.warmup < 1 and schedule.warmup_unit == "auto"
    return math.ceil(round(schedule.warmup * steps, 6)) if is_fraction else schedule.warmup


def lr_factor(
    schedule: ScheduleSettings, step: int, steps: int, updates: int | None = None
) -> float:
    """The fraction of the peak learning rate at `step`, counted from 1.

    Megatron's curves follow `updates`, the number of earlier steps that were not skipped.
    """
    schedule = replace(schedule, warmup=warmup_steps(schedule, steps))
    end = schedule.decay_steps or steps
    if schedule.name == "noam":
        # As in ModelScope, this is not normalised: its peak is warmup ** -0.5, not 1.
        return min(step**-0.5, step * max(schedule.warmup, 1) ** -1.5)
    if schedule.formula == "stoker":
        return _stoker(schedule, step, end)
    curve = _megatron if schedule.formula == "megatron" else _megatron_1_1
    return curve(schedule, step - 1 if updates is None else updates, end)


def peak_factor(schedule: ScheduleSettings, steps: int) -> float:
    """Returns the highest `lr_factor` that a run reaches."""
    warmup = int(warmup_steps(schedule, steps))
    near_warmup = range(max(warmup, 1), warmup + 3)  # Megatron's curves peak a step later.
    return max(lr_factor(schedule, min(step, steps), steps) for step in near_warmup)


def _stoker(schedule: ScheduleSettings, step: int, end: int) -> float:
    """Our own curves. The learning rate stays above zero through the last step."""
    if step <= schedule.warmup:
        return step / schedule.warmup
    if schedule.name == "constant":
        return 1.0
    if step > end:
        return schedule.floor
    if schedule.name == "inverse_sqrt":
        return _inverse_sqrt(schedule, step)
    length = end - schedule.warmup
    if schedule.name == "linear":
        length = min(schedule.tail * end, length)
    return _decay_to_floor(schedule, max(1 - (end - step + 1) / length, 0.0))


def _megatron(schedule: ScheduleSettings, updates: int, end: int) -> float:
    """Megatron's curves from version 2.0 on. The decay reaches the floor at the last step."""
    if schedule.warmup and updates <= schedule.warmup:
        return updates / schedule.warmup
    if schedule.name == "constant":
        return 1.0
    if updates > end:
        return schedule.floor
    if schedule.name == "inverse_sqrt":
        return _inverse_sqrt(schedule, updates)
    return _decay_to_floor(schedule, (updates - schedule.warmup) / (end - schedule.warmup))


def _megatron_1_1(schedule: ScheduleSettings, updates: int, end: int) -> float:
    """Megatron 1.1 decays toward zero, clamps at the floor, and stops one warm-up early."""
    decay_step = max(min(updates, end - schedule.warmup), 0)
    if schedule.warmup and updates <= schedule.warmup:
        return decay_step / schedule.warmup
    if schedule.name == "constant":
        return 1.0
    if schedule.name == "inverse_sqrt":
        return _inverse_sqrt(schedule, decay_step)
    return max(_decay_to_zero(schedule, (decay_step - schedule.warmup) / end), schedule.floor)


def _inverse_sqrt(schedule: ScheduleSettings, step: float) -> float:
    return max(math.sqrt(max(schedule.warmup, 1) / max(step, 1)), schedule.floor)


def _decay_to_zero(schedule: ScheduleSettings, progress: float) -> float:
    return 1 - progress if schedule.name == "linear" else (1 + math.cos(math.pi * progress)) / 2


def _decay_to_floor(schedule: ScheduleSettings, progress: float) -> float:
    return schedule.floor + (1 - schedule.floor) * _decay_to_zero(schedule, progress)
