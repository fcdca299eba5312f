"""A conversation's turns, from messages in OpenAI's, ShareGPT's and related forms."""

import json
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from stoker.data.column_template import BadRow, as_text
from stoker.data.readers.base import from_json_cell
from stoker.i18n import Message

ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function", "tool_response", "ipython"), "tool"),
}
CALL_ROLES = ("function_call", "tool_call")  # The whole text of such a turn is a call, as JSON.
# XTuner, Firefly and ms-swift keep a question and its answer in one object.
EXCHANGES = [("input", "output"), ("human", "assistant"), ("query", "response")]
TEXT_PARTS = ("text", "input_text", "output_text")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
WEIGHT_FIELDS = ("weight", "loss_weight", "loss", "train", "training")
_FLAGS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "是"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "否"), False),
}

_CONVERSATION = Message("the conversation")


class Turn(NamedTuple):
    role: str  # system, user, assistant or tool; or "tools", a first turn that defines them
    content: str
    functions: Sequence[Mapping[str, Any]] = ()  # an answer's tool calls, or the definitions
    reasoning: str = ""
    trained: bool = True  # whether an answer counts in the loss
    extra: Mapping[str, str] = {}  # which call a tool's result answers
    template_kwargs: Mapping[str, Any] = {}  # the row's variables, such as `enable_thinking`

    @property
    def is_answer(self) -> bool:
        return self.role == "assistant"

    @property
    def is_target(self) -> bool:
        return self.is_answer and self.trained

    @property
    def is_plain(self) -> bool:
        return not (self.functions or self.reasoning)

    @property
    def chars(self) -> int:
        return max(len(self.content), len(self.reasoning))

    def clipped(self, kept: slice) -> "Turn":
        return self._replace(content=self.content[kept], reasoning=self.reasoning[kept])


def looks_like_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and _role(fields_of(first)) in (*ROLES, *CALL_ROLES)


def read_turns(messages: Any, unused: list[str]) -> list[Turn]:
    """Reads OpenAI's and ShareGPT's messages. Adds to `unused` the filled fields not read."""
    turns: list[Turn] = []
    for message in as_list(messages):
        fields = fields_of(message)
        for turn in _turns_of(fields):
            if turn.is_answer and turn.functions and turns and _continues(turns[-1], turn):
                turns[-1] = turns[-1]._replace(functions=[*turns[-1].functions, *turn.functions])
            else:
                turns.append(turn)
        unused += [name for name, value in fields.items() if holds_something(value)]
    return turns


def _continues(before: Turn, call: Turn) -> bool:
    """Some forms give each call a turn of its own. Templates want one turn with all the calls."""
    is_bare = not (call.content or call.reasoning)
    return is_bare and before.is_answer and before.trained == call.trained


def _turns_of(fields: dict[str, Any]) -> Iterator[Turn]:
    """Yields the turns of one message, and removes from `fields` each field that it reads."""
    if exchange := exchange_of(fields):
        if (system := as_text(fields.pop("system", None))).strip():
            yield Turn("system", system)
        yield Turn("user", as_text(fields.pop(exchange[0])))
        yield Turn("assistant", as_text(fields.pop(exchange[1])))
        return
    role = require_role(fields, [*ROLES, *CALL_ROLES])
    _take(fields, "role", "from")
    if not fields.keys() & {"content", "value", "tool_calls", "function_call"}:
        raise BadRow(Message("a turn has neither `content` nor `value`"))
    content = _take(fields, "content", "value")
    if role in CALL_ROLES:
        yield Turn("assistant", "", _calls(content), trained=_is_trained(fields))
    elif ROLES[role] == "assistant":
        yield _answer(content, fields)
    elif ROLES[role] == "tool":
        extra = {
            key: as_text(fields.pop(key)) for key in ("name", "tool_call_id") if fields.get(key)
        }
        yield Turn("tool", _result(content), extra=extra)
    else:
        name = "tools" if fields.get("tools") else "functions"
        if tools := tools_turn(fields.get(name)):  # as minimind has them
            del fields[name]
            yield tools
        if (text := _content(content)) or not tools:
            yield Turn(ROLES[role], text)
    for name in WEIGHT_FIELDS:
        if as_flag(fields.get(name)) is False:  # Only answers have a loss, so 0 is a no-op.
            del fields[name]


def _answer(content: Any, fields: dict[str, Any]) -> Turn:
    """Calls and reasoning are fields of the turn, or parts of its content."""
    calls = _calls(_take(fields, "tool_calls", "function_call"))
    reasoning = as_text(_take(fields, *REASONING_FIELDS))
    if isinstance(content, list):
        parts, content = content, []
        for part in parts:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind in CALL_ROLES:
                calls += _calls(part.get("value") or part)
            elif kind in REASONING_FIELDS and (text := _take(dict(part), kind, "value", "text")):
                reasoning = _content([reasoning, _content(text)] if reasoning else text)
            else:
                content.append(part)
    return Turn("assistant", _content(content), calls, reasoning, _is_trained(fields))


