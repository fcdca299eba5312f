"""Whether gradients arrive, and what happens to them on their way to the optimizer."""

import itertools
from collections.abc import Iterator
from statistics import median

from stoker.doctor.findings import Finding, Inapplicable, Skipped
from stoker.doctor.observe.record import Pass, Step
from stoker.doctor.rules.live import limits
from stoker.doctor.rules.live.preference import pairs_of
from stoker.doctor.rules.live.run import Run, first, first_names, row_weights
from stoker.i18n import Message

_CAUSES = {
    "policy": Message(
        "Print a group's rewards: if they never differ, every advantage is zero. Sample with a "
        "temperature, and check that the reward parses what the model writes. The old "
        "log-probabilities must be detached, and the new ones must not be."
    ),
    "preference": Message(
        "Check that beta is not 0, that each side is scored where the two differ, and that the "
        "policy's log-probabilities have a gradient and the reference's none."
    ),
    "classification": Message(
        "Cross-entropy over a single class is always 0: give the head one output for each class. "
        "Also look for argmax, round, .detach() or .item() between the scores and the loss."
    ),
}
_DETACHED = Message(
    "Look between the model and the loss for a factor of zero, no_grad, argmax, .detach() or "
    "torch.tensor(loss). Setting requires_grad on the loss hides the error and fixes nothing."
)


def no_gradient(run: Run) -> Iterator[Finding]:
    steps = run.need_steps(2)
    parameters = run.parameters
    if not any(step.optimised for step in steps):
        raise Inapplicable("no parameter is trainable")
    arrived = any(param.largest_gradient for param in parameters) or any(
        step.largest_gradient or any(any(backward.after) for backward in step.backwards)
        for step in steps
    )
    if not run.record.backwards and not arrived:
        message = Message(
            "The optimizer took {count} steps, and backward() was never called.", count=len(steps)
        )
        fix = Message("Call loss.backward() before the step.")
        yield Finding("no-gradient", "error", message, fix, {"steps": len(steps)})
    elif (not arrived or _weights_are_negligible(run)) and not _has_a_known_cause(run):
        message = Message(
            "In all {count} steps no gradient reached the weights, so the loss does not depend on "
            "them and nothing is learned.",
            count=len(steps),
        )
        fix = _CAUSES.get(run.task, _DETACHED) if run.passes else _DETACHED
        yield Finding("no-gradient", "error", message, fix, {"steps": len(steps)})
    elif arrived:
        yield from _ignored_input(run)


def _weights_are_negligible(run: Run) -> bool:
    """Whether the rows' loss weights vanish, as with tied pairs or zero advantages."""
    if run.task == "preference":
        weight = max((abs(w) for entry in run.passes for w in row_weights(entry)), default=0)
        gradient = max((p.largest_gradient for p in run.need_parameters()), default=0)
        return gradient < limits.CANCELLED * weight
    return run.task == "policy" and all(
        max(map(abs, row_weights(entry)), default=0) * (entry.logits.count if entry.logits else 0)
        < limits.NEGLIGIBLE_WEIGHT
        for entry in run.passes
    )


def has_no_target(run: Run, entry: Pass) -> bool:
    """Whether every label was ignored: seen in cross_entropy, or from a zero gradient and loss."""
    is_masked_out = (
        entry.logits and not entry.logits.count and entry.zero_loss and run.task != "policy"
    )
    return bool(entry.all_ignored or is_masked_out)


def _has_a_known_cause(run: Run) -> bool:
    is_empty = bool(run.passes) and all(has_no_target(run, entry) for entry in run.passes)
    pairs = pairs_of(run) if run.task == "preference" else []
    identical = sum(chosen.real == rejected.real for chosen, rejected in pairs)
    return is_empty or identical > len(pairs) / 2 or run.reference_has_gradient


def _ignored_input(run: Run) -> Iterator[Finding]:
    if (results := run.record.replays) is None:
        return
    if results.source == 0 and results.input:
        message = Message(
            "Changing every source token leaves the decoder's output exactly as it was. It learns "
            "to write without reading."
        )
        fix = Message(
            "Pass the encoder's states to the decoder's cross-attention, and check that the "
            "source's mask is not inverted."
        )
    elif results.input == 0:
        message = Message(
            "Changing every token but the first leaves the output that the loss reads exactly as "
            "it was. The model can only learn how common each answer is."
        )
        fix = Message(
            "A causal model's first position sees nothing else: pool at the last real token. Also "
            "check batch_first, and that the padding mask is not inverted."
        )
    else:
        return
    yield Finding("no-gradient", "error", message, fix, {"effect": 0.0}, run.places.model)


def _need_later_steps(run: Run) -> list[Step]:
    """The first step shows nothing: no optimizer was known while its gradients were made."""
    steps = [step for step in run.need_steps(3)[1:] if step.backwards]
    if not steps:
        raise Skipped("no backward pass was seen")
    return steps


