"""Parquet, and the Arrow files of `datasets`' `save_to_disk`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np

from stoker.data.readers import version_2
from stoker.data.readers.base import (
    BLOCK_CHARS,
    Columns,
    ColumnUse,
    RawRow,
    Rows,
    Unreadable,
    from_json_cell,
)
from stoker.data.readers.padding import Verbatim, without_padding
from stoker.data.readers.python_values import to_json

ROWS_AT_ONCE = 256


def read_parquet(file: IO[str], columns: Columns) -> Rows:
    import pyarrow.parquet

    with _reading("Parquet"):
        source = file.buffer  # type: ignore[attr-defined]
        table = pyarrow.parquet.ParquetFile(source, buffer_size=BLOCK_CHARS, pre_buffer=False)
        use, names = _find(columns, table.schema_arrow.names)
        batches = table.iter_batches(ROWS_AT_ONCE, columns=names)
        yield from _rows(batches, use, table.schema_arrow.names, columns)


def read_arrow(file: IO[str], columns: Columns) -> Rows:
    import pyarrow.ipc

    with _reading("Arrow"):
        source = file.buffer  # type: ignore[attr-defined]
        if source.peek(6).startswith(b"ARROW1"):  # the random-access form, or Feather
            reader = pyarrow.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = batches = pyarrow.ipc.open_stream(source)
        use, names = _find(columns, reader.schema.names)
        selected = (batch.select(names) for batch in batches)
        yield from _rows(selected, use, reader.schema.names, columns)


@contextlib.contextmanager
def _reading(kind: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        raise Unreadable(f"not a readable {kind} file ({error})") from None


def _find(columns: Columns, names: list[str]) -> tuple[ColumnUse, list[str]]:
    """Also the columns to load."""
    if (use := columns.find(names)) is None:
        raise Unreadable(columns.missing(names) + ".")
    if columns.reader_version < 3:
        return use, list(dict.fromkeys(use.found.values()))
    return use, columns.candidates(names)


def _rows(batches: Iterable[Any], use: ColumnUse, names: list[str], columns: Columns) -> Rows:
    import pyarrow

    number = 0
    for batch in batches:
        batch.validate(full=True)  # Damaged offsets would crash the conversion.
        decoders = {field.name: own for field in batch.schema if (own := _decoder(field.type))}
        is_nested = any(map(pyarrow.types.is_nested, batch.schema.types)) or bool(decoders)
        not_loaded = dict.fromkeys(names, ...)  # They are still listed as not used.
        for start in range(0, len(batch), ROWS_AT_ONCE):
            for row in batch.slice(start, ROWS_AT_ONCE).to_pylist():
                number += 1
                if columns.reader_version < 3:
                    row = version_2.without_filler(row)
                elif is_nested:
                    row = without_padding(_decoded_fields(row, decoders))
                yield RawRow(f"row {number}", not_loaded | row, use, bool(decoders))


Decoder = Callable[[Any], Any]


def _decoder(kind: Any) -> Decoder | None:
    """What turns a value of an Arrow type into JSON's, or None where `to_pylist` has done so."""
    import pyarrow
    from pyarrow import types

    if isinstance(kind, pyarrow.BaseExtensionType):
        if kind.extension_name == "arrow.json":  # `datasets.Json`
            return lambda text: Verbatim(from_json_cell(text))
        return _decoder(kind.storage_type)
    if types.is_dictionary(kind):
        return _decoder(kind.value_type)
    if types.is_struct(kind):
        decoders = {field.name: own for field in kind if (own := _decoder(field.type))}
        return (lambda fields: _decoded_fields(fields, decoders)) if decoders else None
    if types.is_map(kind):
        of_item = _decoder(kind.item_type)
        return lambda pairs: {str(key): _decoded(item, of_item) for key, item in pairs}
    if hasattr(kind, "value_type"):  # lists of every size and layout
        of_item = _decoder(kind.value_type)
        return (lambda items: [_decoded(item, of_item) for item in items]) if of_item else None
    if types.is_float32(kind):
        return lambda number: to_json(np.float32(number))
    is_simple = types.is_integer(kind) or types.is_boolean(kind) or types.is_null(kind)
    return None if is_simple or "string" in str(kind) else to_json


def _decoded(value: Any, decoder: Decoder | None) -> Any:
    return value if value is None or decoder is None else decoder(value)


def _decoded_fields(fields: dict[str, Any], decoders: dict[str, Decoder]) -> dict[str, Any]:
    return fields | {name: _decoded(fields[name], own) for name, own in decoders.items()}
