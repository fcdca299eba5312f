"""The doctor inside the caller's own process."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoker.doctor.findings import Diagnosis
from stoker.doctor.observe.fast_forward import forget_the_step
from stoker.doctor.observe.hooks import Hooks
from stoker.doctor.observe.observer import Observer
from stoker.doctor.observe.record import Plan
from stoker.doctor.rules.live import judge


class _SeenEnough(BaseException):
    """Not an `Exception`, so that the loop's own error handling does not catch it."""


def diagnose(
    train: Callable[[], object],
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    scheduler: Any = None,
    *,
    steps: int | None = None,
) -> Diagnosis:
    """Calls `train`, your training loop, and stops it after a few optimizer steps.

    The model, the optimizers, the scheduler and the global random states are then put back as they
    were. `steps` is the planned length of the real run, to judge the schedule by.
    """
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]

    def finish() -> None:
        if not hooks.record.finished:
            hooks.record.finished = True
            observer.finish(with_peers=False, may_restart_data=False)
            observer.finish_the_rest(is_over=False)

    def stop() -> None:
        finish()
        raise _SeenEnough

    with _restoring(model, optimizers, scheduler), torch.compiler.set_stance("force_eager"):
        hooks = Hooks()
        observer = Observer(hooks, on_progress=lambda: None, on_enough=stop)
        if scheduler is not None:
            observer.steps.schedules.places[scheduler] = None
        if steps is not None:
            hooks.record.plan = Plan(steps)
        with hooks.patches:
            try:
                with contextlib.suppress(_SeenEnough):
                    train()
            finally:
                finish()
                _abandon_the_step(hooks)
    return judge(hooks.record)


def _abandon_the_step(hooks: Hooks) -> None:
    """The loop is stopped inside a step, which a GradScaler would take to be still under way."""
    for scaler in hooks.scalers:
        forget_the_step(scaler)
    for optimizer in hooks.optimizers:
        for name in ("grad_scale", "found_inf"):
            vars(optimizer).pop(name, None)


@contextlib.contextmanager
def _restoring(model: nn.Module, optimizers: list[Optimizer], scheduler: Any) -> Iterator[None]:
    """Restores all training state afterwards. Copies stay on the host, as the GPU may be full."""
    gradients = {weight: weight.grad for weight in model.parameters()}
    states = [{p: dict(state) for p, state in optimizer.state.items()} for optimizer in optimizers]
    tensors = [*gradients, *gradients.values(), *model.buffers()]
    for optimizer_state in states:
        tensors += [value for state in optimizer_state.values() for value in state.values()]
    copies = [(t, t.detach().to("cpu", copy=True)) for t in tensors if isinstance(t, Tensor)]
    groups = [(group, dict(group)) for optimizer in optimizers for group in optimizer.param_groups]
    modes = {module: module.training for module in model.modules()}
    schedule = scheduler and copy.deepcopy(scheduler.state_dict())
    rng_states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
            yield
    finally:
        for tensor, values in copies:
            tensor.detach().copy_(values)
        for weight, gradient in gradients.items():
            weight.grad = gradient
        for optimizer, state in zip(optimizers, states, strict=True):
            optimizer.state.clear()
            optimizer.state.update(state)
        for group, settings in groups:
            group.update(settings)
        for module, training in modes.items():
            module.training = training
        if scheduler is not None:
            scheduler.load_state_dict(schedule)
        random.setstate(rng_states[0])
        np.random.set_state(rng_states[1])