def stale_gradients(run: Run) -> Iterator[Finding]:
    steps = _need_later_steps(run)
    is_midway = all(0 in _kept_between_backwards(step) for step in steps)
    is_stepped = [p for p in run.parameters if p.in_optimizer or p.changed]
    stale = [param.name for param in is_stepped if param.stale_steps >= len(steps)]
    if stale and not is_midway:
        problem = Message(
            "In {names}, each backward pass starts on the last step's gradients, so every update "
            "is a sum of all gradients so far",
            names=first_names(stale),
        )
        fix = Message("After each step, call zero_grad() on every optimizer, or on the model.")
    elif is_midway:
        problem = Message(
            "Gradients are zeroed too soon, between the {count} micro-batches of a step, so only "
            "the last is learned from",
            count=len(steps[0].backwards),
        )
        fix = Message("Call zero_grad() once a step, right after step().")
    elif all(map(_is_zeroed_too_early, steps)):
        problem = Message(
            "Gradients are zeroed between the backward pass and the step, so the optimizer sees "
            "none"
        )
        fix = Message("The order is backward(), step(), zero_grad().")
    else:
        return
    message = Message(
        "{problem}. It was so in all {count} steps measured.", problem=problem, count=len(steps)
    )
    yield Finding("stale-gradients", "error", message, fix, {"steps": len(steps)})


def _is_zeroed_too_early(step: Step) -> bool:
    # Clipping also gives zeros, when the norm of huge gradients overflows.
    had_gradients = 0 < max(step.backwards[-1].after, default=0) < 1e15
    return had_gradients and not step.largest_gradient and not step.update_ratio


def _kept_between_backwards(step: Step) -> list[float]:
    """The factors on the gradient from the end of one backward pass to the start of the next."""
    return [
        before / after
        for earlier, later in itertools.pairwise(step.backwards)
        for after, before in zip(earlier.after, later.before, strict=False)
        if after
    ]


def gradient_sum(run: Run) -> Iterator[Finding]:
    """At the step, the gradient is one multiple of the sum of its backward passes, used once."""
    yield from _never_applied(run)
    steps = _need_later_steps(run)
    rules = _rescaled_midway, _applied_twice, _applied_uphill, _rescaled_unevenly
    yield from first(rule(run, steps) for rule in rules)


def _never_applied(run: Run) -> Iterator[Finding]:
    counts = [len(step.backwards) for step in run.record.steps]
    unused = run.record.backwards - sum(counts)
    if counts and unused >= max(limits.MANY_BACKWARDS, 4 * max(counts)):
        message = Message(
            "After step {step:,}, {count:,} more backward passes were made, and no step used them.",
            step=len(counts),
            count=unused,
        )
        fix = Message("Call optimizer.step(), and check the condition around it.")
        yield Finding("gradient-sum", "error", message, fix, {"unused": unused})


def _rescaled_midway(run: Run, steps: list[Step]) -> Iterator[Finding]:
    factors = [
        factor
        for step in steps
        for factor in _kept_between_backwards(step)
        if factor and abs(factor - 1) > limits.RESCALED
    ]
    is_clipped = any(0 < c.backwards < len(step.backwards) for step in steps for c in step.clips)
    if factors or is_clipped:
        factor = median(factors or [1.0])
        message = Message(
            "Between the {count} micro-batches of a step, the partial sum of the gradients {how}. "
            "The early micro-batches then count for less than the last.",
            count=len(steps[0].backwards),
            how=Message("is multiplied by {factor:.2g}", factor=factor)
            if factors
            else Message("is clipped"),
        )
        fix = Message(
            "Clip or scale only once, after the last backward pass (Accelerate: if "
            "accelerator.sync_gradients)."
        )
        yield Finding("gradient-sum", "warning", message, fix, {"factor": factor}, run.places.clip)


def _applied_twice(run: Run, steps: list[Step]) -> Iterator[Finding]:
    if count := min(step.repeats for step in steps):
        message = Message("{count} tensor(s) are updated twice with each gradient.", count=count)
        fix = Message(
            "Give each parameter to one optimizer, once, and call step() once. scaler.step() "
            "already calls it."
        )
        yield Finding("gradient-sum", "warning", message, fix, {"repeats": count})


def _applied_uphill(run: Run, steps: list[Step]) -> Iterator[Finding]:
    # A negative learning rate has its own rule, and a reward may be maximised on purpose.
    is_uphill = all((step.descent or 0) < 0 <= min(step.lrs, default=0) for step in steps)
    if is_uphill and any(row.weight > 0 for row in run.rows):
        message = Message("Each step moves the weights along the gradient, so it raises the loss.")
        fix = Message("Remove maximize=True, and check the sign of the update.")
        evidence = {"descent": steps[0].descent}
        yield Finding("gradient-sum", "error", message, fix, evidence, run.places.optimizer)


def _rescaled_unevenly(run: Run, steps: list[Step]) -> Iterator[Finding]:
    ranges = [step.gradient_factors or [1, 1] for step in steps]
    if run.record.ranks == 1 and all(
        most > (1 + limits.RESCALED) * least for least, most in ranges
    ):
        least, most = ranges[0]
        message = Message(
            "Between backward() and the step, one tensor's gradient is multiplied by {least:.2g} "
            "and another's by {most:.2g}. The step no longer follows the loss's gradient.",
            least=least,
            most=most,
        )
        fix = Message(
            "Clip all the parameters together, by their norm, and zero none before step()."
        )
        evidence = {"least": least, "most": most}
        place = run.places.clip if least else run.places.zero_grad
        yield Finding("gradient-sum", "note" if least else "warning", message, fix, evidence, place)
