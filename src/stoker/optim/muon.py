"""Muon: Nesterov momentum, orthogonalised. Matrices of one shape are processed as one batch."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stoker import torch_compat
from stoker.distributed.dtensor import (
    local,
    part_of,
    placed_like,
    redistributed_like,
    stage_group,
    stage_rank_and_size,
    whole_stack,
    with_whole_matrices,
)

# Keller Jordan's quintic: five rounds bring most singular values within 0.7 to 1.2.
NEWTON_SCHULZ, ROUNDS = (3.4445, -4.7750, 2.0315), 5
WIDE = 2  # The aspect ratio from which `_whitening` takes fewer FLOPs.


def batch_elements(on_cpu: bool) -> int:
    """On a CPU, larger temporaries would page-fault at every Newton-Schulz iteration."""
    return 1 << 22 if on_cpu else 1 << 26


def orthogonalise(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Each of [count, rows, columns] with its singular values moved to about 1."""
    a, b, c = NEWTON_SCHULZ
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices
    x = (x / torch.linalg.matrix_norm(x, keepdim=True).clamp_min(1e-12)).to(dtype)
    if dtype == torch.float32 and x.size(2) >= WIDE * x.size(1):
        x = _whitening(x @ x.mT) @ x
        return x.mT if tall else x
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def _whitening(gram: Tensor) -> Tensor:
    """All Newton-Schulz iterations as one factor, from the small Gram matrix. Needs fp32."""
    a, b, c = NEWTON_SCHULZ

    def factor_for(gram: Tensor) -> Tensor:
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        return factor

    product = factor = factor_for(gram)
    for _ in range(ROUNDS - 1):
        gram = factor @ gram @ factor
        factor = factor_for(gram)
        product = factor @ product
    return product


class Muon(torch.optim.Optimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        iteration_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self.iteration_dtype = iteration_dtype
        # As in PyTorch's fused optimizers: 1 on the device makes the step change nothing.
        self.found_inf = torch.zeros(())

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [each for each in group["params"] if each.grad is not None]
            for buckets in _rounds([each for each in weights if each.ndim == 2]):
                self._update(buckets, group)
            for experts in (each for each in weights if each.ndim == 3):
                self._update_experts(experts, group)

    def _update(self, buckets: list[list[Tensor]], group: dict[str, Any]) -> None:
        """Rank r orthogonalises bucket r. Each bucket is communicated as one tensor."""
        rank, ranks = stage_rank_and_size()
        own = None
        for owner, weights in enumerate(buckets):
            directions = whole_stack(self._directions(weights, group["momentum"]), weights[0])
            if owner == rank:
                own = directions
        if own is not None:
            own = orthogonalise(own, self.iteration_dtype).contiguous()
        for owner, weights in enumerate(buckets):
            shape, device = (len(weights), *weights[0].shape), weights[0].device
            updates = own if owner == rank else None
            if updates is None:
                updates = torch.empty(shape, dtype=self.iteration_dtype, device=device)
            if ranks > 1:
                dist.broadcast(updates, group=stage_group(), group_src=owner)
            self._apply(weights, updates, functools.partial(part_of, like=weights[0]), group)

    def _update_experts(self, weight: Tensor, group: dict[str, Any]) -> None:
        """Each expert's matrix is orthogonalised on its own, by the ranks that hold it."""
        (direction,) = self._directions([weight], group["momentum"])
        matrices = with_whole_matrices(placed_like(direction, weight))
        at_once = max(batch_elements(weight.is_cpu) // weight.shape[1:].numel(), 1)
        parts = [
            orthogonalise(each, self.iteration_dtype) for each in local(matrices).split(at_once)
        ]

        def own_part(step: Tensor) -> Tensor:
            return local(redistributed_like(placed_like(step, matrices), weight))

        self._apply([weight], torch.cat(parts).contiguous()[None], own_part, group)

    def _directions(self, weights: list[Any], momentum: float) -> Tensor:
        """Updates the momentum, and returns this rank's shards of the Nesterov directions."""
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        stored = [local(self.state[weight]["momentum"]) for weight in weights]
        gradients = torch.stack([local(weight.grad) for weight in weights])
        skipped = self.found_inf.to(gradients.device)
        gradients.masked_fill_(skipped.bool(), 0)  # A factor of zero would not stop a NaN.
        averages = torch.stack(stored).lerp_(gradients, (1 - momentum) * (1 - skipped))
        torch_compat.foreach_copy_(stored, averages.unbind())
        return gradients.lerp_(averages, momentum)

    def _apply(
        self,
        weights: list[Tensor],
        updates: Tensor,
        own_part: Callable[[Tensor], Tensor],
        group: dict[str, Any],
    ) -> None:
        rate, decay = group["lr"] * (1 - self.found_inf.to(updates.device)), group["weight_decay"]
        parts = [local(weight) for weight in weights]
        if decay:
            torch_compat.foreach_mul_(parts, 1 - rate * decay)
        rows, columns = weights[0].shape[-2:]
        steps = updates.float().mul_(-rate * math.sqrt(max(1, rows / columns)))
        torch_compat.foreach_add_(parts, list(map(own_part, steps)))


def _rounds(parameters: Iterable[Tensor]) -> Iterator[list[list[Tensor]]]:
    """Buckets of same-shaped matrices, at most one for each rank at a time."""
    _, ranks = stage_rank_and_size()
    by_kind = defaultdict(list)
    for parameter in parameters:
        by_kind[parameter.shape, getattr(parameter, "placements", None)].append(parameter)
    for alike in by_kind.values():
        most = max(batch_elements(alike[0].is_cpu) // alike[0].numel(), 1)
        size = min(most, math.ceil(len(alike) / ranks))
        buckets = [alike[start : start + size] for start in range(0, len(alike), size)]
        yield from (buckets[start : start + ranks] for start in range(0, len(buckets), ranks))
