"""How the plain decoder is spread over ranks and executed. All of it is applied from outside."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FSDPModule,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.utils.checkpoint import checkpoint

from stoker.config import ModelSettings, Settings
from stoker.model.attention import DocumentLengths, Mask, document_block_mask, document_mask
from stoker.model.decoder import Decoder, allocate, blank_decoder
from stoker.model.lora import add_adapters
from stoker.model.loss import Head, compiled_chunk_loss
from stoker.sharding import local, own_squares, reduced
from stoker.train.device import DTYPES, Compute
from stoker.train.tensor_parallel import apply_tensor_parallel, join_whole_gradients, split_adapters
from stoker.train.world import World

# A wider head is padded to 256, and the default kernels then overrun most GPUs' shared memory.
FLEX_HEAD_SIZES = range(16, 129)
# One for each kind of block, size of micro-batch, and training or validation. Past its limit,
# 8 by default, the compiler gives up, and FlexAttention then stores every score.
MOST_COMPILATIONS = 32


def tensor_parallel_problem(model: ModelSettings, tensor: int, ranks: int) -> str | None:
    if ranks % tensor:
        return (
            f"parallel.tensor is {tensor}, which does not divide the {ranks} process(es) started. "
            f"Start a multiple of {tensor} with torchrun, or set --parallel.tensor 1."
        )
    for name in ("heads", "kv_heads", "ffn_width"):
        if getattr(model, name) % tensor:
            return (
                f"parallel.tensor ({tensor}) does not divide model.{name} ({getattr(model, name)})."
            )
    return None


class Layout:
    """Ranks form a grid. Neighbours share matrices; each such group takes its own sequences."""

    def __init__(self, settings: Settings, compute: Compute, world: World) -> None:
        self.settings, self.compute, self.world = settings, compute, world
        self.tensor_size = settings.parallel.tensor
        self.data_size, self.data_rank = (
            world.size // self.tensor_size,
            world.rank // self.tensor_size,
        )
        self.sharded = settings.parallel.shard and self.data_size > 1
        if world.size > 1:
            shape = self.data_size, self.tensor_size
            self.mesh = init_device_mesh(
                compute.device.type, shape, mesh_dim_names=("data", "tensor")
            )

    def describe(self) -> str:
        parts = [f"{self.data_size} {'sharded' if self.sharded else 'replicated'}"] * (
            self.data_size > 1
        )
        parts += [f"{self.tensor_size} tensor-parallel"] * (self.tensor_size > 1)
        ranks = f"; {self.world.size} ranks: {' x '.join(parts)}"
        return self.compute.describe() + ranks * (self.world.size > 1)

    def build_model(self) -> Decoder:
        """With memory for this rank's part of the weights, and no values yet."""
        model = blank_decoder(self.settings.model)
        if self.tensor_size > 1:
            apply_tensor_parallel(model, self.mesh["tensor"])
        add_adapters(model, self.settings.lora, DTYPES[self.compute.precision])
        if self.tensor_size > 1:
            split_adapters(model, self.mesh["tensor"])
        for block in model.all_blocks():
            # Replacing the method, where a wrapper module would rename the parameters.
            forward: Any = block.forward
            if self.settings.train.activation_checkpointing:
                forward = functools.partial(checkpoint, forward, use_reentrant=False)
            if self.compute.compiled:
                # Block by block: they are alike, so one compilation serves them all.
                forward = torch.compile(forward, dynamic=self.settings.data.format != "text")
            block.forward = forward  # type: ignore[method-assign]
        if self.compute.compiled:
            torch._dynamo.config.recompile_limit = MOST_COMPILATIONS
            # On a CPU the compiled loss is the slower one.
            if isinstance(model.head, Head) and self.compute.device.type == "cuda":
                model.head.chunk_loss = compiled_chunk_loss()
            model.make_mask = self._mask_for_compiled_blocks()
        if self.sharded:
            self._shard(model)
        return allocate(model, self.compute.device)

    def _mask_for_compiled_blocks(self) -> Callable[[Tensor], Mask]:
        """Lengths that change with every batch must not be compiled in."""
        if self.settings.data.format != "text":

            class UncompiledLengths(DocumentLengths):
                attend = torch.compiler.disable(DocumentLengths.attend)

            return UncompiledLengths
        make: Any = document_mask
        if self._can_use_block_sparse_attention():
            make = torch.compile(document_block_mask, dynamic=False)
        return lambda documents: make(documents.to(self.compute.device, non_blocking=True))

    def _can_use_block_sparse_attention(self) -> bool:
        """FlexAttention trains only on CUDA, is fast only when compiled, and has no dropout."""
        model = self.settings.model
        fits = model.attention_dropout == 0 and model.head_size in FLEX_HEAD_SIZES
        return fits and self.compute.device.type == "cuda"

    def _shard(self, model: Decoder) -> None:
        # Blocks travel in the precision that they compute in, and their gradients add up in fp32.
        dtype = DTYPES[self.compute.precision]
        as_computed = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        # Embedding and head stay in the root's group, which tying needs.
        for module in (*model.all_blocks(), model):
            policy = MixedPrecisionPolicy() if module is model else as_computed
            sharded = fully_shard(module, mesh=self.mesh["data"], mp_policy=policy)
            # The loss is already divided by the global count of targets.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        register_fsdp_forward_method(model, "next_logits")

    @contextlib.contextmanager
    def uncompiled(self, model: Decoder) -> Iterator[None]:
        """For passes that hooks must see into, or whose shapes would each be compiled anew."""
        if not self.compute.compiled:
            yield
            return
        usual_mask, model.make_mask = model.make_mask, DocumentLengths
        try:
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            model.make_mask = usual_mask

    @contextlib.contextmanager
    def evaluating(self, model: Decoder) -> Iterator[None]:
        yield
        if isinstance(model, FSDPModule):
            # With no backward pass to do it, the root would keep its gathered weights.
            model.reshard()

    @contextlib.contextmanager
    def summing_gradients(self, model: Decoder) -> Iterator[None]:
        """Around a step's last backward pass. Replicas sum each gradient as soon as it is ready."""
        pending = []

        def start_sum(parameter: Any) -> None:
            group = self.mesh.get_group("data")
            pending.append(dist.all_reduce(local(parameter.grad), group=group, async_op=True))

        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        replicated = trained if self.data_size > 1 and not self.sharded else []
        with contextlib.ExitStack() as hooks:
            for parameter in replicated:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(start_sum))
            yield
        for work in pending:
            work.wait()
        if self.tensor_size > 1:
            join_whole_gradients(model, self.mesh["tensor"])

    def loss_and_norm(self, loss: Tensor, gradients: list[Tensor]) -> tuple[float, float]:
        """Over all ranks, from this rank's share of each. A step's only wait for the device."""
        totals = reduced(torch.stack([loss / self.tensor_size, own_squares(gradients).sum()]))
        total_loss, square = totals.tolist()
        return total_loss, square**0.5
