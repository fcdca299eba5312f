"""Fused linear head and cross-entropy, in chunks, so the full logits are never materialised."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from stoker import torch_compat
from stoker.kernels.matmul import add_onednn_weight_gradient, onednn_linear, suits_onednn
from stoker.kernels.switch import is_fast

# On CPU a chunk should fit in cache, yet have enough rows to amortise reading the head.
CPU_CHUNK_LOGITS = 1 << 22
# By element size in bytes: the bounds on a chunk's fewest rows, which grow with the model's width.
CPU_MIN_ROWS = {4: (192, 512), 2: (512, 1024)}
GPU_CHUNK_LOGITS, GPU_MIN_ROWS = 1 << 28, 1024

SMALLEST_PROBABILITY = 1e-30
FP16_COLUMN_SUM, SMALLEST_COLUMN_SUM = 2.0**15, 1e-15

# From a chunk's logits and its column of targets: each row's loss, and softmax minus one-hot.
ChunkLoss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def default_chunk_rows(vocab_size: int, width: int, on_cpu: bool, value_bytes: int) -> int:
    if on_cpu:
        fewest, most = CPU_MIN_ROWS[value_bytes]
        return max(CPU_CHUNK_LOGITS // vocab_size, min(max(width * 4 // value_bytes, fewest), most))
    return max(GPU_CHUNK_LOGITS // vocab_size, GPU_MIN_ROWS)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    per_token: bool = False,
    *,
    working_weight: Tensor | None = None,
    chunk_rows: int | None = None,
    chunk_loss: ChunkLoss | None = None,
    vocab_is_split: bool = False,
) -> Tensor:
    """The loss of `hidden @ weight.T` in fp32: summed, or minus each target's log-probability.

    It computes in the precision of `hidden`, and `working_weight` is `weight` in that precision.
    Where `weight` is one rank's part of the vocabulary, only `chunk_loss` can give the loss.
    """
    rows = chunk_rows or default_chunk_rows(
        len(weight), weight.size(1), hidden.is_cpu, hidden.element_size()
    )
    if not is_fast("cross_entropy") and not vocab_is_split:
        # It holds several fp32 copies of a chunk, and must not set the run's peak memory.
        losses = _Reference.apply(hidden, weight, targets, -(-rows // 8))
        return losses if per_token else losses.sum()
    if working_weight is None:
        working_weight = weight.detach()
    if working_weight.dtype != hidden.dtype:
        padding = padded_vocab_size(len(weight)) - len(weight)
        working_weight = F.pad(working_weight.to(hidden.dtype), (0, 0, 0, padding))
    usual = _cpu_chunk_loss if hidden.is_cpu else stable_chunk_loss
    sweep = _Sweep(working_weight, len(weight), targets, rows, chunk_loss or usual)
    if per_token:
        return _TokenLosses.apply(hidden, weight, sweep)
    return _SummedLoss.apply(hidden, weight, sweep, torch.is_grad_enabled())


def _plain_losses(rows: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    logits = F.linear(rows, weight.to(rows.dtype))
    return F.cross_entropy(logits.float(), targets, reduction="none")


class _Reference(torch.autograd.Function):
    """Plain PyTorch, a chunk at a time, with the logits made again for the backward pass.

    `checkpoint` would keep a small object for each chunk, and those fragment the heap by gigabytes.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, rows: int) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.chunks = [slice(start, start + rows) for start in range(0, len(hidden), rows)]
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        for chunk in ctx.chunks:
            losses[chunk] = _plain_losses(hidden[chunk], weight, targets[chunk])
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets = ctx.saved_tensors
        weight = weight.detach().requires_grad_(ctx.needs_input_grad[1])
        grad_hidden = torch.empty_like(hidden)
        for chunk in ctx.chunks:
            rows = hidden[chunk].detach().requires_grad_()
            with torch.enable_grad():
                _plain_losses(rows, weight, targets[chunk]).backward(grad_losses[chunk])
            grad_hidden[chunk] = rows.grad
        if weight.requires_grad and weight.grad is None:  # There were no targets.
            weight.grad = torch.zeros_like(weight)
        return grad_hidden, weight.grad, None, None


