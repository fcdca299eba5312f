"""Streaming the rows of JSONL, JSON, CSV, TSV, Excel, Parquet, Arrow and text files."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, Protocol

from stoker.data.readers import version_2
from stoker.data.readers.arrow import read_arrow, read_parquet
from stoker.data.readers.base import (
    BLOCK_CHARS,
    BOM,
    Columns,
    RawRow,
    Record,
    Rows,
    Unreadable,
)
from stoker.data.readers.json_files import read_json, read_jsonl
from stoker.data.readers.normalising import Normaliser
from stoker.data.readers.tables import read_delimited
from stoker.data.readers.workbooks import read_workbook
from stoker.errors import StokerError
from stoker.extras import import_needed

__all__ = ["READERS", "Columns", "Record", "is_plain_text", "read_records"]

BINARY_FORMATS = (".xlsx", ".parquet", ".arrow")
TABLE_FORMATS = (".csv", ".tsv", ".xlsx")  # Their cells are all text.
HEAD_BYTES = 256
_LIBRARIES = {".xlsx": "openpyxl"} | dict.fromkeys(
    (".parquet", ".arrow", ".zst", ".zstd"), "pyarrow"
)


class Reading(Protocol):
    """The part of `DataSettings` that readers follow."""

    @property
    def encoding(self) -> str: ...
    @property
    def file_format(self) -> str | None: ...
    @property
    def reader_version(self) -> int: ...


def _open_zstd(raw: IO[bytes]) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))


DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
    ".xz": lzma.open,
    ".bz2": bz2.open,
}


def uncompressed_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path


def suffix_of(path: Path) -> str:
    """That of the format, under any compression."""
    return uncompressed_name(path).suffix.lower()


def format_of(path: Path, reading: Reading) -> str:
    """A key of `READERS`. WikiExtractor writes either text or JSON lines with no suffix."""
    if reading.file_format:
        return f".{reading.file_format}"
    if suffix := suffix_of(path):
        return suffix
    with _opened(path) as (_, stream):
        return ".jsonl" if stream.peek(2).startswith(b'{"') else ".txt"


def require_library(path: Path, kind: str) -> None:
    """That which reads the format or compression `kind`, if it takes one."""
    if kind in _LIBRARIES:
        import_needed(_LIBRARIES[kind], f"Reading {path}")


def require_reader(path: Path, reading: Reading) -> None:
    require_library(path, path.suffix.lower())
    require_library(path, format_of(path, reading))


def is_plain_text(path: Path, reading: Reading) -> bool:
    return READERS[format_of(path, reading)] is _read_text


def read_records(
    path: Path,
    columns: Columns,
    reading: Reading,
    on_position: Callable[[int], None] = lambda position: None,
) -> Generator[Record]:
    """`on_position` is called with the number of bytes read so far."""
    require_reader(path, reading)
    if columns.reader_version != reading.reader_version:
        columns = replace(columns, reader_version=reading.reader_version)

    def reread() -> Generator[RawRow]:
        # The first pass reports any fault when it gets there.
        rows = _read_rows(path, columns, reading, lambda position: None)
        with contextlib.suppress(StokerError), contextlib.closing(rows):
            yield from (row for row in rows if isinstance(row, RawRow))

    normaliser = Normaliser(columns, reread, format_of(path, reading) in TABLE_FORMATS)
    make = normaliser.record if reading.reader_version >= 3 else version_2.record
    with contextlib.closing(_read_rows(path, columns, reading, on_position)) as rows:
        try:
            for row in rows:
                yield make(row) if isinstance(row, RawRow) else row
        except Unreadable as error:
            raise StokerError(f"{path}: {error}") from None


def _read_rows(
    path: Path, columns: Columns, reading: Reading, on_position: Callable[[int], None]
) -> Generator[RawRow | Record]:
    kind, encoding, last_read = format_of(path, reading), reading.encoding, None
    with _opened(path) as (raw, stream):
        head = stream.peek(HEAD_BYTES)[:HEAD_BYTES]
        # Latin letters in UTF-16 are valid UTF-8 too, with a NUL beside each.
        has_nuls = head.count(0) > len(head) / 4 and b"\0" not in "a".encode(encoding)
        if has_nuls and kind not in BINARY_FORMATS and reading.reader_version > 1:
            raise _wrong_encoding(path, encoding, head, None)
        text, is_text = io.TextIOWrapper(stream, encoding=encoding), READERS[kind] is _read_text
        try:
            for number, record in enumerate(READERS[kind](text, columns)):
                if number % 64 == 0 or is_text:
                    on_position(raw.tell())
                last_read = record.place
                yield record
        except UnicodeError:
            raise _wrong_encoding(path, encoding, head, last_read) from None
        except Unreadable as error:
            raise StokerError(f"{path}: {error}") from None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[IO[bytes], Any]]:
    """The file, and its bytes once decompressed."""
    decompress = DECOMPRESSORS.get(suffix := path.suffix.lower())
    require_library(path, suffix)
    with path.open("rb") as raw:
        try:
            yield raw, decompress(raw) if decompress else raw
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if decompress is None:
                raise
            raise StokerError(f"{path} is a damaged or incomplete {suffix} file: {error}") from None


def _wrong_encoding(path: Path, encoding: str, head: bytes, last_read: str | None) -> StokerError:
    # Bytes are decoded a block ahead, so the line itself is not known.
    where = f" somewhere after {last_read}" if last_read else ""
    # NULs alone do not show the byte order, since 一 (U+4E00) has one on the other side.
    common = {
        order: sum(map(head.decode(order, "ignore").count, " \nae，。"))
        for order in ("utf-16-le", "utf-16-be")
    }
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        likely = "utf-16"
    elif b"\0" in head or any(common.values()):
        likely = max(common, key=common.__getitem__)
    else:
        likely = "gb18030" if codecs.lookup(encoding).name.startswith("utf-8") else "utf-8"
    return StokerError(
        f"{path} is not {encoding} text{where}. Name its encoding with data.encoding, "
        f"for example --data.encoding {likely}."
    )


def _read_text(file: IO[str], columns: Columns) -> Iterator[Record]:
    column = columns.choices[0][0]
    block = file.read(BLOCK_CHARS).removeprefix(BOM)
    while following := file.read(BLOCK_CHARS):
        yield Record("line 1", {column: block}, continues=True)
        block = following
    yield Record("line 1", {column: block})


READERS: dict[str, Callable[[IO[str], Columns], Rows]] = {
    ".jsonl": read_jsonl,
    ".ndjson": read_jsonl,
    ".json": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".xlsx": read_workbook,
    ".parquet": read_parquet,
    ".arrow": read_arrow,
    ".txt": _read_text,
    ".text": _read_text,
    ".md": _read_text,
}
