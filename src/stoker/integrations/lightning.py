"""The monitor as a Lightning callback."""

import os
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor
from torch.optim import Optimizer

from stoker.errors import StokerError
from stoker.monitor.monitor import Monitor, monitor_settings, resume_monitor

VALIDATION_LOSSES = ("val_loss", "val/loss", "valid_loss", "validation_loss")


class MonitorCallback(Callback):
    """`Trainer(callbacks=[MonitorCallback("runs/mine")])`. `options` are those of `Monitor`."""

    def __init__(
        self,
        out: str | os.PathLike[str] = "runs/monitor",
        *,
        global_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        self._settings = monitor_settings(options)
        self._out, self._batch_size, self._options = out, global_batch_size, options
        self._monitor: Monitor | None = None
        self._state: dict[str, Any] = {}
        self._has_gradients = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(trainer.strategy, DeepSpeedStrategy):
            raise StokerError("MonitorCallback cannot read the gradients that DeepSpeed keeps.")
        if not pl_module.automatic_optimization:
            raise StokerError(
                "Under manual optimization no callback runs before your clipping. "
                "Call stoker.Monitor's step in training_step, after manual_backward."
            )

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # The monitor is created at the first batch, since not every loader states its batch size.
        if self._monitor is not None:
            return
        size = self._batch_size
        if size is None and self._settings.throughput_baseline:
            replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
            size = extract_batch_size(batch) * trainer.accumulate_grad_batches * replicas
        self._monitor = Monitor(
            pl_module, trainer.optimizers, self._out, global_batch_size=size, **self._options
        )
        resume_monitor(self._monitor, self._state, trainer.global_step)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._monitor is not None:
            # Lightning has already divided the loss by the accumulation steps, and loss-scaled it.
            factor = trainer.accumulate_grad_batches / _loss_scale(trainer)
            self._monitor.add_loss(loss.detach().float() * factor)
            self._has_gradients = True

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        """Runs before clipping. Gradients are unscaled by now, except for a fused optimizer."""
        if self._monitor is not None and self._has_gradients:
            fused = getattr(optimizer, "_step_supports_amp_scaling", False)
            self._monitor.step(loss_scale=_loss_scale(trainer), unscaled=not fused)
            self._has_gradients = False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        logged = trainer.callback_metrics
        name = next((name for name in VALIDATION_LOSSES if name in logged), None)
        if self._monitor is not None and name is not None:
            self._monitor.log(val_loss=float(logged[name]))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._close()

    def _close(self) -> None:
        if self._monitor is not None:
            self._state = self._monitor.state_dict()
            self._monitor.close()
            self._monitor, self._has_gradients = None, False

    def state_dict(self) -> dict[str, Any]:
        return self._state if self._monitor is None else self._monitor.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict


def _loss_scale(trainer: Trainer) -> float:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return 1.0 if scaler is None else scaler.get_scale()
