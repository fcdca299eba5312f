"""Our weights under Hugging Face's names and shapes, and back. The names are in model/families/."""

import functools
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors
import torch
from torch import Tensor

from stoker import files, hub
from stoker.convert.huggingface_config import quantized_error, reading_model
from stoker.model.decoder import Decoder, base_parameters
from stoker.model.families.family import Family
from stoker.model.loading import Weights

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
MODELOPT_CONFIG = "hf_quant_config.json"


class LazyTensor(NamedTuple):
    """What a file's header says of a tensor."""

    shape: tuple[int, ...]
    is_float: bool
    read: Callable[[], Tensor]


Tensors = Mapping[str, LazyTensor]


class StoredTensor(NamedTuple):
    name: str
    parts: dict[str, Tensor]  # our parameters, which it joins along their first axis
    transposed: bool
    offset: float  # Ours is what is stored, plus this.

    @property
    def shape(self) -> tuple[int, ...]:
        """Before any transposing."""
        parts = list(self.parts.values())
        return sum(map(len, parts)), *parts[0].shape[1:]

    def split(self, joined: Tensor) -> Weights:
        return zip(self.parts, joined.split(list(map(len, self.parts.values()))), strict=True)


def stored_tensors(model: Decoder, family: Family) -> Iterator[StoredTensor]:
    grouped: dict[str, dict[str, Tensor]] = {}
    for name, parameter in base_parameters(model).items():
        module, _, kind = name.rpartition(".")
        theirs = f"{family.module_name(module)}.{kind}"
        grouped.setdefault(theirs, {})[name] = parameter.detach()
    for name, parts in grouped.items():
        ours, first = next(iter(parts.items()))
        is_block_matrix = name.startswith(family.block_prefix) and first.ndim == 2
        offset = family.gain_offset if ours.endswith("norm.weight") else 0.0
        yield StoredTensor(name, parts, family.transposed and is_block_matrix, offset)


def hf_tensors(model: Decoder, family: Family) -> Weights:
    """As the family's class stores them, one at a time."""
    for name, parts, transposed, offset in stored_tensors(model, family):
        joined = torch.cat([*parts.values()]) if len(parts) > 1 else next(iter(parts.values()))
        joined = joined - offset if offset else joined
        if joined.ndim == 3:  # Each expert's matrix is a tensor of its own.
            yield from ((name.format(n), matrix.clone()) for n, matrix in enumerate(joined))
        else:
            yield name, (joined.T if transposed else joined).contiguous()


def open_weights(path: str) -> Tensors:
    """The tensors of a file. Nothing that a pickle names is executed."""
    if path.endswith(".bin"):
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return in_memory(tensors)
    file = safetensors.safe_open(path, "pt")
    headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    return {
        name: LazyTensor(
            tuple(header.get_shape()),
            header.get_dtype().startswith(("F", "BF")),
            functools.partial(file.get_tensor, name),
        )
        for name, header in headers.items()
    }


def in_memory(tensors: Mapping[str, Tensor]) -> Tensors:
    return {
        name: LazyTensor(tuple(tensor.shape), tensor.is_floating_point(), tensor.detach)
        for name, tensor in tensors.items()
    }


def open_hf_tensors(source: str) -> Tensors:
    """Of a folder or a hub name."""
    with reading_model(source):
        if hub.file_of(source, MODELOPT_CONFIG):
            raise quantized_error(source, MODELOPT_CONFIG)
        if not (paths := weight_files(source)):
            raise FileNotFoundError(f"it has neither {' nor '.join(WEIGHT_FILES)}")
        return {name: tensor for path in paths for name, tensor in open_weights(path).items()}


def weight_files(source: str) -> list[str]:
    """Those that Transformers would choose, where a folder has been saved to more than once."""
    config = hub.file_of(source, "config.json")
    named = config and files.read_json(Path(config)).get("transformers_weights")
    usual = [name + suffix for name in WEIGHT_FILES for suffix in ("", ".index.json")]
    found = (hub.file_of(source, name) for name in ([Path(named).name] if named else usual))
    if not (path := next(filter(None, found), None)):
        return []
    if not path.endswith(".index.json"):
        return [path]
    names = sorted(set(files.read_json(Path(path))["weight_map"].values()))
    paths = [hub.file_of(source, name) for name in names]
    if None in paths:
        raise FileNotFoundError(f"{names[paths.index(None)]} is missing")
    return list(filter(None, paths))
