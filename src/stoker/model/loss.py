"""The head and the cross-entropy, a chunk of positions at a time, so full logits never exist."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from stoker.model.linear import add_onednn_weight_gradient, linear, onednn_linear, suits_onednn

# On CPU a chunk should stay in the cache, yet have enough rows to repay reading the head.
CPU_CHUNK_LOGITS, CPU_MIN_ROWS = 1 << 22, (192, 512)
GPU_CHUNK_LOGITS, GPU_MIN_ROWS = 1 << 28, 1024

SMALLEST_SHARE = 1e-30

ChunkLoss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Head(nn.Module):
    def __init__(self, width: int, vocab_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, width))
        self.chunk_loss: ChunkLoss | None = None

    def forward(self, hidden: Tensor, targets: Tensor | None = None) -> Tensor:
        """Logits; or, given a target for each row of `hidden`, the summed cross-entropy."""
        if targets is None:
            return linear(hidden, self.weight)
        return chunked_cross_entropy(hidden, self.weight, targets, None, self.chunk_loss)


def default_chunk_rows(vocab_size: int, width: int, on_cpu: bool) -> int:
    if on_cpu:
        fewest, most = CPU_MIN_ROWS
        return max(CPU_CHUNK_LOGITS // vocab_size, min(max(width, fewest), most))
    return max(GPU_CHUNK_LOGITS // vocab_size, GPU_MIN_ROWS)


def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    chunk_rows: int | None = None,
    loss_and_gradient: ChunkLoss | None = None,
) -> Tensor:
    """`loss_and_gradient` is for a compiled one, or a `weight` that is part of the vocabulary."""
    device = hidden.device.type
    chunk_rows = chunk_rows or default_chunk_rows(len(weight), weight.size(1), hidden.is_cpu)
    of_chunk = loss_and_gradient or (_in_one_pass if hidden.is_cpu else _loss_and_gradient)
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        return _ChunkedCrossEntropy.apply(
            hidden, weight, targets, chunk_rows, of_chunk, dtype, torch.is_grad_enabled()
        )


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so that none is recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        chunk_rows: int,
        of_chunk: ChunkLoss,
        dtype: torch.dtype,
        training: bool,
    ) -> Tensor:
        grad_hidden = torch.empty_like(hidden) if training else None
        grad_weight = None
        if training and ctx.needs_input_grad[1]:
            grad_weight = torch.zeros_like(weight, dtype=torch.float32)
        vocab_size = len(weight)
        if weight.dtype != dtype:
            # It is copied anyway, and tensor cores want every side of a product aligned.
            weight = F.pad(weight.to(dtype), (0, 0, 0, _padded(vocab_size) - vocab_size))
        loss = hidden.new_zeros((), dtype=torch.float32)
        by_onednn = suits_onednn(hidden, weight)
        scratch_rows = 0 if by_onednn else min(chunk_rows, len(hidden))
        scratch = weight.new_empty(scratch_rows, _padded(vocab_size))

        def logits_of(rows: Tensor) -> Tensor:
            if by_onednn:
                return onednn_linear(rows, weight)
            logits = scratch[: len(rows)]
            torch.mm(rows, weight.T, out=logits[:, : len(weight)])
            logits[:, vocab_size:] = -torch.inf
            return logits

        for start in range(0, len(hidden), chunk_rows):
            chunk = slice(start, start + chunk_rows)
            rows = hidden[chunk].to(dtype)
            chunk_loss, grad_logits = of_chunk(logits_of(rows), targets[chunk, None])
            if of_chunk is _in_one_pass and chunk_loss.isinf():
                chunk_loss, grad_logits = _loss_and_gradient(logits_of(rows), targets[chunk, None])
            loss += chunk_loss
            grad_logits = grad_logits[:, : len(weight)]
            if grad_hidden is not None:
                grad_hidden[chunk] = (
                    onednn_linear(grad_logits, weight.T) if by_onednn else grad_logits @ weight
                )
            if grad_weight is not None and by_onednn:
                add_onednn_weight_gradient(grad_weight, grad_logits, rows)
            elif grad_weight is not None and dtype == torch.float32:
                grad_weight.addmm_(grad_logits.T[:vocab_size], rows)
            elif grad_weight is not None:
                grad_weight += (grad_logits.T @ rows)[:vocab_size]
            del grad_logits  # Or two chunks of logits would meet.
        ctx.gradients = grad_hidden, grad_weight
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled in place and handed over, as the head's gradient is among the largest tensors.
        gradients, ctx.gradients = ctx.gradients, None
        scaled = [None if grad is None else grad.mul_(grad_loss) for grad in gradients]
        return *scaled, None, None, None, None, None


def _padded(row_length: int) -> int:
    """An odd multiple of 64: aligned for tensor cores, while a power of two thrashes CPU caches."""
    return (-(-row_length // 64) | 1) * 64


def _loss_and_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss, and softmax minus one-hot. May overwrite `logits`."""
    scores = logits.float()
    below_top = scores.amax(1, keepdim=True) - scores.gather(1, targets)
    shares = torch.softmax(scores, dim=1, out=scores)
    # Through the top share, which cannot underflow as the target's can.
    loss = (below_top - shares.amax(1, keepdim=True).log()).sum()
    shares.scatter_add_(1, targets, torch.full_like(below_top, -1))
    return loss, shares.to(logits.dtype)


def _in_one_pass(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The same, but infinite where a target's share underflows. A CPU can look, and try again."""
    scores = logits.float()
    shares = torch.softmax(scores, dim=1, out=scores)
    own = shares.gather(1, targets)
    shares.scatter_(1, targets, own - 1)
    return -F.threshold(own, SMALLEST_SHARE, 0).log().sum(), shares.to(logits.dtype)


def compiled_chunk_loss() -> ChunkLoss:
    """One kernel that never stores the logits in fp32."""

    def pure(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        scores = logits.float()
        log_total = scores.logsumexp(1, keepdim=True)
        is_target = torch.arange(scores.size(1), device=scores.device) == targets
        gradient = (scores - log_total).exp() - is_target.float()
        return (log_total - scores.gather(1, targets)).sum(), gradient.to(logits.dtype)

    kernel = torch.compile(pure, fullgraph=True)

    def for_any_rows(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        for each in (logits, targets):
            torch._dynamo.maybe_mark_dynamic(each, 0)
        return kernel(logits, targets)

    return for_any_rows
