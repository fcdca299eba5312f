"""How the plain decoder is spread over ranks and executed. All of it is applied from outside."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

from stoker.config.settings import Settings
from stoker.console import Text, tr
from stoker.data.batches import MicroBatch
from stoker.device import Compute
from stoker.distributed.context_parallel import ContextParallel
from stoker.distributed.ddp import all_reducing_gradients
from stoker.distributed.dtensor import in_stages, local_squared_norms, of_stages, split_axes
from stoker.distributed.expert_parallel import place_experts
from stoker.distributed.fsdp import all_gathered, apply_fsdp
from stoker.distributed.mesh import BATCH_AXES, JOINED, MeshShape, is_sharded, make_mesh
from stoker.distributed.pipeline import Pipeline
from stoker.distributed.tensor_parallel import (
    all_reduce_replicated_gradients,
    apply_tensor_parallel,
    split_adapters,
)
from stoker.distributed.world import World
from stoker.kernels.switch import reference_kernels
from stoker.model.compiling import CompiledBlocks, is_one_graph
from stoker.model.decoder import Decoder, allocate, blank_decoder
from stoker.model.fast_path import apply_fast_path
from stoker.model.lora import add_adapters, freeze
from stoker.model.overflow import Fp16Overflow, watching_for_overflow
from stoker.model.precision import WorkingWeights, set_compute_dtype

Shared = TypeVar("Shared")
# From a micro-batch on the host: what to call `backward` on, and the values to add up.
LossOf = Callable[[MicroBatch], tuple[Tensor, Mapping[str, Tensor]]]
_AXIS_NAMES = {
    "pipeline": Text("pipeline stages", "级流水线"),
    "context": Text("context-parallel", "路上下文并行"),
    "expert": Text("expert-parallel", "路专家并行"),
    "tensor": Text("tensor-parallel", "路张量并行"),
}


class Layout:
    """Each kind of parallelism is an axis of one mesh: see `mesh.py`."""

    def __init__(self, settings: Settings, compute: Compute, world: World) -> None:
        self.settings, self.compute, self.world = settings, compute, world
        self.shape = shape = MeshShape.of(settings.parallel, world.size)
        self.data_size, self.data_rank = shape.size(*BATCH_AXES), self.place(*BATCH_AXES)
        self.sharded = is_sharded(settings.parallel) and shape.size(*JOINED["shard"]) > 1
        self.uses_cuda_graphs = (
            settings.train.cuda_graphs and compute.compiled and compute.device.type == "cuda"
        )
        self.compiled_blocks: CompiledBlocks | None = None
        self._working_weights: WorkingWeights | None = None
        self._pipeline: Pipeline | None = None
        if world.size > 1:
            self.mesh = make_mesh(compute.device.type, shape, self.sharded)

    def place(self, *axes: str) -> int:
        return self.shape.place(self.world.rank, *axes)

    @property
    def ranks_a_batch(self) -> int:
        """Those that work on the same rows, and all come to know their loss."""
        return self.world.size // self.data_size

    @property
    def communicates_in_passes(self) -> bool:
        return self.sharded or self.ranks_a_batch > 1 or self.shape.expert > 1

    @property
    def dropout_place(self) -> tuple[int, ...]:
        """Equal for tensor-parallel ranks, whose activations must stay the same."""
        within = self.place("pipeline", "context")
        return (self.data_rank, within) if within else (self.data_rank,)

    def describe(self) -> str:
        if self.world.size == 1:
            return self.compute.describe()
        replicated, sharded = Text("replicated", "路数据并行"), Text("sharded", "路分片数据并行")
        names = {"replica": replicated, "data": sharded if self.sharded else replicated}
        sizes = ((self.shape.size(axis), name) for axis, name in (names | _AXIS_NAMES).items())
        parts = [f"{size} {name.translated()}" for size, name in sizes if size > 1]
        if self.sharded and self.shape.data == 1:
            parts[-1] += tr(", sharded", "，权重分片")
        ranks = tr(f"; {self.world.size} ranks: ", f"；{self.world.size} 个 rank：")
        return self.compute.describe() + ranks + " x ".join(parts)

    def entered(self) -> contextlib.AbstractContextManager[None]:
        """Wraps all work on the model."""
        if self.shape.pipeline == 1:
            return contextlib.nullcontext()
        return in_stages(self.mesh["stage"].get_group(), self.mesh.get_group("pipeline"))

    def _split_model(self, frozen: bool) -> tuple[Decoder, Pipeline | None]:
        """On the meta device, with every kind of parallelism but FSDP, which must come last."""
        model, shape, pipeline = blank_decoder(self.settings.model), self.shape, None
        if shape.tensor > 1:
            apply_tensor_parallel(model, self.mesh["tensor"])
        if shape.pipeline > 1:
            pipeline = Pipeline(model, self.mesh.get_group("pipeline"), shape.context)
        if shape.context > 1:
            ContextParallel(model, self.mesh.get_group("context"))
        if frozen:
            freeze(model, self.compute.dtype)
        else:
            add_adapters(model, self.settings.lora, self.compute.dtype)
        if shape.tensor > 1:
            split_adapters(model, self.mesh["tensor"])
        if self.world.size > 1:
            place_experts(model, self.mesh)
        return set_compute_dtype(model, self.compute.dtype), pipeline

    def build_frozen_model(self) -> Decoder:
        """A second model that is only ever read, in the precision of the computation."""
        model, _ = self._split_model(frozen=True)
        if self.sharded:
            apply_fsdp(model, self.mesh, self.compute.dtype)
        return allocate(model, self.compute.device).eval()

    def build_blank_model(self) -> Decoder:
        """This rank's part of the model, on the meta device."""
        model, self._pipeline = self._split_model(frozen=False)
        if self.settings.train.fast_path:
            apply_fast_path(model, self.settings.train, self.compute)
        # The compiler recomputes less if it sees `checkpoint`, but a graph break inside one would
        # leave the whole block uncompiled.
        if checkpoint_first := is_one_graph(self.settings, self.compute):
            self._checkpoint_blocks(model)
        if self.compute.compiled:
            self.compiled_blocks = CompiledBlocks(
                model, self.settings, self.compute, self.uses_cuda_graphs
            )
        if not checkpoint_first:
            self._checkpoint_blocks(model)
        if self.sharded:
            apply_fsdp(model, self.mesh, self.compute.dtype)
        return model

    def _checkpoint_blocks(self, model: Decoder) -> None:
        for block in model.all_blocks() if self.settings.train.activation_checkpointing else ():
            # Patches the method, since a wrapper module would rename the parameters.
            forward: Any = functools.partial(checkpoint, block.forward, use_reentrant=False)
            block.forward = forward  # type: ignore[method-assign]

    def build_model(self) -> Decoder:
        """Allocates this rank's shard of the weights, uninitialised."""
        model = allocate(self.build_blank_model(), self.compute.device)
        if self.settings.train.fast_path and not self.sharded:  # FSDP casts as it gathers.
            self._working_weights = WorkingWeights(model)
        self.zero_gradients(model)
        return model

    def is_second_copy(self, name: str) -> bool:
        """The last stage's tied embedding, which is neither counted nor saved."""
        is_later_stage = self.settings.model.tied and self.place("pipeline") > 0
        return is_later_stage and "embedding" in name.split(".")

    def cast_weights(self) -> None:
        if self._working_weights is not None:
            self._working_weights.refresh()

    def start_pass(self, micro_batch: MicroBatch) -> MicroBatch:
        """Before each forward pass. Returns the micro-batch on the device."""
        if self.uses_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        return micro_batch.to(self.compute.device)

    def zero_gradients(self, model: Decoder) -> None:
        model.zero_grad()
        if self.uses_cuda_graphs:
            # Autograd would use a CUDA graph's output as `.grad`, which the next replay overwrites.
            for parameter in model.parameters():
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None

    @contextlib.contextmanager
    def uncompiled(self) -> Iterator[None]:
        """Runs eagerly: for passes that need hooks, or whose shapes would cause recompiles."""
        with contextlib.ExitStack() as eagerly:
            if self.compute.compiled:
                eagerly.enter_context(torch.compiler.set_stance("force_eager"))
                # Run eagerly, the compiled loss would hold several fp32 copies of its logits.
                eagerly.enter_context(reference_kernels("compiled_loss"))
            yield

    @contextlib.contextmanager
    def _raising_on_overflow(self, model: Decoder) -> Iterator[None]:
        with watching_for_overflow(model) as has_overflowed:
            yield
        if self.world.highest(has_overflowed())[0]:
            raise Fp16Overflow

    @contextlib.contextmanager
    def evaluating(self, model: Decoder) -> Iterator[None]:
        """Wraps forward passes that have no backward pass."""
        self.cast_weights()
        checked = self._raising_on_overflow if self.compute.may_widen else contextlib.nullcontext
        with self.uncompiled(), checked(model):
            yield
        if isinstance(model, FSDPModule):
            # FSDP's root module reshards only in backward, so it would stay gathered.
            model.reshard()

    @contextlib.contextmanager
    def generating(self, model: Decoder) -> Iterator[None]:
        """The same, for when data-parallel ranks take different numbers of passes."""
        with (
            self.evaluating(model),
            all_gathered(model) if self.sharded else contextlib.nullcontext(),
        ):
            yield

    def of_data_ranks(self, own: Shared) -> list[Shared]:
        """Each data-parallel rank's value. Ranks with the same rows all get their first one's."""
        by_place = {}
        for rank, value in reversed(list(enumerate(self.world.gathered(own)))):
            by_place[self.shape.place(rank, *BATCH_AXES)] = value
        return [by_place[place] for place in range(self.data_size)]

    def total(self, *values: float) -> list[float]:
        """Each summed over the data-parallel ranks."""
        return [total / self.ranks_a_batch for total in self.world.total(*values)]

    def run_passes(
        self,
        model: Decoder,
        micro_batches: Sequence[MicroBatch],
        loss_of: LossOf,
        on_done: Callable[[], None] | None = None,
    ) -> dict[str, Tensor]:
        """Forward and backward. Returns the sums of what `loss_of` gave beside each loss.

        With `on_done`, which marks the end of this rank's work, gradients are summed over ranks.
        """
        sums: dict[str, Tensor] = {}

        def loss_alone(micro_batch: MicroBatch) -> Tensor:
            loss, values = loss_of(micro_batch)
            sums.update({name: sums.get(name, 0.0) + v.detach() for name, v in values.items()})
            return loss

        early, last = ([], []) if self._pipeline else (micro_batches[:-1], micro_batches[-1:])
        if self._pipeline:
            self._pipeline.run_passes(micro_batches, self.start_pass, loss_alone)
            of_last = of_stages({name: value.item() for name, value in sums.items()})[-1]
            sums = {
                name: torch.tensor(v, device=self.compute.device) for name, v in of_last.items()
            }
        for micro_batch in early:
            loss_alone(micro_batch).backward()
        with self._summing_gradients(model) if on_done else contextlib.nullcontext():
            for micro_batch in last:
                loss_alone(micro_batch).backward()
            if on_done:
                on_done()
        return sums

    @contextlib.contextmanager
    def _summing_gradients(self, model: Decoder) -> Iterator[None]:
        """Wraps a step's last backward pass, and reduces the gradients across ranks."""
        with contextlib.ExitStack() as reductions:
            for axis, of_experts in ("copies", False), ("expert_copies", True):
                own = [p for p in model.parameters() if ("expert" in split_axes(p)) == of_experts]
                if self.shape.size(*JOINED[axis]) > 1 and own and not self.sharded:
                    reductions.enter_context(
                        all_reducing_gradients(own, self.mesh[axis].get_group())
                    )
            yield
        if self.shape.tensor > 1:
            all_reduce_replicated_gradients(model, self.mesh["tensor"])
        if self._pipeline:
            self._pipeline.sum_tied_gradients()

    def norm_and_sums(self, model: Decoder, loss_scale: float, own: Sequence[Tensor]) -> Tensor:
        """The global gradient norm, then each of `own` summed over the ranks; all on the device."""
        named = model.named_parameters()
        gradients = [p.grad for n, p in named if p.grad is not None and not self.is_second_copy(n)]
        square = local_squared_norms(gradients).sum()
        totals = torch.stack([square, *(value / self.ranks_a_batch for value in own)])
        if self.world.size > 1:
            dist.all_reduce(totals)
        totals[0] = totals[0].sqrt() / loss_scale
        return totals

    def tensors_to_save(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """This rank's part of a checkpoint. Replicas divide the writing among themselves."""
        own = {}
        for turn, name in enumerate(sorted(tensors, key=lambda name: -tensors[name].numel())):
            split = {a for axis in split_axes(tensors[name]) for a in JOINED.get(axis, (axis,))}
            alike = [axis for axis in JOINED["stage"] if axis not in split]
            if turn % self.shape.size(*alike) == self.place(*alike) and not self.is_second_copy(
                name
            ):
                own[name] = tensors[name]
        return own
