"""The keys by which a GGUF file shows that Stoker wrote it, and that it is unedited."""

import struct
from pathlib import Path

import gguf

from stoker import files
from stoker.outputs import Kind

VERSION_KEY, VERSION = "stoker.export_version", 2
CHECKSUM_KEY = "stoker.checksum"  # of all the bytes that follow it; from version 2
_UINT32 = struct.Struct("<I")


def add_mark(writer: gguf.GGUFWriter) -> None:
    """Before any other key. `fill_in_checksum` completes it once the file is whole."""
    writer.add_uint32(VERSION_KEY, VERSION)
    writer.add_uint32(CHECKSUM_KEY, 0)


def fill_in_checksum(path: Path) -> None:
    offset, _ = _find(path, CHECKSUM_KEY)
    checksum = files.checksum(path, offset + _UINT32.size)
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(_UINT32.pack(checksum))


def _find(path: Path, key: str) -> tuple[int, int | None]:
    """The offset and value of one of the first keys. GGUFReader would parse every token."""
    with path.open("rb") as file:
        start = file.read(256)
    before, found, after = start.partition(key.encode())
    if not start.startswith(b"GGUF") or len(after) < 2 * _UINT32.size:
        return 0, None
    offset = len(before + found) + _UINT32.size  # The value's type comes between.
    return offset, _UINT32.unpack_from(start, offset)[0]


def _objection(path: Path) -> str | None:
    if path.is_file():
        (_, version), (offset, checksum) = _find(path, VERSION_KEY), _find(path, CHECKSUM_KEY)
        if version == 1 or (version and checksum == files.checksum(path, offset + _UINT32.size)):
            return None
    return f"{path} is not an earlier export, or was edited since."


GGUF = Kind(_objection, is_passed_over=True)
