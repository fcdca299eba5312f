"""What is declared is in effect: the script's settings and optimizers, against the live run.

A setting counts as ignored only if none of the values that the script gives it shows in the run.
"""

import math
from collections.abc import Iterator
from typing import Any

from stoker.doctor.findings import Finding, Severity
from stoker.doctor.observe.places import Place
from stoker.doctor.rules.live import limits
from stoker.doctor.rules.live.run import SUPERVISED, Run
from stoker.i18n import Message

Ignored = tuple[str, Message, Place | None]  # the setting, what was measured, and where to look


_NAMES = {
    "lr": Message("the learning rate"),
    "weight_decay": Message("weight decay"),
    "beta1": Message("Adam's first beta"),
    "beta2": Message("Adam's second beta"),
    "clip": Message("the gradient's largest norm"),
    "accumulation": Message("gradient accumulation"),
    "warmup": Message("the warm-up"),
    "dropout": Message("dropout"),
    "balancing": Message("the weight of the experts' balancing loss"),
}


def ignored_setting(run: Run) -> Iterator[Finding]:
    run.need_steps(3)
    run.need(run.record.optimizers)
    for rule in (_idle_clipping, _levelled_groups, _rebuilt_optimizer):
        yield from rule(run)
    built = {group.lr for group in run.groups}
    for check in (_of_the_optimizer, _of_the_schedule, _of_the_loop, _of_the_model):
        for setting, measured, place in check(run):
            declared = max(run.record.declared[setting], key=lambda value: (value in built, value))
            message = Message(
                "The script sets {setting} to {declared:g}, but {measured}.",
                setting=_NAMES[setting],
                declared=declared,
                measured=measured,
            )
            fix = Message("Pass the setting on to where it is used, or remove it.")
            evidence = {"setting": setting, "declared": declared}
            yield Finding("ignored-setting", "warning", message, fix, evidence, place)


def _declared(run: Run, setting: str) -> float:
    """The smallest declared value, which is 0 if any of them switches the setting off."""
    return min(run.record.declared.get(setting, [0]))


def _of_the_optimizer(run: Run) -> Iterator[Ignored]:
    defaults = [optimizer.defaults for optimizer in run.record.optimizers if optimizer.has_stepped]
    seen = {lr for step in run.steps for lr in step.lrs}
    # Each setting's live values, and those that it has when it is left out.
    live: dict[str, tuple[set[Any], set[Any]]] = {
        "lr": ({g.lr for g in run.groups} | seen, {values.get("lr") for values in defaults}),
        "weight_decay": (
            {group.weight_decay for group in run.groups},
            {0, *(values.get("weight_decay") for values in defaults)},
        ),
        "beta1": ({group.betas[0] for group in run.groups if group.betas}, {0.9}),
        "beta2": ({group.betas[1] for group in run.groups if len(group.betas) > 1}, {0.999}),
    }
    if len(set(run.lrs)) > 1 and not run.record.schedule:
        del live["lr"]  # It is set by hand, whatever the optimizer was built with.
    for setting, (values, left_out) in live.items():
        numbers = [value for value in values if value is not None]
        declared = [value for value in run.record.declared.get(setting, ()) if value > 0]
        is_used = any(math.isclose(a, b, rel_tol=1e-4) for a in declared for b in numbers)
        # Any value but the default may have been worked out from the declared one.
        if declared and numbers and max(numbers) in left_out and not is_used:
            measured = Message("the optimizer has {value:g}", value=max(numbers))
            yield setting, measured, run.places.optimizer


