"""Conversations that are written out with their speakers' names: Anthropic's form, and MOSS's."""

import re
from collections.abc import Mapping
from typing import Any

from stoker.data.column_template import BadRow, as_text
from stoker.data.examples.turns import fields_of
from stoker.data.readers.base import from_json_cell

Message = dict[str, str]

MOSS_SHAPES = [("chat",), ("plain_text", "num_turns")]
MOSS_SYSTEM_COLUMNS = ("meta_instruction", "prefix")
_OPENING = re.compile(r"\s*(Human|User):")
_MOSS_MARKS = re.compile(r"\A\s*<\|[\w ]+\|>:|<eo[htcrm]>\s*\Z")
_MOSS_TURN = re.compile(r"\[(Human|MOSS)\]:(.*?)<eo[ha]>", re.DOTALL)


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and bool(_OPENING.match(value)) and "\nAssistant:" in value


def transcript_messages(text: str) -> list[Message]:
    """A name counts only after the kind of break that precedes the first `Assistant:`."""
    text = text.lstrip()
    gap = "\n\n" if text[: text.index("\nAssistant:")].endswith("\n") else "\n"
    asker = text.partition(":")[0]
    _, *parts = re.split(f"{gap}({asker}|Assistant):", gap + text)
    messages: list[Message] = []
    for speaker, content in zip(parts[::2], parts[1::2], strict=True):
        role = "user" if speaker == asker else "assistant"
        if messages and messages[-1]["role"] == role:  # Templates want the roles to alternate.
            content = f"{messages.pop()['content']}{gap}{content.strip()}"
        messages.append({"role": role, "content": content.strip()})
    return messages


def moss_messages(chat: Any) -> Any:
    """From `{"turn_1": {"Human": ..., "MOSS": ...}}`, or the first release's one text."""
    if isinstance(chat := from_json_cell(chat), list):  # Other data sets keep messages there.
        return chat
    if isinstance(chat, str) and (turns := _MOSS_TURN.findall(chat)):
        roles = {"Human": "user", "MOSS": "assistant"}
        return [{"role": roles[name], "content": text.strip()} for name, text in turns]
    if not isinstance(chat, dict):
        raise BadRow("the column holds no turns; if it is plain text, name it with --data.text")
    # Arrow may sort the names, which puts `turn_10` before `turn_2`.
    names = sorted(chat, key=lambda name: (len(name), name))
    exchanges = (fields_of(chat[name]) for name in names if chat[name] is not None)
    return [message for exchange in exchanges for message in _moss_exchange(exchange)]


def _moss_exchange(fields: Mapping[str, Any]) -> list[Message]:
    if not fields.keys() >= {"human", "moss"}:
        raise BadRow("each turn of `chat` should have `Human` and `MOSS`")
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
