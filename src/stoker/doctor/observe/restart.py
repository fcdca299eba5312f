"""The two launches of `--resume`: one up to the script's first save, and one from it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .calls import looks_like_positions
from .fast_forward import FastForwarder
from .observer import Observer
from .record import Launch, OptimizerState
from .rows import batch_hash
from .session import Session
from .tensors import grad_scaler, parameters_of, sample

NEXT_STEPS, VALUES = 3, 64


def _values(tensor: Tensor) -> list[float]:
    values = sample(tensor)
    return values[:: len(values) // VALUES + 1].tolist()


def _state_of(optimizer: Optimizer) -> OptimizerState:
    weights = parameters_of(optimizer)
    moments = [
        {key: _values(v) for key, v in state.items() if isinstance(v, Tensor) and v.ndim}
        for state in (optimizer.state.get(weight, {}) for weight in weights)
    ]
    return OptimizerState([_values(weight) for weight in weights], moments)


class _Launch(Session):
    """Samples each optimizer's state before its first step, and records the steps after a save."""

    def __init__(self, folder: str, settings: dict[str, Any]) -> None:
        super().__init__(folder, settings)
        self.launch = self.record.launch = Launch()
        self.is_following = False
        self._batch: int | None = None
        self.hooks.listeners.append(self)

    def after_load(self, holder: nn.Module | Optimizer, state: Any, result: Any) -> None:
        self.launch.loads_midway = self.record.steps_taken > 0
        self.launch.loads += not self.record.steps_taken

    def before_lookup(self, ids: Tensor, table: Tensor) -> None:
        is_training = self.is_following and torch.is_grad_enabled()
        if is_training and self._batch is None and ids.ndim == 2 and not looks_like_positions(ids):
            self._batch = batch_hash(ids.tolist())

    def after_backward(self, losses: Any) -> None:
        if self._batch is not None:
            self.launch.batches.append(self._batch)
            self.launch.loss_scale = self.launch.loss_scale or self.hooks.loss_scale()
        self._batch = None

    def before_step(self, optimizer: Optimizer) -> None:
        if len(self.launch.first) < len(self.hooks.optimizers):
            self.launch.first.append(_state_of(optimizer))

    def after_step(self, optimizer: Optimizer) -> None:
        if self.is_following and optimizer is self.hooks.optimizers[0]:
            self.launch.lrs.append(max(float(g.get("lr") or 0) for g in optimizer.param_groups))
            if len(self.launch.lrs) == NEXT_STEPS:
                self.end("done")


class FromTheSave(_Launch):
    def __init__(self, folder: str, settings: dict[str, Any]) -> None:
        super().__init__(folder, settings)
        self.is_following = True

    def before_state_dict(self, module: nn.Module) -> None:
        if self.record.steps_taken:
            self.end("save")


class UpToTheSave(_Launch):
    """A save is a call of `state_dict()` after a step, and then a file of tensors."""

    def __init__(self, folder: str, settings: dict[str, Any]) -> None:
        super().__init__(folder, settings)
        self._forwarder: FastForwarder | None = None
        self._is_saving = False
        self.observer = Observer(self.hooks, self.write, self._enough)
        self.hooks.listeners.remove(self.observer.evaluation)
        self.hooks.patches.after(grad_scaler(), "__init__", self._scaler_built)

    def _scaler_built(self, result: None, scaler: Any, *args: Any, **kwargs: Any) -> None:
        if scaler.is_enabled():
            scaler._init_scale /= 2  # Off its default, so that losing the saved scale shows.

    def _enough(self) -> None:
        self.observer.dismiss()
        if self.record.non_finite or self.record.bad_id:
            self.end("error")
        self.guard()
        captured = self.observer.passes.captured()
        if captured is not None and captured.call is not None:  # Otherwise the real model runs.
            self._forwarder = FastForwarder(self.hooks, captured, self.observer.steps)
            self.hooks.listeners.append(self._forwarder)

    def before_state_dict(self, module: nn.Module) -> None:
        if self.launch.lrs:
            self.end("save")  # A second save would replace the first.
        if self.record.steps_taken:
            self._is_saving = True
            self.guard()

    def before_save(self, contents: Any, is_safetensors: bool) -> None:
        if not self._is_saving or self.is_following:
            return
        launch, optimizers, names = self.launch, self.hooks.optimizers, self.observer.passes.names()
        passes = self.record.passes
        launch.earlier_batches = [batch_hash(p.source or p.tokens) for p in passes if p.tokens]
        self.observer.dismiss()
        if self._forwarder is not None:
            self._forwarder.close()
            launch.earlier_batches += self._forwarder.batch_hashes
        launch.saved, launch.saved_at = list(map(_state_of, optimizers)), self.record.steps_taken
        launch.loss_scale = self.hooks.loss_scale()
        launch.names = [[names.get(p) for p in parameters_of(o)] for o in optimizers]
        self.is_following = True
