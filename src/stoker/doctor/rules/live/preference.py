"""Preference pairs, and the frozen reference model of DPO or a policy-gradient run."""

import math
from collections.abc import Iterator
from typing import Any

from stoker.doctor.findings import Finding, Inapplicable, Severity, Skipped
from stoker.doctor.rules.live.run import Row, Run, applies_to
from stoker.i18n import Message

WARNING_IDENTICAL, ERROR_IDENTICAL = 0.1, 0.5
OTHER_MODEL = 0.1  # the relative difference of outputs, above what quantising gives


def pairs_of(run: Run) -> list[tuple[Row, Row]]:
    """Pairs the n-th row of positive loss weight (chosen) with the n-th negative (rejected)."""
    pairs: list[tuple[Row, Row]] = []
    for entries in run.backwards:
        rows = [row for entry in entries for row in run.rows_of(entry)]
        up, down = [row for row in rows if row.weight > 0], [row for row in rows if row.weight < 0]
        if len(up) == len(down):
            pairs += zip(up, down, strict=True)
    return pairs


def prompt_of(row: Row) -> list[int]:
    return row.tokens[row.start : row.trained[0] + 1]


def _share_a_prompt(chosen: Row, rejected: Row) -> bool:
    """Allows for a prompt that is truncated at its start, or whose last token has merged."""
    short, long = sorted((prompt_of(chosen), prompt_of(rejected)), key=len)
    return short[:-1] in (long[: len(short) - 1], long[len(long) - len(short) : -1])


def _is_mismatched(chosen: Row, rejected: Row) -> bool:
    """Whether a true pair has two prompts. Unlike KTO's rows, a pair has opposite loss weights."""
    is_mirrored = abs(chosen.weight + rejected.weight) < 1e-3 * chosen.weight
    return is_mirrored and not _share_a_prompt(chosen, rejected)


@applies_to("preference")
def preference_pairs(run: Run) -> Iterator[Finding]:
    if not (pairs := pairs_of(run)):
        raise Skipped("no gradient told chosen from rejected")
    identical = [chosen for chosen, rejected in pairs if chosen.real == rejected.real]
    if (fraction := len(identical) / len(pairs)) >= WARNING_IDENTICAL and len(identical) > 1:
        longest = max(len(row.tokens) for row in run.rows)
        is_truncated = sum(len(row.real) == longest for row in identical) > len(identical) / 2
        if is_truncated:
            message = Message(
                "In {count} of {total} pairs, chosen and rejected are the same tokens, once "
                "truncated to {length:,}. Their gradients cancel, and the loss stays at ln 2.",
                count=len(identical),
                total=len(pairs),
                length=longest,
            )
            fix = Message(
                "Raise the length limit, or truncate the prompts, so that the answers' "
                "differences fit."
            )
        else:
            message = Message(
                "In {count} of {total} pairs, chosen and rejected are the same tokens. Their "
                "gradients cancel, and the loss stays at ln 2.",
                count=len(identical),
                total=len(pairs),
            )
            fix = Message(
                "Check that each side is read from its own column, and drop pairs that are equal."
            )
        severity: Severity = "error" if fraction >= ERROR_IDENTICAL else "warning"
        evidence = {"share": fraction, "cut": is_truncated}
        yield Finding("preference-pairs", severity, message, fix, evidence)
    elif run.has_logits and sum(_is_mismatched(*pair) for pair in pairs) > len(pairs) / 2:
        message = Message(
            "In most pairs, chosen and rejected follow different prompts. The model learns which "
            "prompts are likely to be chosen, not which answers."
        )
        fix = Message("Shuffle whole pairs, and split the batch the same way as it was joined.")
        yield Finding("preference-pairs", "error", message, fix, {"pairs": len(pairs)})
    elif _is_swapped(run):
        message = Message(
            "The loss makes the dataset's rejected answers likelier, and its chosen ones less so."
        )
        fix = Message(
            "The margin is chosen minus rejected: check its sign, and the order of the halves."
        )
        yield Finding("preference-pairs", "error", message, fix, {"swapped": True})


