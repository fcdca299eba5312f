"""Rotary positions. The angles are computed in fp32 on each call: there is no table to cast."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.config.settings import ModelSettings
from stoker.device import on_device


class Rotation(NamedTuple):
    """Both are [batch or 1, time, 1, head size]; the sine's first half is negated."""

    cos: Tensor
    signed_sin: Tensor

    def rotate(self, heads: Tensor) -> Tensor:
        """Value i of a head pairs with value i + size/2, as in the Hugging Face classes."""
        if (size := self.cos.size(-1)) < heads.size(-1):
            return torch.cat([self.rotate(heads[..., :size]), heads[..., size:]], dim=-1)
        swapped = heads.roll(heads.size(-1) // 2, dims=-1)
        return torch.addcmul(heads * self.cos, swapped, self.signed_sin).to(heads.dtype)


def rotation(positions: Tensor, settings: ModelSettings, dtype: torch.dtype) -> Rotation:
    angles = positions[..., None, None].float() * _frequencies(positions, settings)
    cos, sin = angles.cos(), angles.sin()
    if (factor := _attention_factor(settings)) != 1:
        cos, sin = cos * factor, sin * factor
    cos, sin = cos.to(dtype), sin.to(dtype)
    return Rotation(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1))


def _attention_factor(settings: ModelSettings) -> float:
    """Some ways of stretching also sharpen attention."""
    stretch = math.log(settings.rope_factor)
    if settings.rope_scaling == "longrope":
        return math.sqrt(1 + stretch / math.log(settings.rope_context or settings.context))
    return 1 + 0.1 * stretch if settings.rope_scaling == "yarn" else 1.0


def _frequencies(positions: Tensor, settings: ModelSettings) -> Tensor:
    size, factor, scaling = settings.rope_size, settings.rope_factor, settings.rope_scaling
    context = settings.rope_context or settings.context
    pairs = torch.arange(size // 2, device=positions.device, dtype=torch.float32)
    base: Tensor | float = settings.rope_base
    if scaling == "dynamic":
        overrun = ((positions.max() + 1) / context - 1).clamp(min=0)
        base = base * (1 + factor * overrun) ** (size / (size - 2))
    plain = 1.0 / base ** (2 * pairs / size)
    if scaling in ("none", "dynamic"):
        return plain
    if scaling == "linear":
        return plain / factor
    if scaling == "longrope":
        factors = settings.rope_short_factors, settings.rope_long_factors
        short, long = (on_device(each or (), pairs.device) for each in factors)
        return plain / torch.where(positions.max() >= context, long, short)

    # High frequencies are left alone, and low ones are interpolated.
    slow, fast = settings.rope_slow_turns, settings.rope_fast_turns
    assert fast is not None
    if scaling == "llama3":
        stretched = (fast - plain * context / math.tau) / (fast - slow)
    else:
        first, last = (
            size / 2 * math.log(context / (math.tau * turns), settings.rope_base)
            for turns in (fast, slow)
        )
        first, last = max(math.floor(first), 0), min(math.ceil(last), size - 1)
        stretched = (pairs - first) / (last - first or 0.001)
    return torch.lerp(plain, plain / factor, stretched.clamp(0, 1))