def fields_of(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise BadRow(Message("each turn should be an object with a role and its content"))
    return {key.strip().lower(): value for key, value in message.items()}


def _role(fields: Mapping[str, Any]) -> str:
    return str(fields.get("role") or fields.get("from") or "").strip().lower()


def exchange_of(fields: Mapping[str, Any]) -> tuple[str, str] | None:
    """Returns the names of the question and answer fields, if this one object holds both."""
    pairs = (pair for pair in EXCHANGES if fields.keys() >= set(pair))
    return None if _role(fields) else next(pairs, None)


def holds_answer(fields: Mapping[str, Any]) -> bool:
    role = _role(fields)
    return role in CALL_ROLES or ROLES.get(role) == "assistant" or bool(exchange_of(fields))


def require_role(fields: Mapping[str, Any], known: Sequence[str]) -> str:
    if (role := _role(fields)) not in known:
        roles = ", ".join(known)
        if not role:
            raise BadRow(Message("a turn has no role, and not one of {roles}", roles=roles))
        raise BadRow(
            Message(
                "a turn has the role {role!r}, and not one of {roles}", role=role[:40], roles=roles
            )
        )
    return role


def _take(fields: dict[str, Any], *names: str) -> Any:
    """Removes and returns the first of these fields that holds something."""
    return next((fields.pop(name) for name in names if holds_something(fields.get(name))), None)


def holds_something(value: Any) -> bool:
    return value not in (None, "", [], {})


def _is_trained(fields: dict[str, Any]) -> bool:
    if _take(fields, "train_detail", "training_detail"):
        raise BadRow(
            Message("a turn's `train_detail` masks part of it, and Stoker masks only whole turns")
        )
    weight = _take(fields, *WEIGHT_FIELDS)
    return weight is None or require_flag("weight", weight)


def require_flag(name: str, value: Any) -> bool:
    if (flag := as_flag(value)) is None:
        shown = str(value)[:40]
        raise BadRow(
            Message(
                "a turn has a {name} of {value}, which should be 0 or 1", name=name, value=shown
            )
        )
    return flag


def as_flag(value: Any) -> bool | None:
    """Reads a boolean as JSON, a spreadsheet or pandas spells it. Other values give None."""
    return _FLAGS.get(str(value).strip().lower())


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return as_text(content)
    texts = []
    for part in content:
        if isinstance(part, dict) and part.get("type", "text") in TEXT_PARTS:
            part = next((part[key] for key in ("text", "value") if key in part), part)
        if isinstance(part, dict):
            kind = str(part.get("type"))[:40]
            raise BadRow(
                Message("a turn has a part of type {kind!r}, which is not text", kind=kind)
            )
        texts.append(as_text(part))
    return as_text(texts)


def _result(content: Any) -> str:
    """Returns a tool's result as text. A tool may return any JSON."""
    is_parts = isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") in TEXT_PARTS for part in content
    )
    is_json = isinstance(content, list | dict) and not is_parts
    return _json(content) if is_json else _content(content)


def _calls(value: Any) -> list[dict[str, Any]]:
    """Returns tool calls in the form that templates take: OpenAI's, with arguments as an object."""
    value = from_json_cell(value)
    if not isinstance(value, list):
        value = [value] if value else []
    calls = []
    for call in value:
        if (function := _function(call)) is None:
            raise BadRow(Message("a tool call should be a JSON object with a name and arguments"))
        arguments = from_json_cell(function.get("arguments") or function.get("parameters") or {})
        if not isinstance(arguments, dict):
            raise BadRow(Message("the arguments of a tool call should be a JSON object"))
        id_field = {"id": call["id"]} if call.get("id") else {}
        called = {"name": function["name"], "arguments": arguments}
        calls.append({**id_field, "type": "function", "function": called})
    return json.loads(_json(calls)) if calls else []


def tools_turn(value: Any) -> Turn | None:
    """Returns the turn that defines these tools, or None if `value` defines none."""
    tools = from_json_cell(value)
    tools = [tools] if isinstance(tools, dict) else tools
    if not (isinstance(tools, list) and tools and all(map(_function, tools))):
        return None
    wrapped = [t if "function" in t else {"type": "function", "function": t} for t in tools]
    return Turn("tools", "", json.loads(_json(wrapped)))


def _function(value: Any) -> dict[str, Any] | None:
    function = value.get("function", value) if isinstance(value, dict) else None
    is_named = isinstance(function, dict) and isinstance(function.get("name"), str)
    return function if is_named else None


def json_default(value: object) -> float | str:
    """Lets `json.dumps` write the decimals and dates that readers give."""
    return float(value) if isinstance(value, Decimal) else str(value)


def _json(value: Any) -> str:
    try:
        return as_text(json.dumps(value, ensure_ascii=False, default=json_default))
    except RecursionError:
        raise BadRow(Message("the JSON is nested too deeply")) from None


def as_list(value: Any, what: str = _CONVERSATION) -> list[Any]:
    if not isinstance(value := from_json_cell(value), list):
        raise BadRow(Message("{what} should be a JSON list", what=what))
    return value
