"""MoE routers that have collapsed, and stay so."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from stoker.doctor.findings import Finding, Skipped
from stoker.doctor.rules.logs import measures
from stoker.i18n import Message
from stoker.runs.logs.curves import Curves

BALANCE, LOAD = "balance_loss", "expert_load_max/"
# A new router often crowds for a while, and recovers.
MIN_STEPS, MIN_POINTS = 200, 4
UNEVEN = 1.8
_FIX = measures.causes(
    Message("the load-balancing loss is missing or too weak (train.balance_weight, usually 0.01)"),
    Message("the learning rate is too high, or the warm-up too short"),
    Message("the router gets no gradient"),
    then=Message("`stoker doctor SCRIPT.py ARGS` tests the last."),
)


def has_routers(curves: Curves) -> bool:
    return any(tag == BALANCE or tag.startswith(LOAD) for tag in curves.series)


def _late(curves: Curves, tag: str) -> NDArray[np.float64]:
    """Returns the last third of a curve, or nothing if the curve is too short to judge."""
    series = measures.finite(curves, tag)
    span = series.steps[-1] - series.steps[0] if len(series) else 0
    if span < MIN_STEPS:
        return np.empty(0)
    late = series.values[series.steps >= series.steps[-1] - span / 3]
    return late if len(late) >= MIN_POINTS else np.empty(0)


def router(curves: Curves) -> Iterator[Finding]:
    tags = [tag for tag in curves.series if tag.startswith(LOAD)]
    if not any(len(_late(curves, tag)) for tag in (BALANCE, *tags)):
        raise Skipped("the log shows the experts' load for under {steps} steps", steps=MIN_STEPS)
    if finding := _crowded_layers(curves, tags) or _unbalanced(curves):
        yield finding


def _crowded_layers(curves: Curves, tags: list[str]) -> Finding | None:
    """An expert that gets every token has a load of experts/active, the same in every batch."""
    loads = {}
    for tag in tags:
        layer = tag.removeprefix(LOAD)
        late, idle = _late(curves, tag), _late(curves, f"idle_experts/{layer}")
        if len(late) and len(idle):
            load = float(np.median(late))
            ceiling = measures.finite(curves, tag).values.max()
            is_at_ceiling = np.quantile(late, 0.2) >= 0.97 * ceiling
            if load >= UNEVEN and is_at_ceiling and np.median(idle) >= load / 2:
                loads[layer] = load
    if not loads:
        return None
    layer = max(loads, key=loads.__getitem__)
    idle_count = float(np.median(_late(curves, f"idle_experts/{layer}")))
    message = Message(
        "The router has collapsed in {count} layer(s). Through the last third of the run, the "
        "busiest expert of {layer} gets {load:.1f} times an even share, and {idle_count:.0f} get "
        "no token.",
        count=len(loads),
        layer=layer,
        load=loads[layer],
        idle_count=idle_count,
    )
    evidence = {"kind": "collapsed", "layer": layer, "loads": loads, "idle_experts": idle_count}
    return Finding("router", "warning", message, _FIX, evidence)


def _unbalanced(curves: Curves) -> Finding | None:
    if not len(late := _late(curves, BALANCE)):
        return None
    # The baseline is the run's own lowest value, if above 1: a pretrained router is uneven on
    # narrow data, and some trainers scale this loss differently.
    best = max(float(measures.finite(curves, BALANCE).values.min()), 1)
    earlier, later = (float(np.median(half)) for half in np.array_split(late, 2))
    if np.quantile(late, 0.2) < UNEVEN * best or later < 0.95 * earlier:
        return None
    message = Message(
        "Through the last third of the run the load-balancing loss stays near {loss:.2f}, where "
        "an even load gives 1. The routers send most tokens to a few experts, and the others are "
        "hardly trained.",
        loss=later,
    )
    return Finding("router", "warning", message, _FIX, {"kind": "collapsed", BALANCE: later})
