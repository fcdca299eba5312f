"""Scales and precision."""

import math
from collections.abc import Iterator

from stoker.doctor.findings import Finding, Inapplicable, Severity, Skipped
from stoker.doctor.rules.live.run import Run
from stoker.i18n import Message

WARNING_EXCESS, ERROR_EXCESS = 1.5, 3.0  # nats above uniform guessing
WARNING_LOST_FRACTION, ERROR_LOST_FRACTION = 0.2, 0.3
MAX_INITIAL_ADAPTER_EFFECT = 0.5  # relative to the output of the adapted layer


def initial_loss(run: Run) -> Iterator[Finding]:
    yield from _failed_loads(run)
    size = run.record.get("adapter_size") or 0
    if size > MAX_INITIAL_ADAPTER_EFFECT and not run.is_pretrained:
        message = Message(
            "Before any update the adapters already change their layers' outputs by {size:.0%}, "
            "and the model predicts no better than chance.",
            size=size,
        )
        fix = Message("Start one of each adapter's two factors at zero.")
        yield Finding("initial-loss", "error", message, fix, {"adapter_size": size})
        return
    first, uniform = run.need_losses()[0], run.uniform_loss
    excess = first["loss"] - uniform
    if first["step"] or not run.has_logits:
        raise Inapplicable("the first step has no loss over a vocabulary")
    if excess <= WARNING_EXCESS:
        if run.record.get("loaded") and not run.is_pretrained:
            message = Message(
                "The model seems to be loaded, yet its first loss is {loss:.1f}, about that of "
                "uniform guessing ({uniform:.1f}).",
                loss=first["loss"],
                uniform=uniform,
            )
            fix = Message(
                "Unless it is meant to be new, check that its weights were loaded (from_config "
                "loads none), and that the tokenizer is its own."
            )
            yield Finding("initial-loss", "note", message, fix, {"loss": first["loss"]})
        return
    head, tied = run.need("first_head"), run.record.get("tied") is not False
    name = run.record.get("embedding" if tied else "head") or Message("the output layer")
    if head["rms"] * math.sqrt(head["width"]) > first["logit_std"] / 3 and head["rms"] > 0.05:
        cause = Message("{name} has a scale of {rms:.2g}", name=name, rms=head["rms"])
        if tied:
            cause = Message("{cause}, and the head is tied to this embedding", cause=cause)
        fix = Message(
            "Initialise it small: nn.init.normal_({name}, std=0.02). If it was loaded, check the "
            "load.",
            name=name,
        )
    else:
        cause = Message(
            "{name} has an ordinary scale, {rms:.2g}, so what enters it is too large",
            name=name,
            rms=head["rms"],
        )
        fix = Message(
            "Put a norm before the head, and look for a factor on the embedding or the logits. If "
            "the weights were loaded, check that the tokenizer is theirs."
        )
    message = Message(
        "The first loss is {loss:.1f}, where a new model should start near ln({vocab:,}) = "
        "{uniform:.2f}. {cause}: the logits spread by {logit_std:.1f}, and the run must first "
        "unlearn confident nonsense.",
        loss=first["loss"],
        vocab=first["vocab"],
        uniform=uniform,
        cause=cause,
        logit_std=first["logit_std"],
    )
    evidence = {"loss": first["loss"], "uniform_loss": uniform}
    evidence |= {"tensor": name, "scale": head["rms"], "tied": tied}
    severity: Severity = "error" if excess > ERROR_EXCESS else "warning"
    yield Finding("initial-loss", severity, message, fix, evidence)


def _failed_loads(run: Run) -> Iterator[Finding]:
    for load in run.record.get("failed_loads", ()) if not run.is_pretrained else ():
        message = Message(
            "load_state_dict used only {count} of {total} tensors, so the model starts from "
            "random weights. The file has {unexpected}, and the model wants {missing}.",
            count=load["of"] - load["unused"],
            total=load["of"],
            unexpected=load["unexpected"],
            missing=load["missing"],
        )
        fix = Message("Rename the keys to match, and load with strict=True.")
        yield Finding("initial-loss", "error", message, fix, load)


def lost_updates(run: Run) -> Iterator[Finding]:
    run.need_steps(2)
    measured = [param for param in run.need("parameters") if "lost" in param]
    in_16_bits = [param for param in measured if param["dtype"] in ("bfloat16", "float16")]
    if custom := next((p["optimizer"] for p in in_16_bits if p["optimizer"] != "stock"), None):
        raise Skipped(
            "{optimizer} may carry rounding errors forward, which cannot be seen from outside",
            optimizer=custom,
        )
    stuck = sorted((p for p in in_16_bits if p["lost"] > 0.5), key=lambda p: -p["size"])
    total = sum(param["size"] for param in measured)
    fraction = sum(param["lost"] * param["size"] for param in in_16_bits) / max(total, 1)
    if fraction < WARNING_LOST_FRACTION and not stuck:
        return
    worst = stuck[0] if stuck else max(in_16_bits, key=lambda param: param["lost"])
    message = Message(
        "The weights are stored in {dtype}, and at the peak learning rate of {lr:.2g}, "
        "{fraction:.0%} of those that had a gradient stayed bit-identical; in fp32 it is about "
        "0%. In {name} it is {worst_fraction:.0%}. The updates are smaller than the gap between "
        "neighbouring 16-bit numbers, so they round to nothing.",
        dtype=worst["dtype"],
        lr=worst["rate"],
        fraction=fraction,
        name=worst["name"],
        worst_fraction=worst["lost"],
    )
    fix = Message(
        "Keep the model in fp32 and compute under torch.autocast (Lightning: "
        "precision='bf16-mixed'; Trainer: bf16=True, after from_pretrained(..., "
        "dtype=torch.float32))."
    )
    is_embedding_stuck = worst["lost"] > 0.9 and worst["name"] == run.record.get("embedding")
    is_severe = fraction > ERROR_LOST_FRACTION or is_embedding_stuck
    names = [param["name"] for param in stuck[:100]]
    evidence = {"share": fraction, "rate": worst["rate"], "tensors": names}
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
    origin = run.record.get("non_finite")
    if origin is None and len(run.record["steps"]) > 30 and not run.steps:  # All overflowed.
        origin = {"where": "gradient", "name": None, "step": 1}
    if origin is None:
        return
    part, fix = _NON_FINITE[origin["where"]]
    if origin.get("dtype") == "float16" and (origin.get("eps") or 1) < 6e-8:  # fp16's least value
        fix = Message(
            "Adam's epsilon, {eps:g}, is zero in float16, so it divides 0 by 0. Keep the weights "
            "in fp32, and use autocast with a GradScaler.",
            eps=origin["eps"],
        )
    message = Message(
        "At step {step}, NaN or infinity first appears in {part} {name}. Once it reaches the "
        "weights, no later step can learn.",
        step=origin["step"],
        part=part,
        name=origin["name"] or Message("the loss"),
    )
    yield Finding("non-finite", "error", message, fix, origin)
