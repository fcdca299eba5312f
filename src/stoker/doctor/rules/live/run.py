"""The views of the record that rules share, and the task that it shows."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple, TypeVar

from stoker.doctor.findings import Finding, Inapplicable, Severity, Skipped
from stoker.doctor.observe.record import (
    FastForward,
    Model,
    ModelCall,
    Parameter,
    Pass,
    Reading,
    Record,
    Replays,
    Step,
)
from stoker.doctor.observe.rows import agreement, run_length
from stoker.doctor.rules.live import limits
from stoker.i18n import Message

NAMES_SHOWN = 3
Check = Callable[["Run"], Iterator[Finding]]
Seen = TypeVar("Seen")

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
SUPERVISED = ("causal", "masked", "seq2seq", "classification")


class Row(NamedTuple):
    tokens: list[int]
    targets: list[int]  # below zero where a position has none; empty if they were not read
    start: int  # the real tokens are tokens[start:end]
    end: int
    weight: float = 0.0

    @property
    def real(self) -> list[int]:
        return self.tokens[self.start : self.end]

    @property
    def trained(self) -> list[int]:
        return [place for place, target in enumerate(self.targets) if target >= 0]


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


def first(rules: Iterable[Iterable[Finding]]) -> Iterator[Finding]:
    """Yields only the first finding, of rules that stand in the order of cause and symptom."""
    return itertools.islice(itertools.chain.from_iterable(rules), 1)


def severity_of(value: float, thresholds: tuple[float, float]) -> Severity:
    return "error" if value > thresholds[1] else "warning"


class Run:
    """A view of the record. Its `need` methods raise `Skipped` if something was not observed.

    A "pass" is one forward pass of training. A "reading" is what observe/gradient.py made of its
    loss. A "row" is one sequence of a batch, and its "weight" is its signed factor in the loss.
    """

    def __init__(self, record: Record) -> None:
        self.record, self.places = record, record.places
        # An encoder that the script calls apart from its decoder is a forward pass with no loss.
        self.all_passes = [forward for forward in record.passes if forward.reading] or record.passes
        self.passes = _without_references(self.all_passes)
        self.reference_has_gradient = len(self.all_passes) > len(self.passes)
        self.parameters, self.tokenizer, self.pad = (
            record.parameters,
            record.tokenizer,
            record.padding_id,
        )
        self.steps = [step for step in record.steps if not step.overflowed]
        self.groups = [g for o in record.optimizers if o.has_stepped for g in o.groups]
        self.lrs = [max(step.lrs) for step in self.steps if step.lrs]
        self.fast_forward = record.fast_forward or FastForward()
        self.has_logits = any(forward.logits for forward in self.passes)
        self.width = record.model.width if record.model else 64

    @cached_property
    def task(self) -> str:
        return task_of(self) if self.record.is_described else "unknown"

    @cached_property
    def backwards(self) -> list[list[Pass]]:
        return _by_backward(self.passes)

    def need(self, value: Seen | None) -> Seen:
        if not value and not self.passes:
            raise Skipped("no forward pass from token ids through an embedding was seen")
        if not value:
            raise Skipped("the script ended before this could be seen")
        return value

    def need_model(self) -> Model:
        return self.need(self.record.model)

    def need_parameters(self) -> list[Parameter]:
        return self.need(self.parameters)

    def need_steps(self, count: int) -> list[Step]:
        if len(self.steps) < count:
            raise Skipped("too few optimizer steps were taken")
        return self.steps

    def reading_of(self, forward: Pass) -> Reading | None:
        return forward.logits if self.has_logits else forward.classifier

    @cached_property
    def readings(self) -> list[Reading]:
        """Those that had targets, at the logits or at a classifier's scores."""
        return [
            reading for reading in map(self.reading_of, self.passes) if reading and reading.count
        ]

    @cached_property
    def losses(self) -> list[float]:
        return [reading.loss for reading in self.readings if reading.loss is not None]

    def need_readings(self) -> list[Reading]:
        if self.losses:
            return self.readings
        if self.readings:
            raise Inapplicable("the model gives one number, not classes")
        raise Skipped("no gradient showed what the loss does with the model's output")

    def need_replays(self) -> Replays:
        replays = self.record.replays
        if replays is None:
            raise Skipped(
                "the model could not be replayed: it has no single forward call, or the run ended "
                "early"
            )
        if not (replays.input or 0) > 10 * replays.noise:
            raise Skipped("the output does not depend on the input, or two equal calls differ")
        return replays

    def leak(self, effect: float | None) -> float | None:
        """Returns the effect that a replay measured, or None if that is only rounding."""
        replays = self.need_replays()
        least = max(limits.LEAK * (replays.past or replays.input or 0), 10 * replays.noise, 1e-5)
        return effect if effect is not None and effect > least else None

    @property
    def looks_ahead(self) -> bool | None:
        try:
            future = self.need_replays().future
        except Skipped:
            return None
        return None if future is None else bool(self.leak(future))

    def rows_of(self, forward: Pass) -> list[Row]:
        tokens, reading = forward.tokens, self.reading_of(forward)
        targets = (reading and reading.targets) or [[]] * len(tokens)
        weights = row_weights(forward) or [0.0] * len(tokens)
        rows = []
        for row, row_targets, weight in zip(tokens, targets, weights, strict=False):
            start = run_length(row, self.pad)
            end = max(len(row) - run_length(row[::-1], self.pad), start)
            rows.append(Row(row, row_targets, start, end, weight))
        return rows

    @cached_property
    def rows(self) -> list[Row]:
        self.need(self.record.is_described)
        return [row for forward in self.passes for row in self.rows_of(forward)]

    @cached_property
    def agreement_by_shift(self) -> dict[int, float]:
        """For each shift, the fraction of non-padding targets that lie that far ahead."""
        rows = [row for row in self.rows if row.targets]
        targets = [row.targets[row.start : row.end] for row in rows]
        return {n: agreement([row.real for row in rows], targets, n) for n in (1, 0, 2, -1, 3)}

    @property
    def shift(self) -> int | None:
        """How far ahead of the inputs the targets are, or None if they match at no distance."""
        self.need_readings()
        if not self.has_logits:
            raise Inapplicable("the model predicts no tokens")
        if sum(len(row.trained) for row in self.rows) < limits.MIN_TARGETS:
            raise Skipped("too few targets were seen")
        shares = self.agreement_by_shift
        best = max(shares, key=lambda shift: shares[shift] + 0.05 * (shift == 1))
        return best if shares[best] >= limits.CLEAR_AGREEMENT else None

    def need_next_tokens(self) -> None:
        if self.shift != 1:
            raise Skipped("the targets are not the next tokens")

    @cached_property
    def filler_target(self) -> int | None:
        """The one id that nearly all targets are, although the text does not go on with it."""
        targets = Counter(
            t for row in self.rows for t in row.targets[row.start : row.end] if t >= 0
        )
        for token, count in targets.most_common(1) if self.has_logits else ():
            is_filler = count >= max(limits.CLEAR_AGREEMENT * targets.total(), limits.MIN_TARGETS)
            if is_filler and self.agreement_by_shift[1] < 0.5:
                return token
        return None

    @cached_property
    def mask_token(self) -> tuple[int, int] | None:
        """The [MASK] id, and the targets' shift from it: 0, or 1 if they were wrongly shifted."""
        for shift in (0, 1):
            inputs = Counter(
                row.tokens[place + shift]
                for row in self.rows
                for place, target in enumerate(row.targets[: len(row.tokens) - shift])
                if target >= 0 and target != row.tokens[place + shift]
            )
            for token, count in inputs.most_common(1):
                if count > 0.5 * inputs.total() and count >= 8 and token != self.pad:
                    return token, shift
        return None

    @cached_property
    def trains_on_samples(self) -> bool:
        samples = [sample.tokens for sample in self.record.samples]
        written = [str(ids)[1:-1] for ids in samples if len(set(ids)) >= limits.MIN_SAMPLE_TOKENS]
        return any(sample in str(row.tokens) for sample in written for row in self.rows)

    @cached_property
    def trained_calls(self) -> list[ModelCall]:
        return [call for call in self.record.calls if call.is_trained and call.checksum is not None]

    @cached_property
    def reference_calls(self) -> list[ModelCall]:
        """Model calls on the training rows with no backward pass, as of a reference or teacher."""
        trained: dict[int, set[int]] = {}
        for call in self.trained_calls:
            trained.setdefault(call.step, set()).update(call.rows)
        others = (c for c in self.record.calls if c.checksum is not None and not c.is_trained)
        return [call for call in others if trained.get(call.step, set()) & set(call.rows)]

    @property
    def uniform_loss(self) -> float:
        return math.log(self.need_readings()[0].classes)

    @property
    def next_token_loss(self) -> float | None:
        """The trained model's first loss on the true next tokens, whatever the script's loss is."""
        return next((call.next_token_loss for call in self.trained_calls), None)

    @property
    def is_pretrained(self) -> bool:
        """A language model is judged by what it predicts, any other by whether it was loaded."""
        if self.has_logits and self.losses:
            best = min(self.losses[0], self.next_token_loss or math.inf)
            return best < limits.PRETRAINED * self.uniform_loss
        return bool(self.record.model and self.record.model.was_loaded)

    @property
    def planned_steps(self) -> int | None:
        planned, seen = self.record.plan and self.record.plan.steps, len(self.fast_forward.lrs)
        # A script may stop early at the fast-forward's constant loss, but it cannot run longer.
        if planned and seen <= planned + 1:
            return planned
        return seen if self.fast_forward.ended == "exit" else None

    @cached_property
    def is_plain_cross_entropy(self) -> bool:
        """Whether the value that is backpropagated holds nothing but the targets' cross-entropy."""
        readings = (
            [p.logits for p in self.backwards[0] if p.logits and p.logits.loss]
            if self.passes
            else []
        )
        if not readings or not self.record.steps or not self.record.steps[0].backwards:
            return False
        expected = sum(r.weight * r.count * (r.loss or 0) for r in readings)
        return math.isclose(
            self.record.steps[0].backwards[0].loss, expected, rel_tol=limits.SAME_LOSS
        )

    @property
    def ticks_per_step(self) -> float:
        """How often the scheduler is stepped for each optimizer step."""
        steps = self.need_steps(3)
        return ((steps[-1].ticks or 0) - (steps[-3].ticks or 0)) / 2

    def need_fast_forward(self) -> FastForward:
        if not self.fast_forward.lrs:
            raise Skipped(
                "the loop was not fast-forwarded, which needs one process and one forward call"
            )
        return self.fast_forward


