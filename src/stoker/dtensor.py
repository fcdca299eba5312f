"""Helpers that treat a plain tensor and a sharded one (a DTensor) alike."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from stoker import torch_compat

NORM_PIECE = 1 << 20  # elements
Value = TypeVar("Value")
_stage_groups: list[tuple[dist.ProcessGroup, dist.ProcessGroup]] = []


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


@contextlib.contextmanager
def in_stages(within_stage: dist.ProcessGroup, across_stages: dist.ProcessGroup) -> Iterator[None]:
    """Makes reductions here stay within a pipeline stage, whose ranks hold the same layers."""
    _stage_groups.append((within_stage, across_stages))
    try:
        yield
    finally:
        _stage_groups.pop()


def stage_group() -> dist.ProcessGroup | None:
    """Returns this pipeline stage's process group, or None (all ranks) without a pipeline."""
    return _stage_groups[-1][0] if _stage_groups else None


def stage_rank_and_size() -> tuple[int, int]:
    group = stage_group()
    return rank_and_size() if group is None else (group.rank(), group.size())


def all_gather_stages(local_value: Value) -> list[Value]:
    """Returns every pipeline stage's value, in order."""
    if not _stage_groups:
        return [local_value]
    _, across_stages = _stage_groups[-1]
    values = [local_value] * across_stages.size()
    dist.all_gather_object(values, local_value, across_stages)
    return values


def merge_across_stages(local_values: Mapping[str, Value]) -> dict[str, Value]:
    """Merges the per-layer values of all pipeline stages into one dict."""
    stages = all_gather_stages(dict(local_values))
    return {name: value for stage in stages for name, value in stage.items()}


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, as a view."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """All-gathers the full tensor, so every rank that holds a shard must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local_shard_of(values: Tensor, like: Tensor) -> Tensor:
    """This rank's shard of `values`, sharded as `like` is. Needs no communication."""
    if not isinstance(like, DTensor):
        return values
    # Slices by hand, since an older `distribute_tensor` gets uneven strided shards wrong.
    mesh = like.device_mesh
    for axis, placement in sorted(enumerate(like.placements), key=lambda p: _is_strided(p[1])):
        if (dim := getattr(placement, "dim", None)) is not None:
            size = math.ceil(values.size(dim) / mesh.size(axis))
            start = mesh.get_local_rank(axis) * size
            values = values[(slice(None),) * dim + (slice(start, start + size),)]
    return values


def _is_strided(placement: Any) -> bool:
    """Whether FSDP shards a dimension that another mesh axis has already sharded."""
    return hasattr(placement, "split_factor")


def full_stack(parts: Tensor, like: Tensor) -> Tensor:
    """All-gathers a stack of this rank's shards, each of a tensor that is placed as `like` is."""
    if not isinstance(like, DTensor):
        return parts
    tensors = [placed_like(part, like) for part in parts]
    if any(map(_is_strided, like.placements)):  # Older PyTorch cannot stack these.
        return torch.stack(list(map(full_tensor, tensors)))
    return full_tensor(torch.stack(tensors))


def placed_like(part: Tensor, like: Tensor) -> Tensor:
    """The inverse of `local`: wraps this rank's shard as a tensor with the layout of `like`."""
    if not isinstance(like, DTensor):
        return part
    return DTensor.from_local(
        part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def with_unsharded_matrices(stack: Tensor) -> Tensor:
    """Redistributes a stack of matrices so that no single matrix is sharded."""
    if not isinstance(stack, DTensor):
        return stack
    placements = [
        placement if getattr(placement, "dim", None) == 0 else Replicate()
        for placement in stack.placements
    ]
    return stack.redistribute(placements=placements)


def redistributed_like(tensor: Tensor, like: Tensor) -> Tensor:
    if not (isinstance(tensor, DTensor) and isinstance(like, DTensor)):
        return tensor
    return tensor.redistribute(placements=like.placements)


def sharded_axes(tensor: Tensor) -> list[str]:
    """Returns the names of the mesh axes that the tensor is sharded along."""
    if not isinstance(tensor, DTensor):
        return []
    axes = zip(tensor.device_mesh.mesh_dim_names or (), tensor.placements, strict=True)
    return [name for name, placement in axes if not placement.is_replicate()]


@torch.no_grad()
def assign(parameter: Tensor, values: Tensor) -> None:
    """Copies this rank's shard of the full tensor `values` into the parameter."""
    local(parameter).copy_(local_shard_of(values, parameter))


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.stack` on the first one's device, since a user's model may lie on several."""
    device = tensors[0].device
    return torch.stack(
        [tensor if tensor.device == device else tensor.to(device) for tensor in tensors]
    )


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """The norms of this rank's shards, in fp32 whatever their dtype."""
    shards = [_with_same_norm(local(tensor)) for tensor in tensors]
    return stacked(torch_compat.foreach_norm(shards, dtype=torch.float32))


def _with_same_norm(shard: Tensor) -> Tensor:
    """A CPU's norm would first copy all of a 16-bit tensor to fp32, so it goes by pieces."""
    is_dense_half = shard.element_size() == 2 and not shard.is_sparse
    if not (shard.is_cpu and is_dense_half and shard.numel() > NORM_PIECE):
        return shard
    pieces = shard.flatten().split(NORM_PIECE)
    return torch.stack(torch_compat.foreach_norm(pieces, dtype=torch.float32))


def local_squared_norms(tensors: Sequence[Tensor]) -> Tensor:
    """This rank's term of each squared norm: summed over all ranks, they give the global one."""
    squares = norms(tensors).square()
    if not dist.is_initialized():
        return squares
    replicas = torch.tensor([replica_count(tensor) for tensor in tensors])
    return squares / replicas.to(squares, non_blocking=True)


def all_reduce_in_stage(values: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
    """An all-reduce, in place, among the ranks that hold the same layers."""
    if dist.is_initialized():
        dist.all_reduce(values, operation, stage_group())
    return values


def all_gather_objects(value: Any) -> list[Any]:
    """Every rank's `value`, in order of rank."""
    values = [value] * rank_and_size()[1]
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def replica_count(tensor: Tensor) -> int:
    """How many ranks hold a replica of this shard."""
    _, ranks = stage_rank_and_size()
    if not isinstance(tensor, DTensor):
        return ranks
    axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return ranks // math.prod(size for size, placement in axes if not placement.is_replicate())
