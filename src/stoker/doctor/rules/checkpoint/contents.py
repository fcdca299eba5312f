"""Reads a checkpoint without executing it, and summarises each tensor a slice at a time."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stoker.errors import StokerError
from stoker.runs.torch_file import Placeholder, StoredTensor, UnreadTensor, read_torch_file, reading

SLICE = 1 << 22

_OPTIMIZER = re.compile(r"(^|\.)(optim\w*|opt|state\.\d+)\.")
# Trainers' own state, which is not checked: a callback's best score may rightly be infinite.
_BOOKKEEPING = re.compile(r"(callbacks|loops|hyper_parameters|args|\w*(rng|schedul|scaler)\w*)\.")
_WRAPPERS = re.compile(r"^(state_dict|model_state_dict)\.|\b_(modules|parameters|buffers)\.")


@dataclass
class Summary:
    """The statistics of one tensor."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    shared_with: str | None = None
    non_finite: int = 0
    negative_infinite: int = 0
    # These cover only the finite values.
    low: float = math.inf
    high: float = -math.inf
    mean_square: float = 0.0
    immovable: int = 0  # values that a step of the size of the learning rate cannot change

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def is_all(self, value: float) -> bool:
        return self.low == self.high == value and not self.non_finite


def summarise(name: str, tensor: Tensor, lr: float | None) -> Summary:
    summary = Summary(name, tuple(tensor.shape), tensor.dtype)
    for part in tensor.reshape(-1).split(SLICE):
        values = part if part.dtype == torch.float64 else part.float()
        if not (is_finite := values.isfinite()).all():
            summary.non_finite += int((~is_finite).sum())
            summary.negative_infinite += int(values.isneginf().sum())
            values = values[is_finite]
        if not len(values):
            continue
        low, high = map(float, values.aminmax())
        summary.low, summary.high = min(summary.low, low), max(summary.high, high)
        summary.mean_square += float(values.square().sum()) / summary.count
        if lr and tensor.element_size() == 2:
            # From this power of two up, half the gap between neighbours exceeds the learning rate.
            exponent = math.floor(math.log2(2 * lr / torch.finfo(tensor.dtype).eps)) + 1
            summary.immovable += int((values.abs() >= 2.0**exponent).sum())
    return summary


@dataclass
class Contents:
    weights: list[Summary] = field(default_factory=list)
    optimizer: list[Summary] = field(default_factory=list)
    lr: float | None = None  # the highest that the optimizer's groups show
    step: int | None = None
    unread: int = 0  # tensors of any kind that the checks do not suit

    def add(self, summary: Summary) -> None:
        (self.optimizer if _OPTIMIZER.search(summary.name) else self.weights).append(summary)

    def add_tensor(self, name: str, tensor: Tensor) -> None:
        if tensor.is_floating_point() and tensor.numel():
            self.add(summarise(name, tensor, None))
        else:
            self.unread += 1


def read_contents(paths: Sequence[Path]) -> Contents:
    contents = Contents()
    for path in paths:
        if path.name == ".metadata":
            _read_distributed(path.parent, contents)
            continue
        with path.open("rb") as file:
            is_safetensors = file.read(9)[5:] == b"\0\0\0{"
        (_read_safetensors if is_safetensors else _read_pickled)(path, contents)
    if not contents.weights and not contents.optimizer:
        raise StokerError(
            "{path} holds no floating-point tensors, so it is not a checkpoint.", path=paths[0]
        )
    return contents


def _read_safetensors(path: Path, contents: Contents) -> None:
    try:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                contents.add_tensor(name, file.get_tensor(name))
    except (SafetensorError, RuntimeError) as error:
        raise StokerError(
            "{path} cannot be read as safetensors: {error}", path=path, error=error
        ) from None


def _read_distributed(folder: Path, contents: Contents) -> None:
    from stoker.runs.checkpoints import read_tensors

    for name, tensor in read_tensors(folder):
        if tensor.ndim and not _BOOKKEEPING.match(name):
            contents.add_tensor(name, tensor)


def _read_pickled(path: Path, contents: Contents) -> None:
    with reading(path):
        leaves = list(_leaves(read_torch_file(path), "", set()))
        scalars = {name: leaf for name, leaf in leaves if type(leaf) in (int, float)}
        lrs = (v for n, v in scalars.items() if re.search(r"groups\.\d+\.(initial_|max_)?lr$", n))
        contents.lr = max((lr for lr in lrs if 0 < lr < 1e3), default=None)
        counters = ("global_step", "iteration", "iter_num", "step")
        contents.step = next((scalars[name] for name in counters if name in scalars), None)
        seen: dict[object, Summary] = {}
        for name, leaf in leaves:
            if not isinstance(leaf, StoredTensor | UnreadTensor) or _BOOKKEEPING.match(name):
                continue
            if isinstance(leaf, StoredTensor) and not leaf.shape:
                continue  # A counter or a score.
            if isinstance(leaf, UnreadTensor) or not leaf.is_floating_point or 0 in leaf.shape:
                contents.unread += 1
                continue
            name, place = _WRAPPERS.sub("", name), (leaf.storage.key, leaf.offset, leaf.shape)
            if place in seen:
                seen[place].shared_with = name
            elif (tensor := leaf.mapped()).nbytes > tensor.untyped_storage().nbytes():
                contents.unread += 1  # An expanded view, which could be of any size.
            else:
                seen[place] = summarise(name, tensor, contents.lr)
                contents.add(seen[place])


def _leaves(value: Any, name: str, visited: set[int]) -> Iterator[tuple[str, Any]]:
    is_tensor = isinstance(value, StoredTensor | UnreadTensor)
    if is_tensor or not isinstance(value, dict | list | tuple | Placeholder):
        yield name, value
    elif id(value) not in visited:  # A pickle may hold cycles.
        visited.add(id(value))
        if isinstance(value, Placeholder):
            yield from _leaves(value.state, name, visited)
            return
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(child, f"{name}.{key}" if name else str(key), visited)