def _is_swapped(run: Run) -> bool:
    """Whether chosen rows are pushed down, going by the dataset's column names."""
    ids = [(str(row.real)[1:-1], row.weight) for row in run.rows]
    texts = [
        ("".join(text for _, text in row["parts"]), row["weight"])
        for row in run.record.get("decoded", ())
    ]
    votes = []
    for example in run.record.get("examples", ()):
        for key, value in example.items():
            sign = ("chosen" in key) - ("rejected" in key)
            rows, answer = (texts, value) if isinstance(value, str) else (ids, str(value)[1:-1])
            if sign and len(set(value)) > 2:
                votes += [sign * weight > 0 for row, weight in rows if weight and answer in row]
    return len(votes) >= 4 and sum(votes) < 0.2 * len(votes)


_COPY_THE_MODEL = Message(
    "Make the reference with copy.deepcopy(model).eval().requires_grad_(False) before training, "
    "and call it under no_grad. With LoRA, call the model with its adapter disabled."
)


@applies_to("preference", "policy")
def reference_model(run: Run) -> Iterator[Finding]:
    if run.reference_has_gradient:
        yield _with_gradient(run)
        return
    # With its adapter off, the policy is its own reference. The count of layers called tells which.
    models: dict[tuple[int, int], list[dict[str, Any]]] = {}
    for call in run.reference_calls:
        models.setdefault((call["model"], call["layers"]), []).append(call)
    if not models:
        raise Inapplicable("no reference model is called")
    trained = [call for call in run.record["calls"] if call.get("trained") and "checksum" in call]
    frozen = [calls for calls in models.values() if len({call["checksum"] for call in calls}) == 1]
    if not frozen:
        # One pass for the old log-probabilities of PPO's ratio is not a reference model.
        calls = run.reference_calls
        is_twice = len({(call["step"], *call["rows"]) for call in calls}) <= len(calls) / 2
        is_apart = any(call["model"] != trained[0]["model"] for call in calls) and len(models) > 1
        if run.task == "preference" or is_twice or is_apart:
            message = Message(
                "The reference's weights change with the policy's at every step. The two never "
                "differ, so nothing holds the policy near its start, and the margin stays at 0."
            )
            yield Finding("reference-model", "error", message, _COPY_THE_MODEL, {"moves": True})
    elif any(call.get("dropout") for calls in frozen for call in calls):
        message = Message(
            "The reference runs with dropout on, so every margin has noise of its own added."
        )
        fix = Message("Call eval() on the reference.")
        yield Finding("reference-model", "warning", message, fix, {"dropout": True})
    elif (gap := _first_gap(trained, frozen)) > OTHER_MODEL:
        message = Message(
            "Before any update, the reference's outputs differ from the policy's by {gap:.0%}. It "
            "is not the model that training starts from, so the policy is pulled towards another.",
            gap=gap,
        )
        yield Finding("reference-model", "warning", message, _COPY_THE_MODEL, {"difference": gap})


def _with_gradient(run: Run) -> Finding:
    moved = {owner for p in run.need("parameters") if p["changed"] for owner in p["owners"]}
    is_shared = len({entry["table"] for entry in run.all_passes}) == 1
    is_harmed = is_shared or len(moved) > 1
    if is_harmed:
        message = Message("The reference is run with a gradient, and is trained too.")
    else:
        message = Message("The reference is run with a gradient, which only costs time and memory.")
    severity: Severity = "error" if is_harmed else "warning"
    return Finding("reference-model", severity, message, _COPY_THE_MODEL, {"moves": is_harmed})


def _first_gap(trained: list[dict[str, Any]], frozen: list[list[dict[str, Any]]]) -> float:
    """Returns the policy's distance to the nearest frozen model. Others may be reward models."""
    gaps = [
        math.dist(policy["output"], other["output"]) / max(math.hypot(*policy["output"]), 1e-30)
        for policy in trained
        for calls in frozen
        for other in calls
        if policy["step"] == other["step"] == 0
        and (policy["rows"], len(policy["output"])) == (other["rows"], len(other["output"]))
        and not policy.get("dropout")
    ]
    return min(gaps, default=0.0)
