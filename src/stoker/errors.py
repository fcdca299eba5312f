"""The exceptions that users see."""

import contextlib
import errno
import os
from collections.abc import Iterator

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class StokerError(Exception):
    """An error that the user can fix. The message names the cause and the remedy."""


class GuardError(StokerError, ValueError):
    """A guard has ended the run. It is a ValueError too, as in MindFormers."""


class RewardError(StokerError):
    """A reward function has failed, between steps. Every rank raises it, and the run saves."""


class RewardInterrupted(RewardError):
    """A reward function would not return, although the run was told to stop."""


class Stopped(SystemExit):
    """A signal has ended the run, after a checkpoint."""

    def __init__(self, signal: int) -> None:
        self.status = 128 + signal  # as a shell reports it
        super().__init__(self.status)


@contextlib.contextmanager
def explaining_os_errors() -> Iterator[None]:
    """A missing file or a full disk is the user's to mend, and needs no traceback."""
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL:
            raise StokerError(
                f"Cannot write {error.filename or 'a file'}: {error.strerror}. "
                "Free some space, then run the command again."
            ) from error
        if error.filename is None:
            raise
        raise StokerError(f"{error.filename}: {error.strerror}.") from error


@contextlib.contextmanager
def writing_to(path: os.PathLike[str] | None) -> Iterator[None]:
    """Names `path` in the error of a full disk, which comes without one once the file is open."""
    try:
        yield
    except OSError as error:
        if path and error.errno in DISK_FULL and error.filename is None:
            error.filename = os.fspath(path)
        raise


def require_version(found: object, newest: int, source: object) -> None:
    """Refuse a stored format that this version does not know."""
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise StokerError(
            f"{source} has format version {found!r}, and this Stoker reads up to {newest}. "
            "Upgrade Stoker to open it."
        )
