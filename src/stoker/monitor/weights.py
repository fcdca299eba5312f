"""Norms, stable ranks and update sizes of weights and gradients, in any parallel layout."""

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from stoker.dtensor import (
    all_gather_objects,
    all_gather_stages,
    all_reduce_in_stage,
    full_tensor,
    local,
    local_squared_norms,
    merge_across_stages,
    replica_count,
    stacked,
)
from stoker.monitor.selection import layer_of

MOMENT_TAGS = {
    "exp_avg": "adam_m_norm",
    "exp_avg_sq": "adam_v_norm",
    "momentum": "momentum_norm",
    "momentum_buffer": "momentum_norm",
}
SAMPLED_ELEMENTS = 1 << 16


def grouped_norms(tagged: Iterable[tuple[str, Tensor]]) -> dict[str, float]:
    """One norm for each tag, over all the tensors that have it."""
    pairs = list(tagged)
    tensors = [tensor for _, tensor in pairs]
    squares = all_reduce_in_stage(local_squared_norms(tensors)).tolist() if pairs else []
    totals: dict[str, float] = defaultdict(float)
    stage_squares = [(tag, square) for (tag, _), square in zip(pairs, squares, strict=True)]
    for tag, square in itertools.chain(*all_gather_stages(stage_squares)):
        totals[tag] += square
    return {tag: math.sqrt(total) for tag, total in totals.items()}


def layer_gradient_norms(parameters: Mapping[str, Tensor], loss_scale: float) -> dict[str, float]:
    gradients = ((layer_of(name), p.grad) for name, p in parameters.items() if p.grad is not None)
    norms = grouped_norms(gradients)
    return {f"layer_grad_norm/{layer}": norm / loss_scale for layer, norm in norms.items()}


def moment_norms(
    parameters: Mapping[str, Tensor], optimizers: Iterable[torch.optim.Optimizer]
) -> dict[str, float]:
    return grouped_norms(
        (f"{MOMENT_TAGS[key]}/{name}", moment)
        for optimizer in optimizers
        for name, parameter in parameters.items()
        for key, moment in _moments(optimizer, parameter).items()
        if key in MOMENT_TAGS and isinstance(moment, Tensor)
    )


def _moments(optimizer: torch.optim.Optimizer, parameter: Tensor) -> dict[str, Any]:
    """An optimizer whose state is quantised offers tensors that have the true moments' norms."""
    if hasattr(optimizer, "moments_for_norms"):
        return optimizer.moments_for_norms(parameter)
    return optimizer.state.get(parameter, {})


def stable_ranks(parameters: Mapping[str, Tensor], iterations: int) -> dict[str, float]:
    """The squared Frobenius norm over the top eigenvalue of WᵀW, found by power iteration.

    A parameter of shape (experts, rows, columns) gets one value for each expert.
    """
    values: dict[str, float] = {}
    for name, parameter in parameters.items():
        if parameter.ndim not in (2, 3):
            continue
        matrices = full_tensor(parameter).float().reshape(-1, *parameter.shape[-2:])
        vector = torch.randn(parameter.size(-1), 1, generator=torch.Generator().manual_seed(0))
        vector = vector.to(matrices.device)
        for _ in range(iterations):
            vector = F.normalize(matrices.mT @ (matrices @ vector), dim=-2, eps=1e-30)
        top = (matrices @ vector).square().sum((1, 2))
        ranks = matrices.square().sum((1, 2)) / top.clamp_min(1e-30)
        for tag, per_matrix in (("weight_stable_rank", ranks), ("weight_eigenvalue", top)):
            values |= _by_expert(f"{tag}/{name}", per_matrix.tolist(), parameter.ndim == 3)
    return merge_across_stages(values)


def _by_expert(tag: str, values: list[float], has_experts: bool) -> dict[str, float]:
    if not has_experts:
        return {tag: values[0]}
    summary = {"max": max(values), "min": min(values), "mean": sum(values) / len(values)}
    return {f"{tag}/expert_{key}": v for key, v in [*enumerate(values), *summary.items()]}


