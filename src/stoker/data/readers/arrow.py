"""Reading Parquet and Arrow files, and undoing what Arrow's single schema does to rows.

Arrow pads every object with the fields of all the others, as nulls and in the schema's order. An
integer also becomes a float if another row has a fraction there. `without_padding` undoes both.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import IO, Any

import numpy as np

from stoker.data.readers.base import BLOCK_CHARS, Columns, RawRow, Rows, Unreadable, from_json_cell
from stoker.data.readers.python_values import to_json
from stoker.i18n import Message

ROWS_AT_ONCE = 256

CALL_FIELDS = ("tool_calls", "function_call")
TOOL_COLUMNS = ("tools", "functions")

Decoder = Callable[[Any], Any]


class ArrowRows:
    """Turns the record batches of one file into rows of JSON values."""

    def __init__(self, columns: Columns, names: list[str]) -> None:
        if (use := columns.find(names)) is None:
            raise columns.missing_error(names)
        self.columns, self.names, self.use = columns, names, use

    def columns_to_load(self) -> list[str]:
        return self.columns.candidates(self.names)

    def rows(self, batches: Iterable[Any]) -> Rows:
        not_loaded = dict.fromkeys(self.names, ...)  # so that they can be listed as not used
        number = 0
        for batch in batches:
            batch.validate(full=True)  # Damaged offsets would crash the conversion.
            decoders = _field_decoders(batch.schema)
            clean = self._row_cleaner(batch.schema, decoders)
            for start in range(0, len(batch), ROWS_AT_ONCE):
                for row in batch.slice(start, ROWS_AT_ONCE).to_pylist():
                    number += 1
                    yield RawRow(f"row {number}", not_loaded | clean(row), self.use, bool(decoders))

    def _row_cleaner(self, schema: Any, decoders: dict[str, Decoder]) -> Decoder:
        import pyarrow

        if decoders or any(map(pyarrow.types.is_nested, schema.types)):
            return lambda row: without_padding(_decoded_fields(row, decoders))
        return lambda row: row


def read_parquet(file: IO[str], columns: Columns, rows_class: type[ArrowRows] = ArrowRows) -> Rows:
    import pyarrow.parquet

    with _reading("Parquet"):
        source = file.buffer  # type: ignore[attr-defined]
        table = pyarrow.parquet.ParquetFile(source, buffer_size=BLOCK_CHARS, pre_buffer=False)
        converter = rows_class(columns, table.schema_arrow.names)
        batches = table.iter_batches(ROWS_AT_ONCE, columns=converter.columns_to_load())
        yield from converter.rows(batches)


def read_arrow(file: IO[str], columns: Columns, rows_class: type[ArrowRows] = ArrowRows) -> Rows:
    import pyarrow.ipc

    with _reading("Arrow"):
        source = file.buffer  # type: ignore[attr-defined]
        if source.peek(6).startswith(b"ARROW1"):  # the random-access form, or Feather
            reader = pyarrow.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = batches = pyarrow.ipc.open_stream(source)
        converter = rows_class(columns, reader.schema.names)
        names = converter.columns_to_load()
        yield from converter.rows(batch.select(names) for batch in batches)


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        message = Message("not a readable {format} file ({error})", format=name, error=error)
        raise Unreadable(message) from None


def _decoder(arrow_type: Any) -> Decoder | None:
    """Returns a function from a value of this type to a JSON value, or None if none is needed."""
    import pyarrow
    from pyarrow import types

    if isinstance(arrow_type, pyarrow.BaseExtensionType):
        if arrow_type.extension_name == "arrow.json":  # `datasets.Json`
            return lambda text: Verbatim(from_json_cell(text))
        return _decoder(arrow_type.storage_type)
    if types.is_dictionary(arrow_type):
        return _decoder(arrow_type.value_type)
    if types.is_struct(arrow_type):
        decoders = _field_decoders(arrow_type)
        return (lambda fields: _decoded_fields(fields, decoders)) if decoders else None
    if types.is_map(arrow_type):
        item_decoder = _decoder(arrow_type.item_type)
        return lambda pairs: {str(key): _decoded(item, item_decoder) for key, item in pairs}
    if hasattr(arrow_type, "value_type"):  # lists of every size and layout
        item_decoder = _decoder(arrow_type.value_type)
        return item_decoder and (lambda items: [_decoded(item, item_decoder) for item in items])
    if types.is_float32(arrow_type):
        return lambda number: to_json(np.float32(number))
    is_simple = types.is_integer(arrow_type) or str(arrow_type) in ("bool", "null")
    return None if is_simple or "string" in str(arrow_type) else to_json


def _field_decoders(fields: Iterable[Any]) -> dict[str, Decoder]:
    return {field.name: decoder for field in fields if (decoder := _decoder(field.type))}


def _decoded(value: Any, decoder: Decoder | None) -> Any:
    return value if value is None or decoder is None else decoder(value)


def _decoded_fields(fields: dict[str, Any], decoders: dict[str, Decoder]) -> dict[str, Any]:
    return fields | {name: _decoded(fields[name], decode) for name, decode in decoders.items()}


@dataclass
class Verbatim:
    """A value that Arrow held as JSON, and so did not pad."""

    value: Any


def is_padded(cell: Any) -> bool:
    """Tells whether a cell once passed through Arrow, as those of `Dataset.to_json` did.

    The signs are nulls that nobody would write: a user's `tool_calls`, or a parameter's definition.
    """
    if type(cell) is not list or not cell or type(first := cell[0]) is not dict:
        return False
    if "tool_calls" in first or "function_call" in first:
        return _has_null_calls(cell)
    are_tools = "function" in first or "parameters" in first
    return are_tools and any(None in _properties(tool).values() for tool in cell)


def _has_null_calls(messages: Sequence[Any]) -> bool:
    """In Arrow all messages have the same fields, so some show calls and others null."""
    fields = messages[0].keys()
    if not all(isinstance(message, dict) and message.keys() == fields for message in messages):
        return False
    questions = (message for message in messages if message.get("role") != "assistant")
    return any(question.get(name, "") is None for question in questions for name in CALL_FIELDS)


def without_padding(row: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the padding inside the row's cells. The columns themselves stay, even if null."""
    tools = next((value for name, value in row.items() if name.lower() in TOOL_COLUMNS), None)
    parameters = dict(_parameters_of(_unpadded(tools, {}))) if tools else {}
    return {name: _unpadded(value, parameters) for name, value in row.items()}


