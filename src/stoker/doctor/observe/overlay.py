"""A copy-on-write view of the file system, kept on disk so that all processes share it.

`upper/` mirrors the paths that the script has written. `hidden/` mirrors those it has deleted: a
mark there hides the user's own ("lower") path and all below it. In a cache of downloads, new
paths are made for real and marked in `added/`, while what was there before is protected like any
other file. Everything here calls `posix`, because `os` is what the sandbox replaces.
"""

import contextlib
import errno
import os
import posix
import stat
import sys
from collections.abc import Sequence
from typing import Any

MARK = ".stoker-mark"
# Prefix of a symlink in `upper/` that stands for a user's file, so that renaming needs no copy.
BORROWED = "/./././."
LARGE = 64 * 2**20
MAX_LINKS = 40
LIBRARIES = {f"{sys.prefix}/lib/", f"{sys.base_prefix}/lib/"}


def failure(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def _mode(real: str) -> int:
    """Returns the file's mode, or 0 if it does not exist."""
    try:
        return posix.lstat(real).st_mode
    except OSError:
        return 0


def _target(real: str) -> str:
    """Returns the link's target, or "" if it is not a link."""
    try:
        return posix.readlink(real)
    except OSError:
        return ""


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


def _make_folders(real: str) -> None:
    if not _mode(real):
        _make_folders(_parent(real))
        with contextlib.suppress(FileExistsError):
            posix.mkdir(real)


def _is_marked(mirror: str, path: str) -> bool:
    """Whether the path, or a folder above it, has a mark in the mirror."""
    for part in path.split("/")[1:]:
        mirror += f"/{part}"
        if not posix.access(mirror, os.F_OK):
            return False
        if posix.access(f"{mirror}/{MARK}", os.F_OK):
            return True
    return False


def _copy_content(real: str, descriptor: int) -> None:
    import shutil

    with (
        os.fdopen(posix.open(real, os.O_RDONLY), "rb") as original,
        os.fdopen(descriptor, "wb", closefd=False) as copy,
    ):
        shutil.copyfileobj(original, copy)


def _move(source: str, destination: str) -> None:
    """Renames, or copies across disks: a cache may be on another one than the scratch folder."""
    try:
        return posix.rename(source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    if stat.S_ISDIR(mode := _mode(source)):
        _make_folders(destination)
        for name in posix.listdir(source):
            _move(f"{source}/{name}", f"{destination}/{name}")
        return posix.rmdir(source)
    with contextlib.suppress(FileNotFoundError):
        posix.unlink(destination)
    if target := _target(source):
        posix.symlink(target, destination)
    else:
        flags = os.O_WRONLY | os.O_CREAT
        with os.fdopen(posix.open(destination, flags, stat.S_IMODE(mode)), "wb") as copy:
            _copy_content(source, copy.fileno())
    return posix.unlink(source)


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return posix.readlink(f"/proc/self/fd/{descriptor}")


class Overlay:
    """Methods take paths from `resolve`. A "real" path is one to hand to the system."""

    def __init__(self, folder: str, passing: Sequence[str], caches: Sequence[str]) -> None:
        self._folder = folder
        self._caches, self._added = tuple(f"{path}/" for path in caches), f"{folder}/added"
        self._upper, self._hidden = f"{folder}/upper", f"{folder}/hidden"
        self._passing = tuple(f"{path}/" for path in (folder, "/proc", *passing))
        self._libraries = [(root, f"{self._upper}{os.path.realpath(root)}") for root in LIBRARIES]
        _make_folders(self._upper)

    def passes(self, path: str) -> bool:
        """Whether changes to this path are made for real."""
        if f"{path}/".startswith(self._passing):
            return True
        if not path.startswith(self._caches) or self._is_hidden(path):
            return False
        # A lock holds nothing, and has to be the one that other jobs wait for.
        is_lock = path.endswith(".lock") and _mode(path) and not posix.lstat(path).st_size
        return bool(is_lock) or _is_marked(self._added, path)

    def is_open_to_native_code(self, raw_path: Any) -> bool:
        """Whether code that sees neither the overlay nor its links may change this path."""
        path = os.path.normpath(os.path.join(posix.getcwd(), os.fsdecode(raw_path)))  # noqa: PTH118
        if path.startswith(f"{self._upper}/"):  # It has been diverted already.
            return True
        return self.passes(path) and self.passes(self.resolve(raw_path)) and path[:6] != "/proc/"

    def as_seen(self, real: str) -> str:
        return real.removeprefix(self._upper) or "/"

    def resolve(self, raw_path: Any, dir_fd: int | None = None, follow: bool = True) -> str:
        """The absolute path, with links followed as the script sees them."""
        if isinstance(raw_path, int):
            return self.as_seen(_path_of(raw_path))
        if not (path := os.fsdecode(raw_path)):
            raise failure(errno.ENOENT, path)
        if not path.startswith("/"):
            path = f"{posix.getcwd() if dir_fd is None else _path_of(dir_fd)}/{path}"
        pending = self.as_seen(path).split("/")[::-1]
        current, links, touched = "", 0, True
        while pending:
            part = pending.pop()
            if part == "..":
                current, touched = _parent(current), True
            elif part not in ("", "."):
                current += f"/{part}"
                if current == "/proc":  # Its links are not paths.
                    return "/".join([current, *pending[::-1]])
                if not (pending or follow):
                    break
                real = self.real(current) if touched else current
                # Below a folder that the script never changed, there is nothing to look up.
                touched = touched and (real != current or bool(_mode(self._upper + current)))
                if target := _target(real):
                    if (links := links + 1) > MAX_LINKS:
                        raise failure(errno.ELOOP, path)
                    pending += target.split("/")[::-1]
                    current, touched = "" if target.startswith("/") else _parent(current), True
        return current or "/"

    def readable(self, raw_path: Any, dir_fd: int | None, follow: bool) -> str:
        """Returns where to read a path, with a shortcut for the many reads of imports."""
        if isinstance(raw_path, str) and "/../" not in raw_path:
            for root, mirror in self._libraries:
                if raw_path.startswith(root) and not posix.access(mirror, os.F_OK):
                    return raw_path
        return self.real(self.resolve(raw_path, dir_fd, follow))

    def real(self, path: str) -> str:
        """Where to read the path."""
        if self.passes(path):
            return path
        upper = self._upper + path
        mode = _mode(upper)
        if stat.S_ISLNK(mode) and (target := _target(upper)).startswith(BORROWED):
            return target
        if not mode or (stat.S_ISDIR(mode) and _mode(path)):
            return upper if self._is_hidden(path) else path
        return upper

    def may_change(self, descriptor: int) -> bool:
        return self.passes(_path_of(descriptor))

    def is_large_and_users(self, path: str) -> bool:
        """Whether the file is the user's own, and too large to copy into the overlay."""
        real = self.real(path)
        return not self.passes(real) and bool(_mode(real)) and posix.lstat(real).st_size > LARGE

    def is_untouched(self, path: str) -> bool:
        return self.real(path) == path and (self.passes(path) or not _mode(self._upper + path))

    def names(self, path: str) -> list[str]:
        names = posix.listdir(self.real(path))
        if self.is_untouched(path):
            return names
        names = list(dict.fromkeys(names + posix.listdir(self._upper + path)))
        return [name for name in names if _mode(self.real(f"{path.rstrip('/')}/{name}"))]

    def writable(self, path: str, keep: bool = True) -> str:
        """Where to write the file, with its content there already if `keep`."""
        self._add_to_cache(path)
        real = self.real(path)
        mode = _mode(real)
        if mode and not stat.S_ISREG(mode):  # Devices and pipes hold nothing to protect.
            return real
        upper = self._place(path)
        if mode and real != upper:
            self._copy(real, upper, keep)
        return upper

    def writable_folder(self, path: str) -> str:
        upper = self._place(path)
        _make_folders(upper)
        return upper

    def vacant(self, path: str) -> str:
        """Where to make a folder, link or file that must not exist yet."""
        if _mode(self.real(path)):
            raise failure(errno.EEXIST, path)
        self._add_to_cache(path)
        return self._place(path)

    def make_folder(self, path: str, mode: int) -> None:
        posix.stat(self.real(_parent(path) or "/"))
        posix.mkdir(self.vacant(path), mode | stat.S_IRWXU)

    def remove(self, path: str, folder: bool) -> None:
        remove = posix.rmdir if folder else posix.unlink
        if self.passes(path):
            remove(path)
            return
        self._require_removable(path, folder)
        self._hide(path)
        with contextlib.suppress(FileNotFoundError):
            remove(self._upper + path)

    def rename(self, source: str, destination: str) -> None:
        is_folder = stat.S_ISDIR(posix.lstat(self.real(source)).st_mode)
        if source == destination:
            return
        if destination.startswith(f"{source}/"):
            raise failure(errno.EINVAL, source)
        if _mode(self.real(destination)):
            self._require_removable(destination, is_folder)
        if self.passes(source) or not source.startswith(self._caches):
            self._add_to_cache(destination)
        _move(self._lift(source, self.passes(destination)), self._place(destination))
        self._hide(destination)
        self._hide(source)

    def link(self, source: str, destination: str) -> None:
        posix.lstat(self.real(source))
        vacant = self.vacant(destination)
        posix.link(self._lift(source, self.passes(destination)), vacant, follow_symlinks=False)

    def _add_to_cache(self, path: str) -> None:
        """Marks a new path in a cache to be written for real, so that a download is kept."""
        if not path.startswith(self._caches) or self.passes(path) or self._is_hidden(path):
            return
        if _mode(_parent(path)) and not _mode(path) and not _mode(self._upper + path):
            _make_folders(f"{self._added}{path}/{MARK}")

    def _place(self, path: str) -> str:
        """Where to write the path. Makes parents, since `os.system("mkdir x")` may be refused."""
        if self.passes(path):
            return path
        _make_folders(self._upper + _parent(path))
        return self._upper + path

    def _lift(self, path: str, copy: bool) -> str:
        """Gives the path, and all below it, an entry in `upper/`, so that it can be moved."""
        real, upper = self.real(path), self._place(path)
        mode = _mode(real)
        if stat.S_ISDIR(mode) and not self.passes(path):
            _make_folders(upper)
            for name in self.names(path):
                if not self.passes(child := f"{path}/{name}"):
                    self._lift(child, copy)
                elif _is_marked(self._added, child):
                    _move(child, self._upper + child)
        elif copy and stat.S_ISREG(mode):
            self.writable(path)
        elif not _mode(upper):
            posix.symlink(_target(real) or BORROWED + real, upper)
        return upper

    def _copy(self, real: str, upper: str, keep: bool) -> None:
        import threading

        status, disk = posix.stat(real), posix.statvfs(self._folder)
        if keep and status.st_size > disk.f_bavail * disk.f_frsize // 2:
            raise OSError(errno.ENOSPC, "No room in $TMPDIR for the doctor's copy of this file")
        partial = f"{self._folder}/copy-{posix.getpid()}-{threading.get_ident()}"
        with os.fdopen(posix.open(partial, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as copy:
            if keep:
                _copy_content(real, copy.fileno())
        posix.chmod(partial, stat.S_IMODE(status.st_mode))
        posix.utime(partial, ns=(status.st_atime_ns, status.st_mtime_ns))
        if real.startswith(BORROWED):
            posix.rename(partial, upper)
            return
        with contextlib.suppress(FileExistsError):  # Another rank was first, and may have written.
            posix.link(partial, upper)
        posix.unlink(partial)

    def _require_removable(self, path: str, folder: bool) -> None:
        if stat.S_ISDIR(posix.lstat(self.real(path)).st_mode) != folder:
            raise failure(errno.ENOTDIR if folder else errno.EISDIR, path)
        if folder and self.names(path):
            raise failure(errno.ENOTEMPTY, path)

    def _hide(self, path: str) -> None:
        if not self.passes(path) and _mode(path) and not self._is_hidden(path):
            self._place(path)
            _make_folders(f"{self._hidden}{path}/{MARK}")

    def _is_hidden(self, path: str) -> bool:
        return _is_marked(self._hidden, path)
