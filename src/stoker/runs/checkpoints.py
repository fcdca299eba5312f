"""What a checkpoint holds, and how one is found, verified, pruned and loaded.

A checkpoint is a folder such as `checkpoints/step-00000100/`. It loads on any number of devices.

*.distcp, .metadata   The tensors, in the format of PyTorch's Distributed Checkpoint:
    model.*               the trainable weights
    optimizer.*           the optimizer's state for each of them, such as Adam's moments
    balancing.*           in a MoE, the load on each expert, for the load-balancing loss
state.json            Everything else:
    step, of_steps        the steps taken, and the steps planned
    updates, tokens       the steps that were not skipped, and the tokens trained on
    data                  the position in the data
    loss_scale            the state of fp16 loss scaling
    guard, troubles       the recent losses that reveal a spike, and the steps of recent rollbacks
    validation, val_loss  the state of early stopping, and this step's validation loss
    objective             whatever the objective keeps between steps
    healthy               whether it is safe to roll back to it (`embedding_local_norm` may say why)
    version, checksums, state_checksum    the format version, and the checksums of all files

The config and the tokenizer are not in a checkpoint. They are in the run folder above it.
There is no random state, since data order and dropout follow from the seed and the step.
Weights that do not train, such as LoRA's base or a vision tower, are saved once, in `frozen/`.
`TrainState` in `trainer/state.py` supplies the contents, and `saving.py` writes them.
"""

import contextlib
import io
import json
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
from stoker.errors import StokerError, require_version
from stoker.i18n import Message, tr
from stoker.runs.folder import RunFolder
from stoker.runs.torch_file import Placeholder

CHECKPOINT_VERSION = 1
STATE_FILE = "state.json"


@dataclass
class Checkpoint:
    """One checkpoint folder."""

    path: Path

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("step-"))

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.path.parents[1])

    def state(self) -> dict[str, Any]:
        state = files.read_json(self.path / STATE_FILE)
        require_version(state.get("version"), CHECKPOINT_VERSION, self.path)
        return state

    def data_cursor(self) -> int:
        """The number of the next batch to train on."""
        return self.state()["data"]["cursor"]

    def should_early_stop(self, patience: int) -> bool:
        """Whether early stopping has ended the run here."""
        return 0 < patience <= self.state()["validation"].get("since_best", 0)

    def reset_validation(self) -> None:
        """Clears the validation history, for when later scores are not comparable with it."""
        cleared = {"best_loss": None, "since_best": 0, "first_loss": None}
        self.update_state({"val_loss": None, "validation": self.state()["validation"] | cleared})

    def is_healthy(self) -> bool:
        """Whether the guard marked it as safe to roll back to."""
        return bool(_readable_state(self).get("healthy"))

    def update_state(self, values: dict[str, Any]) -> None:
        """Rewrites these entries of state.json."""
        state = self.state() | values
        del state["state_checksum"]
        write_state(self.path, state, state.pop("checksums"))

    def find_damage(self) -> Message | None:
        """Verifies every checksum. Returns what is wrong with the files, or None."""
        try:
            state = files.read_json(self.path / STATE_FILE)
        except (StokerError, FileNotFoundError):
            return Message("state.json cannot be read")
        if state.pop("state_checksum", None) != _state_checksum(state):
            return Message("state.json has changed")
        # The version is checked second, since a flipped bit may look like a newer format version.
        require_version(state.get("version"), CHECKPOINT_VERSION, self.path)
        for name, checksum in state["checksums"].items():
            if not (self.path / name).is_file() or files.checksum(self.path / name) != checksum:
                return Message("{name} is missing or has changed", name=name)
        return None

    def load_into(self, tensors: dict[str, Tensor]) -> None:
        self.loader()(tensors)

    def loader(self) -> Callable[[dict[str, Tensor]], None]:
        """Returns a function like `load_into`, for loading in parts with the index read once."""
        with _explaining_load_errors(self.path):
            reader = _SafeReader(self.path)

        def load(tensors: dict[str, Tensor]) -> None:
            with _explaining_load_errors(self.path), no_single_process_warning():
                dcp.load(tensors, storage_reader=reader, no_dist=True)

        return load


