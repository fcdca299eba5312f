"""A twin is a short training run of the user's script, as it is or with one thing changed.

`--prove` trains several on the same batches. This module launches them, compares their losses on
held-out batches, and words the result. "Mended" is the twin with the findings fixed in memory. The
"reference" twin is Stoker's own model and recipe at the script's size, not a DPO reference.
"""

import math
import random
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len

from stoker import console
from stoker.doctor.findings import Skipped, sentences
from stoker.doctor.observe.record import BATCHES_FILE, Record, Twin
from stoker.doctor.rules.live.run import Run
from stoker.doctor.sandbox.child import watch
from stoker.doctor.sandbox.script import Script
from stoker.i18n import Message, translated

if TYPE_CHECKING:
    from torch import Tensor

DEFAULT_STEPS, MIN_STEPS, HELD_OUT_STEPS = 300, 10, 20
DEFAULT_SECONDS = 150  # the time budget of one twin, which may cut its steps down to 50
TWIN_NAMES = {
    "as_is": Message("as it is"),
    "mended": Message("with fixes"),
    "other_seed": Message("other seed"),
    "reference": Message("reference"),
    "initialisation": Message("other initialisation"),
    "optimizer": Message("other optimizer"),
    "loss": Message("other loss"),
    "data": Message("reference, shuffled"),
}

COLUMN_WIDTH = 12


@dataclass
class Reference:
    """The model size and batches for the reference twin. A batch is [tokens/targets, row, time]."""

    vocab_size: int
    width: int
    parameters: int
    tied: bool
    pad: int | None
    training: list[list["Tensor"]]  # each step's micro-batches
    held_out: list[tuple[str, "Tensor"]]


@dataclass
class TwinLength:
    steps: int
    held_out_steps: int  # further steps at a learning rate of 0, which only measure the loss
    seconds: float  # an estimate, for one twin
    note: Message | None  # says so if `steps` is fewer than --steps


