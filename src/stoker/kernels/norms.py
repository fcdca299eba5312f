"""RMSNorm and LayerNorm over the last dimension. Sums are in fp32; the result has x's dtype."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from stoker import torch_compat
from stoker.kernels.switch import is_fast

_ZERO = torch.zeros((), dtype=torch.bfloat16, device="cpu")


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if _uses_reference():
        return torch.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)
    if x.is_cpu and _rounds_as_in_training(x):
        return _CpuRMSNorm.apply(x, weight.float(), eps)
    if x.is_cpu and x.numel() == x.size(-1) and x.dtype == weight.dtype == torch.bfloat16:
        # For one token, op dispatch dominates, and PyTorch's CPU version runs a dozen ops.
        mean_square = torch.linalg.vector_norm(x, dtype=torch.float32).item() ** 2 / x.size(-1)
        return torch.addcmul(_ZERO, x, weight, value=(mean_square + eps) ** -0.5)
    return torch.rms_norm(x, weight.shape, weight.to(x.dtype), eps)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    # With 16-bit inputs, the CPU kernel accumulates the weight's gradient in 16 bits: inaccurate.
    if _uses_reference() or (x.is_cpu and _rounds_as_in_training(x)):
        normed = torch.layer_norm(x.float(), weight.shape, weight.float(), bias.float(), eps)
        return normed.to(x.dtype)
    return torch.layer_norm(x, weight.shape, weight.to(x.dtype), bias.to(x.dtype), eps)


def _rounds_as_in_training(x: Tensor) -> bool:
    """True except in decoding, so that DPO's reference model rounds exactly as the policy does."""
    is_decoding = torch.is_inference_mode_enabled() or (x.ndim > 2 and x.size(1) == 1)
    return torch.is_grad_enabled() or not is_decoding


def _uses_reference() -> bool:
    """Compiled code takes the plain PyTorch path too, since the compiler fuses its casts away."""
    return torch.compiler.is_compiling() or not is_fast("norm")


class _CpuRMSNorm(torch.autograd.Function):
    """PyTorch has no fused RMSNorm on CPU, and its backward reads the input a dozen times.

    LayerNorm's fused backward, given a mean of zero, differs only by one number per row.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float()  # [..., 1]
        scale = length.square_().div_(x.size(-1)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale.to(x.dtype)).mul_(weight.to(x.dtype))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        grad, in_fp32 = grad.contiguous(), x.dtype == torch.float32
        # In 16 bits, the kernel would sum the weight's gradient in 16 bits.
        output_mask = [True, in_fp32, False]
        grad_x, grad_weight, _ = torch_compat.layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, output_mask
        )
        if not in_fp32:
            grad_weight = scale.to(x.dtype).view(1, -1).mm((grad * x).flatten(0, -2))[0]
        # LayerNorm's backward subtracted this term, for a mean that RMSNorm does not take.
        mean_term = (grad @ weight.to(x.dtype)).unsqueeze_(-1) * scale / x.size(-1)
        return grad_x.add_(mean_term.to(x.dtype)), grad_weight, None
