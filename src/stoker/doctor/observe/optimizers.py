"""What each optimizer is set to, and whether it keeps updates that are too small for 16 bits."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .building import BuildWatcher
from .record import Group, OptimizerFacts
from .tensors import SIXTEEN_BITS, dtype_name, is_sharded, leaves, parameters_of

SETTLING_STEPS, PROBING_STEPS = 20, 48
GAP_IN_UPDATES = 16  # The probe's updates are this many times smaller than its weights can hold.


def describe(optimizer: Optimizer, building: BuildWatcher, has_stepped: bool) -> OptimizerFacts:
    lrs = dict(enumerate(building.lrs.get(optimizer, ())))
    groups = [
        Group(
            size=sum(weight.numel() for weight in group["params"] if weight.requires_grad),
            lr=_number(
                group.get("max_lr", lrs.get(index, group.get("initial_lr", group.get("lr"))))
            ),
            weight_decay=_number(group.get("weight_decay")),
            betas=[float(beta) for beta in group.get("betas") or () if beta is not None],
        )
        for index, group in enumerate(optimizer.param_groups)
    ]
    state = [t for values in optimizer.state.values() for t in leaves(values) if t.numel() > 1]
    arguments = inspect.signature(type(optimizer).__init__).parameters.values()
    return OptimizerFacts(
        name=type(optimizer).__name__,
        place=building.built.get(optimizer),
        groups=[group for group in groups if group.size],
        state_dtypes=sorted(set(map(dtype_name, state))),
        defaults={a.name: a.default for a in arguments if type(a.default) in (int, float)},
        has_stepped=has_stepped,
    )


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float | Tensor) else None


@torch.no_grad()
def carries_rounding(optimizer: Optimizer) -> bool | None:
    """Whether updates far below the gap between 16-bit numbers add up, as under Kahan summation,
    stochastic rounding or hidden master weights. It spoils the optimizer's state for one tensor.
    """
    weights = parameters_of(optimizer)
    narrow = [p for p in weights if p.dtype in SIXTEEN_BITS and p.requires_grad and p.ndim]
    if not narrow or any(map(is_sharded, narrow)):
        return None
    probe = min(narrow, key=Tensor.numel)
    values, gradients = probe.clone(), {weight: weight.grad for weight in weights}
    groups = [dict(group) for group in optimizer.param_groups]

    def steps(count: int) -> None:
        for _ in range(count):
            probe.grad = torch.full_like(probe, 0.1)
            optimizer.step()

    try:
        for weight in weights:
            weight.grad = None
        for group in optimizer.param_groups:
            group["params"] = [weight for weight in group["params"] if weight is probe]
            group["lr"] = 1e-3
        steps(SETTLING_STEPS)
        probe.zero_()  # From zero, even a tiny update shows.
        steps(1)
        update = probe.float().abs().median().item()
        start = probe.fill_(GAP_IN_UPDATES * update / torch.finfo(probe.dtype).eps).clone()
        steps(PROBING_STEPS)
        return bool((probe != start).float().mean() > 0.5) if update else None
    finally:
        probe.copy_(values)
        for weight, gradient in gradients.items():
            weight.grad = gradient
        for group, settings in zip(optimizer.param_groups, groups, strict=True):
            group.update(settings)
