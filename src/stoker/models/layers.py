"""Small layers: linear layers, the head, norms and activations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker import torch_compat
from stoker.config.settings import ModelSettings
from stoker.dtensor import local
from stoker.kernels import nf4
from stoker.kernels.cross_entropy import (
    Candidates,
    ChunkLoss,
    linear_cross_entropy,
    padded_vocab_size,
)
from stoker.kernels.matmul import grouped_linear, linear, prepacked
from stoker.kernels.norms import layer_norm, rms_norm
from stoker.kernels.switch import is_fast

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": F.silu,
    "geglu": functools.partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


class CastWeight:
    """A mixin for a module whose weight is stored in one dtype, and computes in another."""

    weight: Tensor
    compute_dtype = torch.float32
    working_weight: Tensor | None = None  # `weight` in `compute_dtype`: see `WorkingWeights`

    def cast_weight(self) -> Tensor:
        weight = self.weight
        if weight.dtype == self.compute_dtype:
            return weight
        if self.working_weight is None or not is_fast("matmul"):
            return weight.to(self.compute_dtype)
        return _UseCachedCast.apply(weight, self.working_weight)


class Linear(CastWeight, nn.Linear):
    stacked: tuple[Tensor, Tensor | None] | None = None  # `fuse_for_inference` sets it.
    packed_weight: Tensor | None = None  # `prepack` sets it.
    fp8_matmul: Callable[[Tensor, Tensor], Tensor] | None = None
    is_quantized = False  # `weight` is then packed in 4 bits, with `scales` beside it.
    scales: nn.Parameter

    def forward(self, x: Tensor) -> Tensor:
        if self.packed_weight is not None:
            return self.matmul(x, self.packed_weight, self.bias)
        if not self.is_quantized:
            return self.matmul(x, self.cast_weight(), self.bias)
        shape = self.out_features, self.in_features
        y = nf4.nf4_linear(x.to(self.compute_dtype), self.weight, self.scales, shape)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def make_quantized(self) -> None:
        """Replaces the weight, still on the meta device, with empty 4-bit storage."""
        count, self.is_quantized = self.weight.numel(), True
        packed = self.weight.new_empty(-(-count // 2), dtype=torch.uint8)
        scales = self.weight.new_empty(-(-count // nf4.BLOCK), dtype=torch.float32)
        self.weight, self.scales = (nn.Parameter(t, requires_grad=False) for t in (packed, scales))

    def store_quantized(self, values: Tensor) -> None:
        packed, scales = nf4.quantize(values.to(self.weight.device))
        self.weight.copy_(packed)
        self.scales.copy_(scales)

    def matrix(self) -> Tensor:
        """Returns the weight, [out, in], dequantised if need be."""
        if not self.is_quantized:
            return self.weight
        shape = self.out_features, self.in_features
        return nf4.dequantize(self.weight, self.scales, shape, torch.float32)

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.dtype != weight.dtype:
            x = x.to(weight.dtype)
        if bias is not None:
            bias = bias.to(weight.dtype)
        if self.fp8_matmul is None or not (torch.is_grad_enabled() and is_fast("matmul")):
            return linear(x, weight, bias)
        y = self.fp8_matmul(x, weight)
        return y if bias is None else y + bias


class AutocastLinear(Linear):
    """Takes the place of `nn.Linear` in Transformers' classes, which run under autocast."""

    @property
    def compute_dtype(self) -> torch.dtype:  # type: ignore[override]
        """A model turns autocast off around the layers that need fp32."""
        device_type = self.weight.device.type
        if torch.is_autocast_enabled(device_type):
            return torch.get_autocast_dtype(device_type)
        return torch.float32


