"""`--prove`: which twins of the script to train (see twins.py), and which findings to fix in them.

`observe/twin.py` applies the fixes inside the script's process.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stoker import console
from stoker.doctor.experiments import twins
from stoker.doctor.experiments.twins import Comparison, Reference, Twin
from stoker.doctor.findings import Diagnosis, Finding, Skipped
from stoker.doctor.rules.live.run import Run
from stoker.doctor.sandbox.script import Script
from stoker.i18n import Message, tr

# After any of these the loss is not that of predicting the next token, and compares with no other.
NOT_COMPARABLE = {"label-shift", "causal-leak", "visible-targets", "token-range"}
STEPS_TO_JUDGE = 200  # Before that, the reference's Muon is far ahead of any sound AdamW run.
# The `update_ratio` of a healthy run at width 64: one step's change in the median matrix.
TYPICAL_RATIO, TYPICAL_RATIO_PRETRAINED = 0.05, 0.02


def prove(
    script: Script,
    record: dict[str, Any],
    diagnosis: Diagnosis,
    steps: int | None,
    train_reference: Callable[[Reference], Twin],
) -> None:
    """Adds the proof to `diagnosis`. The caller passes in Stoker's trainer as `train_reference`."""
    try:
        _prove(script, Run(record), diagnosis, steps, train_reference)
    except Skipped as skipped:
        diagnosis.closing.append(Message("No proof: {why}.", why=skipped.reason))
        losses = dict.fromkeys(("as_is", "mended", "reference"))
        diagnosis.proof = {**losses, "mends": [], "steps": 0}


def _prove(
    script: Script,
    run: Run,
    diagnosis: Diagnosis,
    steps: int | None,
    train_reference: Callable[[Reference], Twin],
) -> None:
    length = twins.plan_length(run, steps)
    launcher = twins.Twins(script, run, length)
    fixes = choose(run, diagnosis.findings, length.steps)
    errors = {finding.code for finding in diagnosis.errors}
    from_scratch = not run.is_pretrained
    is_comparable = run.task == "causal" and not errors & NOT_COMPARABLE
    has_reference = is_comparable and from_scratch and bool(run.losses)
    count = 1 + bool(fixes.codes) + from_scratch + has_reference
    console.note(
        tr(
            "Training {count} twin(s) for {steps:,} steps each, one at a time: about {duration}.",
            count=count,
            steps=length.steps,
            duration=console.duration(count * length.seconds),
        )
    )
    trained = {"as_is": launcher.train("as_is", {}, keeps_batches=has_reference)}
    notes = [length.note] if length.note else []
    others = {"mended": fixes.changes} if fixes.codes else {}
    if from_scratch:
        others["other_seed"] = {"other_seed": True} | fixes.changes
    for name, changes in others.items():
        try:
            trained[name] = launcher.train(name, changes)
        except Skipped as skipped:
            notes.append(twins.twin_failed(name, skipped.reason))
    if has_reference:
        trained["reference"] = train_reference(launcher.reference())

    comparison = Comparison(trained)
    is_explained = any(finding.severity != "note" for finding in diagnosis.findings)
    if has_reference and not is_explained and _is_far_behind(run, comparison, trained["as_is"]):
        plain = launcher.train("plain_loop", plain_loop(run, length.steps))
        comparison = Comparison(trained | {"plain_loop": plain})
        diagnosis.add([twins.behind_reference(comparison)], "behind-reference")
    fixed = fixes.codes if "mended" in trained else []
    diagnosis.proof = twins.as_json(comparison, length.steps, fixed, fixes.unfixed)
    diagnosis.closing += [*twins.lines(comparison, length.steps, fixed, fixes.unfixed), *notes]


def _is_far_behind(run: Run, comparison: Comparison, as_is: Twin) -> bool:
    """A script that spends the twins' steps warming up is behind by design."""
    peak_lr = max((param.get("rate", 0) for param in run.record["parameters"]), default=0)
    is_warming_up = math.fsum(as_is.lrs) < 0.4 * peak_lr * len(as_is.lrs)
    return comparison.is_far_behind() and not is_warming_up and len(as_is.curve) >= STEPS_TO_JUDGE


@dataclass
class Fixes:
    changes: dict[str, Any] = field(default_factory=dict)  # for `Fixes` in observe/twin.py
    codes: list[str] = field(default_factory=list)  # of the findings that those changes fix
    unfixed: list[str] = field(default_factory=list)  # the codes that cannot be fixed in memory


def choose(run: Run, findings: list[Finding], steps: int) -> Fixes:
    fixes = Fixes()
    for finding in (finding for finding in findings if finding.severity != "note"):
        changes = _fix_for(run, finding, steps)
        fixes.changes |= changes
        listed = fixes.codes if changes else fixes.unfixed
        if finding.code not in listed:
            listed.append(finding.code)
    if "schedule" in fixes.changes and (factor := fixes.changes.pop("lr_factor", None)):
        fixes.changes["schedule"][0] *= factor
    return fixes


def _fix_for(run: Run, finding: Finding, steps: int) -> dict[str, Any]:
    code, evidence = finding.code, finding.evidence
    peak_lr = max((abs(param.get("rate", 0)) for param in run.record["parameters"]), default=0)
    if code == "initial-loss" and evidence.get("scale", 0) > 0.05:
        return {"initialise": evidence["tensor"]}
    if code == "lost-updates":
        return {"fp32_weights": True, "tables": True}
    if code == "position-table" and "from" in evidence:  # A cast damaged the table.
        return {"tables": True}
    if code == "stale-gradients":
        return {"zero_gradients": True}
    if code == "untrained-parameters" and evidence["kind"] in ("unregistered", "unoptimised"):
        return {"adopt": True}
    if code == "untrained-parameters" and evidence["kind"] == "frozen":
        return {"adopt": True, "unfreeze": True}
    if code == "schedule" and peak_lr:
        return _schedule(run, peak_lr, steps)
    if code == "learning-rate" and "update_ratio" in evidence:
        if evidence["lowest"] < 0 or not evidence["update_ratio"]:
            return _schedule(run, peak_lr or _plain_lr(run), steps)
        typical = TYPICAL_RATIO_PRETRAINED if run.is_pretrained else TYPICAL_RATIO
        typical /= math.sqrt(max(run.record.get("width", 64) / 64, 1))
        if 0 < (factor := typical / evidence["update_ratio"]) < math.inf:
            return {"lr_factor": factor}
    return {}


def _plain_lr(run: Run) -> float:
    return 5e-5 if run.is_pretrained else min(0.4 / run.record.get("width", 400), 4e-3)


def _schedule(run: Run, peak_lr: float, steps: int) -> dict[str, Any]:
    """Returns [peak, warm-up, total] over the real run's length.

    A schedule that decayed within the twin's few steps would give the fixed twin an unfair gain.
    """
    return {"schedule": [peak_lr, max(steps // 15, 1), max(run.planned_steps or 10 * steps, steps)]}


def plain_loop(run: Run, steps: int) -> dict[str, Any]:
    """Returns the fixes that replace the script's optimizer and schedule with a plain AdamW."""
    schedule = [_plain_lr(run), max(steps // 15, 1), steps]
    return {"plain_loop": True, "zero_gradients": True, "schedule": schedule}
