"""Repeating a captured call: with other tokens, or in fp32 to expose 16-bit errors."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from .calls import ForwardPass, is_layer
from .patching import Patches
from .tensors import SIXTEEN_BITS, is_sharded, leaves, peak

FEATURES = 64

KEPT_TABLES = 4
# An attention score 50 below its neighbour is masked. No real score can offset a mask of -6e4.
HIDING_SCORE, SAFE_SCORE = -50.0, -6e4


@contextlib.contextmanager
def replaying(captured: ForwardPass) -> Iterator[Patches]:
    """Fixes the random state, and afterwards restores the generators and the buffers."""
    assert captured.call is not None
    buffers = [(b, b.clone()) for b in captured.call.module.buffers() if b.numel() < 1 << 16]
    devices = [captured.tokens.device] if captured.tokens.is_cuda else []
    with (
        torch.random.fork_rng(devices),
        torch.no_grad(),
        captured.call.autocast(),
        Patches() as patches,
    ):
        torch.manual_seed(0)
        try:
            yield patches
        finally:
            for buffer, before in buffers:
                buffer.copy_(before)


def first_non_finite_module(captured: ForwardPass) -> nn.Module | None:
    if captured.call is None:
        return None
    modules = []

    def check(output: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        first = next((tensor for tensor in leaves(output) if tensor.is_floating_point()), None)
        # A mask of minus infinity is no fault.
        if first is not None and not first.max() < float("inf"):
            modules.append(module)

    with replaying(captured) as patches:
        patches.after(nn.Module, "_call_impl", check)
        captured.call()
    return modules[0] if modules else None


class Replay:
    """Repeats a captured call. Tensors here are [batch, time], whatever the script's layout."""

    def __init__(self, captured: ForwardPass, time_major: bool) -> None:
        assert captured.call is not None
        self.captured, self.call, self.time_major = captured, captured.call, time_major
        self.tokens = self.oriented(captured.tokens)
        self.source = None if captured.source is None else self.oriented(captured.source)
        self.is_pooled = "pooled" in captured.class_reading
        self.weights = list(self.call.module.parameters())
        self.count = 0

    def oriented(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(0, 1) if self.time_major else tensor

    def states(self, tokens: Tensor | None = None, in_source: bool = False) -> Tensor:
        """Replays the call on `tokens`, and returns the first features of its last output."""
        self.count += 1
        original_ids = self.captured.source if in_source else self.captured.tokens
        assert original_ids is not None
        last: list[Tensor] = []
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

        with replaying(self.captured) as patches:
            patches.wrap(F, "embedding", lookup)
            patches.after(nn.Module, "_call_impl", keep)
            self.call()
        return last[0].nan_to_num(0, 0, 0)


class _AngleAndMaskWatcher(TorchFunctionMode):
    def __init__(self, length: int, in_fp32: bool) -> None:
        super().__init__()
        self.length, self.in_fp32 = length, in_fp32
        self.angles: list[Tensor] = []
        self.hiding_score: float | None = None
        self.saw_16_bits = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self.in_fp32 and name != "__get__":
            # One argument at a time, so the model is never held in fp32 as a whole.
            args, kwargs = tree_map(widened, (args, kwargs))
            func = Tensor.float if name in ("half", "bfloat16") else func
            with torch.autocast("cuda" if torch.cuda.is_initialized() else "cpu", enabled=False):
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
            self.saw_16_bits |= getattr(result, "dtype", None) in SIXTEEN_BITS
        if name in ("cos", "polar") and len(self.angles) < KEPT_TABLES:
            self.angles.append(args[1 if name == "polar" else 0].double().cpu())
        elif name == "softmax" and args:
            self._look_at(args[0])
        elif name in ("scaled_dot_product_attention", "multi_head_attention_forward"):
            self._look_at(kwargs.get("attn_mask", args[3] if len(args) == 4 else None))
        return result

    def _look_at(self, scores: Tensor | None) -> None:
        if scores is None or scores.shape[-2:] != (self.length, self.length) or self.length < 4:
            return
        if scores.is_floating_point():
            # Each position's attention score for the next position, and for itself.
            ahead, itself = scores.diagonal(1, -2, -1).float(), scores.diagonal(0, -2, -1).float()
            score = ahead.median().item()
            if score > SAFE_SCORE and (ahead - itself[..., :-1]).median() < HIDING_SCORE:
                self.hiding_score = score


def widened(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float32 if value in SIXTEEN_BITS else value
    return value.float() if isinstance(value, Tensor) and value.dtype in SIXTEEN_BITS else value


def compare_with_fp32(replay: Replay) -> dict[str, Any]:
    length = replay.tokens.size(1)
    as_is = _AngleAndMaskWatcher(length, in_fp32=False)
    in_fp32 = _AngleAndMaskWatcher(length, in_fp32=True)
    replay.count += 1
    with replaying(replay.captured), as_is:
        replay.call()
    results = {"hiding_score": as_is.hiding_score, "length": length}
    if as_is.angles:
        results["longest_angle_axis"] = max(n for table in as_is.angles for n in (1, *table.shape))
        results["largest_angle"] = max(peak(table) for table in as_is.angles)
    # A replay that failed half way would leave other ranks waiting for their shards.
    if not as_is.saw_16_bits or not as_is.angles or any(map(is_sharded, replay.weights)):
        return results
    # Some kernels take no fp32, but the angles come before them.
    with replaying(replay.captured), contextlib.suppress(Exception), in_fp32:
        replay.call()
    errors = [
        (narrow - exact).abs().max().item()
        for narrow, exact in zip(as_is.angles, in_fp32.angles, strict=False)
        if narrow.shape == exact.shape and exact.abs().max() >= 8
    ]
    return results | {"angle_error": max(errors, default=0.0)}
