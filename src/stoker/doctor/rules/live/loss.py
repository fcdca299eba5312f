"""Whether the loss is the intended one, and which token each position is trained to predict."""

from collections.abc import Iterator
from statistics import median

from stoker.doctor.findings import Finding, Inapplicable, Severity, Skipped
from stoker.doctor.rules.live import limits
from stoker.doctor.rules.live.gradients import has_no_target
from stoker.doctor.rules.live.run import KNOWN, LANGUAGE, Run, applies_to, severity_of
from stoker.i18n import Message

_MISUSES = {
    "probabilities": Message(
        "is given probabilities, so softmax or sigmoid is applied twice or the logarithm is "
        "missing. The gradient is far too weak where the model is wrong"
    ),
    "logits": Message(
        "is given raw scores where it needs log-probabilities. The loss can fall without limit"
    ),
    "shapes": Message(
        "is given a column and a row, so it compares every prediction with every target. The "
        "model learns only their mean"
    ),
}
_USES = Message(
    "cross_entropy and BCEWithLogits take raw logits; nll_loss and kl_div take log_softmax; a "
    "regression's input and target need the same shape."
)


def wrong_loss(run: Run) -> Iterator[Finding]:
    calls = [call for call in run.record.loss_calls if call.function != "log_softmax"]
    for call in calls:
        if call.misuse:
            misuse = _MISUSES[call.misuse]
            message = Message("{function} {misuse}.", function=call.function, misuse=misuse)
            evidence = {"function": call.function, "given": call.misuse}
            yield Finding("wrong-loss", "error", message, _USES, evidence, call.place)
            return
        if call.label_smoothing > limits.LABEL_SMOOTHING:
            message = Message(
                "Label smoothing spreads {share:.0%} of each target over all the classes, so the "
                "model is taught to be unsure.",
                share=call.label_smoothing,
            )
            fix = Message("Use a label smoothing of 0.1 or less.")
            yield Finding(
                "wrong-loss", "warning", message, fix, {"share": call.label_smoothing}, call.place
            )
            return
    if not (calls and run.task == "classification"):
        yield from _wrong_gradient(run)


def loss_precision(run: Run) -> Iterator[Finding]:
    if not run.record.loss_calls:
        raise Skipped("none of PyTorch's loss functions was called")
    for call in run.record.loss_calls:
        if call.rounding:
            message = Message(
                "{function} computes in {dtype}. Against the same logits in fp32, a "
                "log-probability is off by up to {error:.2g}, and the loss and its gradient are "
                "rounded with it.",
                function=call.function,
                dtype=call.dtype,
                error=call.rounding,
            )
            fix = Message("Cast the logits first: logits.float().")
            evidence = {"dtype": call.dtype, "error": call.rounding}
            yield Finding("loss-precision", "warning", message, fix, evidence, call.place)
            return


@applies_to(*LANGUAGE)
def _wrong_gradient(run: Run) -> Iterator[Finding]:
    seen = run.need_readings()
    weights = [row.weight for row in run.rows if row.weight]
    # A reward or a teacher adds terms of its own to the gradient.
    is_plain = run.task != "policy" and not (run.reference_calls and run.task != "preference")
    measured = {
        key: median(getattr(reading, key) for reading in seen)
        for key in ("damping", "imbalance", "misfit")
    }
    if measured["damping"] > limits.DAMPED:
        message = Message(
            "Softmax is applied twice: each target's gradient is multiplied by its own "
            "probability (slope {damping:.2f}, where cross-entropy gives 0). The tokens that the "
            "model gets wrong teach it nothing, and the loss cannot fall much below {floor:.1f}.",
            damping=measured["damping"],
            floor=run.uniform_loss - 1,
        )
        fix = Message("Give cross_entropy the raw logits; it has its own softmax.")
        yield Finding("wrong-loss", "error", message, fix, measured)
    elif weights and max(weights) < 0 and run.task != "policy":
        message = Message(
            "The loss makes every target less likely: its sign is the wrong way round."
        )
        fix = Message(
            "Minimise the negative log-probability. Ignore this if you unlearn on purpose."
        )
        yield Finding("wrong-loss", "error", message, fix, measured)
    elif measured["imbalance"] > limits.IMBALANCED or (
        is_plain and measured["misfit"] > limits.MISFIT
    ):
        message = Message(
            "The logits' gradient is not softmax minus one-hot, so the loss is not a "
            "cross-entropy over the vocabulary. A row sums to {imbalance:.2f} of its target's "
            "entry and misses that form by {misfit:.2f}; both should be near 0.",
            imbalance=measured["imbalance"],
            misfit=measured["misfit"],
        )
        fix = Message(
            "Use F.cross_entropy(logits.flatten(0, 1), targets.flatten()). nll_loss needs "
            "log_softmax first. Ignore this if you distil on purpose."
        )
        severity: Severity = "error" if measured["imbalance"] > limits.IMBALANCED else "warning"
        yield Finding("wrong-loss", severity, message, fix, measured)


