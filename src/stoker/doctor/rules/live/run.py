"""The observer's record, the views of it that checks share, and the task that it shows."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from stoker.doctor.findings import Finding, Inapplicable, Skipped
from stoker.doctor.observe.rows import agreement, run_length
from stoker.i18n import Message

MIN_TARGETS = 16
NAMES_SHOWN = 3
CLEAR_AGREEMENT = 0.9
# A hidden token's effect on the output, over a visible token's. A correct mask gives exactly 0.
LEAK = 0.002
Check = Callable[["Run"], Iterator[Finding]]

TASK_NAMES = {
    "causal": Message("next-token prediction"),
    "masked": Message("masked-token prediction"),
    "seq2seq": Message("an encoder with a decoder"),
    "classification": Message("classification or regression"),
    "preference": Message("preference tuning"),
    "policy": Message("policy-gradient training"),
    "unknown": Message("an unknown task"),
}
NEXT_TOKEN = ("causal", "seq2seq", "preference", "policy")
LANGUAGE = (*NEXT_TOKEN, "masked")
KNOWN = (*LANGUAGE, "classification")
MIN_SAMPLE_TOKENS = 6  # distinct tokens in a generation, to recognise it in a training row


class Row(NamedTuple):
    tokens: list[int]
    targets: list[int] | None  # below zero where a position has none
    start: int  # the real tokens are tokens[start:end]
    end: int
    weight: float = 0.0

    @property
    def real(self) -> list[int]:
        return self.tokens[self.start : self.end]

    @property
    def trained(self) -> list[int]:
        return [place for place, target in enumerate(self.targets or ()) if target >= 0]


def applies_to(*names: str) -> Callable[[Check], Check]:
    """Limits a check to some tasks. A check without this decorator applies to any network."""

    def declare(check: Check) -> Check:
        @functools.wraps(check)
        def guarded(run: Run) -> Iterator[Finding]:
            if run.task == "unknown":
                raise Skipped("the task was not recognised")
            if run.task not in names:
                task = TASK_NAMES[run.task]
                raise Inapplicable("it does not apply to {task}", task=task)
            return check(run)

        return guarded

    return declare


class Run:
    """A view of the record. Its `need` methods raise `Skipped` if something was not observed.

    A "pass" is one forward pass of training. A "reading" is what observe/gradient.py made of its
    loss. A "row" is one sequence of a batch, and its "weight" is its signed factor in the loss.
    """

    def __init__(self, record: dict[str, Any]) -> None:
        self.record = record
        passes = record["passes"]
        # An encoder that the script calls apart from its decoder is a forward pass with no loss.
        read = [entry for entry in passes if "finite" in entry or "classifier" in entry]
        self.all_passes: list[dict[str, Any]] = read or passes
        self.passes = self._without_references(self.all_passes)
        self.reference_has_gradient = len(self.all_passes) > len(self.passes)
        self.parameters: list[dict[str, Any]] = record.get("parameters", [])
        self.steps = [step for step in record["steps"] if not step["overflowed"]]
        self.tokenizer: dict[str, Any] = record.get("tokenizer") or {}
        self.pad: int | None = record.get("padding_id")
        self.fast_forward: dict[str, Any] = record.get("fast_forward") or {}
        self.has_logits = any("finite" in entry for entry in self.passes)

    @staticmethod
    def _without_references(passes: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Drops the forward passes of a reference model that is run with a gradient.

        They repeat the policy's rows, with loss weights of the opposite sign.
        """
        kept = []
        for _, group in itertools.groupby(passes, key=lambda entry: entry["backward"]):
            entries = sorted(group, key=lambda entry: entry["number"])
            first = {str(e.get("tokens", id(e))): e for e in entries[::-1]}
            signs = {w > 0 for entry in first.values() for w in row_weights(entry) if w}
            kept += list(first.values())[::-1] if len(signs) == 2 else entries
        return kept

    @cached_property
    def task(self) -> str:
        return task_of(self) if "padding_id" in self.record else "unknown"

    @cached_property
    def backwards(self) -> list[list[dict[str, Any]]]:
        """Groups the forward passes by the backward pass that they share, in their order."""
        groups = itertools.groupby(self.passes, key=lambda entry: entry["backward"])
        return [sorted(group, key=lambda entry: entry["number"]) for _, group in groups]

    def need(self, key: str) -> Any:
        if key not in self.record and not self.passes:
            raise Skipped("no forward pass from token ids through an embedding was seen")
        if key not in self.record:
            raise Skipped("the script ended before this could be seen")
        return self.record[key]

    def need_steps(self, count: int) -> list[dict[str, Any]]:
        if len(self.steps) < count:
            raise Skipped("too few optimizer steps were taken")
        return self.steps

    @cached_property
    def losses(self) -> list[dict[str, Any]]:
        """The readings of the loss that had targets, at the logits or at a classifier's scores."""
        readings = (e if self.has_logits else e.get("classifier", {}) for e in self.passes)
        return [
            {"vocab": reading.get("classes"), "step": entry["step"]} | reading
            for entry, reading in zip(self.passes, readings, strict=True)
            if reading.get("count")
        ]

    def need_losses(self) -> list[dict[str, Any]]:
        if seen := [reading for reading in self.losses if "loss" in reading]:
            return seen
        if self.losses:
            raise Inapplicable("the model gives one number, not classes")
        raise Skipped("no gradient showed what the loss does with the model's output")

    def need_experiments(self) -> dict[str, Any]:
        experiments = self.record.get("experiments")
        if experiments is None:
            raise Skipped(
                "the model could not be replayed: it has no single forward call, or the run ended "
                "early"
            )
        if not (experiments["input"] or 0) > 10 * experiments["noise"]:
            raise Skipped("the output does not depend on the input, or two equal calls differ")
        return experiments

    def leak(self, experiment: str) -> float | None:
        """Returns how far an experiment changed the outputs, or None if that is only rounding."""
        results = self.need_experiments()
        effect, normal = results.get(experiment), results["past"] or results["input"]
        is_real = effect is not None and effect > max(LEAK * normal, 10 * results["noise"], 1e-5)
        return effect if is_real else None

    @property
    def looks_ahead(self) -> bool | None:
        try:
            return None if self.need_experiments()["future"] is None else bool(self.leak("future"))
        except Skipped:
            return None

    def rows_of(self, entry: dict[str, Any]) -> list[Row]:
        tokens = entry.get("tokens", [])
        read = entry if self.has_logits else entry.get("classifier", {})
        targets = read.get("targets") or [None] * len(tokens)
        weights = row_weights(entry) or [0.0] * len(tokens)
        rows = []
        for row, row_targets, weight in zip(tokens, targets, weights, strict=False):
            start = run_length(row, self.pad)
            end = max(len(row) - run_length(row[::-1], self.pad), start)
            rows.append(Row(row, row_targets, start, end, weight))
        return rows

    @cached_property
    def rows(self) -> list[Row]:
        self.need("padding_id")
        return [row for entry in self.passes for row in self.rows_of(entry)]

    @cached_property
    def agreement_by_shift(self) -> dict[int, float]:
        """For each shift, the fraction of non-padding targets that lie that far ahead."""
        rows = [row for row in self.rows if row.targets]
        targets = [(row.targets or [])[row.start : row.end] for row in rows]
        return {n: agreement([row.real for row in rows], targets, n) for n in (1, 0, 2, -1, 3)}

    @property
    def shift(self) -> int | None:
        """How far ahead of the inputs the targets are, or None if they match at no distance."""
        self.need_losses()
        if not self.has_logits:
            raise Inapplicable("the model predicts no tokens")
        if sum(len(row.trained) for row in self.rows) < MIN_TARGETS:
            raise Skipped("too few targets were seen")
        shares = self.agreement_by_shift
        best = max(shares, key=lambda shift: shares[shift] + 0.05 * (shift == 1))
        return best if shares[best] >= CLEAR_AGREEMENT else None

    def need_next_tokens(self) -> None:
        if self.shift != 1:
            raise Skipped("the targets are not the next tokens")

    @cached_property
    def mask_token(self) -> tuple[int, int] | None:
        """The [MASK] id, and the targets' shift from it: 0, or 1 if they were wrongly shifted."""
        for shift in (0, 1):
            inputs = Counter(
                row.tokens[place + shift]
                for row in self.rows
                for place, target in enumerate((row.targets or [])[: len(row.tokens) - shift])
                if target >= 0 and target != row.tokens[place + shift]
            )
            for token, count in inputs.most_common(1):
                if count > 0.5 * inputs.total() and count >= 8 and token != self.pad:
                    return token, shift
        return None

    @cached_property
    def trains_on_samples(self) -> bool:
        samples = [sample["tokens"] for sample in self.record.get("samples", ())]
        written = [str(sample)[1:-1] for sample in samples if len(set(sample)) >= MIN_SAMPLE_TOKENS]
        return any(sample in str(row.tokens) for sample in written for row in self.rows)

    @cached_property
    def reference_calls(self) -> list[dict[str, Any]]:
        """Model calls on the training rows with no backward pass, as of a reference or teacher."""
        calls = [call for call in self.record.get("calls", ()) if "checksum" in call]
        trained: dict[int, set[int]] = {}
        for call in (call for call in calls if call.get("trained")):
            trained.setdefault(call["step"], set()).update(call["rows"])
        return [
            call
            for call in calls
            if not call.get("trained") and trained.get(call["step"], set()) & set(call["rows"])
        ]

    @property
    def uniform_loss(self) -> float:
        return math.log(self.need_losses()[0]["vocab"])

    @property
    def is_pretrained(self) -> bool:
        """A language model is judged by its first loss, and any other by whether it was loaded."""
        if self.has_logits and self.losses:
            return self.losses[0]["loss"] < 0.85 * self.uniform_loss
        return bool(self.record.get("loaded"))

    @property
    def planned_steps(self) -> int | None:
        if planned := (self.record.get("plan") or {}).get("steps"):
            return planned
        return len(self.fast_forward["rates"]) if self.fast_forward.get("ended") == "done" else None

    def need_fast_forward(self) -> dict[str, Any]:
        if "rates" not in self.fast_forward:
            raise Skipped(
                "the loop was not fast-forwarded, which needs one process and one forward call"
            )
        return self.fast_forward


