"""Checkpoints: tensors through Distributed Checkpoint, and everything else as JSON beside them."""

import contextlib
import io
import math
import pickle
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from stoker import console, files
from stoker.checkpoint.torch_file import Placeholder
from stoker.console import Text, tr
from stoker.errors import StokerError, require_version

CHECKPOINT_VERSION = 1
STATE_FILE = "state.json"


@dataclass
class Checkpoint:
    path: Path

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("step-"))

    def state(self) -> dict[str, Any]:
        state = files.read_json(self.path / STATE_FILE)
        require_version(state.get("version"), CHECKPOINT_VERSION, self.path)
        return state

    def is_healthy(self) -> bool:
        """Whether the guard marked it as safe to roll back to."""
        return bool(_readable_state(self).get("healthy"))

    def amend(self, values: dict[str, Any]) -> None:
        state = self.state() | values
        del state["state_checksum"]
        write_state(self.path, state, state.pop("checksums"))

    def damage(self) -> Text | None:
        """What is wrong with the files, if anything."""
        try:
            state = files.read_json(self.path / STATE_FILE)
        except (StokerError, FileNotFoundError):
            return Text(f"{STATE_FILE} cannot be read", f"{STATE_FILE} 无法读取")
        if state.pop("state_checksum", None) != _state_checksum(state):
            return Text(f"{STATE_FILE} has changed", f"{STATE_FILE} 被改动过")
        # After the checksum, since a flipped bit may look like a newer format version.
        require_version(state.get("version"), CHECKPOINT_VERSION, self.path)
        for name, checksum in state["checksums"].items():
            if not (self.path / name).is_file() or files.checksum(self.path / name) != checksum:
                return Text(f"{name} is missing or has changed", f"{name} 缺失或被改动过")
        return None

    def load_into(self, tensors: dict[str, Tensor]) -> None:
        self.loader()(tensors)

    def loader(self) -> Callable[[dict[str, Tensor]], None]:
        """For loading in many parts, with the index read once."""
        with _explaining_load_errors(self.path):
            reader = _SafeReader(self.path)

        def load(tensors: dict[str, Tensor]) -> None:
            with _explaining_load_errors(self.path), no_single_process_warning():
                dcp.load(tensors, storage_reader=reader, no_dist=True)

        return load


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # The weights that do not train: LoRA's base, or the reference of GRPO's KL term.
        self.frozen = Checkpoint(folder / "frozen")

    def has_frozen(self) -> bool:
        """Whether to load the saved base weights. With no checkpoint yet, their source is used."""
        damage = self.frozen.damage()
        if damage and self.all():
            raise StokerError(
                f"{self.frozen.path}, which holds the weights that the run began from, is damaged: "
                f"{damage}. Restore it from a copy."
            )
        return damage is None and bool(self.all())

    def all(self) -> list[Checkpoint]:
        """Oldest first."""
        paths = (p for p in self.folder.glob("step-*") if p.name.removeprefix("step-").isdecimal())
        return sorted(map(Checkpoint, paths), key=lambda checkpoint: checkpoint.step)

    def latest(self) -> Checkpoint | None:
        """The newest undamaged checkpoint. Raises if all are damaged."""
        if whole := _first_whole(reversed(self.all())):
            return whole
        if self.all():
            raise StokerError(
                f"Every checkpoint in {self.folder} is damaged. Restore one from a copy, or choose "
                "another --out to start again."
            )
        return None

    def best(self) -> Checkpoint | None:
        """The undamaged checkpoint with the lowest validation loss."""
        return _first_whole(self.by_loss())

    def by_loss(self) -> list[Checkpoint]:
        validated = (each for each in self.all() if _validation_loss(each) < math.inf)
        return sorted(validated, key=_validation_loss)

    def path_of(self, step: int) -> Path:
        return self.folder / f"step-{step:08}"

    def prune(self, keep: int, step: int) -> None:
        """Keep the newest `keep` up to `step`, the best, and the newest healthy one."""
        healthy = [checkpoint for checkpoint in self.all() if checkpoint.is_healthy()]
        # When trouble follows the newest healthy one, its own last update may be the cause.
        in_trouble = healthy[-1:] != self.all()[-1:]
        spared = [*self.by_loss()[:1], *healthy[-2 if in_trouble else -1 :]]
        for checkpoint in [each for each in self.all() if each.step <= step][:-keep]:
            if checkpoint not in spared:
                files.remove_folder(checkpoint.path)
        for leftover in self.folder.glob(f".*{files.PARTIAL}"):
            shutil.rmtree(leftover)


