"""What a chat template is given: variables such as `enable_thinking`, and turns as messages."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.config.settings import DataSettings
from stoker.data.column_template import BadRow
from stoker.data.examples.probes import ChatMessage
from stoker.data.examples.turns import Turn, as_flag
from stoker.data.readers.base import from_printed_cell
from stoker.errors import StokerError
from stoker.i18n import Message

KWARGS_COLUMNS = ("chat_template_kwargs", "enable_thinking")
# Stoker sets these template variables itself.
_RESERVED = ("messages", "tools", "add_generation_prompt", "continue_final_message")

NONCHARACTERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]
THINK, THINK_END = "<think>", "</think>"
REASONING_FIELDS = ("reasoning_content", "thinking")


def parse_kwargs(value: Any) -> dict[str, Any]:
    """Parses an object, or its text in JSON or Python. Nulls are a table's absent keys."""
    value = from_printed_cell(value)
    if not value or value != value:  # NaN is an empty cell.
        return {}
    if not isinstance(value, Mapping):
        raise BadRow(
            Message('chat_template_kwargs should be an object, as {"enable_thinking": false}')
        )
    kwargs = {str(name): item for name, item in value.items() if item is not None}
    for name in kwargs:
        if name in _RESERVED or not name.isidentifier():
            raise BadRow(Message("chat_template_kwargs cannot set {name!r}", name=name[:40]))
    return json.loads(json.dumps(kwargs, default=float))


def kwargs_from_settings(data: DataSettings) -> dict[str, Any]:
    try:
        return parse_kwargs(data.chat_template_kwargs)
    except BadRow as error:
        raise StokerError("data.{error}.", error=error) from None


def with_row_kwargs(turns: Sequence[Turn], values: Mapping[str, Any]) -> Sequence[Turn]:
    """Puts the row's variables on every turn, so that they survive any truncation."""
    kwargs = parse_kwargs(values.get("chat_template_kwargs"))
    if (thinks := as_flag(values.get("enable_thinking"))) is not None:
        kwargs.setdefault("enable_thinking", thinks)
    return [turn._replace(template_kwargs=kwargs) for turn in turns] if kwargs else turns


def as_message(turn: Turn) -> ChatMessage:
    message: ChatMessage = {"role": turn.role, "content": str(turn.content), **turn.extra}
    if turn.reasoning:
        message |= dict.fromkeys(REASONING_FIELDS, str(turn.reasoning))
    if turn.functions:
        message["tool_calls"] = list(turn.functions)
    return message


def inline_reasoning(content: str) -> tuple[str, str] | None:
    """Splits an answer that starts with its reasoning into the reasoning and the rest."""
    reasoning, has_end, rest = content.partition(THINK_END)
    if not has_end or THINK in (reasoning := reasoning.lstrip().removeprefix(THINK)):
        return None
    return reasoning.strip(), rest.lstrip()


def reasoning_of(turn: Turn) -> str:
    return (turn.reasoning or (inline_reasoning(turn.content) or [""])[0]).strip()


def normalise_call_ids(messages: Sequence[ChatMessage]) -> None:
    """Gives calls ids of nine letters and digits. A result without an id answers the next call."""

    def valid_id(call_id: object) -> str:
        is_valid = re.fullmatch("[A-Za-z0-9]{9}", text := str(call_id))
        return text if is_valid else hashlib.sha256(text.encode()).hexdigest()[:9]

    unanswered: list[str] = []
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            unanswered = [
                valid_id(call.get("id") or (index, number, call))
                for number, call in enumerate(calls)
            ]
            message["tool_calls"] = [{**c, "id": n} for c, n in zip(calls, unanswered, strict=True)]
        elif message["role"] == "tool":
            result_id = valid_id(message.get("tool_call_id"))
            if unanswered and result_id not in unanswered:
                result_id = unanswered[0]
            message["tool_call_id"] = result_id
            unanswered = [call_id for call_id in unanswered if call_id != result_id]


def split_spellings(value: Any, spellings: re.Pattern[str], splitter: str) -> Any:
    """Puts `splitter` inside each special token that any text of a JSON value spells."""
    if isinstance(value, dict):
        keys, values = split_spellings([list(value), list(value.values())], spellings, splitter)
        return dict(zip(keys, values, strict=True))
    if isinstance(value, list):
        return [split_spellings(item, spellings, splitter) for item in value]
    if not isinstance(value, str):
        return value
    return spellings.sub(lambda match: match[0][0] + splitter + match[0][1:], value)
