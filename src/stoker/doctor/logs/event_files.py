"""TensorBoard's event files."""

import functools
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from stoker.console import Text
from stoker.doctor.logs.collector import Collector
from stoker.doctor.logs.folders import EVENT_FILES
from stoker.extras import import_needed, is_usable

_DAMAGED = Text("unfinished or damaged records", "未写完或已损坏的记录")
_BEYOND = Text("bytes after a record whose length is damaged", "长度已损坏的记录之后的字节")
_NO_CURVES = Text(
    "values that are no scalars, or are against samples", "不是标量或以样本数为横轴的值"
)
_HEADER, _CHECKSUM_BYTES = struct.Struct("<QI"), 4
# The checksum is worked out in Python, too slowly for images and histograms.
_ALWAYS_VERIFIED_BYTES = 256


def recognises(path: Path) -> bool:
    if not is_usable("tensorboard"):  # It works out the checksum.
        return path.match(EVENT_FILES)
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
    return len(header) == _HEADER.size and _is_sound(header)


@functools.lru_cache(maxsize=1024)
def _is_sound(header: bytes) -> bool:
    return _HEADER.unpack(header)[1] == _checksum(header[:8])


def _checksum(data: bytes) -> int:
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

    return masked_crc32c(data)


def read(paths: Sequence[Path], into: Collector) -> None:
    """`paths` is oldest first: a restart adds a file, whose steps replace the same ones before."""
    import_needed("tensorboard", f"Reading {paths[0]}")
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    for path in paths:
        for record, checksum in _records(path, into):
            try:
                event = Event.FromString(record)
            except DecodeError:
                into.omissions.add(_DAMAGED)
                continue
            values = event.summary.value
            scalars = {
                value.tag: number
                for value in values
                if " vs " not in value.tag and (number := _scalar(value)) is not None
            }
            if (scalars or len(record) < _ALWAYS_VERIFIED_BYTES) and _checksum(record) != checksum:
                into.omissions.add(_DAMAGED)
                continue
            into.add(event.step, scalars)
            into.omissions.add(_NO_CURVES, len(values) - len(scalars))
            for value in values:
                if value.tag == "args/text_summary":
                    _take_trainer_arguments(b"".join(value.tensor.string_val), into)


def _records(path: Path, into: Collector) -> Iterator[tuple[bytes, int]]:
    size = path.stat().st_size  # What is written from now on is not read.
    with path.open("rb") as file:
        while left := size - file.tell():
            header = file.read(min(_HEADER.size, left))
            length = _HEADER.unpack(header)[0] if len(header) == _HEADER.size else size
            if len(header) == _HEADER.size and not _is_sound(header):
                into.omissions.add(_BEYOND, left)
                return
            if _HEADER.size + length + _CHECKSUM_BYTES > left:
                into.omissions.add(_DAMAGED)
                return
            yield file.read(length), int.from_bytes(file.read(_CHECKSUM_BYTES), "little")


def _scalar(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return value.simple_value
    tensor = value.tensor
    code = {1: "<f", 2: "<d"}.get(tensor.dtype)
    if code and len(tensor.tensor_content) == struct.calcsize(code):
        return struct.unpack(code, tensor.tensor_content)[0]
    numbers = [*tensor.float_val, *tensor.double_val]
    return numbers[0] if len(numbers) == 1 else None


def _take_trainer_arguments(text: bytes, into: Collector) -> None:
    into.curves.nan_shows_as_zero = b'"logging_nan_inf_filter": true' in text
    if planned := re.search(rb'"max_steps": (\d{1,15})', text):
        into.curves.planned_steps = int(planned[1])
