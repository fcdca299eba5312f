"""Muon (Jordan et al., 2024): SGD with Nesterov momentum, whose update is orthogonalised.

Matrices of the same shape are processed as one batch, and the ranks divide the batches among them.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stoker import torch_compat
from stoker.dtensor import (
    full_stack,
    local,
    local_shard_of,
    placed_like,
    redistributed_like,
    stage_group,
    stage_rank_and_size,
    with_unsharded_matrices,
)
from stoker.optim.lean import LeanOptimizer, as_rows, pieces

# The coefficients of Keller Jordan's quintic. Five iterations bring most singular values to
# between 0.7 and 1.2.
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
WIDE_RATIO = 2  # From this aspect ratio on, `_whitening` takes fewer FLOPs than the plain loop.


def max_batch_elements(on_cpu: bool) -> int:
    """The most elements in one batch. On a CPU, larger ones would page-fault at every iteration."""
    return 1 << 22 if on_cpu else 1 << 26


def orthogonalize(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Moves the singular values of each of [count, rows, columns] to about 1, by Newton-Schulz."""
    a, b, c = NEWTON_SCHULZ
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices  # [count, short side, long side]
    # The iteration converges only if no singular value is above 1.
    x = (x / torch.linalg.matrix_norm(x, keepdim=True).clamp_min(1e-12)).to(dtype)
    if dtype == torch.float32 and x.size(2) >= WIDE_RATIO * x.size(1):
        x = _whitening(x @ x.mT) @ x
        return x.mT if tall else x
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT  # [count, short side, short side]
        # x = a x + (b gram + c gram^2) x
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def _whitening(gram: Tensor) -> Tensor:
    """The matrix M for which M @ x is x after all iterations. It needs `gram` = x @ x.T in fp32."""
    a, b, c = NEWTON_SCHULZ

    def factor_for(gram: Tensor) -> Tensor:
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        return factor

    product = factor = factor_for(gram)
    for _ in range(NEWTON_SCHULZ_STEPS - 1):
        gram = factor @ gram @ factor
        factor = factor_for(gram)
        product = factor @ product
    return product


class Muon(LeanOptimizer):
    moments = ("momentum",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        iteration_dtype: torch.dtype = torch.float32,
        state_bits: int = 32,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, defaults, state_bits)
        self.iteration_dtype = iteration_dtype

    def update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        for buckets in _buckets_by_rank([w for w in weights if w.ndim == 2]):
            self._update(buckets, group)
        for experts in (w for w in weights if w.ndim == 3):
            self._update_experts(experts, group)

    def _update(self, buckets: list[list[Tensor]], group: dict[str, Any]) -> None:
        """Rank r orthogonalises bucket r. Each bucket is communicated as one tensor."""
        rank, ranks = stage_rank_and_size()
        local_updates = None
        for owner, weights in enumerate(buckets):
            # Every rank takes part in gathering each bucket, [count, rows, columns].
            directions = full_stack(self._directions(weights, group["momentum"]), weights[0])
            if owner == rank:
                local_updates = directions
        if local_updates is not None:
            local_updates = orthogonalize(local_updates, self.iteration_dtype).contiguous()
        for owner, weights in enumerate(buckets):
            shape, device = (len(weights), *weights[0].shape), weights[0].device
            updates = local_updates if owner == rank else None
            if updates is None:
                updates = torch.empty(shape, dtype=self.iteration_dtype, device=device)
            if ranks > 1:
                dist.broadcast(updates, group=stage_group(), group_src=owner)
            self._apply(weights, updates, functools.partial(local_shard_of, like=weights[0]), group)

    def _update_experts(self, weight: Tensor, group: dict[str, Any]) -> None:
        """Each expert's matrix is orthogonalised on its own, by the ranks that hold it."""
        (direction,) = self._directions([weight], group["momentum"])  # [experts, rows, columns]
        matrices = with_unsharded_matrices(placed_like(direction, weight))
        batch_size = max(max_batch_elements(weight.is_cpu) // weight.shape[1:].numel(), 1)
        parts = [
            orthogonalize(batch, self.iteration_dtype)
            for batch in local(matrices).split(batch_size)
        ]

        def to_local_shard(step: Tensor) -> Tensor:
            return local(redistributed_like(placed_like(step, matrices), weight))

        self._apply([weight], torch.cat(parts).contiguous()[None], to_local_shard, group)

    def _directions(self, weights: list[Any], momentum: float) -> Tensor:
        """Updates the momentum, and returns this rank's shards of the Nesterov directions."""
        gradients = torch.stack([local(weight.grad) for weight in weights]).float()
        skipped = self.found_inf.to(gradients.device)
        gradients.masked_fill_(skipped.bool(), 0)  # A factor of zero would not stop a NaN.
        if self.state_bits == 8:
            for weight, gradient in zip(weights, map(as_rows, gradients), strict=True):
                for rows in pieces(weight):
                    buffer = self.read_moment(weight, "momentum", rows)
                    buffer = buffer.lerp(gradient[rows], 1 - momentum)
                    self.write_moment(weight, "momentum", rows, buffer)
                    gradient[rows].lerp_(buffer, momentum)
            return gradients
        buffers = [local(self.state[weight]["momentum"]) for weight in weights]
        new_buffers = torch.stack(buffers).lerp_(gradients, (1 - momentum) * (1 - skipped))
        torch_compat.foreach_copy_(buffers, new_buffers.unbind())
        return gradients.lerp_(new_buffers, momentum)

    def _apply(
        self,
        weights: list[Tensor],
        updates: Tensor,
        to_local_shard: Callable[[Tensor], Tensor],
        group: dict[str, Any],
    ) -> None:
        lr, decay = group["lr"] * (1 - self.found_inf.to(updates.device)), group["weight_decay"]
        rows, columns = weights[0].shape[-2:]
        # A tall matrix takes a larger step, so that the update's RMS depends only on its fan-in.
        steps = updates.float().mul_(-lr * math.sqrt(max(1, rows / columns)))
        local_steps = list(map(to_local_shard, steps))
        if self.rounds_stochastically:
            for weight, step in zip(weights, local_steps, strict=True):
                change = as_rows(step.contiguous())
                for piece in pieces(weight):
                    self.add_to_weight(weight, piece, change[piece], lr * decay)
            return
        shards = [local(weight) for weight in weights]
        if decay:
            torch_compat.foreach_mul_(shards, 1 - lr * decay)
        torch_compat.foreach_add_(shards, local_steps)


def _buckets_by_rank(parameters: Iterable[Tensor]) -> Iterator[list[list[Tensor]]]:
    """Yields lists of buckets, at most one for each rank. A bucket's matrices have one shape."""
    _, ranks = stage_rank_and_size()
    by_shape = defaultdict(list)
    for parameter in parameters:
        by_shape[parameter.shape, getattr(parameter, "placements", None)].append(parameter)
    for same_shape in by_shape.values():
        max_size = max(max_batch_elements(same_shape[0].is_cpu) // same_shape[0].numel(), 1)
        size = min(max_size, math.ceil(len(same_shape) / ranks))
        buckets = [same_shape[start : start + size] for start in range(0, len(same_shape), size)]
        yield from (buckets[start : start + ranks] for start in range(0, len(buckets), ranks))
