"""Parameters and modules that do not train as intended, MoE routers among them."""

from collections.abc import Iterator
from typing import Any

from stoker.doctor.findings import Finding, Inapplicable, Severity, Skipped
from stoker.doctor.rules.live.run import Run, applies_to, first_names
from stoker.i18n import Message

COLLAPSED_SHARE = 0.95
MIN_TOKENS = 64
ROUNDING = 1e-4  # A router's "pull" (see observe/routers.py) below this is no gradient.

MoELayer = dict[str, Any]
_FIXES = {
    "collapsed": Message(
        "Start the router small, with no bias, and give it normalised input. Add a load-balancing "
        "loss, with a weight of about 0.01. If the model was loaded, go back to a checkpoint from "
        "before the collapse."
    ),
    "cut": Message(
        "Multiply each expert's output by its gate, with no .detach(), .item() or no_grad on the "
        "way. With one active expert, take the softmax over all the scores and do not "
        "renormalise: a single gate divided by itself is always 1."
    ),
    "unoptimised": Message(
        "Give its parameters to the optimizer. If it is meant to stay, set requires_grad=False."
    ),
}

ERROR_FRACTION = 0.05
MANY_BACKWARDS = 32

_UNTRAINED = {
    "unregistered": (
        Message("are used but not registered in the model, so no optimizer has them"),
        Message("Hold the layers in nn.ModuleList or nn.ModuleDict, not a list or dict."),
    ),
    "unoptimised": (
        Message("get gradients but are in no optimizer that steps"),
        Message(
            "Create the optimizer after the model's last change, from all of its parameters. If "
            "they are meant to stay, set requires_grad=False."
        ),
    ),
    "idle": (
        Message("are adapters that the model never calls"),
        Message(
            "Target layers that are called as modules. nn.MultiheadAttention and fused kernels "
            "read a layer's weight directly, past its adapter."
        ),
    ),
    "cut": (
        Message("take part in the forward pass but never get a gradient"),
        Message(
            "Look just after them for .detach(), .data, no_grad, an unused result, or reentrant "
            "checkpointing of inputs that need no gradient."
        ),
    ),
}


def _trainable(run: Run, moe: MoELayer, key: str) -> list[dict[str, Any]]:
    names = set(moe[key])
    return [p for p in run.parameters if p["name"] in names and p["trainable"]]


def _is_stepped(weight: dict[str, Any]) -> bool:
    return "optimizer" in weight or weight["changed"] or weight["has_master_copy"]


def _loads(moe: MoELayer) -> list[float]:
    """Returns the share of the router's choices that each expert got."""
    totals = [sum(expert_loads) for expert_loads in zip(*moe["loads"], strict=True)]
    return [total / max(sum(totals), 1) for total in totals]


def _is_collapsed(moe: MoELayer) -> bool:
    """A new router often crowds for some steps and recovers, so the first step must show it too."""
    steps, active, loads = moe["loads"], moe["active"], _loads(moe)
    if not steps or 2 * active > len(loads) or sum(map(sum, steps)) < MIN_TOKENS * active:
        return False
    busiest = sorted(range(len(loads)), key=loads.__getitem__)[-active:]
    return all(
        sum(load[expert] for expert in busiest) >= COLLAPSED_SHARE * sum(load)
        for load in (steps[0], steps[-1], loads)
    )


def _fault(run: Run, moe: MoELayer) -> str | None:
    routers, experts = _trainable(run, moe, "routers"), _trainable(run, moe, "experts")
    # Where the experts do not learn either, the cause is wider and another check names it.
    others = experts or run.parameters
    if routers and any(param.get("largest_gradient") and _is_stepped(param) for param in others):
        if not any(param.get("largest_gradient") for param in routers):
            return "collapsed" if _is_collapsed(moe) and routers[0]["gradients"] else "cut"
        if not any(map(_is_stepped, routers)):
            return "unoptimised"
        if moe["pull"] is not None and moe["pull"] < ROUNDING:
            # A saturated softmax passes no gradient either.
            return "collapsed" if _is_collapsed(moe) else "cut"
    return "collapsed" if _is_collapsed(moe) else None


