"""The model can carry a signal, from its tokens through each block."""

import math
from collections.abc import Iterator

from stoker.doctor.findings import Finding, Inapplicable, Skipped
from stoker.doctor.observe.record import Structure
from stoker.doctor.rules.live import limits
from stoker.doctor.rules.live.run import Run
from stoker.i18n import Message


def _need_a_new_model(run: Run) -> Structure:
    if run.is_pretrained:
        raise Inapplicable("the model is trained already")
    if run.record.structure is None:
        raise Skipped("the model is sharded, or could not be replayed")
    return run.record.structure


def residual_path(run: Run) -> Iterator[Finding]:
    dropout = max(run.record.dropouts, key=lambda d: d.probability * d.is_on, default=None)
    if dropout and dropout.is_on and dropout.probability > limits.DROPOUT:
        message = Message(
            "Dropout removes {share:.0%} of the values in {name}, so little of the signal passes.",
            share=dropout.probability,
            name=dropout.module,
        )
        fix = Message("Give dropout the share to remove, not the share to keep: 0 to 0.2 is usual.")
        evidence = {"dropout": dropout.probability}
        yield Finding("residual-path", "warning", message, fix, evidence, dropout.place)
    model = _need_a_new_model(run)
    if run.task == "seq2seq":
        raise Skipped("an encoder's attention cannot be told from its decoder's")
    if model.through_residual is None:
        raise Inapplicable("no block with attention was seen")
    if model.through_residual < limits.NO_EFFECT:
        message = Message(
            "With the matrices of {block} set to zero, the output no longer depends on the tokens. "
            "No residual path leads past that block, so the signal and its gradient fade with "
            "every layer.",
            block=model.block,
        )
        fix = Message("Add each branch to its input: x = x + branch(norm(x)).")
        evidence = {"block": model.block}  # type: ignore[dict-item]
        yield Finding("residual-path", "warning", message, fix, evidence, model.places["residual"])
    elif model.token_share is not None and model.token_share < limits.DROWNED:
        message = Message(
            "The tokens make up {share:.1%} of what enters {block}. What is added to them, such as "
            "the positions, drowns them.",
            share=model.token_share,
            block=model.block,
        )
        fix = Message(
            "Give all the tables that are summed one scale. Beside a fixed sinusoid, multiply a "
            "small embedding by sqrt(width)."
        )
        evidence, place = {"token_share": model.token_share}, model.places["embedding"]
        tables = [param for param in run.parameters if param.name in model.summed]
        if len(tables) > 1:  # The one that is furthest from a usual start is the likelier slip.
            place = max(tables, key=lambda p: abs(math.log(max(p.rms, 1e-9) / 0.05))).initialised
        yield Finding("residual-path", "warning", message, fix, evidence, place)


def attention(run: Run) -> Iterator[Finding]:
    model = _need_a_new_model(run)
    if model.score_std is None or model.head_width is None:
        raise Inapplicable("no self-attention was seen")
    replays, place, factor = run.need_replays(), model.places["attention"], model.score_factor
    if replays.past is not None and replays.past < limits.NO_EFFECT and run.has_logits:
        message = Message(
            "The model has attention, yet changing other tokens leaves a position's output as it "
            "was. It can learn only which token follows which."
        )
        fix = Message(
            "Check that the mask leaves earlier positions visible, and that the attention's result "
            "is what gets added to the block's input."
        )
        yield Finding("attention", "error", message, fix, {"effect": replays.past}, place)
    elif factor and (
        factor > limits.SCORE_FACTOR[1]
        or (factor > limits.SCORE_FACTOR[0] and model.score_std > limits.SHARP_SCORES)
    ):
        message = Message(
            "The attention scores are {factor:.3g} times the product of queries and keys, where "
            "1 / sqrt({width}) = {usual:.3g} is usual. The softmax soon picks one key, and passes "
            "little gradient.",
            factor=factor,
            width=model.head_width,
            usual=model.head_width**-0.5,
        )
        fix = Message("Divide the scores by the root of a head's width.")
        yield Finding("attention", "warning", message, fix, {"factor": factor}, place)
    elif model.score_std > limits.SATURATED_SCORES and not _has_moved_far(run):
        message = Message(
            "In this new model a query's attention scores spread by {spread:.0f}, where 1 or less "
            "is usual. The softmax picks one key at random, and passes little gradient.",
            spread=model.score_std,
        )
        fix = Message(
            "Put a norm before the attention. Do not multiply an N(0, 1) embedding by sqrt(width), "
            "and initialise the projections small."
        )
        yield Finding("attention", "warning", message, fix, {"spread": model.score_std}, place)


def _has_moved_far(run: Run) -> bool:
    """The scores are measured after some steps, which a huge learning rate would explain."""
    return sum(step.update_ratio for step in run.steps) > 2


def inert_layer(run: Run) -> Iterator[Finding]:
    model = _need_a_new_model(run)
    if model.linear_pair:
        message = Message(
            "{second} is applied straight to the output of {first}. With no activation between "
            "them, the two are no more than one small linear layer.",
            first=model.linear_pair[0],
            second=model.linear_pair[1],
        )
        fix = Message("Put an activation such as GELU between them, and use its result.")
        evidence = {"layers": model.linear_pair}
        yield Finding("inert-layer", "warning", message, fix, evidence, model.places["linear_pair"])
    if model.weak_norm and model.weak_norm[1] > limits.WEAK_NORM:
        name, effect = model.weak_norm
        message = Message(
            "{name} does not normalise: with its input four times as large, its output changes by "
            "{effect:.0%}.",
            name=name,
            effect=effect,
        )
        fix = Message(
            "Divide by sqrt(mean(x ** 2) + eps) over the last axis, with a tiny eps, or use "
            "nn.RMSNorm or nn.LayerNorm."
        )
        evidence = {"layers": [name]}
        yield Finding("inert-layer", "warning", message, fix, evidence, model.places["weak_norm"])