def _by_backward(passes: list[Pass]) -> list[list[Pass]]:
    """Groups the forward passes by the backward pass that they share, in their order."""
    groups = itertools.groupby(passes, key=lambda forward: forward.backward)
    return [sorted(group, key=lambda forward: forward.number) for _, group in groups]


def _without_references(passes: list[Pass]) -> list[Pass]:
    """Drops the forward passes of a reference model that is run with a gradient.

    They repeat the policy's rows, with loss weights of the opposite sign.
    """
    kept = []
    for group in _by_backward(passes):
        earliest = {str(forward.tokens or id(forward)): forward for forward in group[::-1]}
        signs = {w > 0 for forward in earliest.values() for w in row_weights(forward) if w}
        kept += list(earliest.values())[::-1] if len(signs) == 2 else group
    return kept


def first_names(names: list[str]) -> str:
    more = f" (+{len(names) - NAMES_SHOWN})" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more


def task_of(run: Run) -> str:
    if not run.passes:
        return "unknown"
    weights = [[w for forward in group for w in row_weights(forward)] for group in run.backwards]
    has_negative = any(w < 0 for batch in weights for w in batch)
    has_both_signs = has_negative and any(w > 0 for batch in weights for w in batch)
    is_all_zero = not any(w for batch in weights for w in batch)
    # Pairs give as many positive rows as negative ones, but for a few whose answers were truncated.
    surpluses = [sum((w > 0) - (w < 0) for w in ws) / len(ws) for ws in weights if any(ws)]
    is_paired = has_both_signs and sum(abs(s) < 0.13 for s in surpluses) >= 0.75 * len(surpluses)

    scores = next((forward.classifier for forward in run.passes if forward.classifier), None)
    if scores and not run.has_logits:
        is_mirrored = all(abs(sum(batch)) <= 0.1 * sum(map(abs, batch)) for batch in weights)
        is_reward = scores.classes == 1 and is_paired and is_mirrored
        return "preference" if is_reward else "classification"
    if run.trains_on_samples or (run.record.samples and (has_negative or is_all_zero)):
        return "policy"
    if has_both_signs:
        return "preference" if is_paired else "policy"
    if is_all_zero and run.reference_calls:
        return "preference"
    if any(forward.source for forward in run.passes):
        return "seq2seq"
    if not run.readings:
        return "causal" if run.has_logits and run.looks_ahead is False else "unknown"
    is_aligned = max(run.agreement_by_shift.values()) >= limits.CLEAR_AGREEMENT
    if not is_aligned and run.mask_token is not None:
        return "masked"
    if run.agreement_by_shift[0] > limits.CLEAR_AGREEMENT and run.looks_ahead:
        return "masked"
    return "causal" if is_aligned or run.looks_ahead is False else "unknown"


def row_weights(forward: Pass) -> list[float]:
    """Returns each row's loss weight: positive if it is made likelier, negative if less so."""
    readings = filter(None, (forward.logits, forward.classifier))
    return next((reading.row_weights for reading in readings if reading.row_weights), [])
