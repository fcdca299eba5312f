"""Turning the fast paths off, to check them or to do without them."""

import contextlib
import typing
from collections.abc import Iterator
from typing import Literal

Kernel = Literal["attention", "compiled_loss", "cross_entropy", "matmul", "norm"]

# Not per thread: on a GPU the backward pass runs in a thread of its own.
_fast = dict.fromkeys(typing.get_args(Kernel), True)


def is_fast(kernel: Kernel) -> bool:
    return _fast[kernel]


@contextlib.contextmanager
def reference_kernels(*kernels: Kernel) -> Iterator[None]:
    """These kernels, by default all, use their plain reference."""
    before = dict(_fast)
    _fast.update(dict.fromkeys(kernels or before, False))
    try:
        yield
    finally:
        _fast.update(before)
