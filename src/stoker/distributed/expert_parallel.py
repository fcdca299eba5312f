"""Expert parallelism: each rank holds some of a MoE's experts, and tokens are sent to them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from stoker.distributed.collectives import AllToAll
from stoker.models.native.decoder import Decoder
from stoker.models.native.experts import Experts

# Tensor parallelism splits `ffn_width`. This is its dimension in each [experts, out, in] weight.
_FFN_DIMENSION = {"gate": 1, "up": 1, "down": 2, "gate.lora_b": 1, "up.lora_b": 1, "down.lora_a": 2}


def all_experts(model: nn.Module) -> list[Experts]:
    return [module for module in model.modules() if isinstance(module, Experts)]


def shard_experts(model: Decoder, mesh: DeviceMesh) -> None:
    """Shards every expert weight over the mesh's `expert` and `tensor` axes."""
    axes = tuple(axis for axis in ("expert", "tensor") if mesh[axis].size() > 1)
    if not axes:
        return
    for experts in all_experts(model):
        modules: dict[str, Any] = dict(experts.named_modules())
        for weight_name, weight in list(experts.named_parameters()):
            name = weight_name.removesuffix(".weight")
            ffn_dim = _FFN_DIMENSION.get(name)
            by_axis = {"expert": Shard(0), "tensor": Shard(ffn_dim) if ffn_dim else Replicate()}
            placements = [by_axis[axis] for axis in axes]
            sharded = distribute_tensor(weight, mesh[axes], placements, src_data_rank=None)
            modules[name].weight = nn.Parameter(sharded, weight.requires_grad)
        if "expert" in axes:
            dispatch = functools.partial(_dispatch, experts.forward, mesh.get_group("expert"))
            experts.forward = dispatch  # type: ignore[method-assign]


def _dispatch(
    local_experts: Callable[[Tensor, Tensor], Tensor],
    group: dist.ProcessGroup,
    rows: Tensor,
    counts: Tensor,
) -> Tensor:
    """Sends `rows`, [rows, width] sorted by expert, to their experts' ranks, and back again."""
    # `counts` is [experts], and `arriving` is [sending rank, local experts].
    arriving = AllToAll.apply(counts, group, None, None).view(group.size(), -1)
    send_counts, recv_counts = torch.stack([counts.view_as(arriving), arriving]).sum(-1).tolist()
    rows = AllToAll.apply(rows, group, send_counts, recv_counts)  # [received rows, width]
    # Rows arrive sorted by sender, but the grouped matmul needs them sorted by expert.
    experts = torch.arange(arriving.size(1), device=rows.device).repeat(group.size())
    expert_of_row = experts.repeat_interleave(arriving.flatten(), output_size=len(rows))
    order = expert_of_row.argsort(stable=True)
    outputs = local_experts(rows.index_select(0, order), arriving.sum(0))
    return AllToAll.apply(outputs.index_select(0, order.argsort()), group, recv_counts, send_counts)
