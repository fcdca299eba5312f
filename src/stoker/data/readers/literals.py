"""Lists and objects as Python and NumPy print them, which is how pandas writes them to a table.

`ast.literal_eval` will not do: NumPy leaves out commas, so it would read `['a' 'b']` as `['ab']`.
"""

import ast
import datetime
import re
import warnings
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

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


class Abridged(Exception):
    """NumPy printed `...` for the middle of a long array."""


def parse_literal(text: str) -> Any:
    """The list, set or dict that `text` prints, or None if it is anything else."""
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
            if token == "..." and end == "]" and len(items) == 3:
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
    """An ellipsis stands for each colon."""
    if items and ... not in items:
        return set(items)
    if items[1::3] != [...] * items.count(...):
        raise ValueError("a colon is out of place")
    return dict(zip(items[::3], items[2::3], strict=True))
