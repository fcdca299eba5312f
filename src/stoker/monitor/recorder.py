"""Computing the metrics that are due at each step, and writing each to its outputs."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from stoker import console
from stoker.config.settings import MonitorSettings
from stoker.dtensor import merge_across_stages, rank_and_size
from stoker.i18n import tr
from stoker.monitor import selection, weights
from stoker.monitor.activations import ActivationScales, AttentionLogits, ExpertLoads, routers_of
from stoker.monitor.weights import LocalGradients
from stoker.runs.log_writer import RunLog

# Where a metric goes beside metrics.jsonl, from a `*_format` setting: "log" is the terminal.
Formats = Sequence[str] | None
PLOTTED, EVERYWHERE = ["tensorboard"], ["log", "tensorboard"]


def is_on(formats: Formats) -> bool:
    return any(name != "none" for name in formats or ())


class Recorder:
    """Computes the monitor's metrics. Every rank calls it in this order at each step:

    `begin`, the forward and backward passes, `before_update`, the optimizer's step, `end`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        settings: MonitorSettings,
        batch_size: int | None = None,
        head_shard: tuple[int, int] = (0, 1),
        is_ignored: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self.model, self.optimizers, self.settings = model, optimizers, settings
        self.batch_size, self.head_shard = batch_size, head_shard
        self.parameters = {n: p for n, p in selection.trainable(model).items() if not is_ignored(n)}
        self.routers = routers_of(model)
        self.layers = selection.layer_modules(model)
        self.embedding = selection.embedding_name(model, self.parameters)
        self.embedding_norm = 0.0
        self._targets = self._selected(settings.target, settings.invert)
        rank_target = settings.stable_rank_target
        self._stable_rank_targets = (
            self._selected(rank_target, False) if rank_target else self._targets
        )
        self._hooks = contextlib.ExitStack()
        self._step_ended = time.perf_counter()

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters.values())).device

    def _selected(self, patterns: Sequence[str] | None, invert: bool) -> dict[str, Tensor]:
        # A pattern may match only in another stage of a pipeline.
        all_names = merge_across_stages(dict.fromkeys(self.parameters))
        names = selection.select(all_names, patterns, invert)
        return {name: self.parameters[name] for name in names if name in self.parameters}

    def _every(self, interval: int) -> bool:
        return interval > 0 and self.step % interval == 0

    def _due(self, formats: Formats) -> bool:
        return is_on(formats) and self._every(self.settings.step_interval)

    @property
    def reads_health(self) -> bool:
        """Whether this step records per-layer activations, gradients and update sizes."""
        interval = self.settings.health_interval
        return self._every(interval) or (interval > 0 and self.step == 1)

    @property
    def reads_attention(self) -> bool:
        """Whether this step records attention logits, and so must not run compiled."""
        return self._due(self.settings.max_attention_logit_format)

    def begin(self, step: int) -> None:
        """Installs the hooks that this step needs. Other steps pay nothing for them."""
        settings = self.settings
        self.step = step
        self._hooks.close()
        self._losses: list[Tensor] = []
        # Each reading is (values, formats, whether it is local to this rank).
        self._readings: list[tuple[dict[str, float], Sequence[str], bool]] = []
        self._updates: weights.UpdateSizes | None = None
        watched: set[str] = set()
        if self._due(settings.device_local_norm_format):
            watched |= self.parameters.keys()
        if self._due(settings.local_norm_format):
            watched |= self._targets.keys()
        if settings.use_local_norm or settings.use_checkpoint_health_monitor:
            watched.add(self.embedding)
        self._local_gradients = (
            LocalGradients(self.model, watched, self._hooks) if watched else None
        )
        self._scales = self._logits = self._loads = None
        self.saw_no_layer = False
        if self.routers and self.reads_health:
            self._loads = ExpertLoads(self.routers, self._hooks)
        if self.reads_health or self.reads_attention:
            self._scales = ActivationScales(self.layers, self.device, self._hooks)
        if self.reads_attention:
            self._logits = AttentionLogits(self.layers, self.head_shard, self._hooks)

    def add_local_loss(self, loss: Tensor) -> None:
        """Takes one micro-batch's mean loss on this rank."""
        self._losses.append(loss.detach().float().mean())

    def add(
        self, values: dict[str, float], formats: Formats = PLOTTED, is_local: bool = False
    ) -> None:
        self._readings.append((values, formats or (), is_local))

    @torch.no_grad()
    def before_update(self, loss_scale: float, will_update: bool, unscaled: bool = False) -> None:
        """Reads the hooks. Call it after the last backward pass, and before clipping.

        `unscaled` says that the gradients have since been divided by `loss_scale`.
        """
        self._hooks.close()
        if self._local_gradients is not None:
            self._add_local_norms(self._local_gradients.read(loss_scale))
        self._add_local_losses()
        if self._logits is not None:
            self.add(logits := self._logits.read(), self.settings.max_attention_logit_format)
            if not logits:
                console.note_once(
                    tr("No attention logit is recorded: this model's attention does not use SDPA.")
                )
        if self._loads is not None:
            self.add(self._loads.read())
        scales = self._scales.read() if self._scales is not None else None
        self.saw_no_layer = scales == {}
        if scales is not None and self.reads_health:
            norms = weights.layer_gradient_norms(self.parameters, 1.0 if unscaled else loss_scale)
            self.add(scales | norms)
            self._updates = (
                weights.UpdateSizes(self.parameters, self.optimizers) if will_update else None
            )

    def cancel_update(self) -> None:
        """Cancels the measurement of an update that was skipped after all."""
        self._updates = None

    def _add_local_norms(self, norms: dict[str, float]) -> None:
        settings = self.settings
        if self._due(settings.local_norm_format):
            values = {f"local_norm/{name}": norms[name] for name in self._targets if name in norms}
            self.add(values, settings.local_norm_format, is_local=True)
        if self._due(settings.device_local_norm_format) and norms:
            values = {"device_local_norm": math.hypot(*norms.values())}
            self.add(values, settings.device_local_norm_format, is_local=True)
        self.embedding_norm = norms.get(self.embedding, 0.0)
        if settings.use_local_norm:
            self.add({"embedding_local_norm": self.embedding_norm}, EVERYWHERE, is_local=True)

    def _add_local_losses(self) -> None:
        mean_formats = self.settings.local_loss_format
        sum_formats = self.settings.device_local_loss_format
        if not (self._due(mean_formats) or self._due(sum_formats)) or not self._losses:
            return
        losses = torch.stack(self._losses).tolist()
        if self._due(mean_formats):
            self.add({"local_lm_loss": sum(losses) / len(losses)}, mean_formats, is_local=True)
            if "log" in (mean_formats or ()):
                self._print([("micro_local_lm_loss", loss) for loss in losses])
        if self._due(sum_formats):
            self.add({"device_accum_local_lm_loss": sum(losses)}, sum_formats, is_local=True)

    @torch.no_grad()
    def end(self, log: RunLog) -> list[str]:
        """Writes the step's readings. Returns the parameters that differ between replicas."""
        settings = self.settings
        _, ranks = rank_and_size()
        if self._updates is not None:
            self.add(self._updates.read())
        if self._due(settings.optimizer_state_format):
            moments = weights.moment_norms(self._targets, self.optimizers)
            self.add(moments, settings.optimizer_state_format)
        if self._due(settings.weight_state_format):
            norm = weights.grouped_norms(("weight_norm", p) for p in self.parameters.values())
            self.add(norm, settings.weight_state_format)
        if is_on(settings.stable_rank_format) and self._every(settings.stable_rank_step_interval):
            values = weights.stable_ranks(self._stable_rank_targets, settings.power_iteration_num)
            self.add(values, settings.stable_rank_format)
        began = self._step_ended
        self._step_ended = time.perf_counter()
        if settings.throughput_baseline and self.batch_size and self._due(EVERYWHERE):
            speed = self.batch_size / ranks / (self._step_ended - began)
            self.add({"throughput_linearity": speed / settings.throughput_baseline}, EVERYWHERE)
        drifted = []
        if ranks > 1 and self._every(settings.replica_interval):
            drifted = weights.drifted_parameters(self.parameters)
            self.add({"drifted_parameters": len(drifted)})
        self._write(log)
        return drifted

    def _write(self, log: RunLog) -> None:
        logged: dict[str, float] = {}
        plotted, printed = [], []
        for values, formats, is_local in self._readings:
            if is_local or log.rank == 0:
                logged |= values
                if "tensorboard" in formats:
                    plotted += list(values)
                if "log" in formats:
                    printed += list(values.items())
        log.metrics(self.step, logged, plotted, is_local=True)
        self._print(printed)

    def _print(self, values: list[tuple[str, float]]) -> None:
        if values and rank_and_size()[0] == 0:
            step = tr("step {step}", step=self.step)
            console.say("\n".join(f"{step} {tag}: {value:.6g}" for tag, value in values))

    def close(self) -> None:
        self._hooks.close()
