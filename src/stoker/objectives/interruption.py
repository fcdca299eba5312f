"""Getting out of a reward function that does not return, once the run has been told to stop.

Rewards run on the main thread, since many set alarms of their own. Only an exception that a signal
handler raises can end a call there.
"""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any


class Interrupted(BaseException):
    """Not an `Exception`, which rewards often catch."""


@dataclass
class _Call:
    began: float
    interrupted: bool = False


_current: _Call | None = None


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    global _current
    _current = call = _Call(time.monotonic())
    try:
        yield
    finally:
        _current = None
        if call.interrupted:  # Whatever the code made of the interruption is no score.
            raise Interrupted(f"{time.monotonic() - call.began:.0f}")


def is_in_call() -> bool:
    return _current is not None


def interrupt(frame: FrameType | None, after_seconds: float) -> None:
    """For a signal handler. It does nothing unless a call has been running for that long."""
    if _current is None or time.monotonic() - _current.began < after_seconds:
        return
    if _current.interrupted:
        # A bare `except:` has swallowed the last one. This raises again from within that clause.
        sys.settrace(lambda *event: None)
        while frame is not None:
            frame.f_trace, frame = _raise_on_next_line, frame.f_back
    _current.interrupted = True
    raise Interrupted


def _raise_on_next_line(frame: FrameType, event: str, argument: Any) -> Any:
    is_ours = frame.f_globals.get("__name__", "").partition(".")[0] in ("stoker", "contextlib")
    if is_ours:
        sys.settrace(None)
    elif event == "line":
        raise Interrupted
    return _raise_on_next_line
