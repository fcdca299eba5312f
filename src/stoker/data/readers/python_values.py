"""Python's own values in data: those that JSON lacks, and lists that were printed as text.

JSON lacks dates, decimals, sets and bytes. Each is stored as a tag, such as
`{"python_type": "date", "value": "2024-05-01"}`. The model reads its `value`, and a reward function
gets the Python object back.

pandas writes a list into a table as Python or NumPy prints it, and `parse_literal` reads it back.
`ast.literal_eval` will not do: NumPy leaves out commas, so it would read `['a' 'b']` as `['ab']`.
"""

import ast
import base64
import datetime
import enum
import math
import os
import re
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import Any

TAG = "python_type"
_CONSTRUCTORS: dict[str, Callable[[Any], Any]] = {
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
    "time": datetime.time.fromisoformat,
    "Decimal": Decimal,
    "UUID": uuid.UUID,
    "bytes": str.encode,
    "set": lambda items: {tuple(item) if isinstance(item, list) else item for item in items},
}

_TOKEN = re.compile(
    r"""[\s,]*(?:
        (?P<text>b?'[^'\\\n]*(?:\\.[^'\\\n]*)*'|b?"[^"\\\n]*(?:\\.[^"\\\n]*)*")
      | (?P<number>-?(?:0|[1-9]\d*)(?:\.\d*)?(?:e[-+]?\d+)?)(?![\w.])
      | (?P<ignored>dtype=(?:'[^']*'|\w+)|shape=\([\d, ]*\))
      | (?P<mark>[A-Za-z][\w.]*\(?|\.\.\.|\S)
    )""",
    re.VERBOSE,
)
_CONSTANTS = {"None": None, "nan": None, "True": True, "False": False}
_CONSTANTS |= {"np.True_": True, "np.False_": False}
_CALLS: dict[str, Callable[..., Any]] = {
    "Decimal(": Decimal,
    "datetime.date(": datetime.date,
    "datetime.datetime(": datetime.datetime,
    "set(": set,
}
_NUMPY_WRAPPER = re.compile(r"(array|list|np\.(u?int\d+|float\d+|str_))\(")


def to_json(value: Any) -> Any:
    """Converts any Python value to one that JSON can hold. NaN, NaT and pandas' NA become null."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, Mapping):
        return {_key(key): to_json(item) for key, item in value.items()}
    if isinstance(value, enum.Enum):
        return to_json(value.value)
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if isinstance(value, str | int):
        return value
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers and arrays
        return to_json(_from_array(value))
    return _tagged(value)


def _key(key: Any) -> Any:
    return key if key is None or isinstance(key, str | int | float) else str(key)


def _from_array(array: Any) -> Any:
    dtype = str(getattr(array, "dtype", ""))
    if dtype in ("float16", "float32"):  # 0.1 must not become 0.10000000149.
        return array.astype(str).astype(float).tolist()
    if dtype in ("datetime64[ns]", "timedelta64[ns]"):  # These would become integers.
        return array.astype(dtype.replace("ns", "us")).tolist()
    return array.tolist()


def _tagged(value: Any) -> Any:
    if isinstance(value, datetime.datetime):
        return {TAG: "datetime", "value": str(value).removesuffix(" 00:00:00")}
    if isinstance(value, Decimal) and value.is_nan():
        return None
    for kind in datetime.date, datetime.time, Decimal, uuid.UUID:
        if isinstance(value, kind):
            return {TAG: kind.__name__, "value": str(value)}
    if isinstance(value, set | frozenset):  # A set's own order differs from process to process.
        are_numbers = all(isinstance(item, int | float) for item in value)
        return {TAG: "set", "value": to_json(sorted(value, key=float if are_numbers else str))}
    if isinstance(value, bytes | bytearray):
        try:
            return {TAG: "bytes", "value": value.decode()}
        except UnicodeDecodeError:
            return {TAG: "bytes", "base64": base64.b64encode(value).decode()}
    if isinstance(value, datetime.timedelta | os.PathLike):
        return str(value)
    # Only the type's name is kept. That is refused later, if the column is read as text.
    return {TAG: type(value).__name__}


def untagged(value: Any) -> Any:
    """Removes the tags: dates and bytes become text, a decimal a number, and a set a list."""
    if isinstance(value, list):
        return [untagged(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _is_tag(value, "value"):
        return from_tag(value) if value[TAG] == "Decimal" else untagged(value["value"])
    return {key: untagged(item) for key, item in value.items()}


def from_tag(value: dict[str, Any]) -> Any:
    """Turns a tag back into its Python object. It serves as `object_hook` for `json.loads`."""
    try:
        if _is_tag(value, "base64"):
            return base64.b64decode(value["base64"])
        return _CONSTRUCTORS[value[TAG]](value["value"]) if _is_tag(value, "value") else value
    except (ValueError, TypeError, ArithmeticError):  # The user's own object has such keys.
        return value


def _is_tag(value: dict[str, Any], content: str) -> bool:
    return TAG in value and value.keys() == {TAG, content} and str(value[TAG]) in _CONSTRUCTORS


class Abridged(Exception):
    """NumPy printed `...` for the middle of a long array."""


def parse_literal(text: str) -> Any:
    """Returns the list, set or dict that `text` prints, or None if it is anything else."""
    parser = _Parser(text)
    try:
        (value,) = parser.items_until("")
    except (ValueError, TypeError, SyntaxError, ArithmeticError, RecursionError):
        return None
    if parser.is_abridged:
        raise Abridged
    return value if isinstance(value, list | set | dict) else None


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = self._tokens_of(text)
        self.is_abridged = False

    @staticmethod
    def _tokens_of(text: str) -> Iterator[tuple[str | None, str]]:
        position = 0
        while token := _TOKEN.match(text, position):
            position = token.end()
            if token.lastgroup != "ignored":
                yield token.lastgroup, token[token.lastgroup or 0]
        yield "mark", ""

    def items_until(self, end: str) -> list[Any]:
        items: list[Any] = []
        for kind, token in self._tokens:
            if token == end:
                return items
            if token == "..." and end == "]" and len(items) == 3:  # NumPy prints 3 items first.
                self.is_abridged = True
            else:
                items.append(... if (token, end) == (":", "}") else self._value(kind, token))
        raise ValueError("a bracket is not closed")

    def _value(self, kind: str | None, token: str) -> Any:
        if kind == "text":
            return _string(token)
        if kind == "number":
            return int(token) if token.lstrip("-").isdigit() else float(token)
        if token in ("[", "("):
            return self.items_until("]" if token == "[" else ")")
        if token == "{":
            return _dict_or_set(self.items_until("}"))
        if token in _CONSTANTS:
            return _CONSTANTS[token]
        if token in _CALLS:
            return _CALLS[token](*self.items_until(")"))
        if not _NUMPY_WRAPPER.fullmatch(token):
            raise ValueError(f"{token} is no literal")
        (value,) = self.items_until(")")
        return value


def _string(token: str) -> str | bytes:
    if token[0] == '"' and "'" not in token:
        raise ValueError("Python prints such a text in single quotes, so this is JSON")
    if "\\" not in token and token[0] != "b":
        return token[1:-1]
    with warnings.catch_warnings(action="error"):  # Python never prints an unknown escape.
        return ast.literal_eval(token)


def _dict_or_set(items: list[Any]) -> dict[Any, Any] | set[Any]:
    """Builds what stood between braces. In `items`, an ellipsis stands for each colon."""
    if items and ... not in items:
        return set(items)
    if items[1::3] != [...] * items.count(...):
        raise ValueError("a colon is out of place")
    return dict(zip(items[::3], items[2::3], strict=True))
