"""Finding the model among a script's modules, and recording its forward passes."""

import itertools
import threading
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .calls import CallWatcher, looks_like_positions
from .heads import ForwardPass, HeadWatcher
from .hooks import WRAPPERS, Call, Hooks, Listener, Loss
from .record import BadId, Pass
from .tensors import current_autocast, dtype_name, is_layer, leaves, rms

MAX_RECORDED_TOKENS = 2_000_000


def find_bad_id(
    ids: Tensor | None, size: int, role: Literal["input", "target"], step: int
) -> BadId | None:
    """Checks ids before they are used: on a GPU, a bad one gives only a device-side assert."""
    if ids is None or not ids.numel():
        return None
    low, high = int(ids.min()), int(ids.max())
    return BadId(low if low < 0 else high, size, role, step) if low < 0 or high >= size else None


class _Thread(threading.local):
    current: ForwardPass | None = None
    earlier: ForwardPass | None = None  # restored if `current` turns out to be a frozen model's


class PassWatcher(Listener):
    def __init__(
        self, hooks: Hooks, stop: Callable[[], None], calls: CallWatcher | None = None
    ) -> None:
        self.hooks, self.record, self.stop, self.calls = hooks, hooks.record, stop, calls
        self.recent: list[ForwardPass] = []  # forward passes of training, to experiment on
        self.roots: dict[nn.Module, None] = {}
        self.callers: MutableMapping[nn.Module, nn.Module] = weakref.WeakKeyDictionary()
        self.loader: Callable[[], int | None] = lambda: None
        self.heads = HeadWatcher(hooks, self.roots, self._mark_training)
        self.tokens_left = MAX_RECORDED_TOKENS
        self._thread = _Thread()
        self._numbers = itertools.count()

    @property
    def current(self) -> ForwardPass | None:
        return self._thread.current

    def before_call(self, call: Call) -> None:
        if stack := self.hooks.stack:
            self.callers[call.module] = stack[-1].module

    def after_call(self, call: Call, output: Any) -> None:
        if not torch.is_grad_enabled():
            return
        module, current = call.module, self.current
        if not any(tensor.requires_grad for tensor in leaves(output, depth=2)):
            if current is not None and current.call is call and self._thread.earlier is not None:
                self._thread.current = self._thread.earlier
            return
        if not self.hooks.stack and next(module.parameters(), None) is not None:
            self.roots[module.module if isinstance(module, WRAPPERS) else module] = None
        if current is not None:
            if not current.compute_dtype and isinstance(module, nn.Linear) and is_layer(module):
                current.compute_dtype = dtype_name(output)
            self.heads.offer(current, output, module)

    def before_lookup(self, ids: Tensor, table: Tensor) -> None:
        is_position = looks_like_positions(ids)
        if not is_position or ids.min() < 0:
            self._check_range(ids, len(table), "input")
        if ids.ndim == 2 and not is_position and torch.is_grad_enabled():
            self._begin(ids, table, self.hooks.model_calls())

    def before_loss(self, loss: Loss) -> None:
        current = self.current
        if loss.function != "cross_entropy" or current is None or not loss.input.requires_grad:
            return
        if (ids := loss.ids) is not None:
            if loss.input.ndim == 2:
                self._check_range(ids, loss.input.size(1), "target")
            # A chunk may be empty while the batch is not.
            current.entry.all_ignored = current.entry.all_ignored is not False and not len(ids)
        # A head such as `hidden @ weight.T` is no module, so its logits are seen only here.
        self.heads.offer(current, loss.input, None)

    def after_backward(self, losses: Any) -> None:
        self._thread.current = self._thread.earlier = None
        self.record.backwards += 1

    def _check_range(self, ids: Tensor, size: int, role: Literal["input", "target"]) -> None:
        if bad_id := find_bad_id(ids, size, role, len(self.record.steps) + 1):
            self.record.bad_id = bad_id
            self.hooks.note_place("forward")
            self.stop()

    def _begin(self, tokens: Tensor, table: Tensor, calls: list[Call]) -> None:
        current, depth = self.current, 0
        if current is not None and _goes_on_in(current, calls):
            depth = _repeated_at(current, calls)
            if not depth:
                if _are_decoders_tokens(tokens, table, current):
                    current.source, current.tokens = current.tokens, tokens.detach().clone()
                    current.table, current.entry.vocab_size = table, len(table)
                    current.entry.shape = list(tokens.shape)
                    current.hidden.clear()
                return
            # One model has run twice inside another, as for the two answers of a pair.
            current.call = current.calls[depth]
        for outer in calls:
            outer.autocast = current_autocast(tokens.device)
        call = calls[depth] if calls else None
        entry = Pass(
            number=next(self._numbers),
            step=len(self.record.steps),
            shape=list(tokens.shape),
            vocab_size=len(table),
            loader=self.loader(),
            is_transformers=call is not None and "attention_mask" in call.kwargs,
        )
        summary = self.calls.current.summary if self.calls and calls else None
        self._thread.earlier = current
        self._thread.current = ForwardPass(
            tokens.detach().clone(), table, call, entry, calls, summary
        )

    def _mark_training(self, current: ForwardPass) -> None:
        """Only a forward pass that is backpropagated is training; the rest is evaluation."""
        entry, record = current.entry, self.record
        if entry.backward is not None:
            return
        entry.backward, entry.table = record.backwards, id(current.table)
        if current.summary is not None:
            current.summary.is_trained = True
            record.places.forward = record.places.forward or current.summary.place
        self.tokens_left -= current.tokens.numel()
        if self.tokens_left > 0 or not record.passes:
            entry.tokens = current.tokens.tolist()
            entry.source = [] if current.source is None else current.source.tolist()
        if record.head_rms is None:
            record.head_rms = rms(getattr(current.head, "weight", current.table))
        record.passes.append(entry)
        # The batch of a replica on another device cannot be given to the model itself.
        is_replica = current.call is not None and current.call.is_replica
        if not is_replica or current.tokens.device == current.table.device:
            self.recent = [*self.recent[-2:], current]

    def captured(self) -> ForwardPass | None:
        """Returns the forward pass to experiment on, preferring the latest whose loss was read."""

        def priority(forward: ForwardPass) -> tuple[bool, ...]:
            readings = filter(None, (forward.entry.logits, forward.entry.classifier))
            is_read = any(reading.count for reading in readings)
            return forward.call is not None, bool(forward.entry.tokens), is_read

        return max(self.recent[::-1], key=priority, default=None)

    def names(self) -> dict[Any, str]:
        """Maps modules and parameters to their names. Unregistered modules are marked as such."""
        names: dict[Any, str] = {}
        for root in list(self.roots):
            prefix = "" if len(self.roots) == 1 else type(root).__name__
            for name, part in (*root.named_modules(prefix=prefix), *root.named_parameters(prefix)):
                names.setdefault(part, name or type(root).__name__)
        for module, caller in list(self.callers.items()):
            if module not in names and caller in names:
                prefix = f"{names[caller]}.<unregistered {type(module).__name__}>"
                parts = *module.named_modules(prefix=prefix), *module.named_parameters(prefix)
                for name, part in parts:
                    names.setdefault(part, name)
        return names

    def weights(self) -> dict[Tensor, str]:
        return {part: name for part, name in self.names().items() if isinstance(part, Tensor)}


