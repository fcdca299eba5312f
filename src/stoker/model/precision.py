"""Mixed precision: fp32 master weights that train, and 16-bit working weights that compute."""

import torch
from torch import Tensor

from stoker import torch_compat
from stoker.distributed.dtensor import local
from stoker.kernels.cross_entropy import padded_vocab_size
from stoker.model.decoder import MLP, Decoder
from stoker.model.linear import CastWeight, Head, stack_for_inference


def set_compute_dtype(model: Decoder, dtype: torch.dtype) -> Decoder:
    # The residual stream of a pretrained model can outgrow fp16's range.
    model.residual_dtype = torch.float32 if dtype == torch.float16 else dtype
    for module in model.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = dtype  # type: ignore[assignment]
    return model


def for_inference(model: Decoder, device: torch.device, dtype: torch.dtype) -> Decoder:
    """Drops the master weights, and fuses projections, since decoding is bound by call overhead."""
    set_compute_dtype(model.to(device, dtype).requires_grad_(False), dtype)
    for block in model.all_blocks():
        attention, mlp = block.attention, block.mlp
        attention.fuse_projections = True
        stack_for_inference([attention.query, attention.key, attention.value])
        if isinstance(mlp, MLP) and mlp.gate is not None:
            mlp.fuse_projections = True
            stack_for_inference([mlp.gate, mlp.up])
    return model


class WorkingWeights:
    """Gives each fp32 matrix a copy in the precision that it computes in."""

    def __init__(self, model: Decoder) -> None:
        self._masters: list[Tensor] = []
        self._copies: list[Tensor] = []
        for module in model.modules():
            if not isinstance(module, CastWeight | Head) or not module.weight.is_floating_point():
                continue
            if module.weight.dtype != module.compute_dtype:
                master, dtype = module.weight.detach(), module.compute_dtype
                if isinstance(module, Head):
                    shape = padded_vocab_size(len(master)), master.size(1)
                    module.working_weight = master.new_zeros(shape, dtype=dtype)
                else:
                    module.working_weight = torch.zeros_like(master, dtype=dtype)
                self._masters.append(local(master))
                self._copies.append(local(module.working_weight)[: len(local(master))])

    def refresh(self) -> None:
        """Call after the master weights change, and before the next forward pass."""
        if self._masters:
            torch_compat.foreach_copy_(self._copies, self._masters)
