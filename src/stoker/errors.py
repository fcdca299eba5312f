"""The exceptions that users see."""

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any

from stoker.i18n import Message

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# The commonest of the system's own messages, word for word, so that they have a translation.
_OS_MESSAGES = (
    Message("No such file or directory"),
    Message("Permission denied"),
    Message("Is a directory"),
    Message("Not a directory"),
    Message("Read-only file system"),
    Message("No space left on device"),
    Message("Disk quota exceeded"),
)


class StokerError(Exception):
    """An error that the user can fix. The message names the cause and the fix."""

    def __init__(self, template: str, /, **values: Any) -> None:
        """Takes what `i18n.Message` takes, so that the error can be shown in any language."""
        self.message = Message(template, **values)
        super().__init__(self.message)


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
    """A missing file or a full disk is the user's to fix, and needs no traceback."""
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL:
            raise StokerError(
                "Cannot write {path}: {reason}. Free some space, then run the command again.",
                path=error.filename or Message("a file"),
                reason=_reason(error),
            ) from error
        if error.filename is None:
            raise
        raise StokerError(
            "{path}: {reason}.", path=error.filename, reason=_reason(error)
        ) from error


def _reason(error: OSError) -> str | None:
    return next((known for known in _OS_MESSAGES if known == error.strerror), error.strerror)


@contextlib.contextmanager
def writing_to(path: os.PathLike[str] | None) -> Iterator[None]:
    """Adds `path` to a disk-full error, which names no file once the file is open."""
    try:
        yield
    except OSError as error:
        if path and error.errno in DISK_FULL and error.filename is None:
            error.filename = os.fspath(path)
        raise


def require_version(version: object, newest: int, source: object) -> None:
    """Refuses a stored format that this version does not know."""
    if not isinstance(version, int) or not 1 <= version <= newest:
        raise StokerError(
            "{source} has format version {version!r}, and this Stoker reads up to {newest}. "
            "Upgrade Stoker to open it.",
            source=source,
            version=version,
            newest=newest,
        )
