"""Reading what `torch.save` wrote, without executing it.

`torch.load(weights_only=True)` refuses a training checkpoint for the objects beside its weights.
Here no name in the pickle is ever imported: each becomes a placeholder. Tensors stay on disk until
they are asked for, since most of such a file is optimizer state.
"""

import contextlib
import io
import mmap
import pickle
import pickletools
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.errors import StokerError
from stoker.i18n import Message, message_of

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class Placeholder:
    """Stands for any class, function or object. It keeps an object's attributes, and no more."""

    state: Any = None

    def __init__(self, *arguments: Any, **keywords: Any) -> None: ...

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _ignore(self, *arguments: Any) -> "Placeholder":
        return self

    __call__ = __setitem__ = append = extend = add = _ignore


class UnreadTensor(Placeholder):
    """A tensor that is sparse, sharded, quantised or of a rare type."""


class _Storage(NamedTuple):
    dtype: torch.dtype
    key: str
    read: Callable[[], bytes]
    map: Callable[[], Any]


class StoredTensor(NamedTuple):
    """A tensor that is still on disk."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def read(self) -> Tensor:
        return self._view_of(bytearray(self.storage.read()))

    def mapped(self) -> Tensor:
        """Memory-maps the tensor, or reads it if the file is compressed."""
        buffer = self.storage.map()
        return self.read() if buffer is None else self._view_of(buffer)

    @property
    def is_floating_point(self) -> bool:
        return isinstance(self.storage, _Storage) and self.storage.dtype.is_floating_point

    def _view_of(self, buffer: Any) -> Tensor:
        values = torch.frombuffer(buffer, dtype=self.storage.dtype)
        return values.as_strided(self.shape, self.stride, self.offset)


def _stored_tensor(storage: Any, offset: Any, shape: Any, stride: Any, *_: Any) -> StoredTensor:
    if not all(type(number) is int and number >= 0 for number in (offset, *shape, *stride)):
        raise ValueError(Message("a tensor has no valid shape"))
    return StoredTensor(storage, offset, tuple(shape), tuple(stride))


def _next_pickle(file: Any) -> io.BytesIO:
    """Validates lengths and memo indices first: corrupt ones make the unpickler exhaust memory."""
    start = file.tell()
    for count, (operation, argument, _) in enumerate(pickletools.genops(file)):
        if operation.name.endswith("PUT") and (argument or 0) > count:
            raise ValueError(Message("its pickle refers to more objects than it holds"))
    end = file.tell()
    file.seek(start)
    return io.BytesIO(file.read(end - start))


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, file: Any, read_storage: Callable[[str], bytes], map_storage: Callable[[str], Any]
    ) -> None:
        super().__init__(_next_pickle(file), encoding="latin1")
        self.read_storage, self.map_storage = read_storage, map_storage
        self.storage_sizes: dict[str, int] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                # A new lambda is returned, since a pickle may set attributes on what it gets.
                return lambda *arguments: _stored_tensor(*arguments)
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch._utils" | "torch._tensor", _ if name.startswith("_rebuild"):
                return UnreadTensor
            case "torch", _ if name in _STORAGE_TYPES:
                return _STORAGE_TYPES[name]
        return Placeholder

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] != "storage" or not isinstance(saved[1], torch.dtype):
            return Placeholder
        _, dtype, key, _, count = saved[:5]
        self.storage_sizes[key] = count * dtype.itemsize
        return _Storage(dtype, key, lambda: self.read_storage(key), lambda: self.map_storage(key))


def read_torch_file(path: Path) -> Any:
    """The saved object, with a `StoredTensor` for each tensor."""
    with path.open("rb") as file, reading(path):
        if file.read(4) == b"PK\x03\x04":
            return _read_zip(path)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            return _read_legacy(path, mapped)


def read_torch_bytes(data: bytes) -> Any:
    """Like `read_torch_file`, for bytes in memory. Call it inside `reading`."""
    return _read_zip(io.BytesIO(data))


@contextlib.contextmanager
def reading(what: object) -> Iterator[None]:
    """Turns any error in the block into a StokerError that says that `what` is damaged."""
    try:
        yield
    except (StokerError, MemoryError):
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        reason = message_of(error)
        if not isinstance(reason, Message):
            reason = reason.partition("\n")[0] or type(error).__name__
        raise StokerError(
            "{what} is damaged, or not from torch.save: {reason}", what=what, reason=reason
        ) from None


def _read_zip(source: Path | io.BytesIO) -> Any:
    opened = str(source) if isinstance(source, Path) else source
    archive: Any = torch.PyTorchFileReader(opened)  # Its stub lacks get_record_offset.
    with zipfile.ZipFile(source) as listing:
        members = {info.filename.partition("/")[2]: info for info in listing.infolist()}

    def read(name: str) -> bytes:
        # PyTorch does not verify the checksum. It is 0 if none was computed.
        data = archive.get_record(name)
        if members[name].CRC not in (0, zlib.crc32(data)):
            raise ValueError(Message("the checksum of {name} is wrong", name=name))
        return data

    def map_storage(key: str) -> Any:
        member = members[f"data/{key}"]
        if member.compress_type != zipfile.ZIP_STORED or not isinstance(source, Path):
            return None
        return _map(source, archive.get_record_offset(f"data/{key}"), member.file_size)

    pickled = io.BytesIO(read("data.pkl"))
    return _Unpickler(pickled, lambda key: read(f"data/{key}"), map_storage).load()


def _map(path: Path, start: int, size: int) -> Any:
    # The mapping is copy-on-write, since torch has no read-only tensors.
    return np.memmap(path, np.uint8, "c", start, size)


def _read_legacy(path: Path, file: mmap.mmap) -> Any:
    """Reads the format before PyTorch 1.6: five pickles, then each storage's length and values."""
    spans: dict[str, tuple[int, int]] = {}

    def read_storage(key: str) -> bytes:
        start, size = spans[key]
        with path.open("rb") as reopened:
            reopened.seek(start)
            return reopened.read(size)

    magic, version, system, content, keys = (
        _Unpickler(file, read_storage, lambda key: _map(path, *spans[key])) for _ in range(5)
    )
    if magic.load() != _LEGACY_MAGIC:
        raise ValueError(Message("it does not begin as PyTorch's files do"))
    _, _, saved, order = (unpickler.load() for unpickler in (version, system, content, keys))
    end = file.tell()
    for key in order:
        spans[key] = end + 8, content.storage_sizes[key]
        end = sum(spans[key])
    if end > path.stat().st_size:
        raise ValueError(Message("it is truncated"))
    return saved
