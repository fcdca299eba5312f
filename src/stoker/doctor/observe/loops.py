"""How long a hand-written loop means to run, from the `range`s that the script is inside."""

import builtins
import dis
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from .patching import Patches

# [length, iterations begun] of each `for ... in range(...)` under way, outermost first.
active: list[list[int]] = []


def _counted(span: range, source: Iterable[int] | None = None) -> Iterator[int]:
    loop = [max((span.stop - span.start) // span.step, 0), 0]
    active.append(loop)
    try:
        for number in span if source is None else source:
            loop[1] += 1
            yield number
    finally:
        active[:] = [other for other in active if other is not loop]


class _RangeType(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, builtins.range)

    def __call__(cls, *bounds: Any) -> Any:
        """Counts a range that goes straight into a `for`. Any other use gets a real range."""
        span, frame = builtins.range(*bounds), sys._getframe(1)
        next_opcodes = (op for op in frame.f_code.co_code[frame.f_lasti + 2 :: 2] if op)
        return _counted(span) if next(next_opcodes, None) == dis.opmap["GET_ITER"] else span


class Range(metaclass=_RangeType):
    pass


def watch_progress_bars(patches: Patches) -> None:
    """`tqdm(range(...))` and `trange` count too. Where tqdm is installed, torch has imported it."""

    def iterate(original: Any, bar: Any) -> Any:
        span = getattr(bar, "iterable", None)
        in_script = sys._getframe(2).f_globals.get("range") is Range
        is_counted = in_script and isinstance(span, range)
        return _counted(bar.iterable, original(bar)) if is_counted else original(bar)

    if bar := getattr(sys.modules.get("tqdm.std"), "tqdm", None):
        patches.wrap(bar, "__iter__", iterate)


def install() -> None:
    """Replaces `range`, but only in the script's own file."""
    vars(sys.modules["__main__"]).setdefault("range", Range)