def _of_the_schedule(run: Run) -> Iterator[Ignored]:
    """A schedule shapes the declared learning rate. It should reach it, and not go far past it."""
    record, lrs, place = run.record, run.fast_forward.lrs or run.lrs, run.places.scheduler
    is_resumed = record.start and (record.start.optimizer_steps or record.start.ticks)
    # A scheduler that is stepped wrongly is left to `schedule`.
    is_stuck = record.stray_scheduler or (record.schedule and not run.ticks_per_step)
    if is_resumed or is_stuck or record.lr_follows_loss or len(lrs) < 3 or max(lrs) <= 0:
        return
    warmup = _declared(run, "warmup")
    warmup_steps = warmup if warmup >= 1 else warmup * (run.planned_steps or 0)
    if warmup_steps > 2 and lrs[0] == max(lrs):
        yield "warmup", Message("the learning rate is at its highest in the first step"), place
    declared, built = record.declared.get("lr", []), [group.lr or 0 for group in run.groups]
    # A "learning rate" of 1 or so is the factor of a schedule like the first Transformer's.
    if any(lr in declared and 0 < lr < 0.1 for lr in built):
        least, most = (factor * max(built) for factor in limits.PEAK_LR)
        is_whole = run.fast_forward.ended == "exit" and len(lrs) >= (run.planned_steps or 0)
        stays_low = is_whole and max(lrs) < least and lrs[-1] <= lrs[-2]
        if stays_low or max(lrs) > max(most, 1.01 * max(declared)):
            yield "lr", Message("the highest one in the run is {peak:.3g}", peak=max(lrs)), place


def _of_the_loop(run: Run) -> Iterator[Ignored]:
    if run.record.ranks > 1 or run.record.is_sharded:  # A library may then do these unseen.
        return
    steps, place = run.steps, run.places.step
    norm = max(step.gradient_norm for step in steps)
    is_untouched = all(not step.clips and step.gradient_factors == [1, 1] for step in steps)
    if is_untouched and 0 < 1.05 * _declared(run, "clip") < norm:
        yield "clip", Message("the optimizer gets a gradient of norm {norm:.3g}", norm=norm), place
    if _declared(run, "accumulation") > 1 and all(len(step.backwards) == 1 for step in steps):
        yield "accumulation", Message("the optimizer steps after every backward pass"), place


def _of_the_model(run: Run) -> Iterator[Ignored]:
    if run.is_pretrained:  # Its config has these whether or not the user wants them.
        return
    record, place = run.record, run.places.model
    if _declared(run, "balancing") and record.moe_layers and run.is_plain_cross_entropy:
        yield "balancing", Message("the loss is the cross-entropy alone"), place
    is_steady = record.replays and record.replays.random_in_training == 0 and not record.dropouts
    if _declared(run, "dropout") and is_steady and run.task in SUPERVISED:
        yield "dropout", Message("two training calls on one batch give the same output"), place


def _idle_clipping(run: Run) -> Iterator[Finding]:
    clips = [clip for step in run.steps[1:] if step.largest_gradient for clip in step.clips]
    if not clips or any(clip.backwards and clip.tensors for clip in clips):
        return
    if any(clip.backwards for clip in clips):
        message = Message("Clipping is given no gradient, so it has no effect.")
        fix = Message("Call model.parameters() anew each time: it can be read only once.")
    else:
        message = Message("Clipping comes before backward() or after step(), so it has no effect.")
        fix = Message("The order is backward(), clipping, step().")
    evidence = {"setting": "clip", "declared": clips[0].limit}
    yield Finding("ignored-setting", "warning", message, fix, evidence, run.places.clip)


def _levelled_groups(run: Run) -> Iterator[Finding]:
    built = {group.lr for group in run.groups if group.lr}
    if len(built) > 1 and any(run.lrs) and all(len(set(step.lrs)) == 1 for step in run.steps):
        message = Message(
            "The parameter groups were given learning rates from {least:g} to {most:g}, and in "
            "every step they all have the same one.",
            least=min(built),
            most=max(built),
        )
        fix = Message("Multiply each group's own learning rate by the schedule's factor.")
        evidence = {"setting": "lr", "declared": sorted(built)}
        yield Finding("ignored-setting", "warning", message, fix, evidence, run.places.scheduler)


def _rebuilt_optimizer(run: Run) -> Iterator[Finding]:
    if steps := run.record.rebuilt_at:
        message = Message(
            "Before step {step:,} the optimizer is built anew for the same weights, and forgets "
            "its moments.",
            step=steps[0],
        )
        fix = Message(
            "Build it once, before the loop. Ignore this if a new stage of training begins there."
        )
        # Once may be a second stage. More often, it is in the loop over epochs or steps.
        severity: Severity = "warning" if len(steps) > 1 else "note"
        yield Finding("ignored-setting", severity, message, fix, {"setting": "optimizer"})
