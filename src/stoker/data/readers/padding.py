"""Undoing what Arrow's one schema for all rows does to their objects.

Every object gets the fields of all the others, as nulls and in the schema's order, and an integer
becomes a float if another row has a fraction there.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from stoker.data.readers.base import from_json_cell

CALL_FIELDS = ("tool_calls", "function_call")
TOOL_COLUMNS = ("tools", "functions")


@dataclass
class Verbatim:
    """A value that Arrow held as JSON, and so did not pad."""

    value: Any


def is_padded(cell: Any) -> bool:
    """Whether a row in any container once passed through Arrow, as `Dataset.to_json`'s did.

    It shows in nulls that nobody writes: a question's tool calls, or a parameter's definition.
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
    """The row's own columns stay, null or not."""
    tools = next((value for name, value in row.items() if name.lower() in TOOL_COLUMNS), None)
    parameters = dict(_parameters_of(_unpadded(tools, {}))) if tools else {}
    return {name: _unpadded(value, parameters) for name, value in row.items()}


def _unpadded(value: Any, parameters: Mapping[str, Sequence[str]]) -> Any:
    """`parameters` has the names of each tool's, in the order of its definition."""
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
        # Lists keep their order, so `required` is the one record of that of the parameters.
        if isinstance(required := kept.get("required"), list):
            kept["properties"] = _in_order(kept["properties"], required)
        if kept.get("type") == "object":
            kept["properties"] = _with_integers(kept["properties"])
    return kept


def _in_order(fields: dict[str, Any], order: Sequence[Any]) -> dict[str, Any]:
    """The fields that `order` names change places among themselves."""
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
    """As 3.0 is. JSON's fractions are read as decimals, where 3.00 is no float's spelling."""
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
