"""`torch.compile`, applied to a model's blocks from outside."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stoker import torch_compat
from stoker.config.settings import Settings
from stoker.device import Compute
from stoker.kernels.attention import Documents, Mask, suits_blocked, suits_varlen
from stoker.kernels.cross_entropy import compiled_chunk_loss
from stoker.model.decoder import Decoder
from stoker.model.linear import Head
from stoker.model.rope import Rotation


class CompiledBlocks:
    """Block by block: they are alike, so one compilation serves them all."""

    def __init__(
        self, model: Decoder, settings: Settings, compute: Compute, cuda_graphs: bool
    ) -> None:
        self.graphs = 0  # Dynamo may trace none, and run the blocks as they are without a word.
        # An earlier model's graphs would count toward Dynamo's recompile limit.
        torch.compiler.reset()
        traces_attention = _can_trace_attention(settings, compute)
        for block in model.all_blocks():
            if not traces_attention:  # One clean break, and not several.
                block.attention.attend = torch.compiler.disable(block.attention.attend)
            compiled = torch.compile(block.forward, mode="reduce-overhead" if cuda_graphs else None)
            block.forward = self._counting_graphs(compiled)  # type: ignore[method-assign]
        # On a CPU the compiled loss is the slower one.
        if compute.device.type == "cuda" and isinstance(model.head, Head):
            model.head.compiled_loss = compiled_chunk_loss()

    def _counting_graphs(self, compiled: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def forward(x: Tensor, rotation: Rotation | None, mask: Mask, *rest: Any) -> Tensor:
            if isinstance(mask, Documents) and mask.shared_prefixes is not None:
                # Answers to shared prompts, as in DPO and GRPO, have a new length at each step.
                for tensor in x, *(rotation or ()):
                    torch_compat.mark_length_dynamic(tensor, dim=1)
            before = torch_compat.graphs_compiled()
            output = compiled(x, rotation, mask, *rest)
            self.graphs += torch_compat.graphs_compiled() - before
            return output

        return forward


def is_one_graph(settings: Settings, compute: Compute) -> bool:
    """Whether the compiler can trace a block from end to end, with no graph break."""
    is_plain = not settings.model.experts and settings.parallel.context == 1
    return is_plain and _can_trace_attention(settings, compute)


def _can_trace_attention(settings: Settings, compute: Compute) -> bool:
    """Packed documents need a kernel that takes them all at once. Otherwise Python loops."""
    if settings.train.objective == "pretrain" and not settings.data.isolate_documents:
        return True
    model, device, dtype = settings.model, compute.device, compute.dtype
    window = model.sliding_window if (model.sliding_window or 0) < settings.train.seq_len else None
    return not model.attention_dropout and (
        suits_varlen(device, dtype, model.head_size, window) or suits_blocked(device, dtype, window)
    )
