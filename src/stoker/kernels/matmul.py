"""Matrix products: `F.linear`, and the ways around it where a CPU has a faster one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from stoker import torch_compat
from stoker.kernels import cpu
from stoker.kernels.switch import is_fast

FEWEST_WEIGHTS_A_THREAD = 32_768
# oneDNN builds and keeps a kernel for each shape, so it only gets large ones that will come again.
FEWEST_ONEDNN_MULTIPLICATIONS, ONEDNN_ROW_MULTIPLE = 1 << 25, 64
ONEDNN_BLOCK_ROWS = 4000
FEW_ROWS, FEWEST_WEIGHTS_FOR_FEW_ROWS = range(4, 17), 1 << 18


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not x.is_cpu or torch.compiler.is_compiling() or not is_fast("matmul"):
        return F.linear(x, weight, bias)
    if torch.is_inference_mode_enabled() and x.numel() == x.size(-1):
        if x.dtype == torch.bfloat16:
            return _bf16_gemv(x, weight, bias)
        if cpu.IS_AMD:
            return _threaded_gemv(x, weight, bias)
    if _has_few_rows(x, weight):
        y = onednn_linear(weight, x.reshape(-1, x.size(-1))).T.contiguous().view(*x.shape[:-1], -1)
        return y if bias is None else y.add_(bias)
    if suits_onednn(x, weight):
        return _OneDnnLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def _has_few_rows(x: Tensor, weight: Tensor) -> bool:
    """Batched decoding. With the sides swapped, oneDNN repacks the rows and not the weight."""
    return (
        cpu.IS_AMD
        and not torch.is_grad_enabled()
        and torch.backends.mkldnn.is_available()
        and x.dtype == weight.dtype == torch.float32
        and type(weight) in (Tensor, nn.Parameter)
        and x.shape[:-1].numel() in FEW_ROWS
        and weight.numel() >= FEWEST_WEIGHTS_FOR_FEW_ROWS
    )


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    """For plain fp32 tensors. PyTorch itself gives oneDNN the bf16 ones."""
    return (
        cpu.ONEDNN_BEATS_MKL
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and type(weight) in (Tensor, nn.Parameter)
        and x.numel() * len(weight) >= FEWEST_ONEDNN_MULTIPLICATIONS
        and x.shape[:-1].numel() % ONEDNN_ROW_MULTIPLE == 0
    )


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Records no gradient."""
    return torch_compat.onednn_linear(x, weight, bias)


def add_onednn_weight_gradient(total: Tensor, grad: Tensor, x: Tensor) -> None:
    """`total += grad.T @ x` for a tall weight, in blocks that keep oneDNN's copies small."""
    columns = x.T.contiguous()
    blocks = zip(total.split(ONEDNN_BLOCK_ROWS), grad.split(ONEDNN_BLOCK_ROWS, 1), strict=True)
    for block, its_grad in blocks:
        block += onednn_linear(columns, its_grad.contiguous().T).T


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        rows = grad.reshape(-1, len(weight))
        return (
            onednn_linear(grad, weight.T) if needs_x else None,
            onednn_linear(rows.T, x.reshape(len(rows), -1).T) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


def _threaded_gemv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Splits the weight across threads as a batched matmul. On Intel that would halve the speed."""
    rows, width = weight.shape
    parts = min(torch.get_num_threads(), rows * width // FEWEST_WEIGHTS_A_THREAD, rows)
    if parts < 2:
        return F.linear(x, weight, bias)
    even, column = rows - rows % parts, x.reshape(1, width).T  # Other strides take a slow kernel.
    y = torch.bmm(weight[:even].view(parts, -1, width), column.expand(parts, -1, -1)).view(-1, 1)
    y = (y if even == rows else torch.cat([y, weight[even:] @ column])).view(*x.shape[:-1], rows)
    return y if bias is None else y.add_(bias)


def _bf16_gemv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """PyTorch's own kernel reads the weight once. oneDNN would first repack it, at every call."""
    with torch_compat.onednn_disabled():
        y = torch.mv(weight, x.ravel()) if bias is None else torch.addmv(bias, weight, x.ravel())
    return y.view(*x.shape[:-1], -1)
