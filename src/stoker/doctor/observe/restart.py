"""The two launches of `--resume`: one up to the script's first save, and one from it."""

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module

from .calls import looks_like_positions
from .fast_forward import FastForward, stop_before_reaching_out
from .observer import Observer
from .patching import Patches, after_import
from .reporting import Reporter
from .rows import batch_hash
from .steps import parameters_of
from .tensors import grad_scaler, sample

NEXT_STEPS, VALUES = 3, 64


def _values(tensor: Tensor) -> list[float]:
    values = sample(tensor)
    return values[:: len(values) // VALUES + 1].tolist()


def _state_of(optimizer: Optimizer) -> dict[str, Any]:
    weights = parameters_of(optimizer)
    moments = [
        {key: _values(v) for key, v in state.items() if isinstance(v, Tensor) and v.ndim}
        for state in (optimizer.state.get(weight, {}) for weight in weights)
    ]
    return {"weights": [_values(weight) for weight in weights], "moments": moments}


class _Launch(Reporter):
    """Samples each optimizer's state before its first step, and records the steps after a save."""

    def __init__(self, folder: str, settings: dict[str, Any]) -> None:
        super().__init__(folder, settings)
        self.result: dict[str, Any] = {"first": [], "loads": 0, "rates": [], "batches": []}
        self.patches, self.steps, self.is_following = Patches(), 0, False
        self.optimizers: list[Optimizer] = []
        self.scalers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._batch: int | None = None
        self._first_optimizer: Optimizer | None = None
        self.patches.after(grad_scaler(), "__init__", self.scaler_created)
        self.patches.after(nn.Module, "load_state_dict", self._loaded)
        self.patches.after(Optimizer, "load_state_dict", self._loaded)
        optimizer_module.register_optimizer_step_pre_hook(self._before)
        optimizer_module.register_optimizer_step_post_hook(self._after)

    def scaler_created(self, result: None, scaler: Any, *args: Any, **kwargs: Any) -> None:
        self.scalers.add(scaler)

    def loss_scale(self) -> float | None:
        return next((scaler.get_scale() for scaler in self.scalers if scaler.is_enabled()), None)

    def _loaded(self, result: Any, *args: Any, **kwargs: Any) -> None:
        self.result["loads_midway"] = self.steps > 0
        if not self.steps:
            self.result["loads"] += 1
            if getattr(result, "missing_keys", None) and result.unexpected_keys:
                self.result["keys"] = [result.missing_keys[0], result.unexpected_keys[0]]

    def follow(self) -> None:
        self.is_following = True
        self.patches.after(F, "embedding", self._looked_up)
        self.patches.after(torch.autograd, "backward", self._backward)

    def _looked_up(self, result: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> None:
        is_tokens = input.ndim == 2 and input.numel() and not looks_like_positions(input)
        if self._batch is None and is_tokens and torch.is_grad_enabled():
            self._batch = batch_hash(input.tolist())
            self.result.setdefault("next_scale", self.loss_scale())

    def _backward(self, *args: Any, **kwargs: Any) -> None:
        if self._batch is not None:
            self.result["batches"].append(self._batch)
        self._batch = None

    def _before(self, optimizer: Optimizer, *_: object) -> None:
        known = [p for other in self.optimizers for p in parameters_of(other)[:1]]
        if not any(p is q for p in known for q in parameters_of(optimizer)[:1]):  # not a wrapper
            self.optimizers.append(optimizer)
            self.result["first"].append(_state_of(optimizer))

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        self.steps += optimizer is self.optimizers[0]
        if self.is_following and optimizer in self.optimizers:
            self._first_optimizer = self._first_optimizer or optimizer
            if optimizer is self._first_optimizer:
                lrs = [float(group.get("lr") or 0) for group in optimizer.param_groups]
                self.result["rates"].append(max(lrs))
            if len(self.result["rates"]) == NEXT_STEPS:
                self.end("done")

    def end(self, why: str) -> None:
        with self._lock:
            self.report(self.steps, self.result | {"ended": why, "steps": self.steps})
            self.sleep()

    def at_exit(self) -> None:
        if self.optimizers or self.result["loads"]:
            self.end("error" if hasattr(sys, "last_value") else "exit")


class FromTheSave(_Launch):
    def __init__(self, folder: str, settings: dict[str, Any]) -> None:
        super().__init__(folder, settings)
        self.follow()
        self.patches.wrap(nn.Module, "state_dict", self._saving)

    def _saving(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self.steps:
            self.end("save")
        return original(*args, **kwargs)


class UpToTheSave(_Launch):
    """A save is a call of `state_dict()` after a step, and then a file of tensors."""

    def __init__(self, folder: str, settings: dict[str, Any]) -> None:
        super().__init__(folder, settings)
        self._fast_forward: FastForward | None = None
        self._is_saving = self._is_guarded = False
        self.patches.wrap(nn.Module, "state_dict", self._asked_for_weights)
        self.patches.wrap(torch, "save", self._writing)
        after_import(
            "safetensors.torch", lambda m: self.patches.wrap(m, "serialize_file", self._writing)
        )
        self.observer = Observer(lambda: self.report(self.steps), self._enough)

    def scaler_created(self, result: None, scaler: Any, *args: Any, **kwargs: Any) -> None:
        super().scaler_created(result, scaler)
        if scaler.is_enabled():
            scaler._init_scale /= 2  # Off its default, so that losing the saved scale shows.

    def _guard(self) -> None:
        if not self._is_guarded:
            self._is_guarded = True
            stop_before_reaching_out(lambda: self.end("outside"))

    def _enough(self) -> None:
        self.observer.patches.close()
        captured, record = self.observer.captured(), self.observer.record
        if "non_finite" in record or "out_of_range" in record:
            self.end("error")
        self._guard()
        if captured is not None and captured.call is not None:  # Otherwise the real model runs.
            self._fast_forward = FastForward(captured, self.optimizers, record, self.sleep)
            self._fast_forward.stand_in_for_the_model()

    def _asked_for_weights(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.result["rates"]:
            self.end("save")  # A second save would replace the first.
        if self.steps:
            self._is_saving = True
            self._guard()
        return original(*args, **kwargs)

    def _writing(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_saving and "saved" not in self.result:
            passes = self.observer.record["passes"]
            earlier = [batch_hash(e.get("source", e["tokens"])) for e in passes if "tokens" in e]
            names = self.observer.passes.names()
            self.observer.patches.close()
            if self._fast_forward is not None:
                self._fast_forward.patches.close()
                earlier += self._fast_forward.batch_hashes
            self.result |= {"saved": list(map(_state_of, self.optimizers)), "saved_at": self.steps}
            self.result |= {"scale": self.loss_scale(), "earlier_batches": earlier}
            groups = map(parameters_of, self.optimizers)
            self.result["names"] = [[names.get(p) for p in group] for group in groups]
            self.follow()
        return original(*args, **kwargs)
