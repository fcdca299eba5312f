"""Stoker's own model folder, for PanGu-α, which no stock Hugging Face class can hold."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors

from stoker import files
from stoker.config.parsing import parse_settings
from stoker.config.settings import ModelSettings, Settings
from stoker.errors import StokerError, require_version
from stoker.models.lora import base_parameters
from stoker.models.native.decoder import Decoder, meta_decoder
from stoker.models.native.presets import complete_model
from stoker.models.weights import Weights, save_tensors

FORMAT, VERSION = "stoker-model", 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"


def is_stoker_model_folder(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and files.read_json(folder / CONFIG).get("format") == FORMAT


def write_native_model(model: Decoder, folder: Path) -> None:
    tensors = {name: parameter.detach() for name, parameter in model.named_parameters()}
    save_tensors(tensors, folder / WEIGHTS)
    settings = asdict(model.settings)
    # These say how a run starts, and nothing of the model itself.
    for name in ("preset", "init_from", "init_std", "config", "backend", "transformers_config"):
        del settings[name]
    files.write_json(folder / CONFIG, {"format": FORMAT, "version": VERSION, "model": settings})


def read_native_settings(folder: Path) -> ModelSettings:
    path = folder / CONFIG
    config = files.read_json(path)
    require_version(config.get("version"), VERSION, path)
    if not isinstance(config.get("model"), dict):
        raise StokerError("{path} has no `model` settings.", path=path)
    return settings_from_file(config["model"], path)


def settings_from_file(values: dict[str, Any], path: Path) -> ModelSettings:
    """Validates the model settings of a file in the same way as command-line flags."""
    texts = {f"model.{name}": str(value) for name, value in values.items() if value is not None}
    return complete_model(Settings.from_flat(parse_settings(texts, f"{path}: ")).model)


def read_native_weights(folder: Path, settings: ModelSettings) -> Weights:
    path = folder / WEIGHTS
    try:
        weights = safetensors.safe_open(path, "pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise StokerError(
            "No weights could be read from {path}: {error}", path=path, error=error
        ) from None
    parameters = base_parameters(meta_decoder(settings))
    if unmatched := parameters.keys() ^ set(weights.keys()):
        raise StokerError(
            "{path} and its config.json disagree on the tensor {name}.",
            path=path,
            name=min(unmatched),
        )
    for name, parameter in parameters.items():
        if (tensor := weights.get_tensor(name)).shape != parameter.shape:
            raise StokerError(
                "The shape of {name} in {path} does not fit its config.json.", name=name, path=path
            )
        yield name, tensor
