"""Finding the part at fault when no rule fires, by swapping one part at a time for a sound one."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from stoker import console
from stoker.doctor.experiments import twins
from stoker.doctor.experiments.twins import Comparison, Reference, Twins
from stoker.doctor.findings import Diagnosis, Finding, Skipped
from stoker.doctor.observe.record import Twin
from stoker.doctor.rules.live.run import Run
from stoker.i18n import Message, tr

# A swap must gain this share of the loss, and this many nats, beyond the noise. Less than that
# separates two sound choices. An early lead may fade, so it takes more in a much longer run.
GAIN, EARLY_GAIN = (0.1, 0.05), (0.15, 0.3)
# The same for the model, which is blamed only for the gap that no other swap closes. Stoker's own
# is tuned for short runs, so a sound one may be a quarter behind it, and more in the first steps.
BEHIND_FRACTION, BEHIND_NATS, STEPS_TO_BLAME_THE_MODEL = 0.4, 0.5, 200
MIN_STEPS = 100  # In fewer, the twin with the highest learning rate always leads.
LEARNED = 0.03  # the least share by which a loss should beat guessing

# For each part: what takes its place, what to do about it, and where to look.
PARTS = {
    "initialisation": (
        Message("a plain initialisation"),
        Message(
            "Initialise the matrices and embeddings with a standard deviation of sqrt(0.4 / "
            "width), the biases at zero, and the norms' gains at one."
        ),
        ("initialisation", "model"),
    ),
    "optimizer": (
        Message("a plain AdamW and schedule"),
        Message(
            "Look at the optimizer and its settings: the learning rate first, then betas, epsilon, "
            "decay and clipping."
        ),
        ("optimizer", "step"),
    ),
    "loss": (
        Message("a plain cross-entropy on the same targets"),
        Message("Look at the weights and the extra terms of the loss."),
        ("loss", "backward"),
    ),
    "data": (
        Message("the same rows in a shuffled order"),
        Message("Shuffle the rows over the whole data set."),
        ("loader", "batch"),
    ),
    "model": (
        Message("Stoker's own model and recipe"),
        Message(
            "Look at the architecture: residual connections, norms, the scale of attention and of "
            "the logits, dropout and initialisation."
        ),
        ("model",),
    ),
}


def find_the_part(
    launcher: Twins,
    trained: dict[str, Twin],
    diagnosis: Diagnosis,
    train_reference: Callable[[Reference], Twin],
) -> None:
    run, steps, comparison = launcher.run, launcher.length.steps, Comparison(trained)
    loss = comparison.loss("as_is") or 0
    fraction, nats = GAIN if 3 * steps >= (run.planned_steps or math.inf) else EARLY_GAIN
    least_gain = max(fraction * loss, nats)
    if "reference" in trained and comparison.gap("as_is", "reference") < least_gain:
        return
    if steps < MIN_STEPS or _is_warming_up(run, trained["as_is"]):
        return
    changes = _changes(run, steps)
    drifts = "reference" in trained and _drifts(launcher.reference())
    count = len(changes) + drifts
    console.note(
        tr("No rule fired. Training {count} more, each with one part swapped.", count=count)
    )
    for part, change in changes.items():
        try:
            trained[part] = launcher.train(part, change)
        except Skipped as skipped:
            diagnosis.closing.append(twins.twin_failed(part, skipped.reason))
    if drifts:
        trained["data"] = train_reference(launcher.reference(shuffled=True))

    comparison = Comparison(trained)
    # The script's own order cannot be changed from outside, so the reference shows what it costs.
    bases = {part: "reference" if part == "data" else "as_is" for part in PARTS if part in trained}
    gains = {part: comparison.gap(base, part) for part, base in bases.items()}
    gains = {part: gain for part, gain in gains.items() if not math.isnan(gain)}
    best = max(gains, key=gains.__getitem__, default=None)
    if best and gains[best] < least_gain + comparison.noise(bases[best], best):
        best = None
    if (reference := comparison.loss("reference")) and steps >= STEPS_TO_BLAME_THE_MODEL:
        gains["model"] = comparison.gap("as_is", "reference") - max([0, *gains.values()])
        limit = max(BEHIND_FRACTION * reference, BEHIND_NATS) + comparison.noise(
            "as_is", "reference"
        )
        if gains["model"] > max(limit, gains[best] if best else 0):
            best = "model"
    assert diagnosis.proof is not None
    diagnosis.proof["gains"] = gains
    diagnosis.closing += [
        Message(
            "With {swap}, the loss changes by {change:+.2f}.", swap=PARTS[part][0], change=-gain
        )
        for part, gain in gains.items()
        if part != "model"
    ]
    findings = (
        [_finding(run, best, loss, gains)]
        if best
        else list(_learns_nothing(run, comparison, steps))
    )
    diagnosis.add(findings, "behind-reference")


def _is_warming_up(run: Run, as_is: Twin) -> bool:
    """A script that spends the twins' steps warming up is behind by design."""
    peak_lr = max([*(param.lr for param in run.parameters), *run.fast_forward.lrs])
    is_rising = as_is.lrs[-1] >= max(as_is.lrs) > as_is.lrs[0]
    return is_rising and math.fsum(as_is.lrs) < 0.6 * peak_lr * len(as_is.lrs)


