"""A summary of each call of a model, trained or not.

The summaries reveal a DPO reference or a teacher that scores the training rows, or a policy that
generates them. They also say whether each model understands its input.
"""

import threading
from typing import Any

import torch
from torch import Tensor

from .gradient import next_token_loss
from .hooks import Call, Hooks, Listener
from .record import ModelCall, Sample
from .rows import continues
from .tensors import is_layer, is_sharded, leaves, sample

MAX_CALLS_PER_STEP, MAX_SAMPLES = 128, 64
SAMPLED_TOKENS, SAMPLED_WEIGHTS, SAMPLED_OUTPUTS = 8, 16, 64


def looks_like_positions(ids: Tensor) -> bool:
    """Whether the ids count upwards alike in every row, or are nearly constant (token types)."""
    if ids.numel() > 1 and ids.max() - ids.min() < 2:
        return True
    counts_along_rows = ids.min() <= 2 and (ids.diff(dim=-1) == 1).all() and ids.size(-1) > 1
    if counts_along_rows and (ids == ids.flatten()[: ids.size(-1)]).all():
        return True
    return bool(ids.ndim == 2 and ids.min() <= 2 and (ids.diff(dim=0) == 1).all() and len(ids) > 1)


def is_vocabulary(width: int, table: Tensor) -> bool:
    return abs(width - len(table)) <= min(len(table) // 8, 512)


class _Current(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None
        self.summary: ModelCall | None = None
        self.tokens = self.table = torch.empty(0)
        self.layers: list[Any] = []
        self.output: Tensor | None = None  # of the latest layer


class CallWatcher(Listener):
    def __init__(self, hooks: Hooks) -> None:
        self.hooks, self.record = hooks, hooks.record
        self.current = _Current()
        self._last_row: list[int] = []
        self._is_decoding = False

    def before_lookup(self, ids: Tensor, table: Tensor) -> None:
        calls, current = self.hooks.model_calls(), self.current
        if ids.ndim != 2 or not calls or calls[0] is current.call:
            return
        if ids.size(1) > 1 and looks_like_positions(ids):
            return
        current.call, current.summary, current.layers = calls[0], None, []
        if not torch.is_grad_enabled() and self._track_generation(ids[0].tolist()):
            return
        step, summaries = len(self.record.steps), self.record.calls
        if len(summaries) >= MAX_CALLS_PER_STEP and summaries[-MAX_CALLS_PER_STEP].step == step:
            del summaries[-MAX_CALLS_PER_STEP]  # A long evaluation keeps only its latest calls.
        rows = [hash(tuple(row)) for row in ids.tolist()]
        current.summary = ModelCall(step, id(calls[0].module), rows, calls[0].place)
        current.tokens, current.table = ids, table
        summaries.append(current.summary)

    def _track_generation(self, row: list[int]) -> bool:
        samples, was_decoding = self.record.samples, self._is_decoding
        self._is_decoding = continues(self._last_row, row)
        if self._is_decoding and not was_decoding:
            samples[:] = [*samples[-MAX_SAMPLES:], Sample(len(self._last_row))]
        if self._is_decoding and len(samples[-1].tokens) < SAMPLED_TOKENS:
            samples[-1].tokens.append(row[-1])
        self._last_row = row
        return self._is_decoding

    def on_dropout(self, probability: float, is_on: bool) -> None:
        if self.current.call is not None and self.current.summary is not None:
            self.current.summary.has_dropout |= is_on

    def after_call(self, call: Call, output: Any) -> None:
        current = self.current
        if current.call is None:
            return
        if current.summary and is_layer(call.module) and isinstance(output, Tensor):
            current.layers.append(call.module)
            current.output = output.detach()
        if call is current.call:
            if current.summary and current.output is not None:
                self._summarise(current.summary, current.output, output)
            current.call, current.output, current.layers = None, None, []

    def _summarise(self, summary: ModelCall, last_layers: Tensor, output: Any) -> None:
        current = self.current
        weights = [layer.weight for layer in current.layers if is_layer(layer)]
        used = [weight for weight in weights if weight.requires_grad] or weights
        sampled = used[:: len(used) // SAMPLED_WEIGHTS + 1]
        summary.layers = len(current.layers)
        summary.checksum = sum(sample(weight).double().sum().item() for weight in sampled)
        values = sample(last_layers)
        summary.output = values[:: len(values) // SAMPLED_OUTPUTS + 1].tolist()
        for scores in (*leaves(output, depth=2), last_layers) if not summary.step else ():
            is_per_token = scores.ndim == 3 and scores.shape[:2] == current.tokens.shape
            if is_per_token and is_vocabulary(scores.size(2), current.table):
                if not is_sharded(scores):
                    summary.next_token_loss = next_token_loss(scores, current.tokens)
                break
