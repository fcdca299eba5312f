"""Collectives that autograd can differentiate."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _all_reduced(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(tensor, group=group)
    return tensor


class AllReduceInForward(torch.autograd.Function):
    """All-reduce in the forward pass, identity in the backward pass."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        return _all_reduced(tensor, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class AllReduceInBackward(torch.autograd.Function):
    """Identity in the forward pass, all-reduce in the backward pass."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _all_reduced(grad, ctx.group), None


class AllToAll(torch.autograd.Function):
    """Sends `send_counts[r]` rows to rank r and receives `recv_counts[r]`. None splits evenly."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        group: dist.ProcessGroup,
        send_counts: Sequence[int] | None,
        recv_counts: Sequence[int] | None,
    ) -> Tensor:
        ctx.reversed_exchange = group, recv_counts, send_counts
        total = len(rows) if recv_counts is None else sum(recv_counts)
        received = rows.new_empty(total, *rows.shape[1:])
        dist.all_to_all_single(received, rows.contiguous(), recv_counts, send_counts, group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return AllToAll.apply(grad, *ctx.reversed_exchange), None, None, None
