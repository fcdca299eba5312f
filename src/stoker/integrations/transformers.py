"""The monitor as a callback of the Transformers Trainer."""

import contextlib
import inspect
import os
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from stoker.errors import StokerError
from stoker.monitor.monitor import Monitor, monitor_settings, resume_monitor

STATE_KEY = "stoker.Monitor"


class MonitorCallback(TrainerCallback):
    """`Trainer(callbacks=[MonitorCallback("runs/mine")])`. `options` are those of `Monitor`.

    No callback event carries the loss, or falls between the backward pass and clipping. So during
    a run this wraps the Trainer's `training_step`, which ends at that point and returns the loss.
    """

    def __init__(
        self,
        out: str | os.PathLike[str] = "runs/monitor",
        *,
        global_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        monitor_settings(options)  # A mistake should show before the model is loaded.
        self._out, self._batch_size, self._options = out, global_batch_size, options
        self._monitor: Monitor | None = None
        self._undo = contextlib.ExitStack()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any
    ) -> None:
        self.on_train_end()  # A previous run that raised did not clean up.
        trainer = _calling_trainer()
        if trainer.is_deepspeed_enabled:
            raise StokerError("MonitorCallback cannot read the gradients that DeepSpeed keeps.")
        size = self._batch_size or trainer.get_total_train_batch_size(args)
        self._monitor = Monitor(
            trainer.model, trainer.optimizer, self._out, global_batch_size=size, **self._options
        )
        self._undo.callback(self._monitor.close)
        resume_monitor(self._monitor, state.stateful_callbacks.get(STATE_KEY), state.global_step)
        self._undo.callback(setattr, trainer, "training_step", trainer.training_step)
        trainer.training_step = _monitored_step(trainer, self._monitor)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        # This goes into checkpoints. ExportableState would be restored only at the user's request.
        if self._monitor is not None:
            state.stateful_callbacks[STATE_KEY] = self._monitor.state_dict()

    def on_evaluate(self, *_: Any, metrics: dict[str, float], **__: Any) -> None:
        if self._monitor is not None and "eval_loss" in metrics:
            self._monitor.log(val_loss=metrics["eval_loss"])

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._undo.close()
        self._monitor = None


def _monitored_step(trainer: Trainer, monitor: Monitor) -> Callable[..., Tensor]:
    training_step, accelerator = trainer.training_step, trainer.accelerator
    micro_losses: list[Tensor] = []  # Each is pre-divided, so their sum is the step's mean.

    def step(*args: Any, **kwargs: Any) -> Tensor:
        loss = training_step(*args, **kwargs)
        micro_losses.append(loss.detach())
        if accelerator.sync_gradients:
            for micro_loss in micro_losses:
                monitor.add_loss(micro_loss.float() * len(micro_losses))
            micro_losses.clear()
            scaler = accelerator.scaler
            monitor.step(loss_scale=1.0 if scaler is None else scaler.get_scale())
        return loss

    return step


def _calling_trainer() -> Trainer:
    """Callbacks are not passed the Trainer, so it is found on the call stack."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), Trainer):
            return caller
        frame = frame.f_back
    raise StokerError("MonitorCallback works in a transformers.Trainer. Elsewhere use Monitor.")
