"""A prompt that is given in Python: a text, one message, or a conversation."""

from collections.abc import Mapping, Sequence
from typing import Any

from stoker.data.column_template import BadRow
from stoker.data.examples.anthropic import openai_tools
from stoker.data.examples.messages import read_messages
from stoker.data.examples.template_kwargs import with_row_kwargs
from stoker.data.examples.turns import Turn, tools_turn
from stoker.errors import StokerError

Prompt = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]


def is_conversation(prompt: object) -> bool:
    first = prompt[0] if isinstance(prompt, list | tuple) and prompt else prompt
    return isinstance(first, Mapping)


def turns_of(prompt: Any, system: Sequence[Turn], tools: Any, kwargs: Any) -> list[Turn]:
    """A conversation's own system prompt and tools win over those that are given beside it."""
    try:
        turns = [Turn("user", prompt)]
        if is_conversation(prompt):
            turns = read_messages([prompt] if isinstance(prompt, Mapping) else list(prompt), [])
        definitions = [turn for turn in turns if turn.role == "tools"]
        turns = [turn for turn in turns if turn.role != "tools"]
        if tools and not definitions:
            if (defined := tools_turn(openai_tools(list(tools)))) is None:
                raise BadRow("each of the tools should be a JSON object with a name")
            definitions = [defined]
        if not turns:
            raise BadRow("it has no message")
        turns = [*definitions, *(() if turns[0].role == "system" else system), *turns]
        return list(with_row_kwargs(turns, {"chat_template_kwargs": kwargs}))
    except BadRow as error:
        raise StokerError(f"The prompt cannot be used: {error}.") from None
