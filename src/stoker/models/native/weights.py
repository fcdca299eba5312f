"""The decoder's initial weights."""

import math

import torch
from torch import nn

from stoker.config.settings import ModelSettings
from stoker.dtensor import local
from stoker.models.lora import init_adapters, is_adapter
from stoker.models.weights import seeded_normal_

OUTPUT_PROJECTIONS = ("attention.output.weight", "down.weight")


@torch.no_grad()
def init_weights(
    model: nn.Module, settings: ModelSettings, seed: int, unit_variance_embedding: bool
) -> None:
    """Initialises the weights so that the first loss is near ln(vocab_size).

    Each tensor is drawn on the CPU from the seed and its name, so all parallel layouts start alike.
    An N(0, 1) embedding learns faster, but only at a learning rate far above the other parameters'.
    """
    init_adapters(model, seed)
    for name, parameter in model.named_parameters():
        if is_adapter(name) or not parameter.requires_grad:  # Under LoRA, the base is loaded.
            continue
        if parameter.ndim == 1:
            local(parameter).fill_(0.0 if name.endswith("bias") else 1.0)
        else:
            std = _std(name, parameter.size(-1), settings, unit_variance_embedding)
            seeded_normal_(parameter, std, seed, name)


def _std(name: str, fan_in: int, settings: ModelSettings, unit_variance_embedding: bool) -> float:
    depth_scale = math.sqrt(2 * settings.layers)
    is_output_projection = name.endswith(OUTPUT_PROJECTIONS)
    if settings.init_std is not None:
        return settings.init_std / depth_scale if is_output_projection else settings.init_std
    if "embedding" in name:
        # As a tied head, this gives logits of std 0.4 at most, adding 0.08 to the first loss.
        return 1.0 if unit_variance_embedding else min(0.02, 0.4 / math.sqrt(fan_in))
    if name == "head.weight":
        return 0.001
    if is_output_projection:
        # With zero-initialised residual branches, a tied head would predict its own input, and a
        # post-norm would divide by zero.
        must_be_nonzero = settings.tied or settings.post_norms
        return 1 / math.sqrt(fan_in) / depth_scale if must_be_nonzero else 0.0
    return 1 / math.sqrt(fan_in)
