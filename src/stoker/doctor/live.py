"""Examining a script: run it for a few steps, stop it, and judge what was observed."""

import re
import signal
import tempfile

from stoker.doctor.findings import Diagnosis, Finding
from stoker.doctor.observe.places import Place, is_users
from stoker.doctor.observe.record import Record
from stoker.doctor.sandbox import scratch
from stoker.doctor.sandbox.child import Outcome
from stoker.doctor.sandbox.script import Script
from stoker.i18n import Message


def examine(script: Script, fast_forward: float) -> tuple[Diagnosis, Record | None]:
    """Returns the diagnosis and the observer's record. Under a launcher, only rank 0 diagnoses."""
    outcome = script.watched({"fast_forward": fast_forward})
    diagnosis = Diagnosis() if scratch.launched_rank() else _diagnose(outcome, script)
    return diagnosis, outcome.record


def _diagnose(outcome: Outcome, script: Script) -> Diagnosis:
    diagnosis = Diagnosis()
    steps = len(outcome.record.steps) if outcome.record else 0
    if outcome.record:
        from stoker.doctor.rules.live import judge

        diagnosis = judge(outcome.record)
    if outcome.ending == "crash" and outcome.record:
        # Errors found before the crash may be its cause, so they are listed first.
        diagnosis.findings.insert(len(diagnosis.errors), _crash(outcome, steps, bool(script.stops)))
        diagnosis.checked.append("crash")
    elif not steps and not diagnosis.errors:
        diagnosis = Diagnosis(context=diagnosis.context)  # With no step seen, no check passed.
    if ending := _ending(outcome, steps, script.timeout):
        diagnosis.context.append(ending)
        if outcome.tail and (outcome.ending == "crash" or not steps):
            tail = "".join(f"\n  | {line}" for line in outcome.tail.split("\n"))
            diagnosis.context.append(Message("Its last output:{tail}", tail=tail))
    return diagnosis


def _ending(outcome: Outcome, steps: int, timeout: float) -> Message | None:
    if outcome.ending == "crash":
        how = _describe_status(outcome.status)
        return Message(
            "The script crashed ({how}) after {steps} optimizer step(s).", how=how, steps=steps
        )
    if outcome.ending == "refused":
        return Message(
            "The script ended after {steps} optimizer step(s), as it could not go on without what "
            "the doctor stopped. Switch that off to have more examined.",
            steps=steps,
        )
    if outcome.ending == "disk":
        return Message(
            "The script was stopped after {steps} optimizer step(s), as its files were filling "
            "{folder}. Set TMPDIR to a larger disk.",
            steps=steps,
            folder=tempfile.gettempdir(),
        )
    if outcome.ending == "timeout" and steps:
        return Message(
            "Only {steps} optimizer step(s) ran within the time limit of {timeout:g} s. For a "
            "slow script, raise --timeout.",
            steps=steps,
            timeout=timeout,
        )
    if outcome.ending == "timeout":
        return Message(
            "No optimizer stepped within the time limit of {timeout:g} s. For a slow script, "
            "raise --timeout.",
            timeout=timeout,
        )
    if steps:
        return None
    return Message(
        "No optimizer stepped before the script ended or was stopped. Check that these arguments "
        "make it train, and that its loop calls the `step()` of a torch.optim.Optimizer."
    )


def _describe_status(status: int | None) -> Message:
    if status is None:
        return Message("an uncaught exception")
    if status < 0:
        name = signal.strsignal(-status)
        return Message("signal {number}, {name}", number=-status, name=name)
    return Message("exit status {status}", status=status)


def _crash(outcome: Outcome, steps: int, has_stops: bool) -> Finding:
    lines = outcome.tail.split("\n")
    error = next((line for line in lines[::-1] if "Error: " in line), lines[-1]).strip()
    fix = Message("Fix the error in the output above, and run the doctor again.")
    if has_stops:
        fix = Message(
            "{fix} If the script needs the result of something that the doctor stopped, the crash "
            "comes from the doctor: do that beforehand, or switch it off.",
            fix=fix,
        )
    elif "Permission denied" in outcome.tail:
        fix = Message(
            "{fix} The refusal may come from the doctor: it lets no native code or other program "
            "write to your files. If so, prepare those files first, or switch that writing off.",
            fix=fix,
        )
    message = Message(
        "The script crashed after {steps} optimizer step(s): {error}",
        steps=steps,
        error=error or _describe_status(outcome.status),
    )
    evidence = {"status": outcome.status, "steps": steps, "output": outcome.tail}
    frames = re.findall(r'File "(.+)", line (\d+)', outcome.tail)
    places = [Place(file, int(line)) for file, line in frames if is_users(file)]
    return Finding("crash", "error", message, fix, evidence, places[-1] if places else None)
