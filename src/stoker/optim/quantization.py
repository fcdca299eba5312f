"""Storing fp32 values in fewer bits, by stochastic rounding, so that no change is lost on average.

8-bit values are bitsandbytes' blockwise dynamic codes (Dettmers et al., 2022). A block never spans
two rows, so the scales shard as their matrix does, and a checkpoint loads under another layout.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.extras import import_extra

BLOCK = 256  # values that share a scale
BYTES_PER_VALUE = 1 + 4 / BLOCK  # a code, and a share of the block's fp32 scale


def bitsandbytes() -> Any:
    return import_extra("bitsandbytes.functional", "8bit", "optim.state_bits 8")


def round_to_bf16(values: Tensor, generator: torch.Generator) -> Tensor:
    """bf16 is the upper half of fp32, so noise in the lower half carries with the right odds."""
    bits = torch.randint(
        1 << 16, values.shape, generator=generator, dtype=torch.int32, device=values.device
    )
    bits.add_(values.view(torch.int32)).bitwise_and_(-1 << 16)
    # CUDA's NaN has every bit of its fraction set, and the carry would turn it into a zero.
    return values.where(values.isnan(), bits.view(torch.float32)).bfloat16()


def quantize(values: Tensor, signed: bool, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Takes [rows, columns]. Returns uint8 codes of that shape, and scales, [rows, blocks]."""
    levels = _levels(signed, values.device)
    codes, state = bitsandbytes().quantize_blockwise(padded(values), levels, blocksize=BLOCK)
    codes, scales = codes[:, : values.size(1)], state.absmax.view(len(values), -1)
    # Those are the nearest codes. With them alone, a slowly moving average would never move.
    nearest = dequantize(codes, scales, signed)
    error = values - nearest
    next_codes = error.sign().add_(codes).clamp_(0, len(levels) - 1).to(torch.uint8)
    gap = dequantize(next_codes, scales, signed).sub_(nearest).abs_()
    noise = torch.rand(values.shape, generator=generator, device=values.device)
    return next_codes.where(noise.mul_(gap) < error.abs_(), codes), scales


def dequantize(codes: Tensor, scales: Tensor, signed: bool) -> Tensor:
    values = bitsandbytes().dequantize_blockwise(
        padded(codes), absmax=scales.flatten(), code=_levels(signed, codes.device), blocksize=BLOCK
    )
    return values[:, : codes.size(1)]


def padded(rows: Tensor) -> Tensor:
    """Pads each row to whole blocks."""
    return F.pad(rows, (0, -rows.size(1) % BLOCK)).contiguous()


@functools.cache
def _levels(signed: bool, device: torch.device) -> Tensor:
    """What each code stands for, as a fraction of its block's scale, in ascending order."""
    levels = bitsandbytes().create_dynamic_map(signed)
    if signed:  # The map stops short of -1, so a block's extreme would shrink at every step.
        levels[0] = -1.0
    return levels.to(device, non_blocking=True)