class Checkpoints:
    """All the checkpoints in a run's `checkpoints/` folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # It holds weights that do not train: LoRA's base model, or GRPO's reference model.
        self.frozen = Checkpoint(folder / "frozen")

    def has_frozen(self) -> bool:
        """Whether `frozen/` can be loaded. Raises if it is damaged and a checkpoint needs it."""
        damage = self.frozen.find_damage()
        if damage and self.all():
            raise StokerError(
                "{path}, which holds the weights that the run began from, is damaged: {damage}. "
                "Restore it from a copy.",
                path=self.frozen.path,
                damage=damage,
            )
        return damage is None and bool(self.all())

    def all(self) -> list[Checkpoint]:
        """Returns them oldest first, damaged or not."""
        paths = (p for p in self.folder.glob("step-*") if p.name.removeprefix("step-").isdecimal())
        return sorted(map(Checkpoint, paths), key=lambda checkpoint: checkpoint.step)

    def latest(self) -> Checkpoint | None:
        """The newest undamaged checkpoint. Raises if all are damaged."""
        if newest := _first_undamaged(reversed(self.all())):
            return newest
        if self.all():
            raise StokerError(
                "Every checkpoint in {folder} is damaged. Restore one from a copy, or choose "
                "another --out to start again.",
                folder=self.folder,
            )
        return None

    def best(self) -> Checkpoint | None:
        """The undamaged checkpoint with the lowest validation loss."""
        return _first_undamaged(self.by_loss())

    def by_loss(self) -> list[Checkpoint]:
        """The checkpoints that have a validation loss, lowest first."""
        validated = [each for each in self.all() if _validation_loss(each) < math.inf]
        return sorted(validated, key=_validation_loss)

    def path_of(self, step: int) -> Path:
        return self.folder / f"step-{step:08}"

    def prune(self, keep: int, step: int) -> None:
        """Keeps the newest `keep` checkpoints up to `step`, the best, and the newest healthy."""
        checkpoints = self.all()
        healthy = [checkpoint for checkpoint in checkpoints if checkpoint.is_healthy()]
        # If the run has become unhealthy, the cause may already be in the last healthy checkpoint.
        # So two healthy ones are kept.
        healthy_to_keep = 1 if healthy[-1:] == checkpoints[-1:] else 2
        protected = [*self.by_loss()[:1], *healthy[-healthy_to_keep:]]
        up_to_step = [checkpoint for checkpoint in checkpoints if checkpoint.step <= step]
        for checkpoint in up_to_step[:-keep]:
            if checkpoint not in protected:
                files.remove_folder(checkpoint.path)
        for leftover in self.folder.glob(f".*{files.PARTIAL}"):
            shutil.rmtree(leftover)


def _first_undamaged(checkpoints: Iterable[Checkpoint]) -> Checkpoint | None:
    for checkpoint in checkpoints:
        if (damage := checkpoint.find_damage()) is None:
            return checkpoint
        console.note(
            tr("Skipping {path}, which is damaged: {damage}.", path=checkpoint.path, damage=damage)
        )
    return None


def named_weights(module: torch.nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """The parameters, and the buffers that a model saves. A tied weight appears once."""
    weights: dict[str, Tensor] = dict(module.named_parameters(prefix))
    if buffers := dict(module.named_buffers(prefix)):
        saved = module.state_dict(prefix=prefix and f"{prefix}.", keep_vars=True)
        weights |= {name: buffer for name, buffer in buffers.items() if name in saved}
    return weights


def model_tensors(
    model: torch.nn.Module, trainable: bool, submodule: str = ""
) -> dict[str, Tensor]:
    """The trainable or the frozen weights of a submodule, under their names in a checkpoint."""
    weights = named_weights(model.get_submodule(submodule), submodule).items()
    return {f"model.{name}": p.detach() for name, p in weights if p.requires_grad == trainable}


def write_state(folder: Path, state: dict[str, Any], checksums: dict[str, int]) -> None:
    # The checksum is of the state as it will be read back: JSON has no tuples or integer keys.
    state = json.loads(json.dumps({"version": CHECKPOINT_VERSION, **state, "checksums": checksums}))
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
    """The underlying error, which Distributed Checkpoint wraps once for each rank."""
    cause = next(iter(error.failures.values()))[0]
    # After a failed write, `torch.save` raises a misleading error about file offsets.
    return cause.__context__ if isinstance(cause.__context__, OSError) else cause


def read_tensors(path: Path, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors of any Distributed Checkpoint folder, unsharded and one at a time."""
    with _explaining_load_errors(path):
        reader = _SafeReader(path)
        for name, stored in reader.read_metadata().state_dict_metadata.items():
            if isinstance(stored, dcp.TensorStorageMetadata) and name.startswith(prefix):
                tensors = {name: torch.empty(stored.size, dtype=stored.properties.dtype)}
                with no_single_process_warning():
                    dcp.load(tensors, storage_reader=reader, no_dist=True)
                yield name, tensors[name]


