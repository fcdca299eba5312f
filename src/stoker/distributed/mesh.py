"""The one device mesh: its axes, their sizes, and which combinations cannot work."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch.distributed.device_mesh import DeviceMesh

from stoker import torch_compat
from stoker.config.settings import ParallelSettings, Settings
from stoker.errors import StokerError

SPLITS = ("pipeline", "context", "expert", "tensor")


class MeshShape(NamedTuple):
    """The last axis joins neighbouring ranks, and has the most traffic."""

    pipeline: int
    replica: int  # copies of the weights, under sharding; otherwise 1
    data: int
    context: int
    expert: int  # Its ranks have batches of their own, as `data`'s do.
    tensor: int

    @classmethod
    def of(cls, parallel: ParallelSettings, ranks: int) -> "MeshShape":
        stage = ranks // parallel.pipeline
        group = min(parallel.shard_size or stage, stage)
        data = group // (parallel.context * parallel.expert * parallel.tensor)
        return cls(
            parallel.pipeline,
            stage // group,
            data,
            parallel.context,
            parallel.expert,
            parallel.tensor,
        )

    def size(self, *axes: str) -> int:
        return math.prod(getattr(self, axis) for axis in axes)

    def place(self, rank: int, *axes: str) -> int:
        """The place of a rank along these axes, taken as one."""
        place = 0
        for axis in axes:
            stride = math.prod(self[self._fields.index(axis) + 1 :])
            place = place * self.size(axis) + rank // stride % self.size(axis)
        return place


BATCH_AXES = ("replica", "data", "expert")  # Ranks along these read different rows.
# Axes that are taken as one, by the name of the result.
JOINED = {
    "shard": ("data", "context", "expert"),  # FSDP splits the weights over these,
    "expert_shard": ("data", "context"),  # and the experts' over these.
    "copies": ("replica", "data", "context", "expert"),  # Gradients are summed over these,
    "expert_copies": ("replica", "data", "context"),  # and the experts' over these.
    "stage": ("replica", "data", "context", "expert", "tensor"),
}


def make_mesh(device_type: str, shape: MeshShape, sharded: bool) -> DeviceMesh:
    mesh = torch_compat.device_mesh(device_type, shape._asdict())
    names = ["shard" if sharded else "copies"]
    names += [f"expert_{names[0]}"] * (shape.expert > 1) + ["stage"] * (shape.pipeline > 1)
    for name in names:
        torch_compat.flatten_mesh(mesh[JOINED[name]], name)
    return mesh


def is_sharded(parallel: ParallelSettings) -> bool:
    return parallel.shard or parallel.shard_size > 0


def layout_problem(settings: Settings, ranks: int) -> str | None:
    """Why these settings cannot run on so many ranks. The model's shape must be complete."""
    return next(_problems(settings, ranks), None)


def require_layout_fits(settings: Settings, ranks: int) -> None:
    if problem := layout_problem(settings, ranks):
        raise StokerError(problem)


def _problems(settings: Settings, ranks: int) -> Iterator[str]:
    model, parallel, lora = settings.model, settings.parallel, settings.lora
    sizes = {name: size for name in SPLITS if (size := getattr(parallel, name)) > 1}
    names, product = " x ".join(f"parallel.{name}" for name in sizes), math.prod(sizes.values())
    if ranks % product:
        yield (
            f"{names} is {product}, which does not divide the {ranks} process(es) started. "
            f"Start a multiple of {product} with torchrun, or set --parallel.{min(sizes)} 1."
        )
    stage, inner = ranks // parallel.pipeline, product // parallel.pipeline
    if (group := min(parallel.shard_size, stage)) and (stage % group or group % inner):
        yield (
            f"parallel.shard_size ({group}) must divide the {stage} ranks of a stage, and be a "
            f"multiple of {inner}, which is parallel.tensor x parallel.context x parallel.expert."
        )
    for name in ("heads", "kv_heads", "ffn_width"):
        if getattr(model, name) % parallel.tensor:
            yield (
                f"parallel.tensor ({parallel.tensor}) does not divide model.{name} "
                f"({getattr(model, name)})."
            )
    if (heads := model.heads // parallel.tensor) % parallel.context:
        yield (
            f"parallel.context ({parallel.context}) shares out attention's heads, and does not "
            f"divide the {heads} that a rank has."
        )
    if parallel.context > 1 and model.rope_scaling in ("dynamic", "longrope"):
        yield f"parallel.context does not work with {model.rope_scaling} RoPE."
    if parallel.pipeline > model.layers:
        yield f"parallel.pipeline ({parallel.pipeline}) is more than model.layers ({model.layers})."
    if (model.experts or 1) % parallel.expert:
        experts = model.experts or 0
        yield f"parallel.expert ({parallel.expert}) does not divide model.experts ({experts})."
    if parallel.expert > 1 and settings.train.objective == "grpo":
        yield (
            "Under GRPO each rank samples for as long as it needs, and with parallel.expert they "
            "would wait for each other. Use --parallel.shard true in its place."
        )
    if lora.quantize != "none" and model.experts:
        yield "lora.quantize does not take a mixture of experts. Leave it out."
    if lora.quantize != "none" and ranks > 1 and (is_sharded(parallel) or parallel.tensor > 1):
        yield (
            "A 4-bit base cannot be split among devices. Leave out lora.quantize, or "
            "parallel.shard and parallel.tensor: each device then holds a copy."
        )
    if settings.train.cuda_graphs and (parallel.pipeline > 1 or model.experts):
        yield "train.cuda_graphs works neither with parallel.pipeline nor with model.experts."
