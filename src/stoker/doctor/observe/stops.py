"""Telling the doctor what the sandbox has stopped, and keeping the script going afterwards."""

import contextvars
import json
import os
import re
from collections.abc import Callable
from typing import Any, Literal

from .places import users_place

STOPS_FILE = "stops.jsonl"
REFUSAL = "Stopped by stoker doctor"
MAX_CHARACTERS = 160

Kind = Literal["request", "data", "program", "call"]
_is_skippable = contextvars.ContextVar("is_skippable", default=False)


class _Skip(BaseException):
    """Not an `Exception`, so that no retry loop catches it."""


class Stops:
    """All processes and ranks on the machine append to one file."""

    def __init__(self, folder: str) -> None:
        self._path = f"{folder}/{STOPS_FILE}"
        self._written: set[str] = set()

    def add(self, kind: Kind, what: str) -> None:
        what = re.sub(r"(?<=://)[^/\s]*@|\?\S+", "", what)  # passwords and signatures in URLs
        line = json.dumps({"kind": kind, "what": what[:MAX_CHARACTERS], "where": _users_line()})
        if line not in self._written:
            self._written.add(line)
            with open(self._path, "ab", buffering=0) as file:  # noqa: PTH123
                file.write(f"{line}\n".encode())
        if kind != "program" and _is_skippable.get():
            raise _Skip

    def refusal(self, kind: Kind, what: str) -> PermissionError:
        """Records a stop for which no answer can be faked, and returns the error to raise."""
        self.add(kind, what)
        return PermissionError(f"{REFUSAL}: {what}")


def call_until_stopped(call: Callable[[], Any], instead: Any) -> Any:
    """The first stop inside `call` abandons it. The outermost such call then returns `instead`."""
    if _is_skippable.get():
        return call()
    token = _is_skippable.set(True)
    try:
        return call()
    except _Skip:
        return instead
    finally:
        _is_skippable.reset(token)


def _users_line() -> str | None:
    place = users_place()
    return place and f"{place.file.removeprefix(os.getcwd() + '/')}:{place.line}"  # noqa: PTH109
