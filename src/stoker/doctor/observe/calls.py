"""Module calls and forward passes, and a summary of each call of a model.

The summaries reveal calls without a gradient: a DPO reference or a teacher that scores the
training rows, or a policy that generates them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .tensors import sample

MAX_CALLS_PER_STEP, MAX_SAMPLES = 128, 64
SAMPLED_TOKENS, SAMPLED_WEIGHTS, SAMPLED_OUTPUTS = 8, 16, 64


@dataclass(eq=False)
class Call:
    """A module's call, with all that is needed to repeat it."""

    module: nn.Module
    args: Any
    kwargs: Any
    autocast: Callable[[], Any]

    def __call__(self) -> Any:
        return self.module(*self.args, **self.kwargs)


@dataclass(eq=False)
class ForwardPass:
    """One forward pass, from token ids to a loss."""

    tokens: Tensor  # the decoder's, where there is an encoder too
    table: Tensor  # the embedding that the tokens reached
    call: Call | None  # None where the script calls the layers one by one
    entry: dict[str, Any]  # this pass's item in record["passes"]
    calls: list[Call]  # the module calls under way at the embedding lookup, outermost first
    source: Tensor | None = None  # the encoder's tokens
    summary: dict[str, Any] = field(default_factory=dict)  # filled by `InferenceWatcher`
    head: nn.Module | None = None
    # Outputs, each held until its gradient arrives or a later one takes its place.
    logits: list[list[Tensor]] = field(default_factory=list)
    hidden: list[Tensor] = field(default_factory=list)
    class_scores: list[Tensor] = field(default_factory=list)
    dropouts_off: list[nn.Module] = field(default_factory=list)
    is_training: bool = False

    @property
    def class_reading(self) -> dict[str, Any]:
        """What was read at a classifier's scores. It is empty for a model that has logits."""
        return {} if "finite" in self.entry else self.entry.get("classifier", {})

    def goes_on_in(self, calls: list[Call]) -> bool:
        """Whether a lookup inside these calls still belongs to this pass."""
        if not calls:
            return self.call is None and self.head is None and not self.is_training
        return bool(self.calls) and self.calls[0] is calls[0]

    def repeated_at(self, calls: list[Call]) -> int:
        """The depth of a module with layers that is being called a second time, or 0."""
        for depth, (first, second) in enumerate(zip(self.calls, calls, strict=False)):
            if first is not second:
                has_layers = sum(p.ndim == 2 for p in first.module.parameters()) > 3
                return depth if first.module is second.module and has_layers else 0
        return 0

    def go_on_to_decoder(self, tokens: Tensor, table: Tensor) -> None:
        self.source, self.tokens, self.table = self.tokens, tokens.detach().clone(), table
        self.entry |= {"shape": list(tokens.shape), "rows": len(table)}
        self.hidden.clear()


def is_layer(module: nn.Module | None) -> bool:
    has_weight = isinstance(getattr(module, "weight", None), Tensor)
    return module is not None and has_weight and next(module.children(), None) is None


def looks_like_positions(ids: Tensor) -> bool:
    """Whether the ids count upwards alike in every row, or are nearly constant (token types)."""
    if ids.numel() > 1 and ids.max() - ids.min() < 2:
        return True
    counts_along_rows = ids.min() <= 2 and (ids.diff(dim=-1) == 1).all() and ids.size(-1) > 1
    if counts_along_rows and (ids == ids.flatten()[: ids.size(-1)]).all():
        return True
    return bool(ids.ndim == 2 and ids.min() <= 2 and (ids.diff(dim=0) == 1).all() and len(ids) > 1)


def looks_like_tokens(ids: Tensor, table: Tensor, earlier: ForwardPass) -> bool:
    """Whether a second lookup is of a decoder's tokens, and not of segments or positions."""
    first = earlier.tokens
    shares_batch = len(ids) == len(first) or ids.size(1) == first.size(1)
    if earlier.source is not None or not shares_batch or table.size(-1) != earlier.table.size(-1):
        return False
    if table is not earlier.table and ids.shape == first.shape and ids.equal(first):
        return False  # a second table for the same tokens
    for steps in (ids.diff(dim=0), ids.diff(dim=1)):
        if (steps.abs() == 1).sum() > (steps != 0).sum() / 2:
            return False
    return len(table) > 8


class InferenceWatcher:
    def __init__(self, record: dict[str, Any]) -> None:
        self.record = record
        record["calls"], record["samples"] = [], []
        self.summary: dict[str, Any] = {}
        self._call: Call | None = None
        self._layers: list[Any] = []
        self._output: Tensor | None = None
        self._last_row: list[int] = []
        self._is_decoding = False

    def looked_up(self, call: Call, tokens: Tensor, table: Tensor) -> None:
        if call is self._call:
            return
        self._call, self._layers, self.summary = call, [], {}
        if not torch.is_grad_enabled() and self._track_generation(tokens[0].tolist()):
            return
        step, calls = len(self.record["steps"]), self.record["calls"]
        if len(calls) >= MAX_CALLS_PER_STEP and calls[-MAX_CALLS_PER_STEP]["step"] == step:
            del calls[-MAX_CALLS_PER_STEP]  # A long evaluation keeps only its latest calls.
        rows = [hash(tuple(row)) for row in tokens.tolist()]
        self.summary = {"step": step, "rows": rows, "model": id(call.module), "table": id(table)}
        calls.append(self.summary)

    def _track_generation(self, row: list[int]) -> bool:
        """Tracks generation: whether `row` is one token, or the previous call's row plus one."""
        samples, was_decoding = self.record["samples"], self._is_decoding
        self._is_decoding = len(row) == 1 or row[:-1] == self._last_row
        if self._is_decoding and not was_decoding:
            samples[:] = [*samples[-MAX_SAMPLES:], {"prompt": len(self._last_row), "tokens": []}]
        if self._is_decoding and len(samples[-1]["tokens"]) < SAMPLED_TOKENS:
            samples[-1]["tokens"].append(row[-1])
        self._last_row = row
        return self._is_decoding

    def returned(self, call: Call, output: Any) -> None:
        if self._call is None:
            return
        if "rows" in self.summary and is_layer(call.module) and isinstance(output, Tensor):
            self._layers.append(call.module)
            self._output = output.detach()
        if call is self._call:
            if self._output is not None:
                weights = [layer.weight for layer in self._layers if is_layer(layer)]
                used = [weight for weight in weights if weight.requires_grad] or weights
                sampled = used[:: len(used) // SAMPLED_WEIGHTS + 1]
                self.summary["layers"] = len(self._layers)
                self.summary["checksum"] = sum(sample(w).double().sum().item() for w in sampled)
                values = sample(self._output)
                self.summary["output"] = values[:: len(values) // SAMPLED_OUTPUTS + 1].tolist()
            self._call, self._output, self._layers = None, None, []
