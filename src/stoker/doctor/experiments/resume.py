"""`--resume`: the script is launched again on its first save, and must go on where it left off."""

import math
from collections.abc import Iterator, Sequence

from stoker.doctor.findings import Diagnosis, Finding, Severity, Skipped
from stoker.doctor.observe.record import Launch, Record
from stoker.doctor.rules.live.resume import FIXES, lost, resume
from stoker.doctor.rules.live.run import Run, first_names
from stoker.doctor.sandbox import scratch
from stoker.doctor.sandbox.child import Outcome
from stoker.doctor.sandbox.script import Script
from stoker.i18n import Message

LR_TOLERANCE = 0.02


def try_resuming(
    script: Script, more_args: Sequence[str], record: Record, diagnosis: Diagnosis
) -> None:
    """Launches the script twice, and adds what the second launch has lost to `diagnosis`."""
    diagnosis.skipped.pop("resume", None)
    try:
        if record.ranks > 1:
            raise Skipped("--resume needs a run of one process")
        findings, summary = _launch_twice(script, more_args)
    except Skipped as skipped:
        if "resume" not in diagnosis.checked:
            diagnosis.skipped["resume"] = skipped.reason
            diagnosis.gaps.append("resume")
        return
    for finding in findings:
        finding.where = finding.where or record.places.first_of("save", "step")
    diagnosis.add(findings, "resume")
    diagnosis.closing += summary


def _launch_twice(script: Script, more_args: Sequence[str]) -> tuple[list[Finding], list[Message]]:
    shared = scratch.create()
    with scratch.held(shared):  # The second launch sees what the first one wrote.
        before = script.watched({"experiment": "up_to_the_save"}, (), shared).record or Record()
        first = before.launch if before.finished else None
        if first is None or (before.ended != "exit" and not first.saved):
            raise Skipped(
                "the script's first save was not reached: raise --timeout, or make it save sooner"
            )
        if not first.saved:
            return [_never_saves(before.steps_taken)], []
        outcome = script.watched({"experiment": "from_the_save"}, more_args, shared)
        after = outcome.record or Record()
        if outcome.ending == "crash" or after.ended == "error":
            return [_crashes(outcome)], []
        if not after.launch or not after.launch.first:
            raise Skipped(
                "launched again, the script took no step; if it had finished, ask for more steps "
                "in --resume-args"
            )
        findings = list(compare(first, after.launch, after.mismatched_keys))
        if first.loads_midway:
            # A script that reloads its save mid-run loses the same state in both launches, so
            # comparing them shows nothing. Check its counters in a third launch.
            record = script.watched({}, more_args, shared).record
            findings += Diagnosis.of({"resume": resume}, Run(record)).findings if record else []
    for finding in findings:
        finding.where = finding.where or after.places.load
    return findings, [_summary(first, findings)]


def _summary(first: Launch, findings: list[Finding]) -> Message:
    parts = Message("weights, optimizer state")
    if first.loss_scale:
        parts = Message("{parts}, loss scale", parts=parts)
    if first.lrs:
        parts = Message("{parts}, learning rate", parts=parts)
    if first.batches:
        parts = Message("{parts}, batches", parts=parts)
    return Message(
        "Launched again from the checkpoint of step {step:,}. Compared {parts}: {result}.",
        step=first.saved_at,
        parts=parts,
        result=Message("see above") if findings else Message("all the same"),
    )


def _never_saves(steps: int) -> Finding:
    message = Message(
        "The script ran all its {steps:,} steps and never saved, so an interrupted run is lost.",
        steps=steps,
    )
    fix = Message(
        "Every so many steps, save the state_dict() of the model, the optimizer, the scheduler "
        "and any GradScaler, with the step."
    )
    return Finding("resume", "warning", message, fix, {"lost": "never saves"})


def _crashes(outcome: Outcome) -> Finding:
    last = outcome.tail.rpartition("\n")[2]
    message = Message("Launched from its checkpoint, the script crashes: {error}", error=last)
    fix = Message("Fix that error, or check --resume-args.")
    return Finding("resume", "error", message, fix, {"lost": "crash", "output": outcome.tail})


def _distance(first: list[float], second: list[float]) -> float:
    return math.dist(first, second) if len(first) == len(second) else math.inf