def accounted_for(run: Run) -> set[str]:
    """Returns the MoE parameters that the `untrained-parameters` check should not report."""
    names: set[str] = set()
    for moe in run.record.get("moe_layers", ()):
        experts = _trainable(run, moe, "experts")
        if any(param.get("gradients") for param in experts):  # The rest were sent no token.
            names.update(param["name"] for param in experts if not param.get("gradients"))
        if _fault(run, moe) in ("cut", "unoptimised"):
            names.update(moe["routers"], moe["parts"])
        # A load-balancing bias is updated outside the optimizer.
        names.update(param["name"] for param in _trainable(run, moe, "parts") if param["changed"])
    return names


def router(run: Run) -> Iterator[Finding]:
    run.need_steps(2)
    if not (moe_layers := run.need("moe_layers")):
        raise Inapplicable("no MoE layer was seen")
    faults = [_fault(run, moe) for moe in moe_layers]
    for kind, fix in _FIXES.items():
        if faulty := [moe for moe, fault in zip(moe_layers, faults, strict=True) if fault == kind]:
            layers = [moe["layer"] for moe in faulty]
            loads, active = _loads(faulty[0]), faulty[0]["active"]
            message = _router_message(kind, first_names(layers), loads, active)
            evidence = {"kind": kind, "layer": layers[0], "layers": layers[:100], "loads": loads}
            yield Finding("router", "warning", message, fix, evidence)


def _router_message(kind: str, layers: str, loads: list[float], active: int) -> Message:
    if kind == "collapsed":
        return Message(
            "The router of {layers} sends {share:.0%} of its choices to the same {active} of "
            "{total} experts, from the first step on and whatever the token. The other experts "
            "are hardly trained.",
            layers=layers,
            share=sum(sorted(loads)[-active:]),
            active=active,
            total=len(loads),
        )
    if kind == "cut":
        return Message(
            "The router of {layers} gets no gradient from the experts' outputs, so it cannot "
            "learn which expert suits a token. A load-balancing loss can only even out its load.",
            layers=layers,
        )
    return Message(
        "The router of {layers} gets gradients but is in no optimizer that steps, so it keeps its "
        "initial values.",
        layers=layers,
    )


def _nothing_moves(run: Run) -> Finding | None:
    is_unchanged = run.parameters and not any(param["changed"] for param in run.parameters)
    count = run.record.get("backwards", 0)
    if run.steps and not any(step["optimised"] for step in run.steps):
        message = Message("The optimizer has no trainable parameter, so no weight ever moves.")
        fix = Message(
            "Set requires_grad on what is to be trained before the optimizer is made. In PEFT, "
            "load an adapter with is_trainable=True."
        )
    elif not run.record["steps"] and count >= MANY_BACKWARDS and is_unchanged:
        message = Message(
            "After {count:,} backward passes no optimizer has stepped, and no weight has moved.",
            count=count,
        )
        fix = Message("Call optimizer.step(), and check the condition around it.")
    else:
        return None
    evidence = {"share": 1.0, "tensors": [], "kind": "frozen" if run.steps else "no step"}
    return Finding("untrained-parameters", "error", message, fix, evidence)


