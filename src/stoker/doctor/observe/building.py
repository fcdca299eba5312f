"""What happens before training: where things are built, initialised, cast and loaded."""

import weakref
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .hooks import Hooks, Listener
from .places import Place, users_place
from .record import Cast, FailedLoad
from .tensors import SIXTEEN_BITS, dtype_name

_INITIALISERS = (
    *("normal_", "uniform_", "trunc_normal_", "constant_", "zeros_", "ones_", "orthogonal_"),
    *("xavier_normal_", "xavier_uniform_", "kaiming_normal_", "kaiming_uniform_"),
)


class BuildWatcher(Listener):
    def __init__(self, hooks: Hooks) -> None:
        self.hooks, patches = hooks, hooks.patches
        # Modules and optimizers.
        self.built: MutableMapping[Any, Place | None] = WeakIdKeyDictionary()
        # The weights that `torch.nn.init` has filled. PyTorch cannot swap a tensor that has a weak
        # reference, as FSDP needs to, so they go by their id and shape.
        self.initialised: dict[tuple[int, torch.Size], Place | None] = {}
        self.casts: MutableMapping[nn.Module, dict[str, Cast]] = weakref.WeakKeyDictionary()
        self.loaded: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.lrs: MutableMapping[Optimizer, list[Any]] = weakref.WeakKeyDictionary()  # as built
        self._is_saving = self._has_optimizer = False
        patches.after(nn.Module, "__init__", self._built)
        patches.after(nn.Module, "__setstate__", self._built)  # as by copy.deepcopy
        patches.after(Optimizer, "__init__", self._optimizer_built)
        for name in _INITIALISERS:
            patches.after(nn.init, name, self._initialised)
        patches.wrap(nn.Module, "_apply", self._apply)

    def _built(self, result: None, part: Any, /, *args: Any, **kwargs: Any) -> None:
        self.built[part] = users_place(building=part)

    def _optimizer_built(
        self, result: None, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> None:
        self._built(result, optimizer)
        self._has_optimizer = True
        self.lrs[optimizer] = [group.get("lr") for group in optimizer.param_groups]

    def _initialised(self, tensor: Tensor, /, *args: Any, **kwargs: Any) -> None:
        self.initialised[id(tensor), tensor.shape] = users_place()

    def _apply(self, original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        buffers = dict(module._buffers)
        wide = [
            n
            for n, p in module._parameters.items()
            if p is not None and p.dtype not in SIXTEEN_BITS
        ]
        result = original(module, *args, **kwargs)
        with self.hooks.patches.observing():
            if any(getattr(module, name).dtype in SIXTEEN_BITS for name in wide):
                self.hooks.note_place("cast")
            for name, old in buffers.items():
                new = module._buffers.get(name)
                is_real = old is not None and not old.is_meta
                if old is not None and new is not None and is_real and (harm := _harm(old, new)):
                    self.casts.setdefault(module, {})[name] = harm
        return result

    def before_state_dict(self, module: nn.Module) -> None:
        self._is_saving = self._has_optimizer

    def before_save(self, contents: Any, is_safetensors: bool) -> None:
        if self._is_saving and not self.hooks.record.steps_taken:
            self.hooks.record.saves_untrained = True
            self.hooks.record.places.save = users_place()

    def after_step(self, optimizer: Optimizer) -> None:
        if self.hooks.record.saves_untrained:  # That save was only of the start.
            self.hooks.record.saves_untrained, self.hooks.record.places.save = False, None

    def after_load(self, holder: nn.Module | Optimizer, state: Any, result: Any) -> None:
        if not isinstance(holder, nn.Module):
            return
        missing, unexpected = result.missing_keys, result.unexpected_keys
        if missing and len(unexpected) > len(state) / 2:
            step, names = self.hooks.record.steps_taken, (missing[0], unexpected[0])
            load = FailedLoad(len(unexpected), len(state), *names, step, users_place())
            self.hooks.record.failed_loads.append(load)
        elif not self.hooks.record.steps_taken:
            self.loaded.add(holder)


def _harm(old: Tensor, new: Tensor) -> Cast | None:
    """Describes what a cast did to a position table, which is recognised by its values."""
    how = dtype_name(old), dtype_name(new)
    if old.is_complex() and not new.is_complex():
        on_circle = (old.abs() - 1).abs().max() < 1e-3 and old.imag.abs().max() > 0
        return Cast("complex", *how, users_place()) if on_circle else None
    if new.dtype not in SIXTEEN_BITS or old.dtype in SIXTEEN_BITS or old.numel() < 2:
        return None
    values = old.detach().double().cpu().squeeze()
    cast = new.detach().double().cpu().squeeze()
    error = (cast - values).abs().max().item()
    if values.ndim == 1 and values.min() > 0 and values[0] <= 1 and values[-1] < values[0] / 10:
        falls_steadily = (values.diff() < 0).all()
        return Cast("frequencies", *how, users_place(), error=error) if falls_steadily else None
    positions = values if values.ndim == 1 else values.flatten(1)[:, 0]
    if len(positions) > 2 and positions[1] > positions[0] and positions.diff().std() < 1e-3:
        merged = len(positions) - len((cast if cast.ndim == 1 else cast.flatten(1)[:, 0]).unique())
        place, count = users_place(), len(positions)
        return Cast("positions", *how, place, error=error, merged=merged, positions=count)
    return None