def plan_length(run: Run, requested: int | None) -> TwinLength:
    if run.record.ranks > 1:
        raise Skipped("it needs a run of one process")
    if run.task == "policy":
        raise Skipped("a policy's loss does not measure it")
    if len(run.steps) < 2 or not run.parameters:
        raise Skipped("the script does not get through its first steps")
    # Held-out batches must come from the first epoch: later ones have been trained on.
    batches = run.record.loader.length if run.record.loader else None
    epoch_steps = batches and batches // max(len(run.steps[-1].backwards), 1)
    repeat = run.fast_forward.first_repeat
    if repeat and repeat > 2 * MIN_STEPS:  # Without a loader, an epoch ends where batches repeat.
        epoch_steps = epoch_steps or repeat - 1
    available = min(filter(None, (run.planned_steps, epoch_steps, 10**9)))
    held_out_steps = max(min(HELD_OUT_STEPS, available // 5), 2)
    step_seconds = run.record.step_seconds
    target_steps = requested or min(DEFAULT_STEPS, max(round(DEFAULT_SECONDS / step_seconds), 50))
    steps, note = min(target_steps, available - held_out_steps), None
    if steps < min(MIN_STEPS, target_steps):
        raise Skipped(
            "the run, or its first epoch, has only {available} steps", available=available
        )
    if requested and steps < requested:
        note = Message(
            "The twins take {steps:,} steps and not {asked:,}, to leave batches that none has "
            "seen.",
            steps=steps,
            asked=requested,
        )
    seconds = run.record.start_seconds + (steps + held_out_steps) * step_seconds
    return TwinLength(steps, held_out_steps, seconds, note)


def plain_lr(run: Run) -> float:
    return 5e-5 if run.is_pretrained else min(0.4 / run.width, 8e-3)


def sound_schedule(run: Run, peak_lr: float, steps: int) -> list[float]:
    """Returns [peak, warm-up, total] over the real run's length.

    A schedule that decayed within the twin's few steps would give it an unfair gain.
    """
    return [peak_lr, max(steps // 15, 1), max(run.planned_steps or 10 * steps, steps)]


class Twins:
    def __init__(self, script: Script, run: Run, length: TwinLength) -> None:
        self.script, self.run, self.length = script, run, length
        self._batches: dict[str, Any] = {}

    def train(self, name: str, fixes: dict[str, Any], keeps_batches: bool = False) -> Twin:
        run, length = self.run, self.length
        has_cross_entropy = run.task != "preference" and bool(run.losses)
        settings = {
            "experiment": "twin",
            "steps": length.steps,
            "held_out": length.held_out_steps,
            "fixes": fixes,
            "keeps_batches": keeps_batches,
            "reads_cross_entropy": has_cross_entropy,
            "time_major": bool(run.record.time_major),
            "micro_batches": len(run.steps[-1].backwards),
            "optimizers": sum(optimizer.has_stepped for optimizer in run.record.optimizers),
        }
        label = TWIN_NAMES[name].translated()
        bar = console.progress_bar(label, length.steps + length.held_out_steps)
        with self.script.running(settings) as child, bar as show:
            outcome = watch(child, self.script.timeout + 5 * length.seconds, show)
            record = outcome.record or Record()
            twin = record.twin if record.finished else None
            if keeps_batches and twin:
                import torch

                self._batches = torch.load(child.folder / BATCHES_FILE, weights_only=True)
        if record.ended == "outside" and not (twin and twin.held_out):
            raise Skipped(
                "the script saves and then uses the network or a program; pass fewer --steps"
            )
        if not twin or len(twin.curve) < length.steps:
            error = outcome.tail.rpartition("\n")[2] or outcome.ending
            steps = record.steps_taken
            raise Skipped("it ended after {steps} steps ({error})", steps=steps, error=error)
        return twin

    def reference(self, shuffled: bool = False) -> Reference:
        training = self._batches["training"][: self.length.steps]
        return Reference(
            vocab_size=max(self.run.readings[0].classes, self.run.passes[0].vocab_size),
            width=self.run.width,
            parameters=sum(param.size for param in self.run.parameters),
            tied=self.run.need_model().tied is not False,
            pad=self.run.pad,
            training=_shuffled(training) if shuffled else training,
            held_out=self._batches["held_out"],
        )


def _shuffled(steps: list[list["Tensor"]]) -> list[list["Tensor"]]:
    """Deals the same rows out to the steps at random."""
    rows = [row for step in steps for batch in step for row in batch.split(1, dim=1)]
    random.Random(0).shuffle(rows)
    return [_stacked(rows[step :: len(steps)]) for step in range(len(steps))]


def _stacked(rows: list["Tensor"]) -> list["Tensor"]:
    import torch

    lengths = sorted({row.size(2) for row in rows})
    return [torch.cat([row for row in rows if row.size(2) == n], dim=1) for n in lengths]


class Comparison:
    def __init__(self, twins: dict[str, Twin]) -> None:
        self.twins = twins
        measured = [set(twin.held_out) for twin in twins.values() if twin.held_out]
        self.common = set.intersection(*measured) if measured else set()

    def _losses(self, name: str) -> list[float]:
        """Returns the losses on the unseen batches that all twins share, if they share any."""
        held_out = self.twins[name].held_out
        return [held_out[key] for key in sorted(self.common or held_out) if key in held_out]

    def loss(self, name: str) -> float | None:
        """Returns the loss on unseen data: NaN if the twin diverged, None if it did not train."""
        if name not in self.twins:
            return None
        losses = self._losses(name)
        return sum(losses) / len(losses) if losses else math.nan

    def noise(self, first: str, second: str) -> float:
        """Returns twice the gap between two seeds or, if larger, twice the standard error."""
        losses, other = self._losses(first), self._losses(second)
        gaps = [a - b for a, b in zip(losses, other, strict=False) if math.isfinite(a - b)]
        standard_error = statistics.stdev(gaps) / math.sqrt(len(gaps)) if len(gaps) > 1 else 0.0
        base = self.loss("mended" if "mended" in self.twins else "as_is") or 0.0
        seed_gap = abs((self.loss("other_seed") or base) - base)
        return 2 * max(standard_error, seed_gap if math.isfinite(seed_gap) else 0.0)

    def gap(self, first: str, second: str) -> float:
        loss, other = self.loss(first), self.loss(second)
        assert loss is not None and other is not None
        return math.inf if math.isnan(loss) and not math.isnan(other) else loss - other


def as_json(
    comparison: Comparison, steps: int, fixed_codes: list[str], unfixed: list[str]
) -> dict[str, Any]:
    losses = {name: comparison.loss(name) for name in ("as_is", "mended", "reference")}
    noise = comparison.noise("as_is", "mended" if fixed_codes else "as_is")
    return {"steps": steps, **losses, "mends": fixed_codes, "not_mended": unfixed, "noise": noise}


def twin_failed(name: str, why: Message) -> Message:
    return Message('The twin "{label}" failed: {why}.', label=TWIN_NAMES[name], why=why)


def lines(
    comparison: Comparison, steps: int, fixed_codes: list[str], unfixed: list[str]
) -> Iterator[Message]:
    yield from _table(comparison, steps)
    yield _sentence(comparison, steps, fixed_codes)
    if comparison.twins["as_is"].is_on_trained_rows:
        yield Message(
            "The next steps repeat rows that were trained on, so these losses do not show "
            "overfitting."
        )
    if unfixed:
        yield Message("Could not be fixed in memory: {codes}.", codes=", ".join(unfixed))


class _TableRow(Message):
    """Its cells are padded after they are translated, so the columns line up in any language."""

    cells: Sequence[str]

    def in_language(self, lang: str) -> str:
        return _padded([translated(cell, lang) for cell in self.cells])


def _padded(cells: Sequence[str]) -> str:
    return "".join(" " * (COLUMN_WIDTH - cell_len(cell)) + str(cell) for cell in cells)


def _row(*cells: str) -> Message:
    row = _TableRow(_padded(cells))
    row.cells = cells
    return row


def _table(comparison: Comparison, steps: int) -> Iterator[Message]:
    names = [name for name in ("as_is", "mended", "reference") if name in comparison.twins]
    yield _row(Message("step"), *(TWIN_NAMES[name] for name in names))
    window = max(steps // 30, 1)
    for step in sorted({max(steps * quarter // 4, 1) for quarter in range(5)}):
        parts = (comparison.twins[name].curve[max(step - window, 0) : step] for name in names)
        means = ([loss for loss in part if loss is not None] or [math.nan] for part in parts)
        yield _row(f"{step:,}", *(f"{sum(losses) / len(losses):.2f}" for losses in means))
    is_seen = comparison.twins["as_is"].is_on_trained_rows
    yield _row(
        Message("next steps") if is_seen else Message("unseen data"),
        *(f"{comparison.loss(name):.2f}" for name in names),
    )


def _sentence(comparison: Comparison, steps: int, fixed_codes: list[str]) -> Message:
    as_is, fixed, reference = map(comparison.loss, ("as_is", "mended", "reference"))
    fixed_names = ", ".join(fixed_codes)
    if not fixed_codes:
        result = Message(
            "Nothing was fixed. In {steps:,} steps the script reaches a loss of {as_is:.2f}.",
            steps=steps,
            as_is=as_is,
        )
    else:
        gain, noise = comparison.gap("as_is", "mended"), comparison.noise("as_is", "mended")
        if gain > noise:
            result = Message(
                "With {codes} fixed, {steps:,} steps reach a loss of {fixed:.2f} and not "
                "{as_is:.2f}.",
                codes=fixed_names,
                steps=steps,
                fixed=fixed,
                as_is=as_is,
            )
        else:
            result = Message(
                "Fixing {codes} shows no gain in {steps:,} steps: {fixed:.2f} against {as_is:.2f} "
                "{how} (±{noise:.2f}).",
                how=Message("is within the noise") if gain >= -noise else Message("is worse"),
                noise=noise,
                codes=fixed_names,
                steps=steps,
                fixed=fixed,
                as_is=as_is,
            )
    if reference is None:
        return result
    ours = Message("Stoker's own model and recipe, at this size, reach {loss:.2f}.", loss=reference)
    return sentences(result, ours)
