"""Whether gradients arrive, and what happens to them on their way to the optimizer."""

import itertools
from collections.abc import Iterator
from typing import Any

from stoker.doctor.findings import Finding, Inapplicable, Skipped
from stoker.doctor.rules.live.preference import pairs_of
from stoker.doctor.rules.live.run import Run, applies_to, row_weights
from stoker.i18n import Message

CANCELLED = 1e-4  # the largest gradient over the largest row weight, below which pairs cancel
NEGLIGIBLE_WEIGHT = 1e-5  # summed over a batch's tokens; a plain mean gives 1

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

UNEQUAL = 1.1  # the ratio of two micro-batches' target counts


def no_gradient(run: Run) -> Iterator[Finding]:
    steps = run.need_steps(2)
    parameters = run.parameters
    if not any(step.get("optimised") for step in steps):
        raise Inapplicable("no parameter is trainable")
    arrived = any(param.get("largest_gradient") for param in parameters) or any(
        step["largest_gradient"] or any(any(backward["after"]) for backward in step["backwards"])
        for step in steps
    )
    if not run.record.get("backwards") and not arrived:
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
        gradient = max((p.get("largest_gradient", 0) for p in run.need("parameters")), default=0)
        return gradient < CANCELLED * weight
    return run.task == "policy" and all(
        max(map(abs, row_weights(entry)), default=0) * entry.get("count", 0) < NEGLIGIBLE_WEIGHT
        for entry in run.passes
    )


def has_no_target(run: Run, entry: dict) -> bool:
    """Whether every label was ignored: seen in cross_entropy, or from a zero gradient and loss."""
    is_masked_out = entry.get("count") == 0 and entry.get("zero_loss") and run.task != "policy"
    return bool(entry.get("all_ignored") or is_masked_out)


def _has_a_known_cause(run: Run) -> bool:
    is_empty = bool(run.passes) and all(has_no_target(run, entry) for entry in run.passes)
    pairs = pairs_of(run) if run.task == "preference" else []
    identical = sum(chosen.real == rejected.real for chosen, rejected in pairs)
    return is_empty or identical > len(pairs) / 2 or run.reference_has_gradient


def _ignored_input(run: Run) -> Iterator[Finding]:
    results = run.record.get("experiments") or {}
    if results.get("source") == 0 and results["input"]:
        message = Message(
            "Changing every source token leaves the decoder's output exactly as it was. It learns "
            "to write without reading."
        )
        fix = Message(
            "Pass the encoder's states to the decoder's cross-attention, and check that the "
            "source's mask is not inverted."
        )
    elif results.get("input") == 0:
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
    yield Finding("no-gradient", "error", message, fix, {"effect": 0.0})


def stale_gradients(run: Run) -> Iterator[Finding]:
    # The first step shows nothing: no optimizer was known while its gradients were made.
    steps = [step for step in run.need_steps(3)[1:] if step["backwards"]]
    if not steps:
        raise Skipped("no backward pass was seen")
    is_midway = all(map(_is_zeroed_midway, steps))
    if not is_midway and all(any(step["backwards"][0]["before"]) for step in steps):
        problem = Message(
            "Each backward pass starts on the last step's gradients, so every update is a sum of "
            "all gradients so far"
        )
        fix = Message("Call zero_grad() on every optimizer after its step.")
    elif is_midway:
        problem = Message(
            "Gradients are zeroed too soon, between the {count} micro-batches of a step, so only "
            "the last is learned from",
            count=len(steps[0]["backwards"]),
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


def _is_zeroed_too_early(step: dict[str, Any]) -> bool:
    # Clipping also gives zeros, when the norm of huge gradients overflows.
    had_gradients = 0 < max(step["backwards"][-1]["after"], default=0) < 1e15
    return had_gradients and not step["largest_gradient"] and not step["ratio"]


def _is_zeroed_midway(step: dict[str, Any]) -> bool:
    pairs = itertools.pairwise(step["backwards"])
    return any(any(earlier["after"]) and not any(later["before"]) for earlier, later in pairs)


@applies_to("causal", "masked", "seq2seq")
def accumulation(run: Run) -> Iterator[Finding]:
    by_step = itertools.groupby(run.need_losses(), key=lambda entry: entry["step"])
    groups = [list(entries) for _, entries in by_step]
    if all(len({entry["count"] for entry in group}) == 1 for group in groups):
        raise Inapplicable("no step has micro-batches of unequal size")
    worst = None
    for group in groups:
        small, large = (pick(group, key=lambda entry: entry["count"]) for pick in (min, max))
        size_ratio = large["count"] / small["count"]
        weight_ratio = small["weight"] / large["weight"]
        # Under a mean per micro-batch, a token's weight is inverse to its micro-batch's size.
        is_mean = size_ratio > UNEQUAL and abs(weight_ratio / size_ratio - 1) < 0.04
        if is_mean and (worst is None or weight_ratio > worst[0]):
            worst = weight_ratio, small["count"], large["count"]
    if worst:
        ratio, fewest, most = worst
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