def _unpadded(value: Any, parameters: Mapping[str, Sequence[str]]) -> Any:
    """`parameters` maps each tool's name to its parameters, in the order of its definition."""
    if isinstance(value, list):
        return [_unpadded(item, parameters) for item in value]
    if not isinstance(value, dict):
        return value.value if isinstance(value, Verbatim) else value
    is_message = "role" in value or "from" in value
    kept: dict[str, Any] = {
        key: item if type(item) is str else _unpadded(item, parameters)
        for key, item in value.items()
        if item is not None or (is_message and key in ("content", "value"))
    }
    if isinstance(value.get("arguments"), dict) and isinstance(name := kept.get("name"), str):
        arguments = _with_integers(kept["arguments"])
        kept["arguments"] = _in_order(arguments, parameters.get(name, ()))
    if isinstance(value.get("properties"), dict):
        # Arrow keeps the order of lists, so `required` still has the parameters' order.
        if isinstance(required := kept.get("required"), list):
            kept["properties"] = _in_order(kept["properties"], required)
        if kept.get("type") == "object":
            kept["properties"] = _with_integers(kept["properties"])
    return kept


def _in_order(fields: dict[str, Any], order: Sequence[Any]) -> dict[str, Any]:
    """Reorders the fields that `order` names. The others keep their positions."""
    known = (name for name in dict.fromkeys(map(str, order)) if name in fields)
    names = [next(known) if name in order else name for name in fields]
    return {name: fields[name] for name in names}


def _with_integers(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    return int(value) if is_whole_float(value) else value


def is_whole_float(value: Any) -> bool:
    """Returns True for 3.0, but not for Decimal("3.00"), which no float is printed as."""
    return isinstance(value, float | Decimal) and str(value).endswith(".0")


def _parameters_of(tools: Any) -> Iterator[tuple[str, list[str]]]:
    tools = from_json_cell(tools)
    for tool in map(from_json_cell, tools if isinstance(tools, list) else ()):
        if properties := _properties(tool):
            yield str(tool.get("function", tool).get("name")), list(properties)


def _properties(tool: Any) -> dict[str, Any]:
    value = tool.get("function", tool) if isinstance(tool, dict) else None
    for key in "parameters", "properties":
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}
