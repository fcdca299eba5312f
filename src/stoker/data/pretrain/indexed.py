"""Megatron's `.bin`/`.idx` pair: bare token ids, and an index of sequences."""

import bisect
import contextlib
import shutil
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from stoker import files
from stoker.errors import StokerError, writing_to

MAGIC = b"MMIDIDX\x00\x00"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
BLOCK = 1 << 20


def token_dtype(vocab_size: int) -> np.dtype:
    """Chooses the width of token ids as Megatron's own writers do."""
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


def read_blocks(path: Path, dtype: np.dtype) -> Iterator[np.ndarray]:
    with path.open("rb") as file:
        while len(block := np.fromfile(file, dtype, BLOCK)):
            yield block


def write_index(path: Path, dtype: np.dtype, table: Path, row: np.dtype) -> None:
    """Writes an index of one sequence per document, from a file of rows with a `length`."""
    count = table.stat().st_size // row.itemsize
    code = next(code for code, name in DTYPES.items() if np.dtype(name) == dtype)
    with path.open("wb") as file:
        file.write(HEADER.pack(MAGIC, 1, code, count, count + 1))
        for block in read_blocks(table, row):
            file.write(block["length"].astype("<i4").tobytes())
        offset = 0
        for block in read_blocks(table, row):
            sizes = block["length"].astype("<i8") * dtype.itemsize
            file.write((offset + np.cumsum(sizes) - sizes).tobytes())
            offset += int(sizes.sum())
        for start in range(0, count + 1, BLOCK):
            file.write(np.arange(start, min(start + BLOCK, count + 1), dtype="<i8").tobytes())


@contextlib.contextmanager
def building_store(prefix: Path, *extras: str) -> Iterator[dict[str, Path]]:
    """Yields a temporary path for each extension. They are renamed once all are complete."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    final = {name: Path(f"{prefix}.{name}") for name in (*extras, "bin", "idx")}
    partial = {name: files.partial_path(path) for name, path in final.items()}
    _remove(partial.values())
    try:
        with writing_to(prefix):
            yield partial
        written = [name for name in final if partial[name].exists()]
        for name in written:
            files.sync_all(partial[name])  # Do what is slow or can fail before deleting anything.
        # The index marks a complete store, so it is removed first and renamed into place last.
        final["idx"].unlink(missing_ok=True)
        for name in written:
            if partial[name].is_dir():
                _remove([final[name]])
            files.publish(partial[name], final[name])
    finally:
        _remove(partial.values())


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


class IndexedTokens:
    """Both files, memory-mapped. Opening reads only the header and the last index entry."""

    def __init__(self, prefix: Path) -> None:
        index, data = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
        with index.open("rb") as file:
            header = file.read(HEADER.size).ljust(HEADER.size, b"\xff")
        magic, version, code, count, _ = HEADER.unpack(header)
        if magic != MAGIC or version != 1 or code not in DTYPES:
            raise StokerError(
                "{index} is not a Megatron index of integer tokens in the mmap format. Stores "
                "made with --dataset-impl lazy or cached must be made again.",
                index=index,
            )
        if count == 0:
            raise StokerError("The store {prefix} holds no documents.", prefix=prefix)
        if index.stat().st_size < HEADER.size + 12 * count:  # an int32 length, an int64 offset
            raise StokerError("{index} is truncated. Copy or prepare the store again.", index=index)
        dtype = np.dtype(DTYPES[code])
        self.lengths = np.memmap(index, "<i4", "r", HEADER.size, (count,))
        self._offsets = np.memmap(index, "<i8", "r", HEADER.size + 4 * count, (count,))
        size = int(self._offsets[-1]) + int(self.lengths[-1]) * dtype.itemsize
        if data.stat().st_size != size or size == 0:
            raise StokerError(
                "{data} has {actual:,} bytes where its index expects {size:,}. It is truncated "
                "or belongs to another index: copy or prepare the store again.",
                data=data,
                actual=data.stat().st_size,
                size=size,
            )
        self.tokens = np.asarray(np.memmap(data, dtype, "r"))

    def __len__(self) -> int:
        return len(self.lengths)

    def sequence_at(self, token: int) -> int:
        return bisect.bisect_right(range(len(self)), token, key=self.start) - 1

    def start(self, sequence: int) -> int:
        """Returns a sequence's offset in tokens. `start(len(self))` is the total of tokens."""
        if sequence == len(self):
            return len(self.tokens)
        return int(self._offsets[sequence]) // self.tokens.itemsize