@dataclass
class _Sweep:
    """One pass over the positions, which takes each chunk's gradient while it has its logits."""

    weight: Tensor  # It may have rows of padding after the vocabulary's.
    vocab_size: int
    targets: Tensor
    chunk_rows: int
    chunk_loss: ChunkLoss

    def __call__(
        self, hidden: Tensor, needs_grad: tuple[bool, ...], row_scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Each row's loss, and the gradients of the losses' sum, weighted by `row_scales`."""
        weight, vocab_size = self.weight, self.vocab_size
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        grad_hidden = torch.empty_like(hidden) if needs_grad[0] else None
        grad_weight = None
        if needs_grad[1]:
            grad_weight = torch.zeros_like(weight[:vocab_size], dtype=torch.float32)
        by_onednn = suits_onednn(hidden, weight)

        def logits_of(rows: Tensor) -> Tensor:
            if by_onednn:
                return onednn_linear(rows, weight)
            logits = rows.new_empty(len(rows), padded_vocab_size(vocab_size))
            torch.mm(rows, weight.T, out=logits[:, : len(weight)])
            logits[:, vocab_size:] = -torch.inf
            return logits

        for start in range(0, len(hidden), self.chunk_rows):
            chunk = slice(start, start + self.chunk_rows)
            rows, targets = hidden[chunk], self.targets[chunk, None]
            losses[chunk], grad_logits = self.chunk_loss(logits_of(rows), targets)
            if self.chunk_loss is _cpu_chunk_loss and losses[chunk].isinf().any():
                losses[chunk], grad_logits = stable_chunk_loss(logits_of(rows), targets)
            grad_logits = grad_logits[:, : len(weight)]
            if grad_hidden is not None:
                grad_hidden[chunk] = (
                    onednn_linear(grad_logits, weight.T) if by_onednn else grad_logits @ weight
                )
            if grad_weight is not None:
                rows = rows if row_scales is None else rows * row_scales[chunk]
                _add_weight_gradient(grad_weight, grad_logits, rows, by_onednn)
            del grad_logits  # Or two chunks of logits would be alive at once.
        if grad_hidden is not None and row_scales is not None:
            grad_hidden.mul_(row_scales)
        return losses, grad_hidden, grad_weight


def _add_weight_gradient(total: Tensor, grad_logits: Tensor, rows: Tensor, by_onednn: bool) -> None:
    """`total += grad_logits.T @ rows`: [vocabulary, width] += [vocabulary, n] @ [n, width]."""
    if by_onednn:
        add_onednn_weight_gradient(total, grad_logits, rows)
    elif grad_logits.dtype == torch.float32:
        total.addmm_(grad_logits.T, rows)
    elif grad_logits.dtype == torch.bfloat16:
        total += (grad_logits.T @ rows.bfloat16())[: len(total)]
    else:
        # A sum over a whole chunk can pass fp16's 65,504. No logit's gradient is above 1, so none
        # does once each column's magnitudes sum to less. A power of two divides with no rounding.
        sums = rows.abs().sum(0, dtype=torch.float32).clamp_(min=SMALLEST_COLUMN_SUM)
        divisors = (sums / FP16_COLUMN_SUM).log2_().ceil_().exp2_()
        total.addcmul_((grad_logits.T @ (rows / divisors).half())[: len(total)], divisors)


class _SummedLoss(torch.autograd.Function):
    """The upstream gradient is one scalar, so the gradients are computed in the forward pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, sweep: _Sweep, training: bool) -> Tensor:
        needs_grad = ctx.needs_input_grad if training else (False, False)
        losses, *ctx.gradients = sweep(hidden, needs_grad)
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled in place and handed over, as the head's gradient is among the largest tensors.
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if grad is None else grad.mul_(grad_loss) for grad in gradients), None, None


class _TokenLosses(torch.autograd.Function):
    """The upstream gradient differs by row, so the backward pass recomputes the logits."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, sweep: _Sweep) -> Tensor:
        ctx.save_for_backward(hidden)
        ctx.sweep = sweep
        return sweep(hidden, (False, False))[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        _, *gradients = ctx.sweep(*ctx.saved_tensors, ctx.needs_input_grad, grad_losses[:, None])
        return *gradients, None


def padded_vocab_size(vocab_size: int) -> int:
    """An odd multiple of 64: aligned for tensor cores, while a power of two thrashes CPU caches."""
    return (-(-vocab_size // 64) | 1) * 64


def stable_chunk_loss(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """May overwrite `logits`."""
    scores = logits.float()
    below_top = scores.amax(1, keepdim=True) - scores.gather(1, targets)
    probabilities = torch.softmax(scores, dim=1, out=scores)
    # Computed via the largest probability, which cannot underflow as the target's can.
    losses = below_top - probabilities.amax(1, keepdim=True).log()
    probabilities.scatter_add_(1, targets, torch.full_like(below_top, -1))
    return losses[:, 0], probabilities.to(logits.dtype)


def _cpu_chunk_loss(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """In place. Infinite if a target's probability underflows; the caller then falls back."""
    if logits.dtype == torch.float16:  # Most probabilities would underflow.
        return stable_chunk_loss(logits, targets)
    probabilities = torch.softmax(logits, dim=1, out=logits)
    at_target = torch.arange(len(logits)), targets[:, 0]  # `scatter_` would copy all to fp32.
    own = F.threshold(probabilities[at_target].float(), SMALLEST_PROBABILITY, 0)
    if logits.dtype == torch.float32:
        others = 1 - own
    else:  # bf16 rounds a probability above 0.998 to 1, but keeps the small ones well.
        probabilities[at_target] = 0
        others = probabilities.sum(1).float()
    probabilities[at_target] = -others.to(logits.dtype)
    return (others / own).log1p(), probabilities


def compiled_chunk_loss() -> ChunkLoss:
    """One kernel that never stores the logits in fp32."""

    def pure(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        scores = logits.float()
        log_total = scores.logsumexp(1, keepdim=True)
        is_target = torch.arange(scores.size(1), device=scores.device) == targets
        gradient = (scores - log_total).exp() - is_target.float()
        return (log_total - scores.gather(1, targets))[:, 0], gradient.to(logits.dtype)

    kernel = torch.compile(pure, fullgraph=True)

    def for_any_rows(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        for each in (logits, targets):
            torch_compat.mark_length_dynamic(each)
        return kernel(logits, targets)

    return for_any_rows