def _goes_on_in(forward: ForwardPass, calls: list[Call]) -> bool:
    """Whether a lookup inside these calls still belongs to the forward pass."""
    if not calls:
        return forward.call is None and forward.head is None and forward.entry.backward is None
    return bool(forward.calls) and forward.calls[0] is calls[0]


def _repeated_at(forward: ForwardPass, calls: list[Call]) -> int:
    """The depth of a module with layers that is being called a second time, or 0."""
    for depth, (first, second) in enumerate(zip(forward.calls, calls, strict=False)):
        if first is not second:
            has_layers = sum(p.ndim == 2 for p in first.module.parameters()) > 3
            return depth if first.module is second.module and has_layers else 0
    return 0


def _are_decoders_tokens(ids: Tensor, table: Tensor, earlier: ForwardPass) -> bool:
    """Whether a second lookup is of a decoder's tokens, and not of segments or positions."""
    first = earlier.tokens
    shares_batch = len(ids) == len(first) or ids.size(1) == first.size(1)
    if earlier.source is not None or not shares_batch or table.size(-1) != earlier.table.size(-1):
        return False
    is_again = ids.shape == first.shape and ids.equal(first)
    if is_again and (table is not earlier.table or not earlier.compute_dtype):
        return False  # a second table for the same tokens, or the same one before any layer
    for steps in (ids.diff(dim=0), ids.diff(dim=1)):
        if (steps.abs() == 1).sum() > (steps != 0).sum() / 2:
            return False
    return len(table) > 8
