"""Our RMSNorm kernel in place of a model's own, which keeps several fp32 copies of its input."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from stoker.kernels.norms import rms_norm
from stoker.kernels.switch import is_fast


def use_our_norms(modules: list[nn.Module]) -> None:
    """Replaces the forward pass of each module that is shown to compute an RMSNorm."""
    for module in modules:
        if (form := _rms_norm_form(module)) is not None:
            module.forward = functools.partial(_forward, module, *form)


def _forward(module: Any, offset: int, eps: float, x: Tensor) -> Tensor:
    if not is_fast("norm"):
        return type(module).forward(module, x)
    with torch.autocast(x.device.type, enabled=False):
        return rms_norm(x, module.weight.float() + offset if offset else module.weight, eps)


def _rms_norm_form(module: Any) -> tuple[int, float] | None:
    """What it adds to its weight (Gemma adds 1), and its epsilon; or None for any other module."""
    shapes = {name: p.ndim for name, p in module.named_parameters()}
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if (
        shapes != {"weight": 1}
        or not eps
        or len(inspect.signature(type(module).forward).parameters) != 2
    ):
        return None
    generator, size = torch.Generator().manual_seed(0), len(module.weight)
    weight, x = (torch.randn(shape, generator=generator) for shape in ([size], [1, 2, size]))
    x[:, 1] *= eps**0.5  # Only in so small a row does the epsilon show.
    try:
        output = torch.func.functional_call(module, {"weight": weight}, x)
    except (RuntimeError, ValueError):
        return None
    for offset in 0, 1:
        expected = torch.rms_norm(x, [size], weight + offset, eps)
        if output.shape == expected.shape and output.allclose(expected, 1e-4, 1e-5):
            return offset, eps
    return None
