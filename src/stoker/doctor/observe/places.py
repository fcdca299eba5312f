"""Places in the user's own code, as opposed to a library's or the doctor's. Needs no torch."""

import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from typing import Any, NamedTuple

_DOCTOR = __file__.rsplit("/", 2)[0]
_NOT_USERS = ("<", sysconfig.get_path("stdlib"), _DOCTOR)


class Place(NamedTuple):
    file: str
    line: int


@functools.cache
def is_users(file: str) -> bool:
    return not file.startswith(_NOT_USERS) and "-packages/" not in file


def frames() -> Iterator[Any]:
    """Yields the frames of this thread, innermost first."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def users_place(building: object = None) -> Place | None:
    """Returns the innermost line of the user's that is running. A library's own thread has none.

    The `__init__` methods of the object that is `building` are passed over, which leaves the line
    that asked for it.
    """
    for frame in frames():
        code = frame.f_code
        if code.co_name == "repeat" and code.co_filename.startswith(_DOCTOR):
            return None  # The lines further out did not make this call. The doctor did.
        if is_users(code.co_filename):
            is_init = building is not None and code.co_name == "__init__"
            if not (is_init and frame.f_locals.get("self") is building):
                return Place(code.co_filename, frame.f_lineno)
    return None


def definition_of(function: Any) -> Place | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    is_visible = code is not None and is_users(code.co_filename)
    return Place(code.co_filename, code.co_firstlineno) if code and is_visible else None