@applies_to(*LANGUAGE)
def label_shift(run: Run) -> Iterator[Finding]:
    if run.task == "masked":
        yield from _masked_and_shifted(run)
        return
    if (shift := run.shift) == 1:
        return
    if run.filler_target is not None:
        run.need_next_tokens()  # Raises Skipped: `loss-mask` names the cause.
    if shift is None:
        yield from _unrelated_targets(run)
        return
    if shift > 1 and run.passes[0].heads > 1:
        raise Skipped("the model predicts several tokens ahead, and only its last head was read")
    fraction = run.agreement_by_shift[shift]
    if shift <= 0:
        effect = Message("The model learns to copy what it has seen, and the loss falls to zero")
        fix = Message("Compare logits[:, :-1] with tokens[:, 1:].")
        if run.task == "seq2seq":
            fix = Message(
                "Give the decoder the labels shifted right, after a start token. Transformers "
                "models do so themselves when given only `labels`."
            )
    else:
        effect = Message("The loss falls, but generation skips tokens")
        fix = Message(
            "Shift once. Transformers models shift `labels` themselves: give them labels=input_ids."
        )
    message = Message(
        "{fraction:.0%} of the targets are the token {shift} ahead of their position; it should "
        "be 1. {effect}.",
        fraction=fraction,
        shift=shift,
        effect=effect,
    )
    yield Finding("label-shift", "error", message, fix, {"shift": shift, "share": fraction})


def _masked_and_shifted(run: Run) -> Iterator[Finding]:
    run.need_readings()
    if run.mask_token and run.mask_token[1]:
        message = Message(
            "The inputs are masked for a masked model, and the labels are then shifted as for a "
            "next-token model. Only the few positions before a mask are trained, on damaged text."
        )
        fix = Message(
            "For a next-token model, pass mlm=False to the collator. For a masked one, do not "
            "shift."
        )
        yield Finding("label-shift", "error", message, fix, {"shift": 1, "id": run.mask_token[0]})


def _unrelated_targets(run: Run) -> Iterator[Finding]:
    has_teacher = run.reference_calls and run.task in ("causal", "seq2seq")
    if has_teacher or median(reading.misfit for reading in run.need_readings()) > limits.MISFIT:
        run.need_next_tokens()  # Raises Skipped: a teacher's distribution has no single target.
    share = run.agreement_by_shift[1]
    message = Message(
        "Only {share:.0%} of the targets are the token that follows their position. A model that "
        "reads from left to right cannot learn to write from them.",
        share=share,
    )
    fix = Message(
        "Join prompt and answer into one row, and take the labels from that same row. Slice, pad "
        "and flatten logits and labels alike."
    )
    yield Finding("label-shift", "error", message, fix, {"shift": None, "share": share})


