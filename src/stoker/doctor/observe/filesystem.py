"""Sends Python's own file functions through the overlay. `shutil` and `pathlib` build on them."""

# pathlib calls the functions that this module replaces, so it cannot be used here.
# ruff: noqa: PTH112, PTH113, PTH114, PTH116, PTH118
import abc
import functools
import io
import os
import posix
import stat
import sys
from collections.abc import Callable
from typing import Any

from .overlay import Overlay

_open, _FileIO = io.open, io.FileIO
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_EXCLUSIVE = os.O_CREAT | os.O_EXCL
_READERS = ("stat", "access", "statvfs", "chdir", "getxattr", "listxattr")
_LINK_READERS = ("lstat", "readlink")
_ADJUSTERS = ("chmod", "fchmod", "chown", "fchown", "utime", "chflags", "setxattr", "removexattr")
_LINK_ADJUSTERS = ("lchmod", "lchown", "lchflags")


class Entry:
    """An `os.DirEntry`, which Python code cannot create."""

    def __init__(self, requested: Any, folder: str, name: Any) -> None:
        self.name = name
        self.path = name if isinstance(requested, int) else os.path.join(requested, name)
        self._absolute = os.path.join(folder, os.fsdecode(name))

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._absolute).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._absolute) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._absolute) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self._absolute)

    def is_junction(self) -> bool:
        return False


class Listing:
    def __init__(self, requested: Any, folder: str, names: list[Any]) -> None:
        self._entries = (Entry(requested, folder, name) for name in names)

    def __iter__(self) -> "Listing":
        return self

    def __next__(self) -> Entry:
        return next(self._entries)

    def __enter__(self) -> "Listing":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries.close()


class _Builtin:
    """Stands in for a built-in function, which unlike a `def` never becomes a bound method."""

    def __init__(self, module: Any, name: str, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, getattr(module, name))
        self.__module__, self.__qualname__, self._function = module.__name__, name, function

    def __call__(self, *args: Any, **options: Any) -> Any:
        try:
            return self._function(*args, **options)
        except OSError as error:
            if error.filename and args and isinstance(args[0], str | bytes | os.PathLike):
                error.filename = os.fspath(args[0])
            raise error.with_traceback(None) from None

    def __reduce__(self) -> str:
        return self.__qualname__


