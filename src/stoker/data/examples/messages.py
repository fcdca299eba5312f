"""Conversations in other programs' forms, rewritten as OpenAI's messages."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from stoker.data.account import concerns_loss
from stoker.data.column_template import BadRow, as_text
from stoker.data.examples.turns import (
    WEIGHT_FIELDS,
    Turn,
    as_flag,
    as_list,
    exchange_of,
    fields_of,
    holds_answer,
    holds_something,
    read_turns,
    require_flag,
)
from stoker.data.readers.base import from_json_cell
from stoker.i18n import Message

# The value of each field that means "train on this turn". torchtune's `masked` says the opposite.
_TRAINED_WHEN = {
    **dict.fromkeys((*WEIGHT_FIELDS, "loss_scale", "trainable", "output_with_loss"), True),
    "masked": False,
}
_BASIC_FIELDS = {"role", "content", "from", "value"}

_FILE_BLOCKS = ("image", "document")

TextMessage = dict[str, str]

MOSS_SHAPES = [("chat",), ("plain_text", "num_turns")]
MOSS_SYSTEM_COLUMNS = ("meta_instruction", "prefix")
_FIRST_SPEAKER = re.compile(r"\s*(Human|User):")
_MOSS_MARKS = re.compile(r"\A\s*<\|[\w ]+\|>:|<eo[htcrm]>\s*\Z")
_MOSS_TURN = re.compile(r"\[(Human|MOSS)\]:(.*?)<eo[ha]>", re.DOTALL)


def read_messages(messages: Any, unused: list[str]) -> list[Turn]:
    """Reads any form of messages. Adds to `unused` the filled fields that are not read."""
    rewritten: list[dict[str, Any]] = []
    for message in as_list(messages):
        fields = fields_of(message)
        if not fields.keys() <= _BASIC_FIELDS:
            fields = _with_one_weight(fields)
        if "tools" in fields:
            fields["tools"] = openai_tools(fields["tools"])
        for part in _weighted_exchange(fields) or [fields]:
            rewritten += openai_messages(part)
    return read_turns(rewritten, unused)


def _weighted_exchange(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """A question and its answer in one object become messages, so that the answer has a weight."""
    if "weight" not in fields or not (exchange := exchange_of(fields)):
        return []
    rest = dict(fields)
    system, question, answer = (rest.pop(name, None) for name in ("system", *exchange))
    opening = [{"role": "system", "content": system}] if holds_something(system) else []
    asked = {"role": "user", "content": question}
    return [*opening, asked, rest | {"role": "assistant", "content": answer}]


def _with_one_weight(fields: dict[str, Any]) -> dict[str, Any]:
    """Replaces fields such as `loss` and `masked` with one boolean `weight`: train on it or not."""
    loss_fields = {n: v for n, v in fields.items() if concerns_loss(n) and holds_something(v)}
    flags = {name: as_flag(value) for name, value in loss_fields.items() if name in _TRAINED_WHEN}
    masking = [name for name, flag in flags.items() if flag is not _TRAINED_WHEN[name]]
    if not holds_answer(fields):  # Only answers have a loss, so masking is a no-op here.
        satisfied = [name for name in masking if flags[name] is not None]
        return {name: value for name, value in fields.items() if name not in satisfied}
    for name, value in loss_fields.items():
        if name not in _TRAINED_WHEN:
            raise BadRow(
                Message(
                    "a turn's `{name}` sets its loss in a way that Stoker cannot follow, since it "
                    "masks only whole turns; give the turn a `weight` of 0 or 1 instead",
                    name=name,
                )
            )
        require_flag(name, value)
    others = {name: value for name, value in fields.items() if name not in loss_fields}
    return others | {"weight": not masking} if loss_fields else others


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
    """Rewrites Anthropic's tool definitions as OpenAI's. Other values pass through."""
    tools = from_json_cell(value)
    tools = tools if isinstance(tools, list) else [tools]
    if not any(map(_has_input_schema, tools)):
        return value
    return [_function(tool) if _has_input_schema(tool) else tool for tool in tools]


def openai_columns(values: Mapping[str, Any]) -> dict[str, Any]:
    """Rewrites the `tools` and `system` of an Anthropic request, which has text blocks."""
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
        raise BadRow(Message("a tool's result holds an image or a document, which is not text"))
    result = {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}
    return result | ({"is_error": True} if block.get("is_error") else {})


def is_transcript(value: Any) -> bool:
    """Tells whether a text is a chat written out with `Human:` and `Assistant:`."""
    return isinstance(value, str) and bool(_FIRST_SPEAKER.match(value)) and "\nAssistant:" in value


def transcript_messages(text: str) -> list[TextMessage]:
    """Splits at speakers' names, where as many line breaks precede them as the first answer."""
    text = text.lstrip()
    gap = "\n\n" if text[: text.index("\nAssistant:")].endswith("\n") else "\n"
    user_name = text.partition(":")[0]
    _, *parts = re.split(f"{gap}({user_name}|Assistant):", gap + text)
    messages: list[TextMessage] = []
    for speaker, content in zip(parts[::2], parts[1::2], strict=True):
        role = "user" if speaker == user_name else "assistant"
        if messages and messages[-1]["role"] == role:  # Templates want the roles to alternate.
            content = f"{messages.pop()['content']}{gap}{content.strip()}"
        messages.append({"role": role, "content": content.strip()})
    return messages


def moss_messages(chat: Any) -> Any:
    """Reads MOSS's `{"turn_1": {"Human": ..., "MOSS": ...}}`, or its first release's text."""
    if isinstance(chat := from_json_cell(chat), list):  # Other data sets keep messages there.
        return chat
    if isinstance(chat, str) and (turns := _MOSS_TURN.findall(chat)):
        roles = {"Human": "user", "MOSS": "assistant"}
        return [{"role": roles[name], "content": text.strip()} for name, text in turns]
    if not isinstance(chat, dict):
        raise BadRow(
            Message("the column holds no turns; if it is plain text, name it with --data.text")
        )
    # Arrow may sort the names, which puts `turn_10` before `turn_2`.
    names = sorted(chat, key=lambda name: (len(name), name))
    exchanges = (fields_of(chat[name]) for name in names if chat[name] is not None)
    return [message for exchange in exchanges for message in _moss_exchange(exchange)]


def _moss_exchange(fields: Mapping[str, Any]) -> list[TextMessage]:
    if not fields.keys() >= {"human", "moss"}:
        raise BadRow(Message("each turn of `chat` should have `Human` and `MOSS`"))
    texts = {name: _MOSS_MARKS.sub("", as_text(text)).strip() for name, text in fields.items()}
    thoughts, commands, results = (
        "" if (text := texts.get(name, "")) == "None" else text
        for name in ("inner thoughts", "commands", "tool responses")
    )
    answers = [{"role": "assistant", "content": texts["moss"]}]
    if commands:
        called = [{"role": "assistant", "content": commands}, {"role": "tool", "content": results}]
        answers = called + answers
    answers[0]["reasoning"] = thoughts
    return [{"role": "user", "content": texts["human"]}, *answers]
