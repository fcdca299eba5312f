"""Tensor parallelism: each rank holds some heads, some of the MLP and some of the vocabulary."""

import re
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from stoker.device import on_device
from stoker.distributed.collectives import SumBackward, SumForward
from stoker.distributed.dtensor import local, split_axes
from stoker.kernels.cross_entropy import linear_cross_entropy
from stoker.model.decoder import Block, Decoder
from stoker.model.experts import MixtureOfExperts
from stoker.model.lora import AdaptedEmbedding, AdaptedHead, AdaptedLinear, adapted, row_changes

# These are replicated, but each rank applies them only to its own heads, or part of an expert.
_GETS_PARTIAL_SUMS = re.compile(r"(query|key)_norm\.weight|experts\..*lora_")


def apply_tensor_parallel(model: Decoder, mesh: DeviceMesh) -> None:
    for block in model.all_blocks():
        _split_block(block, mesh)
    model.embedding = SplitEmbedding(model.embedding.weight, mesh)  # type: ignore[assignment]
    model.head = SplitHead(model.head.weight, mesh)  # type: ignore[assignment]
    model.tie()


def _split_block(block: Block, mesh: DeviceMesh) -> None:
    widening = ["attention.query", "attention.key", "attention.value", "mlp.gate", "mlp.up"]
    plan: dict[str, Any] = {name: ColwiseParallel() for name in widening}
    plan |= {name: RowwiseParallel() for name in ("attention.output", "mlp.down")}
    plan = {name: plan[name] for name, _ in block.named_modules() if name in plan}
    parallelize_module(block, mesh, plan, src_data_rank=None)

    # Converted to a DTensor once, so its gradient is all-reduced once, not per projection.
    def replicated(module: nn.Module, inputs: object, output: Tensor) -> DTensor:
        return DTensor.from_local(output, mesh, [Replicate()], run_check=False)

    block.attention_norm.register_forward_hook(replicated)
    if isinstance(block.mlp, MixtureOfExperts):
        _sum_over_parts(block.mlp, mesh.get_group())
    else:
        block.mlp_norm.register_forward_hook(replicated)


def _sum_over_parts(layer: MixtureOfExperts, group: dist.ProcessGroup) -> None:
    """Each rank has part of each expert's inner width: see `expert_parallel.place_experts`."""
    mix = layer.mix

    def summed(x: Tensor, gates: Tensor, *routes: Tensor) -> Tensor:
        x, gates = SumBackward.apply(x, group), SumBackward.apply(gates, group)
        return SumForward.apply(mix(x, gates, *routes), group)

    layer.mix = summed


def split_adapters(model: Decoder, mesh: DeviceMesh) -> None:
    """Shards LoRA's B in column-parallel layers and A in row-parallel ones."""

    def whole_between(module: nn.Module, inputs: object, output: DTensor) -> DTensor:
        # All-reduces the activation (row-parallel) or its gradient (column-parallel).
        return output.redistribute(mesh, [Replicate()])

    for linear in (each for _, each in adapted(model) if isinstance(each, AdaptedLinear)):
        widens = linear.weight.placements == (Shard(0),)  # type: ignore[attr-defined]
        placements = (Replicate(), Shard(0)) if widens else (Shard(1), Replicate())
        for thin, placement in zip((linear.lora_a, linear.lora_b), placements, strict=True):
            thin.weight = nn.Parameter(
                distribute_tensor(thin.weight, mesh, [placement], src_data_rank=None)
            )
        linear.lora_a.register_forward_hook(whole_between)
    # Rows that train are few, so every rank holds them all.
    split_forms = {AdaptedEmbedding: AdaptedSplitEmbedding, AdaptedHead: AdaptedSplitHead}
    for table in model.embedding, model.head:
        table.__class__ = split_forms.get(type(table), type(table))  # type: ignore[assignment]


