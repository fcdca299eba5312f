"""Muon: Nesterov momentum, orthogonalised. Matrices of one shape are processed as one batch."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stoker.sharding import local, part_of, rank_and_size, whole

# Keller Jordan's quintic: five rounds bring most singular values within 0.7 to 1.2.
NEWTON_SCHULZ, ROUNDS = (3.4445, -4.7750, 2.0315), 5
WIDE = 2  # Columns a row from which `_whitening` takes fewer operations.


def batch_elements(on_cpu: bool) -> int:
    """On a CPU, larger temporaries would be fresh pages from the kernel at every round."""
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
    """The same rounds as one factor, worked out on the small side alone. bf16 is too coarse."""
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

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weights in _batches(group["params"]):
                self._update(weights, group["lr"], group["momentum"], group["weight_decay"])

    def _update(self, weights: list[Any], lr: float, momentum: float, decay: float) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        gradients = [local(weight.grad) for weight in weights]
        averages = [local(self.state[weight]["momentum"]) for weight in weights]
        torch._foreach_lerp_(averages, gradients, 1 - momentum)
        # The gradients become the directions, which spares a copy of them.
        torch._foreach_lerp_(gradients, averages, momentum)
        rows, columns = weights[0].shape
        size = lr * math.sqrt(max(1, rows / columns))
        if decay:
            torch._foreach_mul_([local(weight) for weight in weights], 1 - lr * decay)
        for weight, update in zip(weights, self._orthogonalised(weights), strict=True):
            local(weight).sub_(part_of(update, weight), alpha=size)

    def _orthogonalised(self, weights: list[Any]) -> Iterator[Tensor]:
        """Whole matrices, in order. The ranks take them in turn, and share the results."""
        rank, ranks = rank_and_size()
        directions = (whole(weight.grad) for weight in weights)
        own = [each for index, each in enumerate(directions) if index % ranks == rank]
        done = iter(orthogonalise(torch.stack(own), self.iteration_dtype) if own else ())
        for index, weight in enumerate(weights):
            if index % ranks == rank:
                update = next(done)
            else:
                update = torch.empty(weight.shape, dtype=self.iteration_dtype, device=weight.device)
            if ranks > 1:
                update = update.contiguous()
                dist.broadcast(update, index % ranks)
            yield update


def _batches(parameters: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    _, ranks = rank_and_size()
    by_shape = defaultdict(list)
    for parameter in parameters:
        if parameter.grad is not None:
            by_shape[parameter.shape].append(parameter)
    for shape, alike in by_shape.items():
        size = max(batch_elements(alike[0].is_cpu) // shape.numel(), 1) * ranks
        yield from (alike[start : start + size] for start in range(0, len(alike), size))
