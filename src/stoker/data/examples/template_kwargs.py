"""Variables for a chat template, such as `enable_thinking`, from a row or from a setting."""

import ast
import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.config.settings import DataSettings
from stoker.data.column_template import BadRow
from stoker.data.examples.turns import Turn, as_flag
from stoker.data.readers.base import from_json_cell
from stoker.errors import StokerError

KWARGS_COLUMNS = ("chat_template_kwargs", "enable_thinking")
# The conversation and the verb decide these.
_RESERVED = ("messages", "tools", "add_generation_prompt", "continue_final_message")


def parse_kwargs(value: Any) -> dict[str, Any]:
    """From an object, or its text in JSON or Python. Tables fill absent keys with null."""
    if isinstance(value := from_json_cell(value), str) and value.strip():
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            value = ast.literal_eval(value.strip())
    if not value or value != value:  # NaN is an empty cell.
        return {}
    if not isinstance(value, Mapping):
        raise BadRow('chat_template_kwargs should be an object, as {"enable_thinking": false}')
    kwargs = {str(name): item for name, item in value.items() if item is not None}
    for name in kwargs:
        if name in _RESERVED or not name.isidentifier():
            raise BadRow(f"chat_template_kwargs cannot set {name[:40]!r}")
    return json.loads(json.dumps(kwargs, default=float))


def given_kwargs(data: DataSettings) -> dict[str, Any]:
    try:
        return parse_kwargs(data.chat_template_kwargs)
    except BadRow as error:
        raise StokerError(f"data.{error}.") from None


def with_row_kwargs(turns: Sequence[Turn], values: Mapping[str, Any]) -> Sequence[Turn]:
    """Every turn carries them, so that they outlast any shortening of the conversation."""
    kwargs = parse_kwargs(values.get("chat_template_kwargs"))
    if (thinks := as_flag(values.get("enable_thinking"))) is not None:
        kwargs.setdefault("enable_thinking", thinks)
    return [turn._replace(template_kwargs=kwargs) for turn in turns] if kwargs else turns