def _first_whole(checkpoints: Iterable[Checkpoint]) -> Checkpoint | None:
    for checkpoint in checkpoints:
        if (damage := checkpoint.damage()) is None:
            return checkpoint
        console.note(
            tr(
                f"Passing over {checkpoint.path}, which is damaged: {damage}.",
                f"跳过已损坏的检查点 {checkpoint.path}：{damage.zh}。",
            )
        )
    return None


def model_tensors(model: torch.nn.Module, trained: bool, within: str = "") -> dict[str, Tensor]:
    """The trainable or the frozen parameters of a submodule. A tied weight appears once."""
    parameters = model.get_submodule(within).named_parameters(within)
    return {f"model.{name}": p.detach() for name, p in parameters if p.requires_grad == trained}


def write_state(folder: Path, state: dict[str, Any], checksums: dict[str, int]) -> None:
    state = {"version": CHECKPOINT_VERSION, **state, "checksums": checksums}
    files.write_json(folder / STATE_FILE, state | {"state_checksum": _state_checksum(state)})


def _readable_state(checkpoint: Checkpoint) -> dict[str, Any]:
    try:
        return checkpoint.state()
    except (StokerError, FileNotFoundError):
        return {}


def _validation_loss(checkpoint: Checkpoint) -> float:
    loss = _readable_state(checkpoint).get("val_loss")
    return math.inf if loss is None else loss


def _state_checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(repr(state).encode())


@contextlib.contextmanager
def no_single_process_warning() -> Iterator[None]:
    """Distributed Checkpoint warns whenever one process uses it, even on purpose."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield


def cause_of(error: dcp.CheckpointException) -> BaseException:
    cause = next(iter(error.failures.values()))[0]
    # `torch.save` answers a failed write with an error about its own offsets.
    return cause.__context__ if isinstance(cause.__context__, OSError) else cause


def each_tensor(path: Path, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Every tensor of anyone's Distributed Checkpoint folder, whole and one at a time."""
    with _explaining_load_errors(path):
        reader = _SafeReader(path)
        for name, stored in reader.read_metadata().state_dict_metadata.items():
            if isinstance(stored, dcp.TensorStorageMetadata) and name.startswith(prefix):
                tensors = {name: torch.empty(stored.size, dtype=stored.properties.dtype)}
                with no_single_process_warning():
                    dcp.load(tensors, storage_reader=reader, no_dist=True)
                yield name, tensors[name]


def read_index(path: Path) -> dcp.Metadata:
    """Of anyone's Distributed Checkpoint folder."""
    with _explaining_load_errors(path):
        return _SafeReader(path).read_metadata()


@contextlib.contextmanager
def _explaining_load_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (pickle.UnpicklingError, EOFError, OSError) as error:
        raise StokerError(f"{path} cannot be loaded: {error}") from None
    except dcp.CheckpointException as error:
        raise StokerError(f"{path} cannot be loaded: {cause_of(error)}") from None


class _SafeReader(dcp.FileSystemReader):
    """Distributed Checkpoint keeps its index in a pickle, and would run whatever that holds."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # Read here, since PyTorch may swallow the reason for refusing it.
        self._index = _IndexUnpickler(io.BytesIO((path / ".metadata").read_bytes())).load()

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._index


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name == "PosixPath":
            return PurePosixPath
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return getattr(torch, name)
        if name in _INDEX_CLASSES.get(module, ()):
            return super().find_class(module, name)
        if module == _MEGATRON_MODULE and name == "MCoreMetadata":
            return dcp.Metadata
        if name in _PLAN_CLASSES.get(module, ()):
            return Placeholder
        raise pickle.UnpicklingError(f"its index refers to {module}.{name}, which is not allowed")


_MEGATRON_MODULE = "megatron.core.dist_checkpointing.strategies.torch"
# Megatron keeps each rank's plan for saving in the index. Reading has no use for them.
_PLAN_CLASSES = {
    _MEGATRON_MODULE: {"MCoreSavePlan"},
    "torch.distributed.checkpoint.planner": {
        "BytesIOWriteData",
        "SavePlan",
        "TensorWriteData",
        "WriteItem",
        "WriteItemType",
    },
}
_INDEX_CLASSES = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}
