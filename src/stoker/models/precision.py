"""The dtype that trained weights are stored in."""

import torch
from torch import nn


def store_in_bf16(model: nn.Module) -> None:
    """Makes the trainable parameters of a model on the meta device bf16. Tied ones stay tied.

    Vectors are cast too, since FSDP's groups and DDP's buckets each take gradients of one dtype.
    The optimizers see the dtype, and round their updates stochastically.
    """
    cast = {
        parameter: nn.Parameter(parameter.detach().to(torch.bfloat16))
        for parameter in model.parameters()
        if parameter.requires_grad
    }
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter in cast:
                setattr(module, name, cast[parameter])