def _lost_weights(first: Launch, second: Launch) -> tuple[list[str], int]:
    """Names the tensors that lost much of their training, and counts those that had trained."""
    names, trained_count = [], 0
    states = zip(first.first, first.saved, second.first, first.names, strict=False)
    for start, saved, resumed, param_names in states:
        tensors = zip(start.weights, saved.weights, resumed.weights, strict=False)
        for at, (before, kept, after) in enumerate(tensors):
            if learned := _distance(before, kept):
                trained_count += 1
                if _distance(kept, after) > learned / 2:
                    names.append(param_names[at] or f"#{at}")
    return names, trained_count


def _lost_moments(first: Launch, second: Launch) -> float:
    """Returns the fraction of the optimizer's moment tensors that differ after the resume."""
    changed = [
        _distance(values, after.get(key, [])) > 0.02 * math.hypot(*values)
        for saved, resumed in zip(first.saved, second.first, strict=False)
        for kept, after in zip(saved.moments, resumed.moments, strict=False)
        for key, values in kept.items()
        if any(values)
    ]
    return sum(changed) / max(len(changed), 1)


def compare(first: Launch, second: Launch, keys: list[str]) -> Iterator[Finding]:
    step = first.saved_at
    names, trained_count = _lost_weights(first, second)
    if len(names) > trained_count / 2 and second.loads <= first.loads:
        message = Message(
            "The script saved at step {step:,}. Launched again, it loads nothing of that and "
            "starts afresh.",
            step=step,
        )
        fix = Message(
            'If it resumes only when asked, pass that flag: --resume-args "--resume". Otherwise '
            "load the newest checkpoint at the start (Trainer: resume_from_checkpoint; Lightning: "
            "ckpt_path)."
        )
        yield Finding("resume", "warning", message, fix, {"lost": "starts afresh", "step": step})
        return
    if names:
        hint = Message("")
        if keys:
            hint = Message(
                " The file has {unexpected}, and the model wants {missing}.",
                unexpected=keys[1],
                missing=keys[0],
            )
        message = Message(
            "After the resume, {count} of {total} tensors are not as they were saved, such as "
            "{names}.{hint}",
            count=len(names),
            total=trained_count,
            names=first_names(names),
            hint=hint,
        )
        yield lost("weights", "error", message, tensors=names[:100])
    if (fraction := _lost_moments(first, second)) > 0.1:
        message = Message(
            "After the resume, {fraction:.0%} of the optimizer's moments are gone or changed. Its "
            "first steps are then far too large, and the loss jumps.",
            fraction=fraction,
        )
        yield lost("moments", "warning", message, share=fraction)
    for expected, actual in zip(first.lrs, second.lrs, strict=False):
        if abs(expected - actual) > LR_TOLERANCE * max(expected, actual):
            message = Message(
                "After step {step:,} the uninterrupted run has a learning rate of {expected:.3g}, "
                "and the resumed one {actual:.3g}.",
                step=step,
                expected=expected,
                actual=actual,
            )
            is_far = min(expected, actual) < max(expected, actual) / 2
            severity: Severity = "error" if is_far else "warning"
            yield lost("schedule", severity, message, rates=[expected, actual])
            break
    if first.loss_scale and (scale := second.loss_scale) and scale != first.loss_scale:
        message = Message(
            "The loss scale is back at its initial value after the resume. Steps are skipped, or "
            "gradients underflow, until it has found its level again."
        )
        yield lost("loss scale", "warning", message, scales=[first.loss_scale, scale])
    yield from _data_order(first, second)


def _data_order(first: Launch, second: Launch) -> Iterator[Finding]:
    expected, actual, earlier = first.batches, second.batches, first.earlier_batches
    if all(a == b for a, b in zip(expected, actual, strict=False)):
        return
    if actual[0] in earlier:
        number = earlier.index(actual[0]) + 1
        message = Message(
            "The resumed run goes back to batch {number:,} of the {count:,} that it had trained "
            "on. Some rows come twice, and others perhaps never.",
            number=number,
            count=len(earlier),
        )
        yield lost("data order", "warning", message, batch=number)
    else:
        message = Message(
            "The resumed run draws other batches than the uninterrupted one. That is harmless if "
            "they are drawn at random or an epoch had just ended, but the run cannot be repeated."
        )
        yield Finding("resume", "note", message, FIXES["data order"], {"lost": "data order"})
