"""Tensor parallelism, as in Megatron: each rank holds a slice of every large matrix.

The q, k, v, gate and up projections are column-parallel, so a rank computes some of the heads and
some of `ffn_width`. The output and down projections are row-parallel, and end in an all-reduce. The
embedding and the LM head are split by vocabulary.
"""

import functools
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
from stoker.distributed.collectives import AllReduceInBackward, AllReduceInForward
from stoker.dtensor import local, sharded_axes
from stoker.kernels.cross_entropy import Candidates, linear_cross_entropy
from stoker.models.lora import LoraEmbedding, LoraHead, LoraLinear, adapted, row_deltas
from stoker.models.native.decoder import Block, Decoder
from stoker.models.native.experts import MixtureOfExperts

# These weights are replicated, but each rank applies them only to its own heads or its part of an
# expert. Their gradients must be summed, not averaged.
_GETS_PARTIAL_SUMS = re.compile(r"(query|key)_norm\.weight|experts\..*lora_")


def apply_tensor_parallel(model: Decoder, mesh: DeviceMesh) -> None:
    for block in model.all_blocks():
        _split_block(block, mesh)
    model.embedding = VocabParallelEmbedding(model.embedding.weight, mesh)  # type: ignore[assignment]
    model.head = VocabParallelHead(model.head.weight, mesh)  # type: ignore[assignment]
    model.tie_weights()


def _split_block(block: Block, mesh: DeviceMesh) -> None:
    column_parallel = ["attention.query", "attention.key", "attention.value", "mlp.gate", "mlp.up"]
    plan: dict[str, Any] = {name: ColwiseParallel() for name in column_parallel}
    plan |= {name: RowwiseParallel() for name in ("attention.output", "mlp.down")}
    plan = {name: plan[name] for name, _ in block.named_modules() if name in plan}
    parallelize_module(block, mesh, plan, src_data_rank=None)

    # A norm's output becomes a DTensor once, so its gradient is all-reduced once and not for each
    # projection.
    def replicated(module: nn.Module, inputs: object, output: Tensor) -> DTensor:
        return DTensor.from_local(output, mesh, [Replicate()], run_check=False)

    block.attention_norm.register_forward_hook(replicated)
    if isinstance(block.mlp, MixtureOfExperts):
        _all_reduce_expert_outputs(block.mlp, mesh.get_group())
    else:
        block.mlp_norm.register_forward_hook(replicated)


def _all_reduce_expert_outputs(layer: MixtureOfExperts, group: dist.ProcessGroup) -> None:
    """Each rank has a slice of every expert's `ffn_width`: see `expert_parallel.shard_experts`."""
    mix = layer.mix

    def summed(x: Tensor, gates: Tensor, *routes: Tensor) -> Tensor:
        x, gates = AllReduceInBackward.apply(x, group), AllReduceInBackward.apply(gates, group)
        return AllReduceInForward.apply(mix(x, gates, *routes), group)

    layer.mix = summed


def shard_adapters(model: Decoder, mesh: DeviceMesh) -> None:
    """Shards LoRA's B in column-parallel layers and A in row-parallel ones."""

    def replicate(module: nn.Module, inputs: object, output: DTensor) -> DTensor:
        # All-reduces the activation (row-parallel) or its gradient (column-parallel).
        return output.redistribute(mesh, [Replicate()])

    for linear in (layer for _, layer in adapted(model) if isinstance(layer, LoraLinear)):
        is_column_parallel = linear.weight.placements == (Shard(0),)  # type: ignore[union-attr]
        placements = (Replicate(), Shard(0)) if is_column_parallel else (Shard(1), Replicate())
        for adapter, placement in zip((linear.lora_a, linear.lora_b), placements, strict=True):
            adapter.weight = nn.Parameter(
                distribute_tensor(adapter.weight, mesh, [placement], src_data_rank=None)
            )
        linear.lora_a.register_forward_hook(replicate)
    # Only a few embedding rows train, so every rank holds them all.
    parallel_classes = {LoraEmbedding: LoraVocabParallelEmbedding, LoraHead: LoraVocabParallelHead}
    for module in model.embedding, model.head:
        module.__class__ = parallel_classes.get(type(module), type(module))  # type: ignore[assignment]


