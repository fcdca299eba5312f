"""Which weights of a model train: all, some, LoRA's adapters, or adapters and some weights."""

import torch

from stoker.config.settings import Settings
from stoker.models.freezing import freeze, unfrozen_names
from stoker.models.lora import add_adapters
from stoker.models.weights import Model


def choose_trained(
    model: Model, settings: Settings, frozen_dtype: torch.dtype = torch.float32
) -> Model:
    """Applies `lora` and `train.unfrozen` to a model on the meta device."""
    unfrozen = unfrozen_names(model, settings.train.unfrozen)
    if settings.lora.rank:
        return add_adapters(model, settings.lora, frozen_dtype, unfrozen)
    return freeze(model, frozen_dtype, unfrozen) if unfrozen else model
