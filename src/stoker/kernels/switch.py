"""Which kernel runs: what this processor is good at, and turning the fast paths off."""

import contextlib
import typing
from collections.abc import Iterator
from typing import Literal

import torch

from stoker import torch_compat

Kernel = Literal["attention", "compiled_loss", "cross_entropy", "matmul", "norm", "packing"]

# This is not thread-local, since on a GPU the backward pass runs in another thread.
_fast = dict.fromkeys(typing.get_args(Kernel), True)

_PROCESSOR = torch_compat.cpu_description()
_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)

# Without these instructions, a bf16 matrix product is 10 to 100 times slower than in fp32.
HAS_BF16 = _HAS_ONEDNN and ("avx512_bf16" in _PROCESSOR or "amx_bf16" in _PROCESSOR)
# On AMD's processors, MKL gives a single row to a single thread and leaves AVX-512 unused.
IS_AMD = "AMD" in _PROCESSOR
ONEDNN_BEATS_MKL = IS_AMD and _HAS_ONEDNN


def is_fast(kernel: Kernel) -> bool:
    return _fast[kernel]


@contextlib.contextmanager
def reference_kernels(*kernels: Kernel) -> Iterator[None]:
    """Within the block, these kernels (by default all) run their plain PyTorch versions."""
    before = dict(_fast)
    _fast.update(dict.fromkeys(kernels or before, False))
    try:
        yield
    finally:
        _fast.update(before)
