"""Data parallelism: each rank trains on different sequences of the batch.

With DDP, every rank holds all weights, and gradients are all-reduced in buckets during the backward
pass. With FSDP, each rank keeps only a shard of the weights and optimizer state.

Gradients are summed and not averaged, because the loop has already divided the loss by the number
of target tokens on all ranks.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    FSDPModule,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import Shard

from stoker.distributed.expert_parallel import all_experts
from stoker.dtensor import local, placed_like
from stoker.models.causal_lm import CausalLM

BUCKET_BYTES = 32 << 20


def gradient_buckets(parameters: Iterable[Tensor]) -> list[list[Tensor]]:
    """Groups the parameters, last layer first, since gradients become ready in that order."""
    buckets: list[list[Tensor]] = []
    free_bytes = 0
    for parameter in reversed([p for p in parameters if p.requires_grad]):
        size = local(parameter).nbytes
        if size > free_bytes or not buckets:
            buckets.append([])
            free_bytes = BUCKET_BYTES
        buckets[-1].append(parameter)
        free_bytes -= size
    return buckets


@contextlib.contextmanager
def all_reducing_gradients(
    parameters: Iterable[Tensor], group: dist.ProcessGroup
) -> Iterator[None]:
    """DDP: wraps a backward pass, and all-reduces each bucket as soon as its gradients exist.

    Any bucket that is left is all-reduced on exit, so it also works after the backward pass.
    """
    buckets = gradient_buckets(parameters)
    ready, pending = set(), []

    def on_gradient(parameter: Tensor) -> None:
        ready.add(parameter)
        # All ranks must launch the all-reduces in the same order.
        while buckets and ready.issuperset(buckets[0]):
            pending.append(dist.all_reduce(_flatten(buckets.pop(0)), group=group, async_op=True))

    with contextlib.ExitStack() as hooks:
        for parameter in (p for bucket in buckets for p in bucket):
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(on_gradient))
        yield
    pending += [dist.all_reduce(_flatten(bucket), group=group, async_op=True) for bucket in buckets]
    for work in pending:
        work.wait()


def _flatten(bucket: list[Any]) -> Tensor:
    """Joins the gradients in one tensor. They become views of it, so nothing is copied back."""
    for parameter in bucket:
        if parameter.grad is None:  # This rank's tokens did not reach it, but another's may have.
            parameter.grad = torch.zeros_like(parameter)
    parts = [local(parameter.grad) for parameter in bucket]
    if len(parts) == 1:
        return parts[0]
    flat = torch.cat([part.flatten() for part in parts])
    views = flat.split([part.numel() for part in parts])
    for parameter, part, view in zip(bucket, parts, views, strict=True):
        parameter.grad = placed_like(view.view_as(part), parameter.grad)
    return flat


def apply_fsdp(model: CausalLM, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    """Shards with FSDP2. With several replicas this is HSDP: they exchange only gradients."""
    replica = ("replica",) if mesh["replica"].size() > 1 else ()
    # Weights are all-gathered in the compute dtype, and gradients reduced in fp32.
    mixed_precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)

    def shard(module: nn.Module, axis: str, policy: MixedPrecisionPolicy) -> None:
        size = mesh[axis].size()
        sharded = fully_shard(
            module,
            mesh=mesh[(*replica, axis)],
            mp_policy=policy,
            shard_placement_fn=lambda weight: Shard(_dimension_to_shard(weight, size)),
        )
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)

    for experts in all_experts(model) if mesh["expert"].size() > 1 else ():
        shard(experts, "expert_shard", mixed_precision)
    for block in model.all_blocks():
        shard(block, "shard", mixed_precision)
    # The embedding and the LM head stay in the root's group, so that they can be tied.
    shard(model, "shard", MixedPrecisionPolicy())
    register_fsdp_forward_method(model, "next_logits")
    register_fsdp_forward_method(model, "probe")
    model.ranks_in_lockstep = True


def _dimension_to_shard(weight: Tensor, ranks: int) -> int:
    """Returns 0, except for stacked experts whose number does not divide among the ranks."""
    if weight.ndim < 3:
        return 0
    return next((dim for dim, size in enumerate(local(weight).shape) if size % ranks == 0), 0)


@contextlib.contextmanager
def all_gathered(model: CausalLM) -> Iterator[None]:
    """Keeps FSDP's weights gathered, so that ranks may run different numbers of forward passes."""
    blocks = [m for m in model.modules() if isinstance(m, FSDPModule) and m is not model]
    with torch.no_grad():
        for block in blocks:
            block.set_reshard_after_forward(False)
        # A forward pass of one token gathers every block.
        token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        model.next_logits(token, model.new_caches())
    model.ranks_in_lockstep = False
    yield
    model.ranks_in_lockstep = True
    for block in blocks:
        block.set_reshard_after_forward(True)
        block.reshard()
