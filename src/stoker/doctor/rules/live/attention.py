"""What attention can see: leaks through its masks."""

from collections.abc import Iterator

from stoker.doctor.findings import Finding, Inapplicable, Skipped
from stoker.doctor.rules.live.run import KNOWN, LANGUAGE, NEXT_TOKEN, Run, applies_to
from stoker.i18n import Message


@applies_to(*LANGUAGE)
def causal_leak(run: Run) -> Iterator[Finding]:
    if not run.has_logits and run.readings:
        raise Inapplicable("the model predicts no tokens")
    results = run.need_replays()
    if results.future is None:
        raise Skipped("the rows are too short to have a future")
    effect = run.leak(results.future)
    if run.task == "masked":
        if not effect and results.past and run.mask_token and not run.mask_token[1]:
            message = Message(
                "This model fills in masked tokens, yet no position sees a later one. It learns "
                "from half of each context."
            )
            fix = Message("Remove the causal mask (is_decoder=False).")
            yield Finding(
                "causal-leak",
                "warning",
                message,
                fix,
                {"effect": 0.0},
                results.places.get("attention"),
            )
    elif not effect and (score := results.hiding_score):
        message = Message(
            "Later tokens are hidden with the finite score {score:.3g}. That holds for now. Once "
            "real scores grow that large, as they do at a high learning rate, the model reads its "
            "answers.",
            score=score,
        )
        fix = Message("Mask with float('-inf') or torch.finfo(dtype).min.")
        yield Finding(
            "causal-leak",
            "warning",
            message,
            fix,
            {"score": score},
            results.places.get("attention"),
        )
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
        yield Finding(
            "causal-leak", "error", message, fix, {"effect": effect}, results.places.get("future")
        )


@applies_to(*KNOWN)
def document_leak(run: Run) -> Iterator[Finding]:
    results = run.need_replays()
    compares_rows = results.other_row is not None and run.record.time_major is not None
    if results.other_document is None and not compares_rows:
        raise Inapplicable("the batches have no documents or rows to keep apart")
    if compares_rows and (effect := run.leak(results.other_row)):
        message = Message(
            "Changing some rows of a batch moves the other rows' outputs by {effect:.2g} of their "
            "size; it should be exactly 0. A layer works across the batch and not along the text.",
            effect=effect,
        )
        fix = Message(
            "Pass batch_first=True to PyTorch's attention, Transformer and recurrent layers. "
            "Check each softmax's dim, and use transpose, not view, to swap axes."
        )
        evidence, place = {"effect": effect, "between": "rows"}, results.places.get("other_row")
        yield Finding("document-leak", "error", message, fix, evidence, place)
    elif effect := run.leak(results.other_document):
        message = Message(
            "The batch marks where its documents start, yet changing one document moves the next "
            "by {effect:.2g} of its size; it should be exactly 0.",
            effect=effect,
        )
        fix = Message(
            "Build a block-diagonal mask from those marks. In Transformers, pass position_ids "
            "with no attention_mask and use_cache=False."
        )
        yield Finding(
            "document-leak",
            "warning",
            message,
            fix,
            {"effect": effect},
            results.places.get("attention"),
        )


@applies_to(*KNOWN)
def padding_mask(run: Run) -> Iterator[Finding]:
    results = run.need_replays()
    fix = Message("Pass the mask, and apply it along the keys: scores + mask[:, None, None, :].")
    reads_only_the_past = run.task in NEXT_TOKEN and run.has_logits and run.task != "seq2seq"
    if not reads_only_the_past:
        yield from _padding_is_read(run)
    elif effect := run.leak(results.left_padding):
        message = Message(
            "Rows are padded on the left, and changing that padding moves real tokens' outputs by "
            "{effect:.2g} of their size; it should be exactly 0. Every prediction depends on how "
            "much padding its row happens to have.",
            effect=effect,
        )
        yield Finding("padding-mask", "error", message, fix, {"effect": effect, "side": "left"})
    elif not results.has_mask and results.left_padding is None:
        raise Inapplicable("no padding mask was seen among the model's arguments")
    elif results.mask_is_used and (effect := run.leak(results.masked)):
        message = Message(
            "The padding mask hides no key: changing masked tokens moves later outputs by "
            "{effect:.2g} of their size. That is harmless while padding is on the right, and "
            "wrong as soon as it is on the left, as in batched generation.",
            effect=effect,
        )
        evidence, place = {"effect": effect, "side": "right"}, results.places.get("attention")
        yield Finding("padding-mask", "note", message, fix, evidence, place)


def _padding_is_read(run: Run) -> Iterator[Finding]:
    """An encoder looks both ways, so padding on either side must be hidden from it."""
    results = run.need_replays()
    if results.padding is None:
        raise Inapplicable("no padding was seen")
    if not (effect := run.leak(results.padding)):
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
    evidence, place = {"effect": effect, "side": "any"}, results.places.get("padding")
    yield Finding("padding-mask", "warning", message, fix, evidence, place)
