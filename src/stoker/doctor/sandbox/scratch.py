"""The folder that takes the script's writes. The ranks of one launch on one machine share it."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from stoker.errors import StokerError

PREFIX = "stoker-doctor-"
_LAUNCH = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT")


def launched_rank() -> int | None:
    """Returns this process's rank under a launcher such as `torchrun`, and otherwise None."""
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "1")
    return int(rank) if rank.isdecimal() and ranks != "1" else None


def create() -> Path:
    if launched_rank() is None:
        return Path(tempfile.mkdtemp(prefix=PREFIX)).resolve()
    launch = zlib.crc32(ascii([os.environ.get(name) for name in _LAUNCH]).encode())
    folder = Path(tempfile.gettempdir()).resolve() / f"{PREFIX}{os.getppid()}-{launch:x}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.is_symlink() or folder.stat().st_uid != os.getuid():
        raise StokerError(
            "{folder} belongs to someone else. Set TMPDIR to another folder.", folder=folder
        )
    return folder


@contextlib.contextmanager
def held(folder: Path) -> Iterator[None]:
    """Keeps the folder alive during the block. The last process to leave removes it."""
    with (folder / "lock").open("a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)
