"""What attention can see: leaks through masks, and damaged position tables."""

import itertools
from collections.abc import Iterator

from stoker.doctor.findings import Finding, Inapplicable, Severity, Skipped
from stoker.doctor.rules.live.run import KNOWN, LANGUAGE, NEXT_TOKEN, Run, applies_to
from stoker.i18n import Message

NOTABLE_ANGLE, ROUNDING_IN_FP32 = 0.1, 1e-5  # errors in radians; the second is per position
NO_EFFECT = 2e-6
_ALONG_TIME = Message(
    "Add or apply the positions along the time axis: check the tensor's layout at that line."
)


@applies_to(*LANGUAGE)
def causal_leak(run: Run) -> Iterator[Finding]:
    if not run.has_logits and run.losses:
        raise Inapplicable("the model predicts no tokens")
    results = run.need_experiments()
    if results["future"] is None:
        raise Skipped("the rows are too short to have a future")
    effect = run.leak("future")
    if run.task == "masked":
        if not effect and results["past"] and run.mask_token and not run.mask_token[1]:
            message = Message(
                "This model fills in masked tokens, yet no position sees a later one. It learns "
                "from half of each context."
            )
            fix = Message("Remove the causal mask (is_decoder=False).")
            yield Finding("causal-leak", "warning", message, fix, {"effect": 0.0})
    elif not effect and (score := results["hiding_score"]):
        message = Message(
            "Later tokens are hidden with the finite score {score:.3g}. That holds for now. Once "
            "real scores grow that large, as they do at a high learning rate, the model reads its "
            "answers.",
            score=score,
        )
        fix = Message("Mask with float('-inf') or torch.finfo(dtype).min.")
        yield Finding("causal-leak", "warning", message, fix, {"score": score})
    elif effect:
        message = Message(
            "Changing later tokens moves earlier outputs by {effect:.2g} of their size; it should "
            "be exactly 0. The model can read its answers, so the loss will fall and generation "
            "will fail.",
            effect=effect,
        )
        fix = Message(
            "Pass is_causal=True, or a mask that hides the upper triangle before the softmax. "
            "Also look for a norm, a convolution or a reshape that mixes the time axis."
        )
        yield Finding("causal-leak", "error", message, fix, {"effect": effect})


@applies_to(*KNOWN)
def document_leak(run: Run) -> Iterator[Finding]:
    results = run.need_experiments()
    compares_rows = results["other_row"] is not None and run.record["time_major"] is not None
    if results.get("other_document") is None and not compares_rows:
        raise Inapplicable("the batches have no documents or rows to keep apart")
    if compares_rows and (effect := run.leak("other_row")):
        message = Message(
            "Changing some rows of a batch moves the other rows' outputs by {effect:.2g} of their "
            "size; it should be exactly 0. A layer works across the batch and not along the text.",
            effect=effect,
        )
        fix = Message(
            "Pass batch_first=True to PyTorch's attention, Transformer and recurrent layers. "
            "Check each softmax's dim, and use transpose, not view, to swap axes."
        )
        yield Finding("document-leak", "error", message, fix, {"effect": effect, "between": "rows"})
    elif effect := run.leak("other_document"):
        message = Message(
            "The batch marks where its documents start, yet changing one document moves the next "
            "by {effect:.2g} of its size; it should be exactly 0.",
            effect=effect,
        )
        fix = Message(
            "Build a block-diagonal mask from those marks. In Transformers, pass position_ids "
            "with no attention_mask and use_cache=False."
        )
        yield Finding("document-leak", "warning", message, fix, {"effect": effect})


@applies_to(*KNOWN)
def padding_mask(run: Run) -> Iterator[Finding]:
    results = run.need_experiments()
    fix = Message("Pass the mask, and apply it along the keys: scores + mask[:, None, None, :].")
    reads_only_the_past = run.task in NEXT_TOKEN and run.has_logits and run.task != "seq2seq"
    if not reads_only_the_past:
        yield from _padding_is_read(run)
    elif effect := run.leak("left_padding"):
        message = Message(
            "Rows are padded on the left, and changing that padding moves real tokens' outputs by "
            "{effect:.2g} of their size; it should be exactly 0. Every prediction depends on how "
            "much padding its row happens to have.",
            effect=effect,
        )
        yield Finding("padding-mask", "error", message, fix, {"effect": effect, "side": "left"})
    elif not results["has_mask"] and results["left_padding"] is None:
        raise Inapplicable("the model is given no padding mask")
    elif results.get("mask_is_used") and (effect := run.leak("masked")):
        message = Message(
            "The padding mask hides no key: changing masked tokens moves later outputs by "
            "{effect:.2g} of their size. That is harmless while padding is on the right, and "
            "wrong as soon as it is on the left, as in batched generation.",
            effect=effect,
        )
        yield Finding("padding-mask", "note", message, fix, {"effect": effect, "side": "right"})