@torch.no_grad()
def all_reduce_replicated_gradients(model: Decoder, mesh: DeviceMesh) -> None:
    """All-reduces the gradients of the parameters that are replicated across `mesh`.

    Most of these are equal already, but only up to rounding: on a GPU each rank tunes its own
    compiled kernels. Without averaging, the replicas would drift and trigger a rollback.
    """
    gradients, parts = [], []
    for name, parameter in model.named_parameters():
        if parameter.grad is not None and "tensor" not in split_axes(parameter):
            gradients.append(gradient := local(parameter.grad))
            ranks = 1 if _GETS_PARTIAL_SUMS.search(name) else mesh.size()
            parts.append(gradient.flatten() / ranks)
    if not gradients:
        return
    dist.all_reduce(joined := torch.cat(parts), group=mesh.get_group())
    for gradient, values in zip(gradients, joined.split(list(map(len, parts))), strict=True):
        gradient.copy_(values.view_as(gradient))


class _VocabularyShard(nn.Module):
    """A rank's slice of the embedding or head. The vocabulary need not divide evenly."""

    def __init__(self, weight: Tensor, mesh: DeviceMesh) -> None:
        super().__init__()
        self.weight = nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)], src_data_rank=None))
        self.group, self.vocab_size = mesh.get_group(), len(weight)
        self.first_id = mesh.get_local_rank() * -(-len(weight) // mesh.size())
        self.rows = len(local(self.weight))

    def own(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """A local row index for each id, and a mask of the ids that are in this shard."""
        rows = ids - self.first_id
        return rows.clamp(0, self.rows - 1), (rows >= 0) & (rows < self.rows)


class SplitEmbedding(_VocabularyShard):
    def forward(self, tokens: Tensor) -> Tensor:
        rows, is_own = self.own(tokens)
        found = F.embedding(rows, local(self.weight)) * is_own[..., None]
        return SumForward.apply(found, self.group)


class SplitHead(_VocabularyShard):
    compute_dtype = torch.float32

    def forward(
        self, hidden: Tensor, targets: Tensor | None = None, per_token: bool = False
    ) -> Tensor:
        hidden = SumBackward.apply(hidden, self.group).to(self.compute_dtype)
        weight = self.shard()
        if targets is not None:
            return linear_cross_entropy(
                hidden, weight, targets, per_token, chunk_loss=self._chunk_loss, vocab_is_split=True
            )
        logits = F.linear(hidden, weight.to(hidden.dtype))
        after = self.vocab_size - self.first_id - self.rows
        return SumForward.apply(F.pad(logits, (self.first_id, after)), self.group)

    def shard(self) -> Tensor:
        return local(self.weight)

    def _chunk_loss(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Vocabulary-parallel cross-entropy: ranks exchange three scalars a token, not logits."""
        scores = logits.float()
        rows, is_own = self.own(targets)
        top = scores.amax(1, keepdim=True)
        dist.all_reduce(top, dist.ReduceOp.MAX, self.group)
        target_score = scores.sub_(top).gather(1, rows).where(is_own, 0)
        sums = torch.stack([scores.exp_().sum(1, keepdim=True), target_score])
        dist.all_reduce(sums, group=self.group)
        scores.div_(sums[0]).scatter_add_(1, rows, -is_own.float())
        return (sums[0].log() - sums[1])[:, 0], scores.to(logits.dtype)


class AdaptedSplitEmbedding(SplitEmbedding):
    lora_scale = 1.0

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens) + row_changes(self, tokens)


class AdaptedSplitHead(SplitHead):
    token_ids: list[int]
    lora_scale = 1.0
    tied_to: tuple[nn.Module, ...] = ()

    def shard(self) -> Tensor:
        owner: Any = self.tied_to[0] if self.tied_to else self
        weight = super().shard()
        rows, is_own = self.own(on_device(self.token_ids, weight.device))
        # Each rank finds the gradient of its own rows only.
        changes = SumBackward.apply(owner.lora_rows, self.group) * owner.lora_scale
        return weight.index_add(0, rows, (changes * is_own[:, None]).to(weight.dtype))
