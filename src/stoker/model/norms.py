import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx, once_differentiable

from stoker.config import ModelSettings


def make_norm(settings: ModelSettings) -> nn.Module:
    kind = RMSNorm if settings.norm == "rms" else LayerNorm
    return kind(settings.width, eps=settings.norm_eps)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        # Sharding may hand the gains over in 16 bits.
        return torch.layer_norm(
            x, self.weight.shape, self.weight.float(), self.bias.float(), self.eps
        )


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            return _CpuRMSNorm.apply(x.float(), self.weight.float(), self.eps).to(x.dtype)
        return torch.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.eps).to(
            x.dtype
        )


class _CpuRMSNorm(torch.autograd.Function):
    """PyTorch has no fused RMSNorm on CPU, and its backward makes a dozen passes over the input.

    LayerNorm's fused backward with a mean of zero differs only by a term that is one number a row.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = length.square_().div_(x.size(-1)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors  # type: ignore[attr-defined]
        grad = grad.contiguous()
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
        )
        with torch.autocast("cpu", enabled=False):
            centring = (grad @ weight).unsqueeze_(-1).mul_(scale).div_(x.size(-1))
        return grad_x.add_(centring), grad_weight, None
