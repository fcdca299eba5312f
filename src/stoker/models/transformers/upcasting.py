"""Computing in fp32 from 16-bit weights, with one block's copy in memory at a time.

Autocast only casts down. Without it, Transformers' classes fail on weights of mixed dtypes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

HALF = (torch.bfloat16, torch.float16)


def upcast_without_autocast(network: nn.Module, blocks: Sequence[nn.Module]) -> None:
    in_blocks = {module for block in blocks for module in block.modules()}
    others = [m for m in network.modules() if m not in in_blocks and hasattr(m, "weight")]
    for unit in *blocks, *others:
        unit.forward = functools.partial(_forward, unit)


def _forward(unit: Any, *inputs: Any, **options: Any) -> Any:
    forward: Callable[..., Any] = functools.partial(type(unit).forward, unit, *inputs, **options)
    if torch.is_autocast_enabled(next(unit.parameters()).device.type):
        return forward()
    if isinstance(unit, nn.Embedding):  # Casting the rows that it looks up is cheaper.
        return rows.float() if isinstance(rows := forward(), Tensor) else rows
    before: list[tuple[dict[str, Any], str, Tensor | None]] = []
    for module in unit.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.dtype in HALF:
                # Python finds an attribute of the instance before `nn.Module` finds the parameter.
                before.append((vars(module), name, vars(module).get(name)))
                vars(module)[name] = getattr(module, name).float()
    try:
        return forward()
    finally:
        for attributes, name, value in before:
            del attributes[name]
            attributes |= {} if value is None else {name: value}
