"""`--prove`: which twins of the script to train (see twins.py), and which findings to fix in them.

`observe/twin.py` applies the fixes inside the script's process.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stoker import console
from stoker.doctor.experiments import swaps, twins
from stoker.doctor.experiments.twins import Comparison, Reference
from stoker.doctor.findings import Diagnosis, Finding, Skipped
from stoker.doctor.observe.record import Record, Twin
from stoker.doctor.rules.live.run import Run
from stoker.doctor.sandbox.script import Script
from stoker.i18n import Message, tr

# After any of these the loss is not that of predicting the next token, and compares with no other.
NOT_COMPARABLE = {"label-shift", "causal-leak", "visible-targets", "token-range"}
# The `update_ratio` of a healthy run at width 64: one step's change in the median matrix.
TYPICAL_RATIO, TYPICAL_RATIO_PRETRAINED = 0.05, 0.02


def prove(
    script: Script,
    record: Record,
    diagnosis: Diagnosis,
    steps: int | None,
    train_reference: Callable[[Reference], Twin],
) -> None:
    """Adds the proof to `diagnosis`. The caller passes in Stoker's trainer as `train_reference`."""
    try:
        _prove(script, Run(record), diagnosis, steps, train_reference)
    except Skipped as skipped:
        diagnosis.closing.append(Message("No proof: {why}.", why=skipped.reason))
        unknown = dict.fromkeys(("as_is", "mended", "reference", "noise"))
        diagnosis.proof = {**unknown, "mends": [], "not_mended": [], "steps": 0}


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
    fixed = fixes.codes if "mended" in trained else []
    diagnosis.proof = twins.as_json(comparison, length.steps, fixed, fixes.unfixed)
    diagnosis.closing += [*twins.lines(comparison, length.steps, fixed, fixes.unfixed), *notes]
    if from_scratch and all(finding.severity == "note" for finding in diagnosis.findings):
        swaps.find_the_part(launcher, trained, diagnosis, train_reference)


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
    peak_lr = max((abs(param.lr) for param in run.parameters), default=0)
    if code == "initial-loss" and "embedding_scale" in evidence:
        size = next(param.size for param in run.parameters if param.name == evidence["tensor"])
        return {
            "initialise": evidence["tensors"],
            "embedding_scale": [size, evidence["embedding_scale"]],
        }
    if code == "initial-loss" and "tensors" in evidence:
        return {"initialise": evidence["tensors"]}
    if code == "lost-updates" and "tensors" in evidence:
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
            return _schedule(run, peak_lr or twins.plain_lr(run), steps)
        typical = TYPICAL_RATIO_PRETRAINED if run.is_pretrained else TYPICAL_RATIO
        typical /= math.sqrt(max(run.width / 64, 1))
        if 0 < (factor := typical / evidence["update_ratio"]) < math.inf:
            return {"lr_factor": factor}
    return {}


def _schedule(run: Run, peak_lr: float, steps: int) -> dict[str, Any]:
    return {"schedule": twins.sound_schedule(run, peak_lr, steps)}
