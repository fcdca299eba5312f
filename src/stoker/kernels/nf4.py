"""QLoRA's frozen matrices: 4-bit NormalFloat (Dettmers et al., 2023), through bitsandbytes."""

from typing import Any

import torch
from torch import Tensor

from stoker.extras import import_extra
from stoker.kernels.matmul import linear

BLOCK = 64  # weights that share a scale
BYTES_PER_WEIGHT = 1 / 2 + 4 / BLOCK  # 4 bits, and a share of the block's fp32 scale


def bitsandbytes() -> Any:
    return import_extra("bitsandbytes.functional", "qlora", "lora.quantize")


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the packed weights, two in each byte, and each block's scale."""
    packed, state = bitsandbytes().quantize_4bit(
        weight.float().contiguous(), blocksize=BLOCK, quant_type="nf4"
    )
    return packed.flatten(), state.absmax


def dequantize(
    packed: Tensor, scales: Tensor, shape: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    library = bitsandbytes()
    state = library.QuantState(
        scales, torch.Size(shape), blocksize=BLOCK, quant_type="nf4", dtype=dtype
    )
    return library.dequantize_4bit(packed[:, None], state)


def nf4_linear(x: Tensor, packed: Tensor, scales: Tensor, shape: tuple[int, int]) -> Tensor:
    """`x @ weight.T`, where `weight` is `packed` dequantised to `shape`."""
    return _matmul(x, packed, scales, *shape, True)


# A custom operator, so that the compiler does not break its graph at bitsandbytes.
@torch.library.custom_op("stoker::nf4_product", mutates_args=())
def _matmul(
    x: Tensor, packed: Tensor, scales: Tensor, rows: int, columns: int, transposed: bool
) -> Tensor:
    """Forward and backward each unpack the matrix anew, so that only one is ever whole."""
    weight = dequantize(packed, scales, (rows, columns), x.dtype)
    return linear(x, weight) if transposed else x @ weight


@_matmul.register_fake
def _fake_matmul(
    x: Tensor, packed: Tensor, scales: Tensor, rows: int, columns: int, transposed: bool
) -> Tensor:
    return x.new_empty(*x.shape[:-1], rows if transposed else columns)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, packed, scales, *ctx.shape, ctx.transposed = inputs
    ctx.save_for_backward(packed, scales)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _matmul(grad, *ctx.saved_tensors, *ctx.shape, not ctx.transposed), *[None] * 5


_matmul.register_autograd(_backward, setup_context=_save)
