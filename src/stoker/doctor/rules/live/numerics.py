"""Scales and precision."""

import math
from collections.abc import Iterator
from typing import Any

from stoker.doctor.findings import Finding, Skipped, sentences
from stoker.doctor.observe.record import FailedLoad, Model, NonFinite
from stoker.doctor.rules.live import limits
from stoker.doctor.rules.live.run import Run, first_names, severity_of
from stoker.i18n import Message


def initial_loss(run: Run) -> Iterator[Finding]:
    for load in run.record.failed_loads:
        # A pretrained model shows that a later load worked, unless this one was of an adapter.
        if not load.step and (not run.is_pretrained or any(p.is_adapter for p in run.parameters)):
            yield failed_load("initial-loss", load)
    size = run.record.adapter_size or 0
    if size > limits.INITIAL_ADAPTER_EFFECT and not run.is_pretrained:
        message = Message(
            "Before any update the adapters already change their layers' outputs by {size:.0%}, "
            "and the model predicts no better than chance.",
            size=size,
        )
        fix = Message("Start one of each adapter's two factors at zero.")
        place = next((param.initialised for param in run.parameters if param.is_adapter), None)
        yield Finding("initial-loss", "error", message, fix, {"adapter_size": size}, place)
        return
    run.need_readings()
    if run.is_pretrained:  # If its loss is high all the same, the targets are at fault.
        return
    loss, uniform, model = run.losses[0], run.uniform_loss, run.need_model()
    is_first = run.reading_of(run.passes[0]) is run.readings[0] and run.has_logits
    is_high = is_first and loss - uniform > limits.FIRST_LOSS_EXCESS[0]
    if model.was_loaded and is_first:
        message = Message(
            "Weights were loaded, yet the first loss is {loss:.1f}, and uniform guessing gives "
            "{uniform:.1f}. The model does not understand its input.",
            loss=loss,
            uniform=uniform,
        )
        fix = Message(
            "Unless it is meant to be new, check that all its weights were loaded (from_config "
            "loads none), that the tokenizer is its own, and that added tokens start small."
        )
        severity = severity_of(loss - uniform, limits.FIRST_LOSS_EXCESS) if is_high else "note"
        yield Finding("initial-loss", severity, message, fix, {"loss": loss}, run.places.load)
    elif is_high:
        yield _confident_nonsense(run, model)
    elif not model.was_loaded:
        yield from _odd_layers(run)


def _confident_nonsense(run: Run, model: Model) -> Finding:
    first, scale, tied = run.readings[0], run.record.head_rms or 0, model.tied is not False
    name = model.embedding if tied else model.head
    evidence: dict[str, Any] = {"loss": first.loss, "uniform_loss": run.uniform_loss}
    evidence |= {"tensor": name, "scale": scale, "tied": tied}
    shown, place = name or Message("the output layer"), None
    if scale * math.sqrt(model.width) > first.logit_std / 3 and scale > limits.LARGE_TABLE:
        cause = Message("{name} has a scale of {rms:.2g}", name=shown, rms=scale)
        structure = run.record.structure if tied else None
        # Shrinking one of several tables that are summed would let the others drown it.
        summed = [
            p.name
            for p in run.parameters
            if structure and p.name in structure.summed and p.rms > limits.LARGE_TABLE
        ]
        evidence["tensors"] = names = summed if name in summed else [name]
        if tied:
            cause = Message("{cause}, and the head is tied to this embedding", cause=cause)
        fix = Message(
            "Initialise {names} small, with nn.init.normal_(weight, std=0.02).",
            names=", ".join(map(str, names)) if name else shown,
        )
        if structure and structure.has_fixed_addend:
            evidence["embedding_scale"] = math.sqrt(model.width)
            fix = sentences(
                fix,
                Message(
                    "Multiply the embedding's output by sqrt(width), or the fixed table that is "
                    "added to it will drown it."
                ),
            )
        place = next((p.initialised for p in run.parameters if p.name == name), None)
    else:
        cause = Message(
            "{name} has an ordinary scale, {rms:.2g}, so what enters it is too large",
            name=shown,
            rms=scale,
        )
        fix = Message(
            "Put a norm before the head, and look for a factor on the embedding or the logits."
        )
        place = next((p.used for p in run.parameters if p.name == name), None)
    message = Message(
        "The first loss is {loss:.1f}, where a new model should start near ln({vocab:,}) = "
        "{uniform:.2f}. {cause}: the logits spread by {logit_std:.1f}, and the run must first "
        "unlearn confident nonsense.",
        loss=first.loss,
        vocab=first.classes,
        uniform=run.uniform_loss,
        cause=cause,
        logit_std=first.logit_std,
    )
    severity = severity_of(run.losses[0] - run.uniform_loss, limits.FIRST_LOSS_EXCESS)
    return Finding("initial-loss", severity, message, fix, evidence, place)


def _odd_layers(run: Run) -> Iterator[Finding]:
    """Norms can hide a bad initialisation from the first loss."""
    layers = [p for p in run.parameters if p.fan_in and p.trainable and not p.is_adapter]
    large = [p for p in layers if p.rms * math.sqrt(p.fan_in or 0) > limits.LAYER_GAIN]
    uniform = [p for p in layers if p.rms > 2 * p.std and p.size > 64]
    # One matrix at zero is a common start. If its gradient is zero too, it stays there.
    dead = [p for p in layers if not p.rms and p.gradients and not p.largest_gradient]
    if odd := large or uniform or (dead if len(dead) > len(layers) / 2 else []):
        if large:
            gain = odd[0].rms * math.sqrt(odd[0].fan_in or 0)
            problem = Message(
                "magnify their input {gain:.1f} times, where 1 is the most that is usual", gain=gain
            )
        else:
            problem = Message(
                "have nearly the same value everywhere, so all their units learn alike"
            )
        names = [param.name for param in odd]
        message = Message(
            "At the start, {names} {problem}.", names=first_names(names), problem=problem
        )
        fix = Message(
            "Initialise {names} small, with nn.init.normal_(weight, std=0.02).",
            names=first_names(names),
        )
        yield Finding(
            "initial-loss", "warning", message, fix, {"tensors": names}, odd[0].initialised
        )


