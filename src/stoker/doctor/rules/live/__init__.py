"""The rules for a live run, and the summary above their findings.

Each check is a small function from the observer's record to findings.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from stoker.doctor.findings import Diagnosis
from stoker.doctor.rules.live import (
    attention,
    data,
    gradients,
    learning_rate,
    loss,
    masks,
    numerics,
    preference,
    resume,
    schedule,
    tokens,
    weights,
)
from stoker.doctor.rules.live.run import TASK_NAMES, Run
from stoker.i18n import Message

# Causes stand before their symptoms.
CHECKS = {
    "token-range": tokens.token_range,
    "no-targets": loss.no_targets,
    "preference-pairs": preference.preference_pairs,
    "reference-model": preference.reference_model,
    "no-gradient": gradients.no_gradient,
    "initial-loss": numerics.initial_loss,
    "lost-updates": numerics.lost_updates,
    "position-table": attention.position_table,
    "non-finite": numerics.non_finite,
    "wrong-loss": loss.wrong_loss,
    "label-shift": loss.label_shift,
    "visible-targets": masks.visible_targets,
    "causal-leak": attention.causal_leak,
    "document-leak": attention.document_leak,
    "padding-mask": attention.padding_mask,
    "loss-mask": masks.loss_mask,
    "padding-in-loss": loss.padding_in_loss,
    "eos-untrained": tokens.eos_untrained,
    "special-tokens": tokens.special_tokens,
    "untied-weights": weights.untied_weights,
    "replica-drift": weights.replica_drift,
    "stale-gradients": gradients.stale_gradients,
    "router": weights.router,
    "untrained-parameters": weights.untrained_parameters,
    "resume": resume.resume,
    "schedule": schedule.schedule,
    "learning-rate": learning_rate.learning_rate,
    "accumulation": gradients.accumulation,
    "eval-mode": weights.eval_mode,
    "duplicate-data": data.duplicate_data,
    "unshuffled-data": data.unshuffled_data,
    "truncation": data.truncation,
    "padding-waste": data.padding_waste,
    "small-batch": data.small_batch,
}
# Without these, "no error" says little.
IMPORTANT = {
    "no-gradient",
    "wrong-loss",
    "label-shift",
    "causal-leak",
    "untrained-parameters",
    "learning-rate",
}

SHOWN_CHARACTERS = 160  # of each trained or untrained stretch of an example row
_REPEATS = re.compile(r"([<\[][^\s<>\[\]]+[>\]])(?: ?\1){3,}")  # shown as "<pad>×12"
_ENDINGS = {
    "done": Message("the end of the run"),
    "time": Message("the time limit"),
    "save": Message("the first save"),
    "outside": Message("the first use of the network or of a program"),
    "error": Message("an error, which may come from the doctor"),
}


def judge(record: dict[str, Any]) -> Diagnosis:
    run = Run(record)
    if not run.passes and not record["steps"] and "out_of_range" not in record:
        unseen = Message("No forward pass from token ids through an embedding was seen.")
        return Diagnosis(context=[unseen])
    diagnosis = Diagnosis.of(CHECKS, run, IMPORTANT)
    diagnosis.add_context(lambda: describe(run))
    with contextlib.suppress(Exception):  # The checks have already reported such a failure.
        diagnosis.task = run.task
    return diagnosis


def describe(run: Run) -> Iterator[Message]:
    yield Message(
        "Watched {steps} step(s) of {model} ({size:,} parameters, {start}): {task}.",
        steps=len(run.record["steps"]),
        model=run.record.get("model") or "?",
        size=sum(param["size"] for param in run.parameters),
        start=Message("pretrained") if run.is_pretrained else Message("from scratch"),
        task=TASK_NAMES[run.task],
    )
    # A classifier's loss need not be a cross-entropy. If it is, its gradient sums to 0.
    if losses := [e["loss"] for e in run.losses if run.has_logits or e.get("imbalance", 1) < 0.01]:
        yield Message(
            "The first batch has a cross-entropy of {loss:.2f}; uniform guessing gives "
            "{uniform:.2f}.",
            loss=losses[0],
            uniform=run.uniform_loss,
        )
    if "rates" in run.fast_forward:
        reached, ending = len(run.fast_forward["rates"]), _ENDINGS[run.fast_forward["ended"]]
        yield Message(
            "Fast-forwarded to step {step:,}, until {ending}.", step=reached, ending=ending
        )
    yield from _rows(run)
    for problem in run.record["problems"]:
        cause = problem.strip().splitlines()[-1]
        yield Message("One observation failed: {cause}", cause=cause)


def _rows(run: Run) -> Iterator[Message]:
    rows = run.record.get("decoded", [])
    rows = [row for row in rows if any(is_trained for is_trained, _ in row["parts"])] or rows
    is_signed = run.task in ("preference", "policy")
    up = next((row for row in rows if row["weight"] >= 0 or not is_signed), None)
    down = next((row for row in rows if row["weight"] < 0 and is_signed), None)
    if up is not None and "⟦" in (text := _marked(up["parts"])):
        yield Message("A row, trained on ⟦this part⟧: {text}", text=text)
    elif up is not None:
        yield Message("A row: {text}", text=text)
    if down is not None:
        yield Message("A row that is pushed down: {text}", text=_marked(down["parts"]))


def _marked(parts: list[list[Any]]) -> str:
    shown: list[str] = []
    room = 4 * SHOWN_CHARACTERS
    for at, (is_trained, text) in enumerate(parts):
        if room < 0:
            return "".join(shown) + f"…[+{sum(len(rest) for _, rest in parts[at:]):,}]"
        text = _REPEATS.sub(lambda run: f"{run[1]}×{run[0].count(run[1])}", text)
        if (left_out := len(text) - SHOWN_CHARACTERS) > 20:
            half = SHOWN_CHARACTERS // 2
            text = f"{text[:half]}…[+{left_out:,}]…{text[-half:]}"
        shown.append((f"⟦{text}⟧" if is_trained else text).replace("\n", "\\n"))
        room -= len(text)
    return "".join(shown)
