"""`Parallelism`: all that the training loop needs to know of the other ranks."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from stoker.config.settings import Settings
from stoker.data.batches import MicroBatch
from stoker.device import Compute, Fp16Overflow
from stoker.distributed.data_parallel import all_gathered, all_reducing_gradients
from stoker.distributed.mesh import BATCH_AXES, FLATTENED_AXES, MeshShape, is_sharded, make_mesh
from stoker.distributed.pipeline import Pipeline
from stoker.distributed.tensor_parallel import all_reduce_replicated_gradients
from stoker.distributed.world import World
from stoker.dtensor import in_stages, local_squared_norms, sharded_axes
from stoker.i18n import Message, tr
from stoker.kernels.switch import reference_kernels
from stoker.models.causal_lm import CausalLM

Value = TypeVar("Value")
_AXIS_NAMES = {
    "pipeline": Message("pipeline stages"),
    "context": Message("context-parallel"),
    "expert": Message("expert-parallel"),
    "tensor": Message("tensor-parallel"),
}


class Parallelism:
    """Each kind of parallelism is an axis of one mesh: see `mesh.py`."""

    def __init__(self, settings: Settings, compute: Compute, world: World) -> None:
        self.settings, self.compute, self.world = settings, compute, world
        self.shape = shape = MeshShape.of(settings.parallel, world.size)
        self.dp_size, self.dp_rank = shape.size(*BATCH_AXES), self.coordinate(*BATCH_AXES)
        self.sharded = is_sharded(settings.parallel) and shape.size(*FLATTENED_AXES["shard"]) > 1
        self.uses_cuda_graphs = (
            settings.train.cuda_graphs and compute.compiled and compute.device.type == "cuda"
        )
        self.pipeline: Pipeline | None = None  # `build_model` sets it.
        if world.size > 1:
            self.mesh = make_mesh(compute.device.type, shape, self.sharded)

    def coordinate(self, *axes: str) -> int:
        return self.shape.coordinate(self.world.rank, *axes)

    @property
    def model_parallel_size(self) -> int:
        """The ranks that share one batch (tensor x pipeline x context), and all get its loss."""
        return self.world.size // self.dp_size

    @property
    def communicates_in_forward(self) -> bool:
        return self.sharded or self.model_parallel_size > 1 or self.shape.expert > 1

    @property
    def dropout_seed_keys(self) -> tuple[int, ...]:
        """Seeds dropout. It is equal on tensor-parallel ranks, whose activations must match."""
        model_rank = self.coordinate("pipeline", "context")
        return (self.dp_rank, model_rank) if model_rank else (self.dp_rank,)

    def describe(self) -> str:
        if self.world.size == 1:
            return self.compute.describe()
        replicated = Message("replicated")
        names = {"replica": replicated, "data": Message("sharded") if self.sharded else replicated}
        parts = [
            f"{self.shape.size(axis)} {name.translated()}"
            for axis, name in (names | _AXIS_NAMES).items()
            if self.shape.size(axis) > 1
        ]
        if self.sharded and self.shape.data == 1:
            parts[-1] += tr(", sharded")
        ranks = tr("; {size} ranks: ", size=self.world.size)
        return self.compute.describe() + ranks + " x ".join(parts)

    def pipeline_scope(self) -> contextlib.AbstractContextManager[None]:
        """Wraps all work on the model, so that reductions stay within a pipeline stage."""
        if self.shape.pipeline == 1:
            return contextlib.nullcontext()
        return in_stages(self.mesh["stage"].get_group(), self.mesh.get_group("pipeline"))

    def is_tied_copy(self, name: str) -> bool:
        """Whether `name` is the last stage's copy of a tied embedding, which must count once."""
        is_later_stage = self.settings.model.tied and self.coordinate("pipeline") > 0
        return is_later_stage and "embedding" in name.split(".")

    def to_device(self, micro_batch: MicroBatch) -> MicroBatch:
        """Call it before each forward pass of training, since it also marks a CUDA graph step."""
        if self.uses_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        return micro_batch.to(self.compute.device)

    def zero_grad(self, model: CausalLM) -> None:
        model.zero_grad()
        if self.uses_cuda_graphs:
            # Autograd would use a CUDA graph's output as `.grad`, which the next replay overwrites.
            for parameter in model.parameters():
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None

    @contextlib.contextmanager
    def uncompiled(self) -> Iterator[None]:
        """Runs the model eagerly, where hooks are needed or new shapes would cause recompiles."""
        with contextlib.ExitStack() as eagerly:
            if self.compute.compiled:
                eagerly.enter_context(torch.compiler.set_stance("force_eager"))
                # Run eagerly, the compiled loss would hold several fp32 copies of its logits.
                eagerly.enter_context(reference_kernels("compiled_loss"))
            yield

    @contextlib.contextmanager
    def _raising_on_overflow(self, model: CausalLM) -> Iterator[None]:
        with model.watching_for_overflow() as has_overflowed:
            yield
        if self.world.all_reduce_max(has_overflowed())[0]:
            raise Fp16Overflow

    @contextlib.contextmanager
    def evaluating(self, model: CausalLM) -> Iterator[None]:
        """Wraps forward passes that have no backward pass. The caller sets `eval()`."""
        model.refresh_16bit_weights()
        may_fall_back = self.compute.may_fall_back_to_fp32
        checked = self._raising_on_overflow if may_fall_back else contextlib.nullcontext
        with self.uncompiled(), checked(model):
            yield
        if isinstance(model, FSDPModule):
            # FSDP's root module reshards only in backward, so it would stay gathered.
            model.reshard()

    @contextlib.contextmanager
    def generating(self, model: CausalLM) -> Iterator[None]:
        """Like `evaluating`, but ranks may run different numbers of forward passes."""
        gathered = all_gathered if self.sharded else contextlib.nullcontext
        with self.evaluating(model), gathered(model):
            yield

    def all_gather_dp(self, local_value: Value) -> list[Value]:
        """Returns one value for each data-parallel rank, from the first of its processes."""
        by_data_rank = {}
        for rank, value in reversed(list(enumerate(self.world.all_gather(local_value)))):
            by_data_rank[self.shape.coordinate(rank, *BATCH_AXES)] = value
        return [by_data_rank[index] for index in range(self.dp_size)]

    def all_reduce_dp(self, *values: float) -> list[float]:
        """Sums each value over the data-parallel ranks. Ranks that share a batch count once."""
        return [total / self.model_parallel_size for total in self.world.all_reduce_sum(*values)]

    @contextlib.contextmanager
    def gradient_sync(self, model: CausalLM) -> Iterator[Callable[[], None]]:
        """Wraps a step's backward passes, and sums the gradients over the ranks by its end.

        Yields a function to call before the last backward pass, so that the all-reduce overlaps it.
        """
        with contextlib.ExitStack() as all_reduces:
            # The cache makes a second call do nothing.
            start = functools.cache(lambda: self._start_all_reduces(model, all_reduces))
            yield start
            start()
        if self.shape.tensor > 1:
            all_reduce_replicated_gradients(model, self.mesh["tensor"])
        if self.pipeline:
            self.pipeline.sum_tied_gradients()

    def _start_all_reduces(self, model: CausalLM, stack: contextlib.ExitStack) -> None:
        if self.sharded:  # FSDP reduces the gradients by itself.
            return
        for axis, for_experts in ("copies", False), ("expert_copies", True):
            if self.shape.size(*FLATTENED_AXES[axis]) == 1:
                continue
            weights = [
                p for p in model.parameters() if ("expert" in sharded_axes(p)) == for_experts
            ]
            if weights:
                stack.enter_context(all_reducing_gradients(weights, self.mesh[axis].get_group()))

    def grad_norm_and_sums(
        self, model: CausalLM, loss_scale: float, local_values: Sequence[Tensor]
    ) -> Tensor:
        """Returns [global gradient norm, *sums of `local_values`], from a single all-reduce."""
        named = model.named_parameters()
        gradients = [p.grad for n, p in named if p.grad is not None and not self.is_tied_copy(n)]
        squared_norm = local_squared_norms(gradients).sum()
        shares = [value / self.model_parallel_size for value in local_values]
        totals = torch.stack([squared_norm, *shares])
        if self.world.size > 1:
            dist.all_reduce(totals)
        totals[0] = totals[0].sqrt() / loss_scale
        return totals

    def tensors_to_save(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """This rank's part of a checkpoint. Replicas divide the writing among themselves."""
        to_save = {}
        largest_first = sorted(tensors, key=lambda name: -tensors[name].numel())
        for turn, name in enumerate(largest_first):
            axes = sharded_axes(tensors[name])
            split = {part for axis in axes for part in FLATTENED_AXES.get(axis, (axis,))}
            # The ranks along the other axes hold the same shard, and take turns to save one.
            replicated = [axis for axis in FLATTENED_AXES["stage"] if axis not in split]
            is_our_turn = turn % self.shape.size(*replicated) == self.coordinate(*replicated)
            if is_our_turn and not self.is_tied_copy(name):
                to_save[name] = tensors[name]
        return to_save