def failed_load(code: str, load: FailedLoad) -> Finding:
    message = Message(
        "load_state_dict used only {count} of {total} tensors, so the model keeps the weights that "
        "it had. The file has {unexpected}, and the model wants {missing}.",
        count=load.total - load.unused,
        total=load.total,
        unexpected=load.unexpected,
        missing=load.missing,
    )
    fix = Message("Rename the keys to match, and load with strict=True.")
    return Finding(
        code, "error", message, fix, {"unused": load.unused, "of": load.total}, load.place
    )


def lost_updates(run: Run) -> Iterator[Finding]:
    run.need_steps(2)
    replays = run.record.replays
    if replays and replays.stale_cache > max(10 * replays.noise, limits.NO_EFFECT):
        message = Message(
            "The forward pass computes with old copies of the weights: once autocast's cache is "
            "cleared, the output moves by {effect:.2g} of its size. The updates never reach the "
            "model.",
            effect=replays.stale_cache,
        )
        fix = Message(
            "Put autocast around each forward pass and its loss, and not around the loop."
        )
        evidence: dict[str, Any] = {"effect": replays.stale_cache}
        yield Finding("lost-updates", "error", message, fix, evidence, run.places.forward)
    measured = [param for param in run.need_parameters() if param.lost is not None]
    lost = {param.name: param.lost or 0 for param in measured}
    in_16_bits = [param for param in measured if param.dtype in ("bfloat16", "float16")]
    if in_16_bits and run.record.carries_rounding:
        return  # What one step rounds away, later steps make up for.
    was_probed = run.record.ranks == 1 and not run.record.is_sharded and not run.record.non_finite
    if in_16_bits and was_probed and run.record.carries_rounding is None:
        raise Skipped("the optimizer could not be tested for carrying rounding errors forward")
    stuck = [p for p in in_16_bits if lost[p.name] > limits.STUCK_TENSOR]
    stuck.sort(key=lambda param: -param.size)
    total = sum(param.size for param in measured)
    fraction = sum(lost[param.name] * param.size for param in in_16_bits) / max(total, 1)
    if fraction < limits.LOST_UPDATES[0] and not stuck:
        return
    worst = stuck[0] if stuck else max(in_16_bits, key=lambda param: lost[param.name])
    message = Message(
        "The weights are stored in {dtype}, and at the peak learning rate of {lr:.2g}, "
        "{fraction:.0%} of those that had a gradient stayed bit-identical; in fp32 it is about "
        "0%. In {name} it is {worst_fraction:.0%}. The updates are smaller than the gap between "
        "neighbouring 16-bit numbers, so they round to nothing.",
        dtype=worst.dtype,
        lr=worst.lr,
        fraction=fraction,
        name=worst.name,
        worst_fraction=worst.lost,
    )
    fix = Message(
        "Keep the model in fp32 and compute under torch.autocast (Lightning: "
        "precision='bf16-mixed'; Trainer: bf16=True, after from_pretrained(..., "
        "dtype=torch.float32))."
    )
    is_embedding_stuck = lost[worst.name] > 0.9 and worst.name == (
        run.record.model and run.record.model.embedding
    )
    is_severe = fraction > limits.LOST_UPDATES[1] or is_embedding_stuck
    names = [param.name for param in stuck[:100]]
    evidence = {"share": fraction, "rate": worst.lr, "tensors": names}
    yield Finding("lost-updates", "error" if is_severe else "warning", message, fix, evidence)


_NON_FINITE = {
    "output": (
        Message("the output of"),
        Message(
            "Look there for a division by zero, a log of zero, a softmax over a wholly masked "
            "row, or an fp16 overflow."
        ),
    ),
    "gradient": (
        Message("the gradient of"),
        Message(
            "The forward pass was finite. Look just after that layer for sqrt, log, a norm or a "
            "power at zero, also inside torch.where."
        ),
    ),
    "weights": (Message("the values of"), Message("Lower the learning rate, and clip gradients.")),
    "state": (Message("the optimizer's state for"), Message("Keep the optimizer in fp32.")),
}


def non_finite(run: Run) -> Iterator[Finding]:
    origin = run.record.non_finite
    if origin is None and len(run.record.steps) > 30 and not run.steps:  # All overflowed.
        origin = NonFinite("gradient", None, 1)
    if origin is None:
        return
    part, fix = _NON_FINITE[origin.part]
    if origin.dtype == "float16" and (origin.eps or 1) < 6e-8:  # fp16's least value
        fix = Message(
            "Adam's epsilon, {eps:g}, is zero in float16, so it divides 0 by 0. Keep the weights "
            "in fp32, and use autocast with a GradScaler.",
            eps=origin.eps,
        )
    message = Message(
        "At step {step}, NaN or infinity first appears in {part} {name}. Once it reaches the "
        "weights, no later step can learn.",
        step=origin.step,
        part=part,
        name=origin.name or Message("the loss"),
    )
    evidence = {"where": origin.part, "name": origin.name, "step": origin.step}
    place = origin.place or next((p.used for p in run.parameters if p.name == origin.name), None)
    place = run.places.optimizer if origin.part in ("weights", "state") else place
    yield Finding("non-finite", "error", message, fix, evidence, place)