def _padding_is_read(run: Run) -> Iterator[Finding]:
    """An encoder looks both ways, so padding on either side must be hidden from it."""
    if run.need_experiments()["padding"] is None:
        raise Inapplicable("the rows have no padding")
    if not (effect := run.leak("padding")):
        return
    message = Message(
        "Changing the padding moves the output that the loss reads by {effect:.2g} of its size; "
        "it should be exactly 0. Every prediction depends on how much padding its row has.",
        effect=effect,
    )
    fix = Message(
        "Pass the padding mask to every attention over these tokens, the right way round (in "
        "Transformers 1 is real; in key_padding_mask True is padding). Pool over real tokens only."
    )
    yield Finding("padding-mask", "warning", message, fix, {"effect": effect, "side": "any"})


def position_table(run: Run) -> Iterator[Finding]:
    # Every layer may have its own copy of the table, and one finding says it all.
    yield from itertools.islice(_harmed_tables(run), 1)


def _harmed_tables(run: Run) -> Iterator[Finding]:
    length = max((len(row.tokens) for row in run.rows), default=0)
    length = max(length, run.fast_forward.get("longest", 0))
    fix = Message("Do not cast the whole model. Keep this table in fp32, or compute it in forward.")
    for cast in run.need("casts"):
        what = Message(
            "{name} was cast from {old_dtype} to {new_dtype}",
            name=cast["name"],
            old_dtype=cast["from"],
            new_dtype=cast["to"],
        )
        angle = cast.get("error", 0) * (length if cast["kind"] == "frequencies" else 1)
        if cast["kind"] == "complex":
            message = Message(
                "{cast}, which dropped its imaginary half. RoPE now scales by a cosine and "
                "rotates nothing, so attention cannot tell how far apart two tokens are.",
                cast=what,
            )
            yield Finding("position-table", "error", message, fix, cast)
        elif cast.get("merged"):
            message = Message(
                "{cast}, and {count:,} of its {total:,} positions now equal a neighbour. The "
                "model cannot tell those apart.",
                cast=what,
                count=cast["merged"],
                total=cast["of"],
            )
            severity: Severity = "error" if length > 256 else "warning"  # bf16 counts to 256.
            yield Finding("position-table", severity, message, fix, cast)
        elif angle > NOTABLE_ANGLE:
            message = Message(
                "{cast}. Its angles are now off by up to {angle:.2f} radians, so the model will "
                "not match an fp32 table when it is served.",
                cast=what,
                angle=angle,
            )
            yield Finding("position-table", "warning", message, fix, cast | {"radians": angle})
    results = run.record.get("experiments") or {}
    axis, order = results.get("longest_angle_axis"), results.get("order")
    if not 1e-3 < (largest := results.get("largest_angle", 1)) < 1e9:
        message = Message(
            "The largest position angle is {largest:.2g}, so the frequencies were never filled "
            "in, or every position is 0. Attention cannot tell how far apart two tokens are.",
            largest=largest,
        )
        fix = Message(
            "After to_empty or the meta device, build the rotary layer anew: its table is in no "
            "checkpoint. Otherwise check position_ids."
        )
        yield Finding("position-table", "error", message, fix, {"largest_angle": largest})
    elif axis is not None and axis < results["length"] - 1 and run.record["time_major"] is not None:
        message = Message(
            "The rows have {length:,} positions, and the table of angles has no axis longer than "
            "{axis:,}. It counts along heads or rows, so all tokens are turned alike.",
            length=results["length"],
            axis=axis,
        )
        yield Finding("position-table", "error", message, _ALONG_TIME, {"axis": axis})
    elif run.task in ("masked", "seq2seq") and order is not None and order < NO_EFFECT:
        if run.leak("source" if run.task == "seq2seq" else "past"):
            message = Message(
                "Reversing part of the text changes no other output, so the encoder does not know "
                "the order of its tokens."
            )
            yield Finding("position-table", "error", message, _ALONG_TIME, {"effect": order})
    elif error := results.get("angle_error"):
        yield from _angles_in_16_bits(error * max(length / results["length"], 1), length)
    elif not run.record["has_tables"] and axis is None and run.task not in ("masked", "seq2seq"):
        raise Inapplicable("the model has no table of angles")


def _angles_in_16_bits(error: float, length: int) -> Iterator[Finding]:
    if error < ROUNDING_IN_FP32 * length:
        return
    message = Message(
        "The position angles are worked out in 16 bits. Against the same call in fp32 they are "
        "off by up to {error:.2f} radians at position {length:,}, and more with every position.",
        error=error,
        length=length,
    )
    fix = Message(
        "Multiply positions by frequencies in fp32, with autocast off. Cast only cos and sin."
    )
    severity: Severity = "warning" if error > NOTABLE_ANGLE else "note"
    yield Finding("position-table", severity, message, fix, {"radians": error, "length": length})
