"""The files of a Hugging Face model: its config.json, and its weights, opened lazily."""

import contextlib
import functools
import math
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from stoker import console, files, hub
from stoker.errors import StokerError
from stoker.extras import quietly
from stoker.i18n import Message, message_of, tr

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
MODELOPT_CONFIG = "hf_quant_config.json"
_FLOAT_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class LazyTensor(NamedTuple):
    """What a file's header says of a tensor."""

    shape: tuple[int, ...]
    dtype: Any  # a `torch.dtype`; or for a rare one, safetensors' name for it
    read: Callable[[], Tensor]

    @property
    def is_float(self) -> bool:
        return str(self.dtype).startswith(("torch.float", "torch.bfloat", "F"))


Tensors = Mapping[str, LazyTensor]


@contextlib.contextmanager
def reading_model(source: str) -> Iterator[None]:
    """Turns any failure to read a model into a `StokerError`."""
    try:
        yield
    except StokerError:
        raise
    except Exception as error:  # Hub, file and config errors share no base class.
        cause = message_of(error)
        if not isinstance(cause, Message):
            cause = cause.strip().splitlines()[0]
        raise StokerError(
            "No model could be loaded from {source}: {error}\n"
            "Give a run folder, a Hugging Face folder with its weights, or a hub name.",
            source=source,
            error=cause,
        ) from None


def quantized_error(source: str, evidence: str) -> StokerError:
    return StokerError(
        "{source} is quantised ({evidence}), and Stoker reads only unquantised weights. Give the "
        "model that it was made from; --lora.quantize nf4 trains that in 4 bits.",
        source=source,
        evidence=evidence,
    )


def config_class(model_type: str | None, source: str) -> Any:
    from transformers import CONFIG_MAPPING, __version__

    if model_type not in CONFIG_MAPPING:
        raise StokerError(
            "{source} has a model of the type {model_type}, which Transformers {version} does not "
            "know. Try `pip install -U transformers`. Code that comes with a model is never run.",
            source=source,
            model_type=model_type,
            version=__version__,
        )
    return CONFIG_MAPPING[model_type]


def read_hf_config(source: str) -> Any:
    """Returns Transformers' config object for a config.json, its folder or a hub name."""
    local = hub.local_files_only(source)
    with reading_model(source), quietly():
        from transformers import AutoConfig, PreTrainedConfig

        if raw_config := PreTrainedConfig.get_config_dict(source, local_files_only=local)[0]:
            # Checked before `AutoConfig`, which would ask to run the code of an unknown model.
            config_class(raw_config.get("model_type"), source)
        if "auto_map" in raw_config:
            console.note_once(
                tr(
                    "{source} comes with code. Transformers' own class is used instead.",
                    source=source,
                )
            )
        return AutoConfig.from_pretrained(source, trust_remote_code=False, local_files_only=local)


def quantization_of(config: Any) -> dict[str, Any] | None:
    parts = config, getattr(config, "text_config", None)
    return next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)


def open_weights(path: str) -> Tensors:
    """Opens a weights file lazily. Nothing that a pickle names is executed."""
    if path.endswith(".bin"):
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return in_memory(tensors)
    file = safetensors.safe_open(path, "pt")
    headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    return {
        name: LazyTensor(
            tuple(header.get_shape()),
            _FLOAT_TYPES.get(header.get_dtype(), header.get_dtype()),
            functools.partial(file.get_tensor, name),
        )
        for name, header in headers.items()
    }


def in_memory(tensors: Mapping[str, Tensor]) -> Tensors:
    return {
        name: LazyTensor(tuple(tensor.shape), tensor.dtype, tensor.detach)
        for name, tensor in tensors.items()
    }


def open_hf_tensors(source: str) -> Tensors:
    """Opens all weights files of a folder or a hub name."""
    with reading_model(source):
        if hub.file_of(source, MODELOPT_CONFIG):
            raise quantized_error(source, MODELOPT_CONFIG)
        if not (paths := weight_files(source)):
            raise FileNotFoundError(
                Message("it has neither model.safetensors nor pytorch_model.bin")
            )
        return {name: tensor for path in paths for name, tensor in open_weights(path).items()}


def weight_files(source: str) -> list[str]:
    """Returns the files that Transformers would choose, even in a folder with several saves."""
    config = hub.file_of(source, "config.json")
    configured = config and files.read_json(Path(config)).get("transformers_weights")
    defaults = [name + suffix for name in WEIGHT_FILES for suffix in ("", ".index.json")]
    names = [Path(configured).name] if configured else defaults
    if not (path := next(filter(None, (hub.file_of(source, name) for name in names)), None)):
        return []
    if not path.endswith(".index.json"):
        return [path]
    names = sorted(set(files.read_json(Path(path))["weight_map"].values()))
    paths = [hub.file_of(source, name) for name in names]
    if None in paths:
        raise FileNotFoundError(Message("{file} is missing", file=names[paths.index(None)]))
    return list(filter(None, paths))


def stored_dtype(tensors: Tensors) -> torch.dtype:
    """The dtype that most of the weights are stored in. Quantised ones unpack to bf16."""
    counts: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        is_plain = tensor.dtype in _FLOAT_TYPES.values()
        counts[tensor.dtype if is_plain else torch.bfloat16] += math.prod(tensor.shape)
    return max(counts, key=counts.__getitem__, default=torch.float32)


def list_briefly(names: Collection[str]) -> str:
    first = ", ".join(sorted(names)[:3])
    if len(names) <= 3:
        return first
    return Message("{names} and {count:,} more", names=first, count=len(names) - 3)
