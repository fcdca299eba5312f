"""Treating a plain tensor and a sharded one (a DTensor) alike."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from stoker import torch_compat

Value = TypeVar("Value")
_stage_groups: list[tuple[dist.ProcessGroup, dist.ProcessGroup]] = []


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


@contextlib.contextmanager
def in_stages(own: dist.ProcessGroup, across: dist.ProcessGroup) -> Iterator[None]:
    """Under a pipeline only the ranks of one stage hold the same tensors, and reduce together."""
    _stage_groups.append((own, across))
    try:
        yield
    finally:
        _stage_groups.pop()


def stage_group() -> dist.ProcessGroup | None:
    """None is all the ranks."""
    return _stage_groups[-1][0] if _stage_groups else None


def stage_rank_and_size() -> tuple[int, int]:
    group = stage_group()
    return rank_and_size() if group is None else (group.rank(), group.size())


def of_stages(own: Value) -> list[Value]:
    """Each stage's value, in order."""
    if not _stage_groups:
        return [own]
    values = [own] * (across := _stage_groups[-1][1]).size()
    dist.all_gather_object(values, own, across)
    return values


def merged(own: Mapping[str, Value]) -> dict[str, Value]:
    """What each stage has to say of its own layers, together."""
    return {name: value for each in of_stages(dict(own)) for name, value in each.items()}


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, as a view."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All-gathers the full tensor, so every rank that holds a shard must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def part_of(values: Tensor, like: Tensor) -> Tensor:
    """This rank's shard of `values`, sharded as `like` is. Needs no communication."""
    if not isinstance(like, DTensor):
        return values
    # By hand, since older versions of `distribute_tensor` cut an uneven strided shard wrongly.
    mesh = like.device_mesh
    for axis, placement in sorted(enumerate(like.placements), key=lambda p: _is_strided(p[1])):
        if (dim := getattr(placement, "dim", None)) is not None:
            size = -(-values.size(dim) // mesh.size(axis))
            start = mesh.get_local_rank(axis) * size
            values = values[(slice(None),) * dim + (slice(start, start + size),)]
    return values


def _is_strided(placement: Any) -> bool:
    """FSDP's shard of a dimension that another axis has cut first."""
    return hasattr(placement, "split_factor")


def whole_stack(parts: Tensor, like: Tensor) -> Tensor:
    """All-gathers a stack of this rank's shards, each of a tensor that is placed as `like` is."""
    if not isinstance(like, DTensor):
        return parts
    tensors = [placed_like(part, like) for part in parts]
    if any(map(_is_strided, like.placements)):  # Older versions cannot stack these.
        return torch.stack(list(map(whole, tensors)))
    return whole(torch.stack(tensors))


def placed_like(part: Tensor, like: Tensor) -> Tensor:
    """The inverse of `local`: wraps this rank's shard as a tensor with the layout of `like`."""
    if not isinstance(like, DTensor):
        return part
    return DTensor.from_local(
        part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def with_whole_matrices(stack: Tensor) -> Tensor:
    """A stack of matrices that is sharded along its first dimension at most."""
    if not isinstance(stack, DTensor):
        return stack
    kept = [each if getattr(each, "dim", None) == 0 else Replicate() for each in stack.placements]
    return stack.redistribute(placements=kept)


def redistributed_like(tensor: Tensor, like: Tensor) -> Tensor:
    if not (isinstance(tensor, DTensor) and isinstance(like, DTensor)):
        return tensor
    return tensor.redistribute(placements=like.placements)


def split_axes(tensor: Tensor) -> list[str]:
    """The axes of the mesh that it is sharded along."""
    if not isinstance(tensor, DTensor):
        return []
    axes = zip(tensor.device_mesh.mesh_dim_names or (), tensor.placements, strict=True)
    return [name for name, placement in axes if not placement.is_replicate()]


@torch.no_grad()
def assign(parameter: Tensor, values: Tensor) -> None:
    local(parameter).copy_(part_of(values, parameter))


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.stack` on the first one's device, since a user's model may lie on several."""
    device = tensors[0].device
    return torch.stack([each if each.device == device else each.to(device) for each in tensors])


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """The norms of this rank's shards, in fp32 whatever their dtype."""
    return stacked(
        torch_compat.foreach_norm([local(each) for each in tensors], dtype=torch.float32)
    )


def local_squared_norms(tensors: Sequence[Tensor]) -> Tensor:
    """This rank's term of each squared norm: summed over all ranks, they give the global one."""
    squares = norms(tensors).square()
    if not dist.is_initialized():
        return squares
    return squares / torch.tensor([copies(each) for each in tensors]).to(squares, non_blocking=True)


def reduced(values: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
    """An all-reduce, in place, among the ranks that hold the same layers."""
    if dist.is_initialized():
        dist.all_reduce(values, operation, stage_group())
    return values


def gathered(value: Any) -> list[Any]:
    """An all-gather: every rank's `value`, in order of rank."""
    values = [value] * rank_and_size()[1]
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def copies(tensor: Tensor) -> int:
    """How many ranks hold a replica of this shard."""
    _, ranks = stage_rank_and_size()
    if not isinstance(tensor, DTensor):
        return ranks
    axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return ranks // math.prod(size for size, placement in axes if not placement.is_replicate())
