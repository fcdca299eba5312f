"""A run that starts from a checkpoint: its optimizer's, schedule's and sampler's counters."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from stoker.doctor.findings import Finding, Inapplicable, Severity, sentences
from stoker.doctor.rules.live import limits
from stoker.doctor.rules.live.run import Run
from stoker.i18n import Message


def _save_and_load(name: str) -> Message:
    return Message(
        "Save {name}.state_dict() too, and after making the {name} call "
        "{name}.load_state_dict(checkpoint['{name}']).",
        name=name,
    )


FIXES = {
    "weights": Message(
        "Save and load the same object, with no wrapper's prefix (module., _orig_mod.), and call "
        "model.load_state_dict(checkpoint['model'], strict=True)."
    ),
    "moments": _save_and_load("optimizer"),
    "schedule": sentences(
        _save_and_load("scheduler"),
        Message("A learning rate that is worked out by hand needs the saved step."),
    ),
    "loss scale": _save_and_load("scaler"),
    "data order": Message(
        "Save the epoch and the count of its batches. Then call sampler.set_epoch(epoch), or seed "
        "the shuffle with the epoch, and skip that many batches."
    ),
}


def lost(what: str, severity: Severity, message: Message, **evidence: Any) -> Finding:
    return Finding("resume", severity, message, FIXES[what], {"lost": what, **evidence})


def resume(run: Run) -> Iterator[Finding]:
    run.need_steps(3)
    start = run.need(run.record.start)
    steps_done, ticks = start.optimizer_steps, start.ticks
    if max(steps_done, ticks or 0) < limits.MIN_RESUMED_STEPS:
        raise Inapplicable("the run starts at step 0; --resume tests a restart")
    ticks_per_step = run.ticks_per_step
    lrs = run.lrs
    if not steps_done:
        if start.counts_steps:
            message = Message(
                "The schedule starts at step {step:,} and the optimizer at 0, so its moments were "
                "not restored. Its first steps are far too large, and the loss jumps.",
                step=ticks,
            )
            yield lost("moments", "warning", message, ticks=ticks)
        return
    if ticks is not None and ticks_per_step and ticks < 0.5 * steps_done * ticks_per_step:
        message = Message(
            "The optimizer is at step {step:,} and the schedule at step {schedule_step:,.0f}. The "
            "warm-up starts again, and the decay never finishes.",
            step=steps_done,
            schedule_step=ticks / ticks_per_step,
        )
        yield lost("schedule", "error", message, optimizer_steps=steps_done, ticks=ticks)
    elif (
        ticks is None and steps_done > 5 * limits.MIN_RESUMED_STEPS and lrs and lrs[-1] > 2 * lrs[0]
    ):
        message = Message(
            "The optimizer is at step {step:,}, yet the learning rate climbs from {lr:.2g} as at "
            "the start of a warm-up.",
            step=steps_done,
            lr=lrs[0],
        )
        yield lost("schedule", "warning", message, optimizer_steps=steps_done)
    yield from _sampler(run, steps_done)


def _sampler(run: Run, steps_done: int) -> Iterator[Finding]:
    loader = run.record.loader
    if not loader or loader.epoch is None or not loader.rows or not loader.batch:
        return
    rows = loader.batch * len(run.steps[-1].backwards) * run.record.ranks
    # An epoch's last batch may be dropped or short, so only the lower count is sure.
    epoch = steps_done // -(-loader.rows // rows)
    if loader.epoch < epoch:
        message = Message(
            "The optimizer is at step {step:,}, in epoch {epoch}, and the sampler shuffles as for "
            "epoch {sampler_epoch}. Some of this epoch's rows come twice, and others never.",
            step=steps_done,
            epoch=epoch,
            sampler_epoch=loader.epoch,
        )
        finding = lost("data order", "warning", message, epoch=epoch, sampler_epoch=loader.epoch)
        yield replace(finding, where=run.places.loader)
