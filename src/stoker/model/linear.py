"""The layers that multiply by a matrix, in the precision that `precision.py` gives them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stoker.kernels import nf4
from stoker.kernels.cross_entropy import ChunkLoss, linear_cross_entropy
from stoker.kernels.matmul import linear
from stoker.kernels.switch import is_fast


class CastWeight:
    """For a module whose weight is stored in one precision, and multiplies in another."""

    weight: Tensor
    compute_dtype = torch.float32
    working_weight: Tensor | None = None  # `weight` in that precision, cast once a step

    def cast_weight(self) -> Tensor:
        weight = self.weight
        if weight.dtype == self.compute_dtype:
            return weight
        if self.working_weight is None or not is_fast("matmul"):
            return weight.to(self.compute_dtype)
        return _UseWorkingWeight.apply(weight, self.working_weight)


class Linear(CastWeight, nn.Linear):
    stacked: tuple[Tensor, Tensor | None] | None = None  # see `stack_for_inference`
    fp8_matmul: Callable[[Tensor, Tensor], Tensor] | None = None
    is_quantized = False  # `weight` is then packed in 4 bits, with `scales` beside it.
    scales: nn.Parameter

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_quantized:
            return self.product(x, self.cast_weight(), self.bias)
        shape = self.out_features, self.in_features
        y = nf4.nf4_linear(x.to(self.compute_dtype), self.weight, self.scales, shape)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def make_quantized(self) -> None:
        """On the meta device."""
        count, self.is_quantized = self.weight.numel(), True
        packed = self.weight.new_empty(-(-count // 2), dtype=torch.uint8)
        scales = self.weight.new_empty(-(-count // nf4.BLOCK), dtype=torch.float32)
        self.weight, self.scales = (nn.Parameter(t, requires_grad=False) for t in (packed, scales))

    def store_quantized(self, values: Tensor) -> None:
        packed, scales = nf4.quantize(values.to(self.weight.device))
        self.weight.copy_(packed)
        self.scales.copy_(scales)

    def matrix(self) -> Tensor:
        if not self.is_quantized:
            return self.weight
        shape = self.out_features, self.in_features
        return nf4.dequantize(self.weight, self.scales, shape, torch.float32)

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.dtype != weight.dtype:
            x = x.to(weight.dtype)
        if bias is not None:
            bias = bias.to(weight.dtype)
        if self.fp8_matmul is None or not (torch.is_grad_enabled() and is_fast("matmul")):
            return linear(x, weight, bias)
        y = self.fp8_matmul(x, weight)
        return y if bias is None else y + bias


class _UseWorkingWeight(torch.autograd.Function):
    """Uses the cached low-precision copy. Gradients accumulate on the fp32 master weight."""

    @staticmethod
    def forward(ctx: Any, master: Tensor, working: Tensor) -> Tensor:
        return working.view_as(working)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.float(), None


def project(x: Tensor, layers: Sequence[Linear], fused: bool) -> Sequence[Tensor]:
    """Each layer's output. Fused, they come from one product with the matrices stacked."""
    if not (fused and is_fast("matmul")):
        return [layer(x) for layer in layers]
    first = layers[0]
    weight, bias = first.stacked or _stack(layers)
    if weight.dtype != first.compute_dtype:
        weight = weight.to(first.compute_dtype)
    outputs = first.product(x, weight, bias)
    return outputs.split_with_sizes([layer.out_features for layer in layers], -1)


def _stack(layers: Sequence[Linear]) -> tuple[Tensor, Tensor | None]:
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return torch.cat([layer.cast_weight() for layer in layers]), bias


def stack_for_inference(layers: Sequence[Linear]) -> None:
    """Weights that no longer change are stacked once, and become views of the stack."""
    weight, _ = layers[0].stacked = _stack(layers)
    for layer, rows in zip(layers, weight.split([n.out_features for n in layers]), strict=True):
        layer.weight.data = rows


class Head(nn.Module):
    compute_dtype = torch.float32
    working_weight: Tensor | None = None
    compiled_loss: ChunkLoss | None = None

    def __init__(self, width: int, vocab_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, width))

    def forward(
        self, hidden: Tensor, targets: Tensor | None = None, per_token: bool = False
    ) -> Tensor:
        """Logits; or, given a target for each row of `hidden`, the cross-entropy."""
        hidden, weight, working = hidden.to(self.compute_dtype), self.matrix(), self.working_weight
        if targets is not None:
            return linear_cross_entropy(
                hidden,
                weight,
                targets,
                per_token,
                working_weight=working,
                chunk_loss=self.compiled_loss if is_fast("compiled_loss") else None,
            )
        if working is None or torch.is_grad_enabled():
            return linear(hidden, weight.to(hidden.dtype))
        return linear(hidden, working[: len(weight)])

    def matrix(self) -> Tensor:
        return self.weight
