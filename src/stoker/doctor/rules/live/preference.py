"""Preference pairs, and the frozen reference model of DPO or a policy-gradient run."""

import math
from collections import Counter
from collections.abc import Iterator

from stoker.doctor.findings import Finding, Inapplicable, Severity, Skipped
from stoker.doctor.observe.record import ModelCall
from stoker.doctor.rules.live import limits
from stoker.doctor.rules.live.run import LANGUAGE, Row, Run, applies_to
from stoker.i18n import Message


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
    if (fraction := len(identical) / len(pairs)) >= limits.IDENTICAL_PAIRS[0] and len(
        identical
    ) > 1:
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
        severity: Severity = "error" if fraction >= limits.IDENTICAL_PAIRS[1] else "warning"
        evidence = {"share": fraction, "cut": is_truncated}
        yield Finding("preference-pairs", severity, message, fix, evidence)
    elif run.has_logits and sum(_is_mismatched(*pair) for pair in pairs) > len(pairs) / 2:
        message = Message(
            "In most pairs, chosen and rejected follow different prompts. The model learns which "
            "prompts are likely to be chosen, not which answers."
        )
        fix = Message("Shuffle whole pairs, and split the batch the same way as it was joined.")
        yield Finding("preference-pairs", "error", message, fix, {"pairs": len(pairs)})
    elif _scores_come_in_twos(run):
        message = Message(
            "Chosen and rejected differ, yet get the same score, so it is read before they part. "
            "The loss stays at ln 2."
        )
        fix = Message(
            "Read the score at each row's last real token. Pad with a token that no turn ends in."
        )
        yield Finding(
            "preference-pairs", "error", message, fix, {"pairs": len(pairs)}, run.places.forward
        )
    elif _is_swapped(run):
        message = Message(
            "The loss makes the dataset's rejected answers likelier, and its chosen ones less so."
        )
        fix = Message(
            "The margin is chosen minus rejected: check its sign, and the order of the halves."
        )
        yield Finding("preference-pairs", "error", message, fix, {"swapped": True})


def _scores_come_in_twos(run: Run) -> bool:
    scores = [round(score, 5) for reading in run.readings for score in reading.scores]
    return len(scores) >= 8 and all(count % 2 == 0 for count in Counter(scores).values())


def _is_swapped(run: Run) -> bool:
    """Whether chosen rows are pushed down, going by the dataset's column names."""
    ids = [(str(row.real)[1:-1], row.weight) for row in run.rows]
    texts = [("".join(text for _, text in row.parts), row.weight) for row in run.record.decoded]
    votes = []
    for example in run.record.loader.examples if run.record.loader else ():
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


@applies_to(*LANGUAGE)
def reference_model(run: Run) -> Iterator[Finding]:
    if run.reference_has_gradient:
        yield _with_gradient(run)
        return
    # With its adapter off, the policy is its own reference. The count of layers called tells which.
    models: dict[tuple[int, int], list[ModelCall]] = {}
    is_teacher = run.task not in ("preference", "policy")
    students = {(call.model, call.layers) for call in run.trained_calls if is_teacher}
    # An evaluation may happen to hold training rows, but a model does not teach itself.
    for call in (c for c in run.reference_calls if (c.model, c.layers) not in students):
        models.setdefault((call.model, call.layers), []).append(call)
    if not models:
        raise Inapplicable("no second model was called on the training rows")
    trained, place = run.trained_calls, run.reference_calls[0].place
    frozen = [calls for calls in models.values() if len({call.checksum for call in calls}) == 1]
    scores = [call.next_token_loss for calls in frozen for call in calls if call.next_token_loss]
    should_know = run.has_logits and run.task != "masked" and (is_teacher or run.is_pretrained)
    if scores and should_know and run.losses and min(scores) > limits.PRETRAINED * run.uniform_loss:
        message = Message(
            "The frozen model has a loss of {loss:.1f} on the true next tokens, and uniform "
            "guessing gives {uniform:.1f}. It does not understand its input, so what it teaches "
            "is noise.",
            loss=min(scores),
            uniform=run.uniform_loss,
        )
        fix = Message("Check that its weights were loaded, and that it has the same tokenizer.")
        yield Finding("reference-model", "error", message, fix, {"loss": min(scores)}, place)
    elif not frozen:
        # One pass for the old log-probabilities of PPO's ratio is not a reference model.
        calls = run.reference_calls
        is_twice = len({(call.step, *call.rows) for call in calls}) <= len(calls) / 2
        is_apart = any(call.model != trained[0].model for call in calls) and len(models) > 1
        if run.task == "preference" or (not is_teacher and (is_twice or is_apart)):
            message = Message(
                "The reference's weights change with the policy's at every step. The two never "
                "differ, so nothing holds the policy near its start, and the margin stays at 0."
            )
            yield Finding(
                "reference-model", "error", message, _COPY_THE_MODEL, {"moves": True}, place
            )
    elif any(call.has_dropout for calls in frozen for call in calls):
        message = Message(
            "The frozen model runs with dropout on, so noise is added to all that it says."
        )
        fix = Message("Call eval() on it.")
        yield Finding("reference-model", "warning", message, fix, {"dropout": True}, place)
    elif is_teacher and scores and max(r.misfit for r in run.readings) < limits.PLAIN_GRADIENT:
        message = Message(
            "A frozen model scores the training rows, yet the logits' gradient is that of the "
            "plain targets. Nothing of the teacher reaches the student."
        )
        fix = Message(
            "Compute the distillation term from the student's logits, with their gradient. Ignore "
            "this if the frozen model serves another purpose."
        )
        yield Finding("reference-model", "warning", message, fix, {"misfit": 0.0}, place)
    elif not is_teacher and (gap := _first_gap(trained, frozen)) > limits.OTHER_MODEL:
        message = Message(
            "Before any update, the reference's outputs differ from the policy's by {gap:.0%}. It "
            "is not the model that training starts from, so the policy is pulled towards another.",
            gap=gap,
        )
        yield Finding(
            "reference-model", "warning", message, _COPY_THE_MODEL, {"difference": gap}, place
        )


def _with_gradient(run: Run) -> Finding:
    moved = {owner for p in run.need_parameters() if p.changed for owner in p.owners}
    is_shared = len({entry.table for entry in run.all_passes}) == 1
    is_harmed = is_shared or len(moved) > 1
    if is_harmed:
        message = Message("The reference is run with a gradient, and is trained too.")
    else:
        message = Message("The reference is run with a gradient, which only costs time and memory.")
    severity: Severity = "error" if is_harmed else "warning"
    return Finding("reference-model", severity, message, _COPY_THE_MODEL, {"moves": is_harmed})


def _first_gap(trained: list[ModelCall], frozen: list[list[ModelCall]]) -> float:
    """Returns the policy's distance to the nearest frozen model. Others may be reward models."""
    gaps = [
        math.dist(policy.output, other.output) / max(math.hypot(*policy.output), 1e-30)
        for policy in trained
        for calls in frozen
        for other in calls
        if policy.step == other.step == 0
        and (policy.rows, len(policy.output)) == (other.rows, len(other.output))
        and not policy.has_dropout
    ]
    return min(gaps, default=0.0)
