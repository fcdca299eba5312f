"""Anthropic's content blocks and tool definitions, rewritten in OpenAI's form."""

from collections.abc import Iterator, Mapping
from typing import Any

from stoker.data.column_template import BadRow
from stoker.data.readers.base import from_json_cell

_FILE_BLOCKS = ("image", "document")


def openai_messages(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Anthropic puts tools' results in a user's message. OpenAI gives each one a message."""
    blocks = message.get("content")
    if not isinstance(blocks, list):
        yield message
        return
    parts = []
    for block in blocks:
        if _type(block) == "tool_result":
            yield _result(block)
        elif _type(block) == "tool_use":
            call = {"id": block.get("id"), "name": block.get("name")}
            parts.append({"type": "tool_call", **call, "arguments": block.get("input")})
        elif _type(block) == "redacted_thinking":  # It is encrypted, and is listed as not used.
            message = message | {"redacted_thinking": True}
        else:
            parts.append(block)
    if parts or "tool_result" not in map(_type, blocks):
        yield message | {"content": parts}


def openai_tools(value: Any) -> Any:
    """Any other value is returned as it is."""
    tools = from_json_cell(value)
    tools = tools if isinstance(tools, list) else [tools]
    if not any(map(_has_input_schema, tools)):
        return value
    return [_function(tool) if _has_input_schema(tool) else tool for tool in tools]


def openai_columns(values: Mapping[str, Any]) -> dict[str, Any]:
    """A request's `tools`, and its `system`, which may be a list of text blocks."""
    columns = dict(values)
    if "tools" in columns:
        columns["tools"] = openai_tools(columns["tools"])
    system = columns.get("system")
    if isinstance(system, list) and all(_type(block) == "text" for block in system):
        columns["system"] = [block.get("text") for block in system]
    return columns


def _type(block: Any) -> Any:
    return block.get("type") if isinstance(block, dict) else None


def _has_input_schema(tool: Any) -> bool:
    return isinstance(tool, dict) and "input_schema" in tool


def _function(tool: Mapping[str, Any]) -> dict[str, Any]:
    named = {key: tool[key] for key in ("name", "description") if key in tool}
    return named | {"parameters": from_json_cell(tool["input_schema"])}


def _result(block: Mapping[str, Any]) -> dict[str, Any]:
    content = block.get("content", "")
    if isinstance(content, list) and any(_type(part) in _FILE_BLOCKS for part in content):
        raise BadRow("a tool's result holds an image or a document, which is not text")
    result = {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}
    return result | ({"is_error": True} if block.get("is_error") else {})
