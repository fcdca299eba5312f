"""`stoker.Monitor`: the recorder and the guard, for a user's own PyTorch loop."""

import atexit
import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoker import console, torch_compat
from stoker.config.parsing import parse_settings
from stoker.config.settings import MonitorSettings
from stoker.dtensor import (
    all_gather_objects,
    all_reduce_in_stage,
    local_squared_norms,
    rank_and_size,
    stacked,
)
from stoker.errors import StokerError, require_version
from stoker.extras import note_missing
from stoker.i18n import Message, tr
from stoker.monitor.activations import first_non_finite
from stoker.monitor.guard import Guard, Verdict, report_drift, report_skip
from stoker.monitor.recorder import Recorder
from stoker.monitor.selection import trainable
from stoker.runs.log_writer import RunLog

STATE_VERSION = 1


class Monitor:
    """Records a run in the folder `out`, and keeps bad steps from reaching the weights.

        monitor = stoker.Monitor(model, optimizer, "runs/mine")
        ...
        loss.backward()
        monitor.step(loss)  # before clipping and optimizer.step()

    `options` are the `monitor.*` settings. Under torch.distributed, every rank makes one.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        out: str | os.PathLike[str] = "runs/monitor",
        *,
        global_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        settings = monitor_settings(options)
        if settings.throughput_baseline and not global_batch_size:
            raise StokerError("throughput_baseline needs global_batch_size, in sequences per step.")
        self._model = _unwrapped_model(model)
        _require_readable(self._model)
        if settings.print_struct:
            if rank_and_size()[0] == 0:
                console.say("\n".join(trainable(self._model)))
            raise SystemExit(0)
        optimizers = optimizer if isinstance(optimizer, Sequence) else [optimizer]
        self._optimizers = list(map(_unwrapped_optimizer, optimizers))
        self._recorder = Recorder(self._model, self._optimizers, settings, global_batch_size)
        if _is_compiled(model):
            self._stop_hooking_layers()
        self._guard = Guard(settings)
        self._log = RunLog(Path(out))
        if self._log.rank == 0:
            note_missing("tensorboard")
        self._losses: list[Tensor] = []
        self._hooks = contextlib.ExitStack()
        self._gate = UpdateGate(self._optimizers, self._end_step, self._hooks)
        self.steps: int = all_gather_objects(self._log.last_step)[0]
        self._recorder.begin(self.steps + 1)
        atexit.register(self._log.close)

    def add_loss(self, loss: Tensor | float) -> None:
        """With gradient accumulation, pass each micro-batch's mean loss here, not to `step`."""
        loss = torch.as_tensor(loss, device=self._recorder.device)
        self._losses.append(loss.detach().float().mean())

    def step(
        self, loss: Tensor | float | None = None, *, loss_scale: float = 1.0, unscaled: bool = False
    ) -> bool:
        """Call after the step's last backward pass, and before clipping.

        Returns False if the step is bad; the optimizer's next step then does nothing. Under fp16,
        `loss_scale` is `scaler.get_scale()`, and `unscaled` says that `unscale_` has been called.
        """
        if loss is not None:
            self.add_loss(loss)
        if not self._losses:
            raise StokerError("Monitor.step needs the loss, as its argument or from add_loss.")
        if not (gradients := self._gate.gradients()):
            raise StokerError("There are no gradients. Call Monitor.step after loss.backward().")
        # If an optimizer missed the last step, this step's hooks go in after its forward pass.
        hooked_late = self._gate.finish_pending()
        self.steps += 1
        mean_loss, grad_norm = self._loss_and_norm(gradients)
        grad_norm /= 1.0 if unscaled else loss_scale
        lrs = self._learning_rates()
        self._log.metrics(self.steps, {"loss": mean_loss, "lr": lrs[0], "grad_norm": grad_norm})
        verdict = self._guard.check_step(self.steps, mean_loss, grad_norm, scaled=loss_scale > 1)
        # Warmup starts at a learning rate of 0, where every update would count as rounded away.
        will_update = not verdict.skip and any(lr != 0 for lr in lrs)
        self._recorder.before_update(loss_scale, will_update, unscaled)
        if self._recorder.saw_no_layer and not hooked_late:
            self._stop_hooking_layers()
        self._report(verdict)
        if not verdict.skip:
            self._gate.allow()
            return True
        # Zeroed gradients are safe to clip and accumulate, but a GradScaler must see its overflow.
        if verdict.skip != "overflow":
            torch_compat.foreach_zero_(gradients)
        self._gate.block()
        return False

    def log(self, **values: float) -> None:
        """Adds numbers of your own to the latest step, such as `val_loss`."""
        self._log.metrics(self.steps, {tag: float(value) for tag, value in values.items()})

    def _stop_hooking_layers(self) -> None:
        """Hooks do not fire in compiled code, and changing them causes a recompile."""
        self._recorder.layers = {}

    def _learning_rates(self) -> list[float | None]:
        """Each parameter group's learning rate; None where the optimizer chooses its own."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        return [None if group.get("lr") is None else float(group["lr"]) for group in groups]

    @torch.no_grad()
    def _loss_and_norm(self, gradients: list[Tensor]) -> tuple[float, float]:
        """The mean loss and the gradient norm, all-reduced so that every rank decides alike."""
        losses, self._losses = self._losses, []
        for micro_batch_loss in losses:
            self._recorder.add_local_loss(micro_batch_loss)
        loss = torch.stack(losses).mean() / rank_and_size()[1]
        local_sums = stacked([loss, local_squared_norms(gradients).sum()])
        mean_loss, squared_norm = all_reduce_in_stage(local_sums).tolist()
        return mean_loss, squared_norm**0.5

    def _report(self, verdict: Verdict) -> None:
        if verdict.skip:
            location = first_non_finite(self._model) if verdict.skip == "non_finite" else {}
            report_skip(self._log, self.steps, verdict, **location)
        if reason := verdict.rollback_reason:
            # We cannot roll back the user's loop, and its data may simply have changed.
            self._log.event(self.steps, "trouble", explanation=reason)
            self._warn(Message("{reason}. Consider going back to a checkpoint", reason=reason))
            self._guard.reset()

    def _warn(self, text: str) -> None:
        if self._log.rank == 0:
            console.note(tr("Step {step:,}: {text}.", step=self.steps, text=text))

    def _end_step(self) -> None:
        if drifted := self._recorder.end(self._log):
            self._warn(report_drift(self._log, self.steps, drifted))
        self._recorder.begin(self.steps + 1)

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "steps": self.steps, "guard": self._guard.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Rolls back to that step, and drops the metrics logged after it."""
        require_version(state.get("version"), STATE_VERSION, Message("The monitor's state"))
        self._gate.finish_pending()
        self.steps, self._losses = state["steps"], []
        self._guard.load_state_dict(state["guard"])
        self._log.rewind(self.steps)
        self._recorder.begin(self.steps + 1)

    def close(self) -> None:
        """Removes the hooks and closes TensorBoard's file, which exiting does too."""
        self._hooks.close()
        self._recorder.close()
        self._log.close()
        atexit.unregister(self._log.close)


