"""Whether an output path may be written. Every verb asks `require_writable` before its work.

An output never touches an input of its command, a run's own files or the hub's cache. It replaces
only what Stoker wrote as the same kind of output, and nobody has edited since.
"""

import glob
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from stoker.errors import StokerError

# What a command reads, each under the name by which the user knows it, such as `data.path`.
Inputs = Mapping[str, Iterable[str | Path | None]]

RUN_LOCK, RUN_REPORT = ".stoker-lock", "report.html"
_RUN_FILES = {
    *("config.yaml", "data.json", "metrics.jsonl", "events.jsonl", "reference.safetensors"),
    *("checkpoints", "tokenizer", "tensorboard", "trackers", "rows", RUN_LOCK, RUN_REPORT),
}
_PATH_SETTINGS = (
    *("data.path", "data.eval_path", "eval.benchmark"),
    *("model.init_from", "tokenizer.path", "tokenizer.merges"),
)


class Kind(NamedTuple):
    """A kind of output."""

    # Of a path that holds something: why it must be kept, or None if it may be replaced.
    objection: Callable[[Path], str | None]
    is_folder: bool = False
    # No reader takes it for data or weights, so it may lie in a folder that is being read.
    is_passed_over: bool = False
    name_in_run: str | None = None  # the one of a run's own files that is of this kind


def require_writable(
    out: Path, kind: Kind, inputs: Inputs | None = None, flag: str = "--out"
) -> None:
    if is_stream(out) and not kind.is_folder:
        return
    target = Path(os.path.realpath(out))
    # A run that is resumed reads its own files, and nothing in it is replaced.
    read = {} if kind is RUN and is_run(target) else inputs or {}
    problem = (
        _harm_to_inputs(out, target, kind, read)
        or _harm_to_others(out, target, kind)
        or _loss_of_contents(out, kind)
        or _harm_through_links(out, target, read)  # Last, since it walks whole folders.
        or _obstacle(out, target, kind)
    )
    if problem:
        raise StokerError(f"{problem} Choose another {flag}.")


def inputs_of(settings: Mapping[str, Any]) -> dict[str, list[str]]:
    """The files and folders that these settings name."""
    named = {name: value for name in _PATH_SETTINGS if (value := settings.get(name))}
    inputs = {name: [paths] if isinstance(paths, str) else paths for name, paths in named.items()}
    rewards = settings.get("grpo.reward") or ()
    return inputs | {"grpo.reward": [file for reward in rewards if (file := reward_file(reward))]}


def reward_file(reward: str) -> str | None:
    """The file of a reward that is given as FILE.py:FUNCTION."""
    file = reward if reward.endswith(".py") else reward.rpartition(":")[0]
    return file if file.endswith(".py") and not reward.startswith("regex:") else None


def is_run(folder: Path) -> bool:
    # Other trainers also write config.yaml and checkpoints/.
    has_records = all(os.path.isfile(folder / name) for name in ("config.yaml", "data.json"))  # noqa: PTH113
    return has_records and (folder / "checkpoints").is_dir()


def is_stream(path: Path) -> bool:
    """A pipe, a device or an open descriptor, which is written to and never replaced."""
    is_descriptor = path.parent.resolve() == Path("/dev/fd").resolve()
    if is_descriptor or str(path) in ("/dev/stdout", "/dev/stderr"):
        return True
    return path.exists() and not (path.is_file() or path.is_dir())


def _harm_to_inputs(out: Path, target: Path, kind: Kind, inputs: Inputs) -> str | None:
    for label, place in _each_place(inputs):
        source = place.resolve()
        if source == target:
            return f"{out} is part of {label}, and would be overwritten."
        if kind.is_folder and source.is_relative_to(target):
            return f"{out} holds {place}, which is part of {label}."
        if target.is_relative_to(source) and not (kind.is_passed_over or _is_read_by_name(source)):
            return f"{out} is inside {place}, and would become part of {label}."
    return None


def _is_read_by_name(folder: Path) -> bool:
    """Of a run or a model only known files are read, so a new one changes nothing."""
    configs = "config.json", "adapter_config.json"
    return is_run(folder) or any((folder / name).is_file() for name in configs)


def _harm_through_links(out: Path, target: Path, inputs: Inputs) -> str | None:
    if not (replaced := set(_identities(target))):
        return None
    for label, place in _each_place(inputs):
        if not (target.is_relative_to(place.resolve()) or replaced.isdisjoint(_identities(place))):
            return f"{out} is part of {label} through a link, and would be overwritten."
    return None


def _each_place(inputs: Inputs) -> Iterator[tuple[str, Path]]:
    for label, names in inputs.items():
        yield from ((label, place) for name in names if name for place in _places(str(name)))


def _places(name: str) -> list[Path]:
    """The files and folders that a path, a glob or the prefix of a store stands for."""
    path = Path(name).expanduser()
    prefix = str(path).removesuffix(".bin").removesuffix(".idx")
    places = [path]
    if os.path.isfile(f"{prefix}.idx") and not name.endswith("/"):  # noqa: PTH113
        places += [Path(f"{prefix}.{ending}") for ending in ("bin", "idx", "json", "tokenizer")]
    found = [place for place in places if os.path.exists(place)]  # noqa: PTH110
    return found or [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207


def _identities(path: Path) -> Iterator[tuple[int, int]]:
    """The device and inode of all that is at or under `path`, which links have in common."""
    for entry in (path, *path.rglob("*")) if path.is_dir() else (path,):
        try:
            status = entry.stat()
        except OSError:  # It does not exist, or is a link that leads nowhere.
            continue
        yield status.st_dev, status.st_ino


def _harm_to_others(out: Path, target: Path, kind: Kind) -> str | None:
    for folder in target.parents:
        name = target.relative_to(folder).parts[0]
        if name in _RUN_FILES and name != kind.name_in_run and is_run(folder):
            return f"{out} belongs to the run {folder}."
        if folder.name.startswith(("models--", "datasets--")) and (folder / "snapshots").is_dir():
            return f"{out} is in the hub's cache of downloads."
    return None


def _loss_of_contents(out: Path, kind: Kind) -> str | None:
    if not out.exists():
        return None
    is_empty = not any(out.iterdir()) if out.is_dir() else not out.stat().st_size
    if is_empty and out.is_dir() == kind.is_folder:
        return None
    return kind.objection(out)


def _obstacle(out: Path, target: Path, kind: Kind) -> str | None:
    if kind is RUN and target.exists():
        return None  # It is written in place.
    if kind.is_folder and Path.cwd().is_relative_to(target):
        return f"{out} is replaced whole, so it cannot be the current folder."
    parent = next(folder for folder in target.parents if folder.exists())
    if not parent.is_dir():
        return f"{out} cannot be written: {parent} is not a folder."
    for path in (parent, target):
        if path.exists() and not os.access(path, os.W_OK):
            return f"{out} cannot be written: {path} is read-only."
    return None


def _objection_to_run(out: Path) -> str | None:
    is_ours = out.is_dir() and (is_run(out) or (out / RUN_LOCK).exists())
    return None if is_ours else f"{out} exists and is not a Stoker run."


RUN = Kind(_objection_to_run, is_folder=True, is_passed_over=True)