class _Os:
    """The functions of `os` for which swapping in the overlay's path is not enough."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        overlay, exclusive = self._overlay, flags & _EXCLUSIVE == _EXCLUSIVE
        follow = not (exclusive or flags & os.O_NOFOLLOW)
        if not flags & _WRITING:
            return posix.open(overlay.readable(path, dir_fd, follow), flags)
        path = overlay.resolve(path, dir_fd, follow)
        if exclusive:
            real = overlay.vacant(path)
        elif flags & os.O_DIRECTORY:  # O_TMPFILE
            real = overlay.writable_folder(path)
        else:
            real = overlay.writable(path, keep=not flags & os.O_TRUNC)
        return posix.open(real, flags, mode)

    def truncate(self, path: Any, length: int) -> None:
        if not isinstance(path, int):
            path = self._overlay.writable(self._overlay.resolve(path), keep=length > 0)
        posix.truncate(path, length)

    def mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        self._overlay.make_folder(self._entry(path, dir_fd), mode)

    def mkfifo(self, path: Any, mode: int = 0o666, *, dir_fd: int | None = None) -> None:
        posix.mkfifo(self._overlay.vacant(self._entry(path, dir_fd)), mode)

    def symlink(
        self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None
    ) -> None:
        posix.symlink(src, self._overlay.vacant(self._entry(dst, dir_fd)))

    def link(
        self, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None, **options: bool
    ) -> None:
        source = self._overlay.resolve(src, src_dir_fd, options.get("follow_symlinks", True))
        self._overlay.link(source, self._entry(dst, dst_dir_fd))

    def rename(self, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
        self._overlay.rename(self._entry(src, src_dir_fd), self._entry(dst, dst_dir_fd))

    def unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(self._entry(path, dir_fd), folder=False)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(self._entry(path, dir_fd), folder=True)

    replace, remove = rename, unlink

    def listdir(self, path: Any = None) -> list[Any]:
        names = self._overlay.names(self._overlay.resolve("." if path is None else path))
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def scandir(self, path: Any = None) -> Any:
        path = "." if path is None else path
        folder = self._overlay.resolve(path)
        if self._overlay.is_untouched(folder) and (path == folder or isinstance(path, int)):
            return posix.scandir(path)
        return Listing(path, folder, self.listdir(path))

    def getcwd(self) -> str:
        return self._overlay.as_seen(posix.getcwd())

    def getcwdb(self) -> bytes:
        return os.fsencode(self.getcwd())

    def _entry(self, path: Any, dir_fd: int | None) -> str:
        return self._overlay.resolve(path, dir_fd, follow=False)


def _reader(overlay: Overlay, name: str) -> Callable[..., Any]:
    function = getattr(posix, name)

    def read(path: Any, *args: Any, dir_fd: int | None = None, **options: Any) -> Any:
        if isinstance(path, int):
            return function(path, *args, **options)
        follow = options.get("follow_symlinks", name not in _LINK_READERS)
        try:
            real = overlay.readable(path, dir_fd, follow)
        except OSError:
            real = ""  # The function has its own way to say that nothing is there.
        return function(os.fsencode(real) if isinstance(path, bytes) else real, *args, **options)

    return read


def _adjuster(overlay: Overlay, name: str) -> Callable[..., None]:
    function = getattr(posix, name)

    def adjust(path: Any, *args: Any, dir_fd: int | None = None, **options: Any) -> None:
        if isinstance(path, int):
            if overlay.may_change(path):
                function(path, *args, **options)
            return
        follow = options.get("follow_symlinks", name not in _LINK_ADJUSTERS)
        seen = overlay.resolve(path, dir_fd, follow)
        is_file = stat.S_ISREG(posix.lstat(overlay.real(seen)).st_mode)
        # New times or permissions are not worth copying a large file, and could lock us out of
        # a folder.
        if overlay.passes(seen):
            function(seen, *args, **options)
        elif is_file and not overlay.is_large_and_users(seen):
            function(overlay.writable(seen), *args, **options)

    return adjust


def _opener(path: Any, flags: int) -> int:
    """An opener, and not another path, so that the file keeps the name it was asked for."""
    return os.open(path, flags, 0o666)


def _open_file(file: Any, *args: Any, opener: Any = None, **options: Any) -> Any:
    if len(args) == 7:
        *args, opener = args  # type: ignore[assignment]
    return _open(file, *args, opener=opener or _opener, **options)  # type: ignore[call-overload]


class _AnyFileIO(abc.ABCMeta):
    def __instancecheck__(cls, instance: object) -> bool:
        return type.__instancecheck__(_FileIO if cls is FileIO else cls, instance)


class FileIO(io.FileIO, metaclass=_AnyFileIO):
    def __init__(
        self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None
    ) -> None:
        super().__init__(file, mode, closefd, opener or _opener)


def install(overlay: Overlay) -> None:
    special = _Os(overlay)
    functions = {name: getattr(special, name) for name in vars(_Os) if not name.startswith("_")}
    functions |= {n: _reader(overlay, n) for n in _READERS + _LINK_READERS if hasattr(os, n)}
    functions |= {n: _adjuster(overlay, n) for n in _ADJUSTERS + _LINK_ADJUSTERS if hasattr(os, n)}
    swaps = {getattr(os, name): _Builtin(os, name, new) for name, new in functions.items()}
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        supported |= {swaps[function] for function in supported & swaps.keys()}
    swaps[_open] = _Builtin(io, "open", _open_file)
    _swap_everywhere(swaps)
    io.FileIO = FileIO  # type: ignore[misc]


def _swap_everywhere(swaps: dict[Any, _Builtin]) -> None:
    """Modules that are already imported may have kept the originals under names of their own."""
    exempt = (__name__, "posix", "_io")
    holders: list[Any] = [module for name, module in sys.modules.items() if name not in exempt]
    for name in {"pathlib", "glob"} & sys.modules.keys():
        holders += [obj for obj in vars(sys.modules[name]).values() if isinstance(obj, type)]
    for holder in holders:
        for name, value in list(getattr(holder, "__dict__", {}).items()):
            function = value.__func__ if type(value) is staticmethod else value
            if type(function) is type(len) and function in swaps:
                setattr(holder, name, swaps[function])
