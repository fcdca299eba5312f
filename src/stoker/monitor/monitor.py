"""The monitor and the guards, for any PyTorch loop."""

import atexit
import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoker import console, torch_compat
from stoker.config.parsing import checked
from stoker.config.settings import MonitorSettings
from stoker.distributed.dtensor import (
    gathered,
    local_squared_norms,
    rank_and_size,
    reduced,
    stacked,
)
from stoker.errors import StokerError, require_version
from stoker.extras import note_missing
from stoker.monitor.blame import first_non_finite
from stoker.monitor.guard import Guard, Verdict
from stoker.monitor.recorder import Recorder
from stoker.monitor.reporting import report_drift, report_skip
from stoker.monitor.selection import trainable
from stoker.monitor.updates import UpdateGate
from stoker.monitor.writers import RunLog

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
            raise StokerError("throughput_baseline needs global_batch_size, in sequences a step.")
        self._model = _unwrapped(model)
        _require_readable(self._model)
        if settings.print_struct:
            if rank_and_size()[0] == 0:
                console.say("\n".join(trainable(self._model)))
            raise SystemExit(0)
        given = optimizer if isinstance(optimizer, Sequence) else [optimizer]
        self._optimizers = [_innermost(each) for each in given]
        self._recorder = Recorder(self._model, self._optimizers, settings, global_batch_size)
        if _is_compiled(model):
            self._leave_layers_alone()
        self._guard = Guard(settings)
        self._log = RunLog(Path(out))
        if self._log.rank == 0:
            note_missing("tensorboard")
        self._losses: list[Tensor] = []
        self._hooks = contextlib.ExitStack()
        self._gate = UpdateGate(self._optimizers, self._end_step, self._hooks)
        self.steps: int = gathered(self._log.last_step)[0]
        self._recorder.begin(self.steps + 1)
        atexit.register(self._log.close)

    def add_loss(self, loss: Tensor | float) -> None:
        """With accumulation, each micro-batch's mean loss; `step` then needs none."""
        loss = torch.as_tensor(loss, device=self._recorder.device)
        self._losses.append(loss.detach().float().mean())

    def step(
        self,
        loss: Tensor | float | None = None,
        *,
        loss_scale: float = 1.0,
        unscaled: bool = False,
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
        hooked_late = self._gate.stop_waiting()
        self.steps += 1
        mean_loss, grad_norm = self._loss_and_norm(gradients)
        grad_norm /= 1.0 if unscaled else loss_scale
        rates = self._rates()
        self._log.metrics(self.steps, {"loss": mean_loss, "lr": rates[0], "grad_norm": grad_norm})
        verdict = self._guard.judge(self.steps, mean_loss, grad_norm, scaled=loss_scale > 1)
        # At a rate of 0, where warm-ups start, every update would count as lost to rounding.
        will_update = not verdict.skip and any(rate != 0 for rate in rates)
        self._recorder.before_update(loss_scale, will_update, unscaled)
        if self._recorder.saw_no_layer and not hooked_late:
            self._leave_layers_alone()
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

    def _leave_layers_alone(self) -> None:
        """Hooks do not fire in compiled code, and changing them causes a recompile."""
        self._recorder.layers = {}

    def _rates(self) -> list[float | None]:
        """Each parameter group's learning rate; None where the optimizer chooses its own."""
        rates = [group.get("lr") for each in self._optimizers for group in each.param_groups]
        return [None if rate is None else float(rate) for rate in rates]

    @torch.no_grad()
    def _loss_and_norm(self, gradients: list[Tensor]) -> tuple[float, float]:
        """All-reduced, so that every rank makes the same decision."""
        losses, self._losses = self._losses, []
        for each in losses:
            self._recorder.add_local_loss(each)
        loss = torch.stack(losses).mean() / rank_and_size()[1]
        total, square = reduced(stacked([loss, local_squared_norms(gradients).sum()])).tolist()
        return total, square**0.5

    def _report(self, verdict: Verdict) -> None:
        if verdict.skip:
            blame = first_non_finite(self._model) if verdict.skip == "non_finite" else {}
            report_skip(self._log, self.steps, verdict, **blame)
        if verdict.rollback_reason:
            # We cannot roll back the user's loop, and its data may simply have changed.
            self._log.event(self.steps, "trouble", explanation=verdict.rollback_reason)
            self._warn(f"{verdict.rollback_reason}. Consider going back to a checkpoint")
            self._guard.forget()

    def _warn(self, text: str) -> None:
        if self._log.rank == 0:
            console.note(f"Step {self.steps:,}: {text}.")

    def _end_step(self) -> None:
        if drifted := self._recorder.end(self._log):
            self._warn(report_drift(self._log, self.steps, drifted))
        self._recorder.begin(self.steps + 1)

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "steps": self.steps, "guard": self._guard.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Rolls back to that step, and drops the metrics logged after it."""
        require_version(state.get("version"), STATE_VERSION, "The monitor's state")
        self._gate.stop_waiting()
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


def take_up(monitor: Monitor, state: dict[str, Any] | None, steps_taken: int) -> None:
    """Resumes within a framework's run, whose checkpoint may lack the monitor's `state`."""
    if steps_taken:
        monitor.load_state_dict(state or monitor.state_dict() | {"steps": steps_taken})
    elif monitor.steps and rank_and_size()[0] == 0:
        console.note(f"The monitor's folder holds {monitor.steps:,} steps; this run follows them.")


def monitor_settings(options: dict[str, Any]) -> MonitorSettings:
    """Checked as the flags are."""

    def as_text(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [str(item) for item in value]
        return None if value is None else str(value)

    values = checked({f"monitor.{name}": as_text(value) for name, value in options.items()}, "")
    return MonitorSettings(**{name.removeprefix("monitor."): v for name, v in values.items()})


def _require_readable(model: nn.Module) -> None:
    # By FSDP1's mark on the weights, since Lightning hands over the module inside the wrapper.
    if any(getattr(weight, "_fsdp_flattened", False) for weight in model.parameters()):
        raise StokerError("The monitor cannot read FSDP1's flattened weights. Use fully_shard.")
    if not trainable(model):
        raise StokerError("The model has no parameter with requires_grad, so nothing to monitor.")


def _innermost(optimizer: Optimizer) -> Optimizer:
    """Accelerate and Lightning wrap the optimizer that has the hooks."""
    inner = getattr(optimizer, "optimizer", None)
    return _innermost(inner) if isinstance(inner, Optimizer) else optimizer


def _is_compiled(model: nn.Module) -> bool:
    """Whether the whole model is compiled. Partial compilation shows only after a step."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    return torch_compat.is_compiled(model)


def _unwrapped(model: nn.Module) -> nn.Module:
    """Strips DDP and compile wrappers, so that tags use the model's own parameter names."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif isinstance(inner := getattr(model, "_orig_mod", None), nn.Module):
            model = inner
        else:
            return model