def _drifts(recording: Reference) -> bool:
    """Whether early and late steps differ in their tokens, far more than odd and even ones do."""
    import torch

    ids = [torch.cat([batch[0].flatten() for batch in step]) for step in recording.training if step]
    counts = torch.stack([step.bincount(minlength=recording.vocab_size) for step in ids]).float()
    half = len(counts) // 2
    over_time = (counts[:half].mean(0) - counts[half:].mean(0)).abs().sum()
    return bool(over_time > 2 * (counts[::2].mean(0) - counts[1::2].mean(0)).abs().sum())


def _changes(run: Run, steps: int) -> dict[str, dict[str, Any]]:
    """Returns each swap as the changes that `Fixes` in observe/twin.py makes."""
    schedule = twins.sound_schedule(run, twins.plain_lr(run), steps)
    changes: dict[str, dict[str, Any]] = {
        "initialisation": {"sound_initialisation": math.sqrt(0.4 / run.width)},
        "optimizer": {"plain_loop": True, "zero_gradients": True, "schedule": schedule},
    }
    if not run.has_logits or run.task == "preference":
        return changes
    weights = [abs(row.weight) for row in run.rows_of(run.passes[0]) if row.weight]
    is_plain = all(max(r.misfit, r.imbalance, abs(r.damping)) < 0.01 for r in run.readings)
    is_plain &= max(weights, default=0) < 1.05 * min(weights, default=1)
    is_plain &= not any(call.label_smoothing for call in run.record.loss_calls)
    if not is_plain:
        changes["loss"] = {"plain_loss": True}
    return changes


def _learns_nothing(run: Run, comparison: Comparison, steps: int) -> Iterator[Finding]:
    """Where no twin beats guessing by the labels' frequencies, the labels may be unlearnable."""
    labels = Counter(label for reading in run.readings for label in reading.pooled if label >= 0)
    losses = [loss for name in comparison.twins if (loss := comparison.loss(name))]
    if len(labels) < 2 or not run.losses:
        return
    entropy = -sum(n * math.log(n / labels.total()) for n in labels.values()) / labels.total()
    if min(losses) > (1 - LEARNED) * entropy:
        message = Message(
            "After {steps:,} steps the loss is {loss:.2f} at best, in any of the twins. "
            "Guessing by the labels' frequencies gives {entropy:.2f}.",
            steps=steps,
            loss=min(losses),
            entropy=entropy,
        )
        fix = Message("Print some rows beside their labels, and check that they belong together.")
        evidence = {"part": "data", "as_is": comparison.loss("as_is"), "entropy": entropy}
        where = run.places.first_of("batch", "loader", "forward")
        yield Finding("behind-reference", "warning", message, fix, evidence, where)


def _finding(run: Run, part: str, loss: float, gains: dict[str, float]) -> Finding:
    swap, fix, places = PARTS[part]
    message = Message(
        "No rule fired, yet the script's loss of {loss:.2f} is higher than it need be. Of the "
        "parts that were swapped one at a time, {swap} gains most: {gain:.2f}.",
        loss=loss,
        swap=swap,
        gain=gains[part],
    )
    evidence = {"part": part, "as_is": loss, "gains": gains}
    where = run.places.first_of(*places, "backward")
    return Finding("behind-reference", "warning", message, fix, evidence, where)
