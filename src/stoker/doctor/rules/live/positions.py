"""Whether positions reach the attention, and unharmed."""

from collections.abc import Iterator

from stoker.doctor.findings import Finding, Severity
from stoker.doctor.observe.places import Place
from stoker.doctor.observe.record import Structure
from stoker.doctor.rules.live import limits
from stoker.doctor.rules.live.run import Run, first
from stoker.i18n import Message

_ALONG_TIME = Message(
    "Add or apply the positions along the time axis: check the tensor's layout at that line."
)


def position_table(run: Run) -> Iterator[Finding]:
    # Every layer may have its own copy of the table, and one finding says it all.
    yield from first([_harmed_casts(run), _harmed_in_forward(run)])


def _longest_row(run: Run) -> int:
    return max([run.fast_forward.longest, *(len(row.tokens) for row in run.rows)])


def _harmed_casts(run: Run) -> Iterator[Finding]:
    length = _longest_row(run)
    fix = Message("Do not cast the whole model. Keep this table in fp32, or compute it in forward.")
    for cast in run.need_model().casts:
        what = Message(
            "{name} was cast from {old_dtype} to {new_dtype}",
            name=cast.name,
            old_dtype=cast.old_dtype,
            new_dtype=cast.new_dtype,
        )
        evidence = {
            "name": cast.name,
            "kind": cast.kind,
            "from": cast.old_dtype,
            "to": cast.new_dtype,
        }
        angle = cast.error * (length if cast.kind == "frequencies" else 1)
        if cast.kind == "complex":
            message = Message(
                "{cast}, which dropped its imaginary half. RoPE now scales by a cosine and "
                "rotates nothing, so attention cannot tell how far apart two tokens are.",
                cast=what,
            )
            yield Finding("position-table", "error", message, fix, evidence, cast.place)
        elif cast.merged:
            message = Message(
                "{cast}, and {count:,} of its {total:,} positions now equal a neighbour. The "
                "model cannot tell those apart.",
                cast=what,
                count=cast.merged,
                total=cast.positions,
            )
            severity: Severity = "error" if length > 256 else "warning"  # bf16 counts to 256.
            yield Finding("position-table", severity, message, fix, evidence, cast.place)
        elif angle > limits.NOTABLE_ANGLE:
            message = Message(
                "{cast}. Its angles are now off by up to {angle:.2f} radians, so the model will "
                "not match an fp32 table when it is served.",
                cast=what,
                angle=angle,
            )
            yield Finding(
                "position-table", "warning", message, fix, evidence | {"radians": angle}, cast.place
            )


def _harmed_in_forward(run: Run) -> Iterator[Finding]:
    if (results := run.record.replays) is None:
        return
    length = _longest_row(run)
    axis, order, place = results.longest_angle_axis, results.order, results.places.get("angles")
    if (largest := results.largest_angle) is not None and not 1e-3 < largest < 1e9:
        message = Message(
            "The largest position angle is {largest:.2g}, so the frequencies were never filled "
            "in, or every position is 0. Attention cannot tell how far apart two tokens are.",
            largest=largest,
        )
        fix = Message(
            "After to_empty or the meta device, build the rotary layer anew: its table is in no "
            "checkpoint. Otherwise check position_ids."
        )
        yield Finding("position-table", "error", message, fix, {"largest_angle": largest}, place)
    elif axis is not None and axis < results.length - 1 and run.record.time_major is not None:
        message = Message(
            "The rows have {length:,} positions, and the table of angles has no axis longer than "
            "{axis:,}. It counts along heads or rows, so all tokens are turned alike.",
            length=results.length,
            axis=axis,
        )
        yield Finding("position-table", "error", message, _ALONG_TIME, {"axis": axis}, place)
    elif run.task in ("masked", "seq2seq") and order is not None and order < limits.NO_EFFECT:
        if run.leak(results.source if run.task == "seq2seq" else results.past):
            message = Message(
                "Reversing part of the text changes no other output, so the encoder does not know "
                "the order of its tokens."
            )
            yield Finding("position-table", "error", message, _ALONG_TIME, {"effect": order})
    else:
        if error := results.angle_error:
            yield from _angles_in_16_bits(error * max(length / results.length, 1), length, place)
        if run.record.structure is not None:
            has_table = run.need_model().has_tables or axis is not None
            has_table |= len(run.record.structure.summed) > 1
            yield from _positions_in_the_scores(run, run.record.structure, has_table)


def _positions_in_the_scores(run: Run, model: Structure, has_table: bool) -> Iterator[Finding]:
    """With all tokens alike, attention scores can differ only by the tokens' positions."""
    if (share := model.absolute_share or 0) > limits.ABSOLUTE_SCORES:
        message = Message(
            "With all tokens alike, {share:.0%} of the attention scores change when the query and "
            "the key both move by one position. A rotary encoding leaves them as they are, so this "
            "one does not tell the distance between two tokens.",
            share=share,
        )
        fix = Message(
            "Turn queries and keys by the same angles, each pair of features as (a cos - b sin, "
            "a sin + b cos), and lay out the angles as the pairs are laid out."
        )
        yield Finding(
            "position-table", "error", message, fix, {"share": share}, model.places["rotation"]
        )
    elif model.position_effect is not None and model.position_effect < limits.NO_POSITIONS:
        message = Message(
            "With all tokens alike, every attention score is the same, so no position reaches the "
            "attention. The model can hardly tell the order of its tokens."
        )
        fix = Message("Add position embeddings to the tokens, or turn queries and keys by RoPE.")
        # A causal mask does let a model count, and some do without positions on purpose.
        severity: Severity = "warning" if has_table or run.looks_ahead is not False else "note"
        yield Finding(
            "position-table", severity, message, fix, {"effect": 0.0}, model.places["attention"]
        )
    elif not run.is_pretrained and 1e-3 < (share := model.position_share or 0) < limits.DROWNED:
        message = Message(
            "The positions make up {share:.1%} of what enters {block}, so the tokens drown them.",
            share=share,
            block=model.block,
        )
        fix = Message("Give all the tables that are summed one scale.")
        yield Finding(
            "position-table", "note", message, fix, {"share": share}, model.places.get("embedding")
        )


def _angles_in_16_bits(error: float, length: int, place: Place | None) -> Iterator[Finding]:
    if error < limits.ANGLE_ROUNDING * length:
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
    severity: Severity = "warning" if error > limits.NOTABLE_ANGLE else "note"
    yield Finding(
        "position-table", severity, message, fix, {"radians": error, "length": length}, place
    )
