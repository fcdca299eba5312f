"""The weights of a run: those of a checkpoint, joined with the run's frozen ones."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import torch

from stoker.config.settings import ModelSettings, Settings
from stoker.models.building import meta_model
from stoker.models.lora import merged_weights
from stoker.models.native.decoder import Decoder
from stoker.models.transformers.model import TransformersLM
from stoker.models.tuning import choose_trained
from stoker.models.weights import Weights, materialize
from stoker.runs.checkpoints import (
    Checkpoint,
    Checkpoints,
    model_tensors,
    read_tensors,
)


def checkpoint_weights(settings: Settings, checkpoint: Checkpoint) -> Weights:
    """Yields all of the model's weights, with any adapters merged."""
    if not settings.trains_all_weights:
        return _merged_weights(settings, checkpoint)
    stored = read_tensors(checkpoint.path, "model.")
    trained = ((name.removeprefix("model."), tensor) for name, tensor in stored)
    return itertools.chain(trained, _frozen_weights(settings.model, checkpoint))


def _frozen_weights(settings: ModelSettings, checkpoint: Checkpoint) -> Weights:
    """What even a full tune leaves alone: a vision tower, and buffers."""
    checkpoints = Checkpoints(checkpoint.path.parent)
    if not settings.is_native and (tensors := model_tensors(meta_model(settings), trainable=False)):
        checkpoints.has_frozen()  # It raises if they are damaged.
        load = checkpoints.frozen.loader()
        for name, like in tensors.items():
            load(loaded := {name: torch.empty_like(like, device="cpu")})
            yield name.removeprefix("model."), loaded[name]


def load_with_adapters(settings: Settings, checkpoint: Checkpoint) -> Decoder | TransformersLM:
    """Returns a LoRA run's model on the CPU, with its adapters not merged."""
    model, load_module = _blank_with_adapters(settings, checkpoint)
    materialize(model, torch.device("cpu"))
    load_module("")
    return model


def _merged_weights(settings: Settings, checkpoint: Checkpoint) -> Weights:
    """Yields the frozen and the trained weights, merged, with one module in memory at a time."""
    model, load_module = _blank_with_adapters(settings, checkpoint)

    @contextlib.contextmanager
    def loaded(name: str) -> Iterator[None]:
        module = model.get_submodule(name).to_empty(device="cpu")
        load_module(name)
        yield
        module.to_empty(device="meta")

    return merged_weights(model, loaded)


def _blank_with_adapters(
    settings: Settings, checkpoint: Checkpoint
) -> tuple[Decoder | TransformersLM, Callable[[str], None]]:
    """Returns the model on the meta device, and a function that loads one submodule by name."""
    model = choose_trained(meta_model(settings.model), settings)
    checkpoints = Checkpoints(checkpoint.path.parent)
    # A weight that is tied is stored once, under its first name.
    stored = {True: model_tensors(model, True).keys(), False: model_tensors(model, False).keys()}
    if stored[False]:  # `train.unfrozen` may name every weight.
        checkpoints.has_frozen()  # It raises if the frozen weights are damaged.
    sources = {False: checkpoints.frozen, True: checkpoint}
    loaders = {trainable: sources[trainable].loader() for trainable in sources if stored[trainable]}

    def load_module(name: str) -> None:
        for trainable, load in loaders.items():
            tensors = model_tensors(model, trainable, submodule=name)
            load({key: tensors[key] for key in tensors.keys() & stored[trainable]})

    return model, load_module
