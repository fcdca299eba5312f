"""Parameters and modules that do not train as intended, MoE routers among them."""

from collections.abc import Iterator

from stoker.doctor.findings import Finding, Inapplicable, Severity, Skipped
from stoker.doctor.observe.places import Place
from stoker.doctor.observe.record import MoELayer, Parameter
from stoker.doctor.rules.live import limits
from stoker.doctor.rules.live.run import SUPERVISED, Run, applies_to, first_names
from stoker.i18n import Message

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
    "head": (
        Message("give the class scores, are no better than guessing, and are frozen"),
        Message("Train the new head too (PEFT: task_type='SEQ_CLS', or modules_to_save)."),
    ),
    "unused": (
        Message("are in the optimizer, but the forward pass never calls their layers"),
        Message("Call them, or remove them. Look for a lost line, or one name used twice."),
    ),
    "zero": (
        Message("have a gradient of exactly zero in every step"),
        Message(
            "Of two matrices in a row, such as an adapter's, start only one at zero. Also look for "
            "a gate or a scale of zero after them."
        ),
    ),
    "partly": (
        Message("have large parts whose gradient is always zero"),
        Message(
            "Part of their output is never used. Where it is split, as into queries, keys and "
            "values, look for one name used twice."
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


def _trainable(run: Run, names: list[str]) -> list[Parameter]:
    return [p for p in run.parameters if p.name in names and p.trainable]


def _is_stepped(weight: Parameter) -> bool:
    return weight.in_optimizer or weight.changed or weight.has_master_copy


def _loads(moe: MoELayer) -> list[float]:
    """Returns the share of the router's choices that each expert got."""
    totals = [sum(expert_loads) for expert_loads in zip(*moe.loads, strict=True)]
    return [total / max(sum(totals), 1) for total in totals]


def _is_collapsed(moe: MoELayer) -> bool:
    """A new router often crowds for some steps and recovers, so the first step must show it too."""
    steps, active, loads = moe.loads, moe.active, _loads(moe)
    if (
        not steps
        or 2 * active > len(loads)
        or sum(map(sum, steps)) < limits.MIN_ROUTED_TOKENS * active
    ):
        return False
    busiest = sorted(range(len(loads)), key=loads.__getitem__)[-active:]
    return all(
        sum(load[expert] for expert in busiest) >= limits.COLLAPSED_ROUTER * sum(load)
        for load in (steps[0], steps[-1], loads)
    )


def _fault(run: Run, moe: MoELayer) -> str | None:
    routers, experts = _trainable(run, moe.routers), _trainable(run, moe.experts)
    # Where the experts do not learn either, the cause is wider and another check names it.
    others = experts or run.parameters
    if routers and any(param.largest_gradient and _is_stepped(param) for param in others):
        if not any(param.largest_gradient for param in routers):
            return "collapsed" if _is_collapsed(moe) and routers[0].gradients else "cut"
        if not any(map(_is_stepped, routers)):
            return "unoptimised"
        if moe.pull is not None and moe.pull < limits.ROUTER_PULL:
            # A saturated softmax passes no gradient either.
            return "collapsed" if _is_collapsed(moe) else "cut"
    return "collapsed" if _is_collapsed(moe) else None


def accounted_for(run: Run) -> set[str]:
    """Returns the MoE parameters that the `untrained-parameters` check should not report."""
    names: set[str] = set()
    for moe in run.record.moe_layers:
        experts = _trainable(run, moe.experts)
        if any(param.gradients for param in experts):  # The rest were sent no token.
            names.update(param.name for param in experts if not param.gradients)
        if _fault(run, moe) in ("cut", "unoptimised"):
            names.update(moe.routers, moe.parts)
        # A load-balancing bias is updated outside the optimizer.
        names.update(param.name for param in _trainable(run, moe.parts) if param.changed)
    return names


def router(run: Run) -> Iterator[Finding]:
    run.need_steps(2)
    run.need_parameters()
    if not (moe_layers := run.record.moe_layers):
        raise Inapplicable("no MoE layer was seen")
    faults = [_fault(run, moe) for moe in moe_layers]
    for kind, fix in _FIXES.items():
        if faulty := [moe for moe, fault in zip(moe_layers, faults, strict=True) if fault == kind]:
            layers = [moe.name for moe in faulty]
            loads, active = _loads(faulty[0]), faulty[0].active
            message = _router_message(kind, first_names(layers), loads, active)
            evidence = {"kind": kind, "layer": layers[0], "layers": layers[:100], "loads": loads}
            place = next((p.used for p in run.parameters if p.name in faulty[0].routers), None)
            place = run.places.optimizer if kind == "unoptimised" else place
            yield Finding("router", "warning", message, fix, evidence, place)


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
    is_unchanged = run.parameters and not any(param.changed for param in run.parameters)
    count = run.record.backwards
    if run.steps and not any(step.optimised for step in run.steps):
        message = Message("The optimizer has no trainable parameter, so no weight ever moves.")
        fix = Message(
            "Set requires_grad on what is to be trained before the optimizer is made. In PEFT, "
            "load an adapter with is_trainable=True."
        )
    elif not run.record.steps and count >= limits.MANY_BACKWARDS and is_unchanged:
        message = Message(
            "After {count:,} backward passes no optimizer has stepped, and no weight has moved.",
            count=count,
        )
        fix = Message("Call optimizer.step(), and check the condition around it.")
    elif run.record.saves_untrained and run.record.finished:
        message = Message(
            "The script built an optimizer, saved the model and ended, without one step."
        )
        fix = Message("Check the loop's bounds, and that the loader has at least one whole batch.")
    else:
        return None
    evidence = {"share": 1.0, "tensors": [], "kind": "frozen" if run.steps else "no step"}
    place = run.places.model if run.steps else run.places.first_of("backward", "save")
    return Finding("untrained-parameters", "error", message, fix, evidence, place)


def _zero_start(run: Run, untrained: list[Parameter]) -> Place | None:
    """Where the likeliest cause of a zero gradient was initialised: a weight that starts at 0."""
    trainable = [p for p in (*untrained, *run.parameters) if p.trainable and "bias" not in p.name]
    return next((param for param in trainable if not param.rms), untrained[0]).initialised


def untrained_parameters(run: Run) -> Iterator[Finding]:
    if finding := _nothing_moves(run):
        yield finding
        return
    run.need_steps(2)
    trainable = [param for param in run.need_parameters() if param.trainable]
    if run.record.is_sharded and not any(param.in_optimizer for param in trainable):
        raise Skipped("the optimizer holds flat shards, not the weights")
    if not any(param.gradients for param in trainable):
        raise Inapplicable("no gradient arrives at all")
    if run.reference_has_gradient:  # A reference model is rightly in no optimizer.
        trained = {owner for p in trainable if p.in_optimizer for owner in p.owners}
        trainable = [param for param in trainable if trained & set(param.owners)]
    kinds: dict[str, list[Parameter]] = {kind: [] for kind in _UNTRAINED}
    excused = accounted_for(run)
    routers = {name for moe in run.record.moe_layers for name in (*moe.parts, *moe.experts)}
    judged = [param for param in trainable if param.name not in excused]
    gets_through = any(param.largest_gradient for param in judged) and run.task in SUPERVISED
    for param in judged:
        # An expert may be sent no token, and a router may never choose it.
        is_matrix = (param.fan_in or param.is_adapter) and param.name not in routers
        if param.in_optimizer and param.took_part and not param.gradients:
            kinds["cut"].append(param)
        elif param.in_optimizer and not param.gradients and param.is_users and not param.is_adapter:
            kinds["unused"].append(param)  # A library's model may have parts for other tasks.
        elif is_matrix and gets_through and param.gradients and not param.largest_gradient:
            kinds["zero"].append(param)
        elif is_matrix and (param.unreached or 0) > limits.UNREACHED:
            kinds["partly"].append(param)
        elif param.gradients and not _is_stepped(param):
            kind = "unregistered" if "<unregistered" in param.name else "unoptimised"
            kinds[kind].append(param)
    # A model may have parts that a task leaves unused. An adapter was added to be used.
    adapters = [param for param in judged if param.is_adapter]
    idle = [param for param in adapters if not param.gradients and not param.took_part]
    kinds["idle"] = idle if len(idle) > limits.IDLE_ADAPTERS * len(adapters) else []
    is_guessing = bool(run.losses) and run.losses[0] > limits.PRETRAINED * run.uniform_loss
    if run.task == "classification" and is_guessing:
        kinds["head"] = [p for p in run.parameters if p.is_classifier and not p.trainable]
    for kind, untrained in kinds.items():
        if untrained:
            fraction = sum(p.size for p in untrained) / sum(p.size for p in trainable)
            (problem, fix), names = _UNTRAINED[kind], [param.name for param in untrained]
            message = Message(
                "{names} {problem}. Their size is {fraction:.1%} of that of all trainable "
                "parameters.",
                names=first_names(names),
                problem=problem,
                fraction=fraction,
            )
            evidence = {"share": fraction, "tensors": names[:100], "kind": kind}
            is_severe = fraction > limits.UNTRAINED and kind not in ("unused", "partly", "head")
            places = {
                "zero": _zero_start(run, untrained),
                "unoptimised": run.places.optimizer,
                "unregistered": untrained[0].built,
            }
            place = places.get(kind, untrained[0].built if kind == "idle" else untrained[0].used)
            severity: Severity = "error" if is_severe else "warning"
            yield Finding("untrained-parameters", severity, message, fix, evidence, place)


def untied_weights(run: Run) -> Iterator[Finding]:
    model = run.need_model()
    declared = model.declared_tying
    if declared is None or model.tied is None or run.record.is_sharded:
        raise Inapplicable("no config says whether a visible head is tied")
    if declared[1] and not model.tied:
        head, embedding = model.head, model.embedding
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
        place = next((param.built for param in run.parameters if param.name == head), None)
        yield Finding("untied-weights", "warning", message, fix, evidence, place)


def replica_drift(run: Run) -> Iterator[Finding]:
    if not run.record.peers or run.record.is_sharded:
        raise Inapplicable("there are no replicas to compare")
    first_rank, *others = (peer.checksums for peer in run.record.peers)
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
@applies_to(*SUPERVISED)
def eval_mode(run: Run) -> Iterator[Finding]:
    run.need_model()
    if not run.record.dropouts and not (
        run.record.replays and run.record.replays.random_in_training
    ):
        raise Inapplicable("no dropout was seen")
    names = [d.module for d in run.record.dropouts if d.module and not d.is_on]
    step = 1 if names else run.fast_forward.eval_mode_from
    if step:
        names = names or [run.record.model_name]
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