@torch.no_grad()
def all_reduce_replicated_gradients(model: nn.Module, mesh: DeviceMesh) -> None:
    """All-reduces the gradients of the parameters that are replicated across `mesh`.

    Most of these are equal already, but only up to rounding: on a GPU each rank tunes its own
    compiled kernels. Without averaging, the replicas would drift and trigger a rollback.
    """
    gradients, parts = [], []
    for name, parameter in model.named_parameters():
        if parameter.grad is not None and "tensor" not in sharded_axes(parameter):
            gradients.append(gradient := local(parameter.grad))
            ranks = 1 if _GETS_PARTIAL_SUMS.search(name) else mesh.size()
            parts.append(gradient.flatten() / ranks)
    if not gradients:
        return
    joined = torch.cat(parts)
    dist.all_reduce(joined, group=mesh.get_group())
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

    def to_local_rows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token id's row in this shard, and a mask of the ids that are in it."""
        rows = ids - self.first_id
        return rows.clamp(0, self.rows - 1), (rows >= 0) & (rows < self.rows)


class VocabParallelEmbedding(_VocabularyShard):
    def forward(self, tokens: Tensor) -> Tensor:
        rows, is_local = self.to_local_rows(tokens)
        # [batch, time, width]
        embeddings = F.embedding(rows, local(self.weight)) * is_local[..., None]
        return AllReduceInForward.apply(embeddings, self.group)


class VocabParallelHead(_VocabularyShard):
    compute_dtype = torch.float32

    def forward(
        self,
        hidden: Tensor,
        targets: Tensor | None = None,
        per_token: bool = False,
        candidates: Candidates | None = None,
    ) -> Tensor:
        hidden = AllReduceInBackward.apply(hidden, self.group).to(self.compute_dtype)
        weight = self.shard()
        if targets is not None:
            targets = targets - self.first_id
            if candidates is not None:
                ids = candidates.ids - self.first_id
                is_local = (ids >= 0) & (ids < self.rows)
                own = Candidates(ids[is_local], candidates.log_weights[is_local])
                hidden, weight = own.select(hidden, weight)
                targets = torch.searchsorted(own.ids, targets).where(targets >= 0, -1)
            chunk_loss = functools.partial(self._chunk_loss, columns=len(weight))
            return linear_cross_entropy(
                hidden, weight, targets, per_token, chunk_loss=chunk_loss, vocab_is_split=True
            )
        logits = F.linear(hidden, weight.to(hidden.dtype))  # [..., local vocab]
        after = self.vocab_size - self.first_id - self.rows
        # Each rank pads its logits with zeros, so the sum is the whole [..., vocab].
        return AllReduceInForward.apply(F.pad(logits, (self.first_id, after)), self.group)

    def shard(self) -> Tensor:
        return local(self.weight)

    def _chunk_loss(self, logits: Tensor, targets: Tensor, columns: int) -> tuple[Tensor, Tensor]:
        """Vocabulary-parallel cross-entropy: ranks exchange three scalars a token, not logits."""
        scores = logits.float()  # [tokens, local vocab]
        # A target outside this rank's `columns` is on another rank.
        rows, is_local = targets.clamp(0, columns - 1), (targets >= 0) & (targets < columns)
        max_logit = scores.amax(1, keepdim=True)  # [tokens, 1]
        dist.all_reduce(max_logit, dist.ReduceOp.MAX, self.group)
        target_logit = scores.sub_(max_logit).gather(1, rows).where(is_local, 0)
        sums = torch.stack([scores.exp_().sum(1, keepdim=True), target_logit])
        dist.all_reduce(sums, group=self.group)  # [2, tokens, 1]
        # The logits' gradient is softmax minus one-hot.
        scores.div_(sums[0]).scatter_add_(1, rows, -is_local.float())
        return (sums[0].log() - sums[1])[:, 0], scores.to(logits.dtype)


class LoraVocabParallelEmbedding(VocabParallelEmbedding):
    lora_scale = 1.0

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens) + row_deltas(self, tokens)


class LoraVocabParallelHead(VocabParallelHead):
    token_ids: list[int]
    lora_scale = 1.0
    tied_to: tuple[nn.Module, ...] = ()

    def shard(self) -> Tensor:
        owner: Any = self.tied_to[0] if self.tied_to else self
        weight = super().shard()
        rows, is_local = self.to_local_rows(on_device(self.token_ids, weight.device))
        # Each rank computes the gradient only of the rows in its shard.
        changes = AllReduceInBackward.apply(owner.lora_rows, self.group) * owner.lora_scale
        return weight.index_add(0, rows, (changes * is_local[:, None]).to(weight.dtype))
