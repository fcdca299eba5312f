"""Pipeline parallelism: each stage holds some of the blocks, and micro-batches flow through them.

Training follows PyTorch's 1F1B schedule. Any other pass goes through the stages in turn, and all of
them get its result, so validation and generation need not know of the pipeline.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from stoker import torch_compat
from stoker.config.presets import active_parameter_count, table_parameter_count
from stoker.config.settings import ModelSettings
from stoker.data.batches import MicroBatch
from stoker.distributed.dtensor import local, of_stages
from stoker.inference.kv_cache import KVCache
from stoker.model.decoder import Decoder

LENGTH_MULTIPLE = 64  # Messages have one length, and a new length needs a new schedule.


def stage_layers(model: ModelSettings, stages: int) -> list[range]:
    """Each stage's blocks: at least one, and the busiest stage as light as it can be.

    The last stage also runs the head, which with a large vocabulary costs as much as many blocks.
    """
    blocks = model.layers + model.query_layer
    block = (active_parameter_count(model) - table_parameter_count(model)) / blocks
    extra = [0.0] * (stages - 1) + [model.vocab_size * model.width / block + model.query_layer]
    counts = [1] * stages
    for _ in range(model.layers - stages):
        # Of equals the later, since earlier stages hold more micro-batches' activations.
        counts[min(reversed(range(stages)), key=lambda n: counts[n] + extra[n])] += 1
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)])))


class _AbsentBlock(nn.Module):
    """Keeps the numbers, and so the names, of the blocks after it."""

    def forward(self, x: Tensor, rotation: Any, mask: Any, kv_cache: KVCache | None) -> Tensor:
        if kv_cache is not None:
            kv_cache.length += x.size(1)
        return x


class _AbsentTable(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("weight", torch.empty(0, device="meta"))  # It tells the device.


class Pipeline:
    """Cuts a model on the meta device down to this rank's stage."""

    def __init__(self, model: Decoder, group: dist.ProcessGroup, context_size: int) -> None:
        self.model, self.group, self.context_size = model, group, context_size
        self.stage, self.stages = group.rank(), group.size()
        self.is_first, self.is_last = self.stage == 0, self.stage == self.stages - 1
        self._received: Tensor | None = None
        self._is_scheduled = False
        self._schedule = functools.lru_cache(1)(self._new_schedule)
        self._cut(model)

    def _cut(self, model: Any) -> None:
        own = stage_layers(model.settings, self.stages)[self.stage]
        for layer in set(range(len(model.blocks))) - set(own):
            model.blocks[layer] = _AbsentBlock()
        if not self.is_first:
            model.position_embedding, model.embed = None, lambda *given: self._received
            if not (self.is_last and model.settings.tied):
                model.embedding = _AbsentTable()
        if not self.is_last:
            model.final_norm, model.head = nn.Identity(), _AbsentTable()
            model.query_embedding = model.query_block = None
            model.tie = lambda: None
        model.forward, model.next_logits = self._forward, self._next_logits

    def _forward(
        self, tokens: Tensor, positions: Tensor, documents: Any, read_out: Any = None
    ) -> Tensor:
        return self._through(read_out or self.model.head, tokens, positions, documents)

    def _next_logits(
        self, tokens: Tensor, kv_caches: Any, positions: Any = None, mask: Any = None
    ) -> Tensor:
        return self._through(
            lambda x: self.model.head(x[:, -1]), tokens, positions, mask, kv_caches
        )

    def _through(self, read_out: Callable[[Tensor], Tensor], tokens: Tensor, *rest: Any) -> Tensor:
        if not (self._is_scheduled or self.is_first):
            self._received = self._blank(*tokens.shape)
            dist.recv(self._received, group=self.group, group_src=self.stage - 1)
        hidden = self.model.hidden_states(tokens, *rest)
        result, self._received = read_out(hidden) if self.is_last else hidden, None
        if self._is_scheduled:
            return result
        if not self.is_last:
            dist.send(result.contiguous(), group=self.group, group_dst=self.stage + 1)
        shape, dtype = of_stages((result.shape, result.dtype))[-1]
        result = result.contiguous() if self.is_last else result.new_empty(shape, dtype=dtype)
        dist.broadcast(result, group=self.group, group_src=self.stages - 1)
        return result

    def _blank(self, *shape: int) -> Tensor:
        model = self.model
        device = model.head.weight.device
        return torch.empty(*shape, model.settings.width, dtype=model.residual_dtype, device=device)

    def run_passes(
        self,
        micro_batches: Sequence[MicroBatch],
        to_device: Callable[[MicroBatch], MicroBatch],
        loss_of: Callable[[MicroBatch], Tensor],
    ) -> None:
        """Forward and backward. Only the last stage calls `loss_of`."""
        lengths = [-(-each.tokens.numel() // self.context_size) for each in micro_batches]
        longest = -(-max(lengths) // LENGTH_MULTIPLE) * LENGTH_MULTIPLE
        upcoming = zip(micro_batches, lengths, strict=True)

        def one_pass(received: Tensor) -> Tensor:
            micro_batch, length = next(upcoming, (None, 0))
            if micro_batch is None:
                return self._empty_pass(received, longest)
            self._received = None if self.is_first else received[:, :length]
            if self.is_last:
                return loss_of(micro_batch)[None]
            tokens, _, _, positions, documents, _ = to_device(micro_batch)
            return F.pad(self.model(tokens, positions, documents), (0, 0, 0, longest - length))

        count = max(len(micro_batches), self.stages)  # The schedule needs one for each stage.
        schedule, module = self._schedule(count, longest)
        module.forward, self._is_scheduled = one_pass, True
        # Every stage has the micro-batches already, so the schedule is given only a place for each.
        places = torch.zeros(count, device=self.model.head.weight.device)
        try:
            torch_compat.step_without_outputs(schedule, *[places] * self.is_first, target=places)
        finally:
            self._is_scheduled = False

    def _empty_pass(self, received: Tensor, length: int) -> Tensor:
        """Fills a place in the schedule, and touches no weight."""
        message = self._blank(1, length).zero_().requires_grad_() if self.is_first else received
        return message.float().sum()[None] * 0 if self.is_last else message * 0

    def _new_schedule(self, count: int, length: int) -> tuple[Any, Any]:
        device = self.model.head.weight.device
        # NCCL wants every rank in a group's first collective, and two alone sum a tied embedding's.
        dist.all_reduce(torch.zeros(1, device=device), group=self.group)
        message = self._blank(1, length).requires_grad_()
        first = torch.zeros(1, device=device) if self.is_first else message
        last = torch.zeros(1, device=device, requires_grad=True) if self.is_last else message
        stage = PipelineStage(
            module := nn.Module(), self.stage, self.stages, device, first, last, group=self.group
        )
        schedule = Schedule1F1B(stage, count, lambda loss, _: loss.sum(), scale_grads=False)
        return schedule, module

    @torch.no_grad()
    def sum_tied_gradients(self) -> None:
        """The first and the last stage each have a copy of a tied embedding."""
        embedding: Any = self.model.embedding
        weight = getattr(embedding, "lora_rows", embedding.weight)  # Under LoRA only those train.
        if not self.model.settings.tied or weight.grad is None:
            return
        own, peer = local(weight.grad), self.stages - 1 - self.stage
        other = torch.empty_like(own)
        both = (dist.isend, own), (dist.irecv, other)
        exchange = [
            dist.P2POp(op, tensor, group=self.group, group_peer=peer) for op, tensor in both
        ]
        for work in dist.batch_isend_irecv(exchange):
            work.wait()
        own += other
