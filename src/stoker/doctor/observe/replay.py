"""Repeating a captured call of the model, with other tokens or another seed."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .heads import ForwardPass
from .hooks import Call
from .patching import Patches
from .places import Place, users_place
from .tensors import is_layer, leaves
from .trace import FEATURES, Trace

SMALL_BUFFER = 1 << 16


@contextlib.contextmanager
def replaying(call: Call, seed: int = 0) -> Iterator[Patches]:
    """Fixes the random state, and afterwards restores the generators and the buffers."""
    buffers = [(b, b.clone()) for b in call.module.buffers() if b.numel() < SMALL_BUFFER]
    devices = {weight.device for weight in call.module.parameters() if weight.is_cuda}
    with torch.random.fork_rng(list(devices)), torch.no_grad(), Patches() as patches:
        torch.default_generator.manual_seed(seed)
        for device in devices:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        try:
            yield patches
        finally:
            for buffer, before in buffers:
                buffer.copy_(before)


class _NonFiniteFinder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.module: nn.Module | None = None
        self.place: Place | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.place is None and "empty" not in getattr(func, "__name__", "") and _is_bad(result):
            self.place = users_place()
        return result

    def after_call(self, output: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        if self.module is None and _is_bad(output):
            self.module = module


def _is_bad(value: Any) -> bool:
    """A mask of minus infinity is no fault."""
    first = next((t for t in leaves(value) if t.is_floating_point() and t.numel()), None)
    return first is not None and not first.max() < float("inf")


def first_non_finite(call: Call) -> tuple[nn.Module | None, Place | None]:
    """Returns the first module, and the first line of the user's, that gives NaN or infinity."""
    with replaying(call) as patches, _NonFiniteFinder() as finder:
        patches.after(nn.Module, "_call_impl", finder.after_call)
        call.repeat()
    return finder.module, finder.place


class Replay:
    """Repeats a captured call. Tensors here are [batch, time], whatever the script's layout."""

    def __init__(self, captured: ForwardPass, time_major: bool) -> None:
        assert captured.call is not None
        self.captured, self.call, self.time_major = captured, captured.call, time_major
        self.tokens = self.oriented(captured.tokens)
        self.source = None if captured.source is None else self.oriented(captured.source)
        self.is_pooled = bool(captured.class_reading and captured.class_reading.pooled)
        self.count = 0

    def oriented(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(0, 1) if self.time_major else tensor

    def states(
        self, tokens: Tensor | None = None, in_source: bool = False, seed: int = 0
    ) -> Tensor:
        """Replays the call on `tokens`, and returns the first features of its last output."""
        last: list[Tensor] = []

        def keep(output: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            first = next((tensor for tensor in leaves(output, 2) if tensor.ndim == 3), None)
            is_per_token = first is not None and first.shape[:2] == self.captured.tokens.shape
            if self.is_pooled and not is_layer(module):
                return
            if first is not None and is_per_token and first.is_floating_point():
                # This also serves a classifier whose head is outside the call.
                last[:] = [self.oriented(first[..., :FEATURES].to(torch.float32, copy=True))]
            elif self.is_pooled and len(output) == len(self.tokens) and output.ndim == 2:
                rows = output[:, None, :FEATURES].to(torch.float32, copy=True)
                last[:] = [rows.expand(*self.tokens.shape, -1)]

        with self._replaying(tokens, in_source, seed) as patches:
            patches.after(nn.Module, "_call_impl", keep)
            self.call.repeat()
        return last[0].nan_to_num(0, 0, 0)

    def trace(self, tokens: Tensor | None = None, seed: int = 0, in_fp32: bool = False) -> Trace:
        trace = Trace(self.captured.tokens.shape, self.tokens.size(1), in_fp32)
        with self._replaying(tokens, False, seed) as patches, contextlib.ExitStack() as stack:
            patches.wrap(nn.Module, "_call_impl", trace.call)
            if in_fp32:  # Some kernels take no fp32, but the angles come before them.
                stack.enter_context(contextlib.suppress(Exception))
            with trace:
                self.call.repeat()
        return trace

    def with_other_tokens(self, changed: Tensor, in_source: bool = False) -> Tensor:
        tokens = self.input_ids(in_source)
        # Use ids from the batch, since a pretrained embedding may have untrained rows.
        known = tokens.unique()
        places = torch.searchsorted(known, tokens.contiguous())
        return known[(places + len(known) // 2) % len(known)].where(changed, tokens)

    def input_ids(self, in_source: bool) -> Tensor:
        return self.source if in_source and self.source is not None else self.tokens

    @contextlib.contextmanager
    def _replaying(self, tokens: Tensor | None, in_source: bool, seed: int) -> Iterator[Patches]:
        self.count += 1
        original_ids = self.oriented(self.input_ids(in_source))
        matches = 0
        # An encoder and a decoder that are given the same tokens look them up in that order.
        is_second = not in_source and self.source is not None and self.source.equal(self.tokens)

        # Swapped at the lookup, so that masks and positions made from the ids stay as they were.
        def lookup(original: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
            nonlocal matches
            if input.shape == original_ids.shape and input.equal(original_ids):
                matches += 1
                if tokens is not None and (self.source is None or matches == 1 + is_second):
                    input = self.oriented(tokens)
            return original(input, *args, **kwargs)

        with replaying(self.call, seed) as patches:
            patches.wrap(F, "embedding", lookup)
            yield patches
