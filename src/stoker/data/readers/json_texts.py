"""Messages and tools whose parts are JSON in strings, as `datasets.Json` leaves them in pandas."""

from typing import Any

from stoker.data.readers.base import from_json_cell

_PARTS_OF_A_TOOL = ("function", "parameters", "properties")


def are_messages(value: Any) -> bool:
    def is_message(item: Any) -> bool:
        keys = item.keys() if isinstance(item, dict) else set()
        return bool(keys & {"role", "from"} and keys & {"content", "value", "tool_calls"})

    return all(map(is_message, value if isinstance(value, list) else [value]))


def decoded_items(items: list[Any]) -> list[Any]:
    """The same list, unless it holds such messages or tools."""
    first = items[0] if items else None
    if type(first) is str and first.startswith('{"'):
        decoded = list(map(from_json_cell, items))
        return decoded if are_messages(decoded) or all(map(_is_tool, decoded)) else items
    if _is_tool(first) and (decoded := list(map(_decoded_tool, items))) != items:
        return decoded
    return items


def _is_tool(value: Any) -> bool:
    return type(value) is dict and ("function" in value or "parameters" in value)


def _decoded_tool(value: Any, key: str = "") -> Any:
    decoded = from_json_cell(value)
    if not isinstance(decoded, dict):
        return value
    parts = [name for name in decoded if key == "properties" or name in _PARTS_OF_A_TOOL]
    return decoded | {name: _decoded_tool(decoded[name], name) for name in parts}