def first_names(names: list[str]) -> str:
    more = f" (+{len(names) - NAMES_SHOWN})" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more


def task_of(run: Run) -> str:
    if not run.passes:
        return "unknown"
    weights = [[w for entry in group for w in row_weights(entry)] for group in run.backwards]
    has_negative = any(w < 0 for batch in weights for w in batch)
    has_both_signs = has_negative and any(w > 0 for batch in weights for w in batch)
    is_all_zero = not any(w for batch in weights for w in batch)
    # Pairs give as many positive rows as negative ones, but for a few whose answers were truncated.
    surpluses = [sum((w > 0) - (w < 0) for w in ws) / len(ws) for ws in weights if any(ws)]
    is_paired = has_both_signs and sum(abs(s) < 0.13 for s in surpluses) >= 0.75 * len(surpluses)

    if any("classifier" in entry for entry in run.passes) and not run.has_logits:
        is_reward = run.passes[0].get("classifier", {}).get("classes") == 1
        is_mirrored = all(abs(sum(batch)) <= 0.1 * sum(map(abs, batch)) for batch in weights)
        return "preference" if is_reward and is_paired and is_mirrored else "classification"
    if run.trains_on_samples or (run.record.get("samples") and (has_negative or is_all_zero)):
        return "policy"
    if has_both_signs:
        return "preference" if is_paired else "policy"
    if is_all_zero and run.reference_calls:
        return "preference"
    if any("source" in entry for entry in run.passes):
        return "seq2seq"
    if not any(entry.get("count") for entry in run.passes):
        return "causal" if run.has_logits and run.looks_ahead is False else "unknown"
    best_agreement = max(run.agreement_by_shift.values())
    if best_agreement < 0.9 and run.mask_token is not None:
        return "masked"
    if run.agreement_by_shift[0] > 0.9 and run.looks_ahead:
        return "masked"
    return "causal" if best_agreement >= 0.9 or run.looks_ahead is False else "unknown"


def row_weights(entry: dict[str, Any]) -> list[float]:
    """Returns each row's loss weight: positive if it is made likelier, negative if less so."""
    weights = entry.get("row_weights") or entry.get("classifier", {}).get("row_weights") or []
    return weights if not weights or isinstance(weights[0], float) else []
