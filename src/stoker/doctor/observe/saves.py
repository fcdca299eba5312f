"""The first save after training began: which trained weights it holds, found by their values."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .hooks import Hooks, Listener
from .places import Place, users_place
from .record import Save
from .tensors import is_sharded, leaves, samples

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


class SaveWatcher(Listener):
    """A save is a call of `state_dict()`, and all that is written until training goes on."""

    def __init__(
        self, hooks: Hooks, weights: Callable[[], dict[Tensor, str]], initial: dict[Tensor, Tensor]
    ) -> None:
        self.hooks, self.record, self.weights, self.initial = hooks, hooks.record, weights, initial
        self._asked: set[Tensor] = set()
        self._taken: MutableMapping[Tensor, Place | None] = WeakIdKeyDictionary()
        self._kept: set[Place | None] = set()
        self._found: set[Tensor] = set()
        self._stale: set[Tensor] = set()
        self._unknown = 0  # saved values that are no weight's as it is, such as a moving average's

    def before_state_dict(self, module: nn.Module) -> None:
        if self.record.steps_taken:
            self._asked.update(module.parameters())

    def after_state_dict(self, state: Any) -> None:
        first = next(leaves(state, depth=1), None)
        if self.record.steps_taken and first is not None:
            self._taken[first] = users_place()

    def after_load(self, holder: nn.Module | Optimizer, state: Any, result: Any) -> None:
        self._note_use(state)

    def _note_use(self, contents: Any) -> None:
        """Finds a state_dict() that is kept across steps for a save, although it is no copy."""
        for tensor in leaves(contents):
            if (place := self._taken.pop(tensor, None)) in self._kept and place:
                self.record.aliased_state = place

    def before_step(self, optimizer: Optimizer) -> None:
        self._kept.update(self._taken.values())
        self.complete()

    def complete(self) -> None:
        if self.record.save is not None:
            self.record.save.is_complete = True

    def before_save(self, contents: Any, is_safetensors: bool) -> None:
        record = self.record
        self._note_use(contents)
        if not record.steps_taken or (record.save and record.save.is_complete) or record.ranks > 1:
            return
        weights = self.weights()
        if any(map(is_sharded, weights)):
            return
        with self.hooks.unwatched():
            entries = list(tensors_in(contents))
        saved = {key: value for key, value in entries if isinstance(value, Tensor)}
        values = samples(weights)
        moved = [p for p in weights if p in self.initial and not values[p].equal(self.initial[p])]
        shapes = {weight.shape for weight in weights}
        has_weights = sum(t.shape in shapes for t in saved.values()) > min(len(saved) / 2, 3)
        # An adapter's file may come out empty.
        is_empty = isinstance(contents, Mapping) and not contents and bool(self._asked)
        if not moved or not (record.save or has_weights or is_empty):
            return
        self.hooks.note_place("save")
        save = record.save = record.save or Save(record.steps_taken, record.places.save)
        self._match(saved, values)
        save.has_optimizer |= len(saved) < len(entries)
        save.moved = len(moved)
        save.stale = [weights[p] for p in moved if p in self._stale - self._found]
        absent = [p for p in moved if p not in self._found | self._stale]
        # Weights may be saved in another form: fused, split or averaged. An adapter that has been
        # merged into its base is no longer registered.
        is_converted = self._unknown >= sum(weight.numel() for weight in absent) / 2
        missing = [p for p in absent if not is_converted and "<unregistered" not in weights[p]]
        save.missing, save.converted = [weights[p] for p in missing], len(absent) - len(missing)
        save.follows_state_dict = bool(self._asked)
        save.were_asked_for = not self._asked.isdisjoint(missing)
        if has_weights and (wrapped := [key for key in saved if _WRAPPERS & set(key.split("."))]):
            save.wrapped_key, save.is_safetensors = wrapped[0], is_safetensors

    def _match(self, saved: dict[str, Tensor], values: dict[Tensor, Tensor]) -> None:
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for weight in values:
            by_shape.setdefault(weight.shape, []).append(weight)
        for tensor, kept in samples(t for t in saved.values() if t.is_floating_point()).items():
            alike = by_shape.get(tensor.shape, [])
            found = [p for p in alike if values[p].to(tensor.dtype).float().equal(kept)]
            old = [p for p in alike if p in self.initial]
            stale = [p for p in old if self.initial[p].to(tensor.dtype).float().equal(kept)]
            self._found.update(found)
            self._stale.update(stale)
            self._unknown += 0 if found or stale or tensor.ndim < 2 else tensor.numel()


def tensors_in(value: Any, key: str = "", depth: int = 4) -> Iterator[tuple[str, Tensor | None]]:
    """Yields each tensor with its key. An optimizer's state yields None, once."""
    if isinstance(value, nn.Module):
        value = value.state_dict()
    if isinstance(value, Tensor):
        yield key, value
    elif isinstance(value, Optimizer) or (isinstance(value, Mapping) and "param_groups" in value):
        yield key, None
    elif depth and isinstance(value, Mapping | list | tuple):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value[:1024]):
            yield from tensors_in(item, f"{key}.{name}" if key else str(name), depth - 1)