@applies_to(*KNOWN)
def padding_in_loss(run: Run) -> Iterator[Finding]:
    if run.pad is None:
        raise Inapplicable("no padding was seen")
    if run.filler_target is not None:
        run.need_next_tokens()
    total = sum(len(row.trained) for row in run.rows)
    if not run.has_logits and 0 < total <= len(run.rows):
        yield from _pooled_at_padding(run)
        return
    losses = run.need_readings()
    # Token classification has a label per token. A softmax over positions, as in span QA, has not.
    has_classes = not run.has_logits
    if has_classes and (total < 2 * len(run.rows) or losses[0].imbalance > 0.1):
        raise Inapplicable("there is no label for each token")
    # The first pad may be the end token, so only a pad that follows a pad counts.
    padded = sum(
        (target >= 0 if has_classes else target == run.pad) and not row.start <= place < row.end
        for row in run.rows
        for place, target in enumerate(row.targets)
    )
    if run.mask_token and run.task == "masked":  # A masked pad no longer looks like one.
        padded = sum(row.targets.count(run.pad) for row in run.rows)
    after_the_end = sum(row.end in row.trained[-1:] for row in run.rows)  # left to `loss-mask`
    if (
        padded - after_the_end <= len(run.rows) // 2
        or (fraction := padded / total) < limits.PADDING_IN_LOSS[0]
    ):
        return
    message = Message(
        "{fraction:.0%} of the targets are padding (id {pad}); it should be none. They are easy, "
        "so the loss looks better than it is, and the model learns to write padding.",
        fraction=fraction,
        pad=run.pad,
    )
    fix = Message("Set the labels to -100 wherever the attention mask is 0.")
    severity = severity_of(fraction, limits.PADDING_IN_LOSS)
    yield Finding("padding-in-loss", severity, message, fix, {"share": fraction, "id": run.pad})


def _pooled_at_padding(run: Run) -> Iterator[Finding]:
    # The first pad may be the end token.
    count = sum(not row.start - 1 <= place <= row.end for row in run.rows for place in row.trained)
    if count > max(len(run.rows) / 10, 3):
        message = Message(
            "In {count} of {total} rows the score is read at a padding token, so it depends on "
            "how long the other rows are.",
            count=count,
            total=len(run.rows),
        )
        fix = Message(
            "Read each row at its own last real token, and give the config the pad token's id."
        )
        evidence = {"share": count / len(run.rows), "id": run.pad}
        yield Finding("padding-in-loss", "warning", message, fix, evidence)


def no_targets(run: Run) -> Iterator[Finding]:
    if run.task == "policy":
        raise Inapplicable("a policy rightly leaves out samples with no advantage")
    empty_batches = sum(has_no_target(run, entry) for entry in run.passes)
    if not empty_batches:
        run.need_readings()
    rows = [row for row in run.rows if row.targets and row.real]
    fraction = sum(max(row.targets) < 0 for row in rows) / len(rows) if rows else 0.0
    fraction = max(fraction, empty_batches / len(run.passes))
    # A short row may by chance have nothing masked.
    if not empty_batches and fraction < limits.EMPTY_ROWS[run.task == "masked"]:
        yield from _later_empty_batches(run)
        return
    message = Message(
        "{fraction:.0%} of the rows, and {count} of {total} whole batches, have no target. They "
        "cost time and teach nothing, and an empty batch has a loss of NaN or 0.",
        fraction=fraction,
        count=empty_batches,
        total=len(run.passes),
    )
    fix = Message(
        "Usually truncation has cut the answer off, or the mask of the prompt covers everything. "
        "Truncate the prompt and not the answer, and drop rows that are left with no target."
    )
    severity = "error" if empty_batches else severity_of(fraction, limits.EMPTY_ROWS)
    yield Finding(
        "no-targets", severity, message, fix, {"share": fraction, "batches": empty_batches}
    )


def _later_empty_batches(run: Run) -> Iterator[Finding]:
    if count := run.fast_forward.empty_batches:
        total, step = run.fast_forward.batches, run.fast_forward.first_empty
        message = Message(
            "{count:,} of the next {total:,} batches have no target, the first at step {step:,}. "
            "A mean over no targets is NaN.",
            count=count,
            total=total,
            step=step,
        )
        fix = Message(
            "Drop the rows that are left with no target once they are truncated and masked."
        )
        yield Finding("no-targets", "warning", message, fix, {"batches": count, "step": step})
