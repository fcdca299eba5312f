"""A pin: the record of a model by which the same weights are found and recognised later."""

import functools
import json
import zlib
from pathlib import Path
from typing import Any

from stoker import files, hub
from stoker.convert.huggingface_weights import weight_files
from stoker.convert.peft_reading import ADAPTER_CONFIG, Adapters
from stoker.errors import require_version
from stoker.trainer.trained import Trained, open_trained

PIN_VERSION = 2
Pin = dict[str, Any]
_WEIGHTS = (".safetensors", ".bin")
_OTHER_FORMATS = (*_WEIGHTS, ".gguf", ".onnx", ".h5", ".msgpack", ".pt", ".pth")
_SAMPLED_BYTES = 1 << 20


def pin(trained: Trained) -> Pin:
    """What `data.json` records of a run's base."""
    record: Pin = {"version": PIN_VERSION, "fingerprint": _fingerprint(trained)}
    if trained.checkpoint:
        return record | {"source": str(trained.checkpoint.path.resolve())}
    source, folder = trained.adapters or trained.location, _folder_of(trained)
    record["config"] = _config_checksum(folder)
    if Path(source).is_dir():
        return record | {"source": str(folder.resolve())}
    names = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    needed = [n for n in names if n in record["fingerprint"] or not n.endswith(_OTHER_FORMATS)]
    return record | {"source": source, "revision": folder.name, "files": sorted(needed)}


def has_pinned_weights(trained: Trained, pinned: Pin) -> bool:
    """The pin must have a fingerprint. That of a hub name has none before version 2."""
    require_version(version := pinned.get("version", 1), PIN_VERSION, "The record of the base")
    if version == 1 and not trained.checkpoint:
        paths = (path for path in _folder_of(trained).iterdir() if path.suffix in _WEIGHTS)
        ends = {p.name: files.checksum(p, max(p.stat().st_size - _SAMPLED_BYTES, 0)) for p in paths}
        return ends == pinned["fingerprint"]
    return _fingerprint(trained) == pinned["fingerprint"]


def has_pinned_config(trained: Trained, pinned: Pin) -> bool:
    return pinned.get("config") in (None, _config_checksum(_folder_of(trained)))


def _fingerprint(trained: Trained) -> dict[str, int]:
    """The checksum of each whole file that the weights are made from."""
    if trained.checkpoint:
        return trained.checkpoint.state()["checksums"]
    source = trained.adapters or trained.location
    paths = [Path(path) for path in weight_files(source)]
    adapters = Adapters.find(source) if trained.adapters else None
    if adapters:
        paths += [p for p in _folder_of(trained).glob("adapter_model.*") if p.suffix in _WEIGHTS]
    fingerprint = {path.name: _checksum(path) for path in paths}
    if adapters:
        scaling = adapters.config | {"base_model_name_or_path": None}  # The base may move.
        fingerprint[ADAPTER_CONFIG] = zlib.crc32(json.dumps(scaling, sort_keys=True).encode())
    if adapters and not adapters.lie_with_base:
        of_base = _fingerprint(open_trained(adapters.base, shape_only=True))
        fingerprint |= {f"base/{name}": checksum for name, checksum in of_base.items()}
    return fingerprint


def _folder_of(trained: Trained) -> Path:
    """For a hub name, the folder of its present revision in the cache."""
    if Path(source := trained.adapters or trained.location).is_dir():
        return Path(source)
    config = hub.file_of(source, ADAPTER_CONFIG if trained.adapters else "config.json")
    return Path(config or source).parent


def _config_checksum(folder: Path) -> int | None:
    return files.checksum(config) if (config := folder / "config.json").is_file() else None


def _checksum(path: Path) -> int:
    status = path.stat()
    return _checksum_once(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.cache  # A new run pins its base and checks it moments later.
def _checksum_once(path: Path, *status: int) -> int:
    return files.checksum(path)