def _sample(tensor: Tensor) -> Tensor:
    """Evenly spaced elements. The stride is coprime with the width, so all columns are sampled."""
    tensor = local(tensor)
    stride = -(-max(tensor.numel(), 1) // SAMPLED_ELEMENTS)
    while tensor.ndim > 1 and math.gcd(stride, tensor.size(-1)) > 1:
        stride += 1
    return tensor.flatten()[::stride]


class UpdateSizes:
    """Measures how far an optimizer's step moves the weights, and how often it is rounded away.

    Create it before the step and read it after. It copies only a sample of each weight.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], optimizers: Iterable[torch.optim.Optimizer]
    ) -> None:
        # Stochastic rounding leaves most weights as they were in a step, and yet loses nothing.
        self._can_lose = not any(getattr(o, "rounds_stochastically", False) for o in optimizers)
        self._before = {
            name: (weight, _sample(weight).to(torch.float32, copy=True), _sample(weight.grad) != 0)
            for name, weight in parameters.items()
            if weight.grad is not None
        }

    def read(self) -> dict[str, float]:
        if not self._before:
            return {}
        local_sums = []
        for weight, before, has_gradient in self._before.values():
            change = _sample(weight) - before
            unmoved = has_gradient & (change == 0)
            sums = change @ change, before @ before, unmoved.sum(), has_gradient.sum()
            # This scales the sample up to the whole weight, and counts replicas once.
            scale = local(weight).numel() / max(len(before), 1) / replica_count(weight)
            local_sums.append(torch.stack([total.float() for total in sums]) * scale)
        reduced = all_reduce_in_stage(stacked(local_sums)).tolist()
        table = merge_across_stages(dict(zip(self._before, reduced, strict=True)))
        by_layer: dict[str, Tensor] = defaultdict(lambda: torch.zeros(4))
        for name, sums_of_ranks in table.items():
            by_layer[layer_of(name)] += torch.tensor(sums_of_ranks)
        values = {}
        by_suffix = {"": torch.stack([*by_layer.values()]).sum(0)}
        by_suffix |= {f"/{layer}": totals for layer, totals in by_layer.items()}
        for suffix, totals in by_suffix.items():
            change_square, weight_square, lost, with_gradient = totals.tolist()
            if weight_square:
                values[f"update_ratio{suffix}"] = math.sqrt(change_square / weight_square)
            if self._can_lose:
                values[f"lost_updates{suffix}"] = lost / max(with_gradient, 1)
        return values


def drifted_parameters(parameters: Mapping[str, Tensor]) -> list[str]:
    """The parameters that differ between replicas, found by summing their bits as integers."""
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}
    sums = [local(p).view(bits[p.element_size()]).sum() for p in parameters.values()]
    local_sums = zip(map(_shard_index, parameters.values()), stacked(sums).tolist(), strict=True)
    seen = defaultdict(set)  # The distinct (shard, sum) pairs of each parameter.
    for rank_sums in all_gather_objects(dict(zip(parameters, local_sums, strict=True))):
        for name, shard_and_sum in rank_sums.items():
            seen[name].add(shard_and_sum)
    return [name for name, pairs in seen.items() if len(pairs) > len({shard for shard, _ in pairs})]


def _shard_index(tensor: Tensor) -> tuple[int, ...]:
    if not isinstance(tensor, DTensor):
        return ()
    axes = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=True)
    return tuple(index for index, placement in axes if not placement.is_replicate())


class LocalGradients:
    """Measures this rank's gradient norms before they are all-reduced, until `hooks` is closed."""

    def __init__(
        self, model: nn.Module, names: Collection[str], hooks: contextlib.ExitStack
    ) -> None:
        self._norms: dict[str, Tensor] = {}
        self._unwatched = {name: p for name, p in model.named_parameters() if name in names}
        self._hooks = hooks
        sharded: dict[str, Any] = {
            n: m for n, m in model.named_modules() if isinstance(m, FSDPModule)
        }
        for prefix, module in sharded.items():
            watch = functools.partial(self._watch_gathered, prefix)
            hooks.enter_context(module.register_forward_pre_hook(watch))
        in_shards = {id(p) for module in sharded.values() for p in module.parameters()}
        for name, parameter in list(self._unwatched.items()):
            if id(parameter) not in in_shards:
                self._watch(name, parameter, accumulates=True)

    def _watch_gathered(self, prefix: str, module: nn.Module, inputs: object) -> None:
        """Hooks FSDP's unsharded parameters, since the shards get only reduced gradients."""
        for name, parameter in module.named_parameters(prefix):
            if self._unwatched.get(name, parameter) is not parameter:
                self._watch(name, parameter, accumulates=False)

    def _watch(self, name: str, parameter: Tensor, accumulates: bool) -> None:
        def measure(parameter: Tensor) -> None:
            if parameter.grad is not None:
                norm = torch.linalg.vector_norm(local(parameter.grad), dtype=torch.float32)
                # A plain `.grad` sums the micro-batches. FSDP's holds only the latest of them.
                replaces = accumulates or name not in self._norms
                self._norms[name] = norm if replaces else torch.hypot(norm, self._norms[name])

        del self._unwatched[name]
        self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(measure))

    def read(self, loss_scale: float) -> dict[str, float]:
        norms = stacked(list(self._norms.values())).tolist() if self._norms else []
        return {name: norm / loss_scale for name, norm in zip(self._norms, norms, strict=True)}
