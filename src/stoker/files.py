"""Atomic writes: a crash leaves the old version or the new one, never half of either."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stoker import console
from stoker.errors import StokerError, writing_to
from stoker.i18n import tr

PARTIAL = ".partial"


def partial_path(path: Path) -> Path:
    """The temporary name of `path` while it is being written or deleted."""
    return path.with_name(f".{path.name}{PARTIAL}")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with writing_to(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_all(path: Path) -> None:
    for written in [*path.rglob("*"), path]:
        sync(written)


def publish(partial: Path, path: Path) -> None:
    """Flushes a finished file or folder to disk, and renames it to its final name."""
    sync_all(partial)
    partial.replace(path)
    sync(path.parent)


def write_bytes(path: Path, content: bytes) -> None:
    try:
        with writing_to(path):
            partial_path(path).write_bytes(content)
        publish(partial_path(path), path)
    finally:
        partial_path(path).unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def checksum(path: Path, start: int = 0) -> int:
    crc = 0
    with path.open("rb") as file:
        file.seek(start)
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return crc


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise StokerError("{path} is not valid JSON: {error}", path=path, error=error) from None
    if not isinstance(value, dict):
        raise StokerError("{path} should hold one JSON object.", path=path)
    return value


@contextlib.contextmanager
def building_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder that takes the place of `path` once it is complete."""
    partial, replaced = partial_path(path), path.with_name(f".{path.name}.replaced{PARTIAL}")
    if replaced.exists() and not path.exists():
        replaced.rename(path)  # A crash came between the two renames below.
    for leftover in (partial, replaced):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        with writing_to(path):
            yield partial
        sync_all(partial)
        if path.exists():
            path.rename(replaced)
        partial.rename(path)
        sync(path.parent)
        shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Renames first, so that a half-deleted folder is never taken for a complete one."""
    shutil.rmtree(partial_path(path), ignore_errors=True)
    shutil.rmtree(path.replace(partial_path(path)))


@contextlib.contextmanager
def locked(path: Path, when_held: Callable[[], None]) -> Iterator[None]:
    """Holds a file lock, which ends with its process.

    If another process has it, this calls `when_held`, and then waits unless that raises.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            when_held()
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            console.note(
                tr(
                    "{folder} is on a file system without locks. Use it for one run only.",
                    folder=path.parent,
                )
            )
        yield


def require_space(path: Path, needed: int, purpose: str, remedy: str) -> None:
    """Refuses to go on without `needed` free bytes. `purpose` and `remedy` go into the error."""
    path = path.absolute()
    free = shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free
    if free < needed:
        raise StokerError(
            "Not enough disk space for {purpose}: {path} has {free} free and about {needed} is "
            "needed. Free some space, or {remedy}.",
            purpose=purpose,
            path=path,
            free=console.size(free),
            needed=console.size(needed),
            remedy=remedy,
        )
