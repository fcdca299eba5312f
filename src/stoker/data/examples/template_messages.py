"""Turns as the messages that a chat template is given."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

from stoker.data.examples.probes import Message
from stoker.data.examples.turns import Turn

NONCHARACTERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]
THINK, THINK_END = "<think>", "</think>"
REASONING_FIELDS = ("reasoning_content", "thinking")


def as_message(turn: Turn) -> Message:
    message: Message = {"role": turn.role, "content": str(turn.content), **turn.extra}
    if turn.reasoning:
        message |= dict.fromkeys(REASONING_FIELDS, str(turn.reasoning))
    if turn.functions:
        message["tool_calls"] = list(turn.functions)
    return message


def inline_reasoning(content: str) -> tuple[str, str] | None:
    """The reasoning and the rest, of an answer that begins with its reasoning."""
    reasoning, found, rest = content.partition(THINK_END)
    if not found or THINK in (reasoning := reasoning.lstrip().removeprefix(THINK)):
        return None
    return reasoning.strip(), rest.lstrip()


def reasoning_of(turn: Turn) -> str:
    return (turn.reasoning or (inline_reasoning(turn.content) or [""])[0]).strip()


def renumber_calls(messages: Sequence[Message]) -> None:
    """Gives calls ids of nine letters and digits. A result without an id answers the next call."""

    def fitting(call_id: object) -> str:
        is_fit = re.fullmatch("[A-Za-z0-9]{9}", text := str(call_id))
        return text if is_fit else hashlib.sha256(text.encode()).hexdigest()[:9]

    waiting: list[str] = []
    for at, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            waiting = [
                fitting(call.get("id") or (at, number, call)) for number, call in enumerate(calls)
            ]
            message["tool_calls"] = [{**c, "id": n} for c, n in zip(calls, waiting, strict=True)]
        elif message["role"] == "tool":
            given = fitting(message.get("tool_call_id"))
            message["tool_call_id"] = given if given in waiting or not waiting else waiting[0]
            waiting = [call_id for call_id in waiting if call_id != message["tool_call_id"]]


def split_spellings(value: Any, spellings: re.Pattern[str], splitter: str) -> Any:
    """In all the texts of a JSON value."""
    if isinstance(value, dict):
        keys, values = (
            split_spellings(list(x), spellings, splitter) for x in (value, value.values())
        )
        return dict(zip(keys, values, strict=True))
    if isinstance(value, list):
        return [split_spellings(item, spellings, splitter) for item in value]
    if not isinstance(value, str):
        return value
    return spellings.sub(lambda found: found[0][0] + splitter + found[0][1:], value)