class GroupedLinear(CastWeight, nn.Module):
    """A matrix for each expert, as one tensor of [experts, outputs, inputs]."""

    def __init__(self, experts: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.experts, self.in_features, self.out_features = experts, in_features, out_features
        self.weight = nn.Parameter(torch.empty(experts, out_features, in_features))

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        weight = local(self.cast_weight())  # this rank's experts, or its part of each
        return grouped_linear(rows.to(weight.dtype), weight, counts)


class _UseCachedCast(torch.autograd.Function):
    """Uses the cached low-precision copy. Gradients accumulate on the fp32 master weight."""

    @staticmethod
    def forward(ctx: Any, master: Tensor, cast_copy: Tensor) -> Tensor:
        return cast_copy.view_as(cast_copy)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.float(), None


def project(x: Tensor, layers: Sequence[Linear], fused: bool) -> Sequence[Tensor]:
    """Returns each layer's output. If `fused`, one matmul of the stacked matrices computes all."""
    if not (fused and is_fast("matmul")):
        return [layer(x) for layer in layers]
    first = layers[0]
    weight, bias = first.stacked or _stack(layers)
    if weight.dtype != first.compute_dtype:
        weight = weight.to(first.compute_dtype)
    outputs = first.matmul(x, weight, bias)
    return outputs.split_with_sizes([layer.out_features for layer in layers], -1)


def _stack(layers: Sequence[Linear]) -> tuple[Tensor, Tensor | None]:
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return torch.cat([layer.cast_weight() for layer in layers]), bias


def fuse_for_inference(layers: Sequence[Linear]) -> None:
    """Stacks frozen weights once, for `project`. Each weight becomes a view of the stack."""
    weight, _ = layers[0].stacked = _stack(layers)
    for layer, rows in zip(layers, weight.split([n.out_features for n in layers]), strict=True):
        layer.weight.data = rows


def prepack(model: nn.Module) -> None:
    """Gives each frozen matrix a second copy, in the layout that a CPU multiplies fastest."""
    in_stacks = set()
    for layer in (module for module in model.modules() if isinstance(module, Linear | Head)):
        if isinstance(layer, Linear) and layer.stacked:
            weight, bias = layer.stacked
            layer.stacked = prepacked(weight), bias
            in_stacks.add(weight.untyped_storage().data_ptr())
        elif layer.weight.untyped_storage().data_ptr() not in in_stacks:
            layer.packed_weight = prepacked(layer.weight)


class Head(nn.Module):
    """The LM head: a [vocab, width] matrix, which turns hidden states into logits."""

    compute_dtype = torch.float32
    working_weight: Tensor | None = None
    packed_weight: Tensor | None = None
    compiled_loss: ChunkLoss | None = None

    def __init__(self, width: int, vocab_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, width))

    def forward(
        self,
        hidden: Tensor,
        targets: Tensor | None = None,
        per_token: bool = False,
        candidates: Candidates | None = None,
    ) -> Tensor:
        """Returns logits, [..., vocab], or with `targets` their cross-entropy."""
        hidden = hidden.to(self.compute_dtype)
        weight, cast_copy = self.matrix(), self.working_weight
        if targets is not None and candidates is not None:
            hidden, weight = candidates.select(hidden, weight)
            targets, cast_copy = torch.searchsorted(candidates.ids, targets), None
        if targets is not None:
            return linear_cross_entropy(
                hidden,
                weight,
                targets,
                per_token,
                working_weight=cast_copy,
                chunk_loss=self.compiled_loss if is_fast("compiled_loss") else None,
            )
        if self.packed_weight is not None:
            return linear(hidden, self.packed_weight)
        if cast_copy is None or torch.is_grad_enabled():
            return linear(hidden, weight.to(hidden.dtype))
        return linear(hidden, cast_copy[: len(weight)])

    def matrix(self) -> Tensor:
        return self.weight


def make_norm(settings: ModelSettings) -> nn.Module:
    kind = RMSNorm if settings.norm == "rms" else LayerNorm
    return kind(settings.width, eps=settings.norm_eps)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight, self.bias, self.eps)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class WorkingWeights:
    """Gives each fp32 master weight a 16-bit copy, so that it is cast only once per step.

    A weight that is stored in 16 bits gets none, since the copy would take as much again.
    """

    def __init__(self, model: nn.Module) -> None:
        self._masters: list[Tensor] = []
        self._copies: list[Tensor] = []
        for module in model.modules():
            if not isinstance(module, CastWeight | Head) or not module.weight.is_floating_point():
                continue
            if module.weight.dtype == torch.float32 != module.compute_dtype:
                master, dtype = module.weight.detach(), module.compute_dtype
                if isinstance(module, Head):
                    shape = padded_vocab_size(len(master)), master.size(1)
                    module.working_weight = master.new_zeros(shape, dtype=dtype)
                else:
                    module.working_weight = torch.zeros_like(master, dtype=dtype)
                self._masters.append(local(master))
                self._copies.append(local(module.working_weight)[: len(local(master))])

    def refresh(self) -> None:
        """Call after the master weights change, and before the next forward pass."""
        if self._masters:
            torch_compat.foreach_copy_(self._copies, self._masters)
