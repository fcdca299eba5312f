"""How much each token, row and micro-batch weighs in the loss."""

import itertools
import math
from collections.abc import Iterator
from statistics import median

from stoker.doctor.findings import Finding, Inapplicable, Severity
from stoker.doctor.observe.record import Pass, Reading
from stoker.doctor.rules.live import limits
from stoker.doctor.rules.live.preference import prompt_of
from stoker.doctor.rules.live.run import Row, Run, applies_to
from stoker.i18n import Message

MicroBatches = list[tuple[Pass, Reading]]


@applies_to("policy")
def advantages(run: Run) -> Iterator[Finding]:
    """The samples of one prompt weigh about zero together."""
    run.need_readings()
    rows = [row for row in run.rows if row.weight]
    groups: dict[tuple[int, ...], list[Row]] = {}
    for row in (row for row in rows if row.trained):
        groups.setdefault(tuple(prompt_of(row)), []).append(row)
    # A trainer may spread a group over several steps, so only the fullest ones are whole.
    size = max(map(len, groups.values()), default=0)
    whole = [group for group in groups.values() if len(group) == size > 1]
    if rows and len({row.weight > 0 for row in rows}) == 1:
        message = Message(
            "Every one of {count} samples is {direction}, so no baseline is taken from the "
            "rewards, or the advantage is lost. The signal is mostly noise.",
            count=len(rows),
            direction=Message("pushed up") if rows[0].weight > 0 else Message("pushed down"),
        )
        fix = Message(
            "Subtract the mean reward of each prompt's samples, and check the loss's sign. Ignore "
            "this if you train on the best samples only."
        )
        yield Finding("advantages", "warning", message, fix, {"imbalance": 1.0})
    elif len(whole) < 4 or not run.record.samples:
        raise Inapplicable("too few prompts were seen with several samples")
    elif (imbalance := median(map(_imbalance, whole))) > limits.UNCENTRED:
        message = Message(
            "The {size} samples of one prompt should weigh zero together, and a typical group is "
            "off by {imbalance:.0%}. The model is rewarded for easy prompts, not for good answers.",
            size=size,
            imbalance=imbalance,
        )
        fix = Message(
            "Subtract each prompt's own mean reward: check the axis, and repeat against "
            "repeat_interleave. Ignore this if you use one baseline for the batch on purpose."
        )
        yield Finding("advantages", "warning", message, fix, {"imbalance": imbalance})


def _imbalance(group: list[Row]) -> float:
    """A loss may average over each sample's tokens, or over the batch's. Either may balance."""
    by_token = [row.weight for row in group]
    by_sample = [row.weight * len(row.trained) for row in group]
    return min(abs(sum(weights)) / sum(map(abs, weights)) for weights in (by_token, by_sample))


@applies_to("causal", "masked", "seq2seq")
def accumulation(run: Run) -> Iterator[Finding]:
    """All the targets of a step weigh the same, and 1 together."""
    run.need_readings()
    steps: list[MicroBatches] = []
    for number, passes in itertools.groupby(run.passes, key=lambda forward: forward.step):
        scored = [(p, p.logits) for p in passes if p.logits and p.logits.count]
        if scored and number < len(run.record.steps) and not run.record.steps[number].overflowed:
            steps.append(scored)
    if len(steps) >= 3 and run.record.ranks == 1:
        totals = [_total_weight(run, step) for step in steps]
        yield from _divided_by_all_positions(steps, totals)
        yield from _divided_by_micro_batches(run, totals)
    if all(len(step) < 2 for step in steps):
        raise Inapplicable("no step has several micro-batches")
    yield from _mean_of_means(steps)


def _total_weight(run: Run, step: MicroBatches) -> float:
    scale = run.record.steps[step[0][0].step].backwards[0].scale
    smoothing = max((call.label_smoothing for call in run.record.loss_calls), default=0)
    return sum(reading.weight * reading.count for _, reading in step) / scale / (1 - smoothing or 1)


def _divided_by_all_positions(steps: list[MicroBatches], totals: list[float]) -> Iterator[Finding]:
    for step, total in zip(steps, totals, strict=True):
        targets = sum(reading.count for _, reading in step)
        positions = sum(math.prod(forward.shape) for forward, _ in step)
        shifted = positions - sum(len(forward.tokens) for forward, _ in step)
        fits = any(math.isclose(total * n, targets, rel_tol=0.005) for n in (positions, shifted))
        if not fits or targets > 0.9 * shifted:
            return
    message = Message(
        "The loss is divided by all the positions, and not only by those with a target. It reads "
        "{total:.0%} of its true value, by a factor that changes from batch to batch.",
        total=median(totals),
    )
    fix = Message("Divide the summed loss by the count of targets.")
    yield Finding("accumulation", "warning", message, fix, {"total_weight": median(totals)})


def _divided_by_micro_batches(run: Run, totals: list[float]) -> Iterator[Finding]:
    """Finds a loss that is divided by their number twice, or not at all."""
    count = len(run.steps[-1].backwards)
    for factor in (count, 1 / count) if count > 1 else ():
        if all(math.isclose(total, factor, rel_tol=0.02) for total in totals):
            message = Message(
                "Over the {count} micro-batches of a step, the gradient is {total:.3g} times that "
                "of their mean loss. Clipping and the learning rate then depend on how the batch "
                "is split.",
                count=count,
                total=factor,
            )
            fix = Message(
                "Divide by the number of micro-batches once. Some libraries do it for you."
            )
            # Adam ignores the gradient's scale, but clipping does not.
            matters = any(s.clips for s in run.steps) or not all(g.betas for g in run.groups)
            severity: Severity = "warning" if matters else "note"
            evidence = {"total_weight": factor}
            yield Finding("accumulation", severity, message, fix, evidence, run.places.backward)


def _mean_of_means(steps: list[MicroBatches]) -> Iterator[Finding]:
    found = []
    for step in steps:
        readings = sorted((reading for _, reading in step), key=lambda reading: reading.count)
        small, large = readings[0], readings[-1]
        sizes, weights = large.count / small.count, small.weight / large.weight
        # Under a mean per micro-batch, a token's weight is inverse to its micro-batch's size.
        if sizes > limits.UNEQUAL_MICRO_BATCHES and math.isclose(weights, sizes, rel_tol=0.04):
            found.append((weights, small.count, large.count))
    if found:
        ratio, fewest, most = max(found)
        message = Message(
            "In one step, micro-batches of {smaller:,} and {larger:,} targets weigh the same, so "
            "a token of the first counts {ratio:.2f} times as much. The result depends on how the "
            "batch is split.",
            smaller=fewest,
            larger=most,
            ratio=ratio,
        )
        fix = Message("Use reduction='sum', and divide by the count of targets in the whole step.")
        evidence = {"weight_ratio": ratio, "targets": [fewest, most]}
        yield Finding("accumulation", "warning", message, fix, evidence)