def untrained_parameters(run: Run) -> Iterator[Finding]:
    if finding := _nothing_moves(run):
        yield finding
        return
    run.need_steps(2)
    trainable = [param for param in run.need("parameters") if param["trainable"]]
    if run.record["sharded"] and not any("optimizer" in param for param in trainable):
        raise Skipped("the optimizer holds flat shards, not the weights")
    if not any(param.get("gradients") for param in trainable):
        raise Inapplicable("no gradient arrives at all")
    if run.reference_has_gradient:  # A reference model is rightly in no optimizer.
        trained = {owner for p in trainable if "optimizer" in p for owner in p["owners"]}
        trainable = [param for param in trainable if trained & set(param["owners"])]
    kinds: dict[str, list[dict]] = {kind: [] for kind in _UNTRAINED}
    excused = accounted_for(run)
    judged = [param for param in trainable if param["name"] not in excused]
    for param in judged:
        if "optimizer" in param and param["took_part"] and not param.get("gradients"):
            kinds["cut"].append(param)
        elif param.get("gradients") and not _is_stepped(param):
            kind = "unregistered" if "<unregistered" in param["name"] else "unoptimised"
            kinds[kind].append(param)
    # A model may have parts that a task leaves unused. An adapter was added to be used.
    adapters = [param for param in judged if param["is_adapter"]]
    idle = [param for param in adapters if not param.get("gradients") and not param["took_part"]]
    kinds["idle"] = idle if len(idle) > 0.3 * len(adapters) else []
    for kind, untrained in kinds.items():
        if untrained:
            fraction = sum(p["size"] for p in untrained) / sum(p["size"] for p in trainable)
            (problem, fix), names = _UNTRAINED[kind], [param["name"] for param in untrained]
            message = Message(
                "{names} {problem}. That is {fraction:.1%} of the trainable parameters, and they "
                "will keep their initial values.",
                names=first_names(names),
                problem=problem,
                fraction=fraction,
            )
            evidence = {"share": fraction, "tensors": names[:100], "kind": kind}
            severity: Severity = "error" if fraction > ERROR_FRACTION else "warning"
            yield Finding("untrained-parameters", severity, message, fix, evidence)


def untied_weights(run: Run) -> Iterator[Finding]:
    declared = run.need("declared_tying")
    if declared is None or run.record["tied"] is None or run.record["sharded"]:
        raise Inapplicable("no config says whether a visible head is tied")
    if declared[1] and not run.record["tied"]:
        head, embedding = run.record["head"], run.record["embedding"]
        message = Message(
            "{setting} is true, but {head} and {embedding} have separate storage. They will drift "
            "apart, and loading the checkpoint as a tied model will discard the trained head.",
            setting=declared[0],
            head=head,
            embedding=embedding,
        )
        fix = Message(
            "Assign {head} = {embedding} (not a copy) after the model's last change, or set "
            "{setting} to false.",
            head=head,
            embedding=embedding,
            setting=declared[0],
        )
        evidence = {"head": head, "embedding": embedding}
        yield Finding("untied-weights", "warning", message, fix, evidence)


def replica_drift(run: Run) -> Iterator[Finding]:
    if "peers" not in run.record or run.record["sharded"]:
        raise Inapplicable("there are no replicas to compare")
    first_rank, *others = (peer["checksums"] for peer in run.record["peers"])
    if names := [n for n, own in first_rank.items() if any(o.get(n, own) != own for o in others)]:
        message = Message(
            "After {steps} steps the ranks hold different values in {count} of {total} tensors, "
            "such as {names}. Each trains a model of its own, and only one is saved.",
            steps=len(run.steps),
            count=len(names),
            total=len(first_rank),
            names=first_names(names),
        )
        fix = Message(
            "Wrap the whole model in DistributedDataParallel, call the wrapper and not .module, "
            "and leave no_sync before the last backward pass."
        )
        yield Finding("replica-drift", "error", message, fix, {"tensors": names[:100]})


# Preference and policy training switch dropout off on purpose.
@applies_to("causal", "masked", "seq2seq", "classification")
def eval_mode(run: Run) -> Iterator[Finding]:
    names = list(dict.fromkeys(name for name in run.need("dropouts_off") if name))
    if not run.record.get("has_dropout"):
        raise Inapplicable("the model has no dropout")
    step = 1 if names else run.fast_forward.get("eval_mode_from")
    if step:
        names = names or [run.record["model"]]
        message = Message(
            "Dropout is off while training{since}, in {names}. The run lacks the regularisation "
            "that it asks for.",
            since=Message(" from step {step:,} on", step=step) if step > 1 else Message(""),
            names=first_names(names),
        )
        fix = Message(
            "Call model.train() before training, and again after each evaluation. from_pretrained "
            "returns a model in eval mode."
        )
        yield Finding("eval-mode", "warning", message, fix, {"modules": names[:100]})