def resume_monitor(monitor: Monitor, state: dict[str, Any] | None, steps_taken: int) -> None:
    """Resumes the monitor with Lightning or Transformers, whose checkpoint may lack `state`."""
    if steps_taken:
        monitor.load_state_dict(state or monitor.state_dict() | {"steps": steps_taken})
    elif monitor.steps and rank_and_size()[0] == 0:
        console.note(
            tr(
                "The monitor's folder holds {steps:,} steps; this run follows them.",
                steps=monitor.steps,
            )
        )


def monitor_settings(options: dict[str, Any]) -> MonitorSettings:
    """Validates the options just as the `--monitor.*` flags are validated."""

    def as_text(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [str(item) for item in value]
        return None if value is None else str(value)

    texts = {f"monitor.{name}": as_text(value) for name, value in options.items()}
    values = parse_settings(texts, "")
    return MonitorSettings(**{name.removeprefix("monitor."): v for name, v in values.items()})


def _require_readable(model: nn.Module) -> None:
    # The weights are checked, since Lightning passes the module without its FSDP1 wrapper.
    if any(getattr(weight, "_fsdp_flattened", False) for weight in model.parameters()):
        raise StokerError("The monitor cannot read FSDP1's flattened weights. Use fully_shard.")
    if not trainable(model):
        raise StokerError("The model has no parameter with requires_grad, so nothing to monitor.")


def _unwrapped_optimizer(optimizer: Optimizer) -> Optimizer:
    """Accelerate and Lightning wrap the optimizer that has the hooks."""
    inner = getattr(optimizer, "optimizer", None)
    return _unwrapped_optimizer(inner) if isinstance(inner, Optimizer) else optimizer


def _is_compiled(model: nn.Module) -> bool:
    """Whether the whole model is compiled. Partial compilation shows only after a step."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    return torch_compat.is_compiled(model)


def _unwrapped_model(model: nn.Module) -> nn.Module:
    """Strips DDP and compile wrappers, so that tags use the model's own parameter names."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif isinstance(inner := getattr(model, "_orig_mod", None), nn.Module):
            model = inner
        else:
            return model


class UpdateGate:
    """Hooks the user's `optimizer.step()`, so that a bad update can be skipped.

    It calls `on_done` once all optimizers have stepped, or the step has been blocked.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        on_done: Callable[[], None],
        hooks: contextlib.ExitStack,
    ) -> None:
        self._optimizers, self._on_done = optimizers, on_done
        self._pending: set[Optimizer] = set()
        self._blocked: set[Optimizer] = set()
        for optimizer in optimizers:
            hooks.enter_context(optimizer.register_step_pre_hook(self._before_step))
            hooks.enter_context(optimizer.register_step_post_hook(self._after_step))

    def gradients(self) -> list[Tensor]:
        """Looks the gradients up anew each time, since weights may be unfrozen during a run."""
        grads = (grad for optimizer in self._optimizers for grad in _gradients(optimizer))
        return list({id(grad): grad for grad in grads}.values())

    def allow(self) -> None:
        self._blocked = set()
        self._pending = {optimizer for optimizer in self._optimizers if _gradients(optimizer)}

    def block(self) -> None:
        self._blocked = set(self._optimizers)
        self._on_done()

    def finish_pending(self) -> bool:
        """Ends the step if it still waits for an optimizer, and returns whether it did."""
        pending, self._pending = self._pending, set()
        if pending:
            self._on_done()
        return bool(pending)

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._drop_if_blocked(optimizer)
            return None

        # The closure runs the backward pass, so the guard's decision is known only after it.
        def guarded() -> Any:
            loss = closure()
            self._drop_if_blocked(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], guarded, *args[2:]), kwargs
        return args, kwargs | {"closure": guarded}

    def _drop_if_blocked(self, optimizer: Optimizer) -> None:
        # The gradients become None: with zeros, momentum and weight decay would move the weights.
        if optimizer in self._blocked:
            self._blocked.remove(optimizer)
            optimizer.zero_grad(set_to_none=True)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._pending == {optimizer}:
            self.finish_pending()
        self._pending.discard(optimizer)


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    return [weight.grad for weight in weights if weight.grad is not None]