def read_index(path: Path) -> dcp.Metadata:
    """Reads the `.metadata` of any Distributed Checkpoint folder, such as Megatron's."""
    with _explaining_load_errors(path):
        return _SafeReader(path).read_metadata()


@contextlib.contextmanager
def _explaining_load_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (pickle.UnpicklingError, EOFError, OSError, dcp.CheckpointException) as error:
        cause = cause_of(error) if isinstance(error, dcp.CheckpointException) else error
        raise StokerError("{path} cannot be loaded: {error}", path=path, error=cause) from None


class _SafeReader(dcp.FileSystemReader):
    """Reads the index, which is a pickle, without running code from it as PyTorch's would."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # Read now and not in `read_metadata`, where PyTorch may swallow the reason for a refusal.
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
        raise pickle.UnpicklingError(
            Message("its index refers to {name}, which is not allowed", name=f"{module}.{name}")
        )


_MEGATRON_MODULE = "megatron.core.dist_checkpointing.strategies.torch"
# Megatron keeps each rank's plan for saving in the index. Reading has no use for them.
_PLAN_CLASSES = {
    _MEGATRON_MODULE: {"MCoreSavePlan"},
    "torch.distributed.checkpoint.planner": {
        *("BytesIOWriteData", "SavePlan", "TensorWriteData", "WriteItem", "WriteItemType")
    },
}
_INDEX_CLASSES = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
}


def note_better_checkpoint(used: Checkpoint) -> None:
    """Prints a note if the base model or another checkpoint did better in validation."""
    best = next(iter(Checkpoints(used.path.parent).by_loss()), used)
    state = used.state()
    used_loss, best_loss = state.get("val_loss"), best.state().get("val_loss")
    if best_loss is None:
        return
    # GRPO's validation loss is minus its reward, and users know the reward.
    is_reward = used.run.settings().train.objective == "grpo"
    metric = Message("validation reward") if is_reward else Message("validation loss")

    def formatted(loss: float) -> str:
        return f"{0 - loss if is_reward else loss:.3f}"  # `-loss` would print 0 as -0.000.

    base_loss = state.get("validation", {}).get("first_loss")
    if base_loss is not None and not best_loss <= base_loss:
        console.note(
            tr(
                "The base model is better than every checkpoint of this run: its {metric} is "
                "{base}, and the nearest, step {step:,}, has {best}. Keep using the base, or "
                "train again with a lower --optim.lr or other data.",
                metric=metric,
                base=formatted(base_loss),
                step=best.step,
                best=formatted(best_loss),
            )
        )
    elif used_loss is not None and not used_loss <= best_loss:
        console.note(
            tr(
                "The best checkpoint is step {step:,}, with {metric} {best}; step {used_step:,} "
                "has {used}. To generate from it or export it: --checkpoint best.",
                step=best.step,
                metric=metric,
                best=formatted(best_loss),
                used_step=used.step,
                used=formatted(used_loss),
            )
        )
