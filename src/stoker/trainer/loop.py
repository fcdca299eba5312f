"""The training loop, for every objective and every parallel layout."""

import math
import time
from dataclasses import dataclass

import torch
from torch import Tensor

from stoker import torch_compat
from stoker.config.settings import Settings
from stoker.data.batches import Batch, MicroBatch
from stoker.data.shuffle import derive_seed
from stoker.device import seed_device, start_reading
from stoker.distributed.dtensor import local
from stoker.distributed.layout import Layout
from stoker.errors import RewardError
from stoker.model.overflow import Fp16Overflow
from stoker.monitor.guard import Verdict
from stoker.monitor.writers import RunLog
from stoker.objectives.objective import Objective
from stoker.optim.schedules import rate_factor
from stoker.trainer.checkup import Checkup
from stoker.trainer.monitoring import TrainerMonitor
from stoker.trainer.progress import RunProgress
from stoker.trainer.rollback import roll_back
from stoker.trainer.signals import StopRequest
from stoker.trainer.state import RunState


@dataclass
class Trainer:
    settings: Settings
    layout: Layout
    objective: Objective
    state: RunState
    monitor: TrainerMonitor
    log: RunLog

    def run(self, progress: RunProgress, checkup: Checkup, stop: StopRequest) -> int:
        """Returns the signal that ended the run early, or 0."""
        settings, state, log = self.settings, self.state, self.log
        if state.step == 0 and settings.model.init_from:
            state.validation.before_tuning(state.model, log)
        if state.validation.first_loss is not None:
            checkup.baselines["val_loss_before_tuning"] = state.validation.first_loss
        clock, tokens_since_clock = time.perf_counter(), 0
        while True:
            self.monitor.begin_step()
            batch = self._next_batch()
            row, verdict = self.train_step(batch)
            step, tokens_since_clock = state.step, tokens_since_clock + batch.tokens
            last = step == settings.train.steps

            if step == 1 or last or step % settings.log.every == 0:
                now = time.perf_counter()
                row["tokens_per_s"] = tokens_since_clock / (now - clock)
                clock, tokens_since_clock = now, 0
                log.metrics(step, row)
                progress.step(step, row, state.skipped)

            if not verdict.skip:
                checkup.after_update(step, row)
            if trouble := self.monitor.end_step(verdict, log):
                roll_back(state, trouble, log)
                checkup.rewind(state.step)
                continue

            val_loss, is_best = None, False
            if last or step % settings.eval.every == 0:
                self.objective.follow(step, state.tokens)
                val_loss, is_best = state.validation.run(state.model, step, log, progress)
                checkup.after_validation(step, val_loss)
                last = last or state.validation.is_out_of_patience
            if last:
                state.validation.run_test(state.model, step, log)

            signal, save_failed = self.layout.world.highest(stop.signal, state.saver.has_failed)
            ending = last or signal > 0
            if save_failed:
                state.saver.wait()
            if ending or is_best or step % settings.checkpoint.every == 0:
                state.save(log, val_loss, self.monitor.health(val_loss), in_background=not ending)
            if ending:
                return 0 if last else int(signal)

    def _next_batch(self) -> Batch:
        batches = self.state.batches
        self.monitor.batch_arrived(batch := next(batches))
        self.objective.follow(self.state.step, self.state.tokens)
        try:
            return self.objective.roll_out(batch, self.state.model, self.layout)
        except RewardError:
            batches.seek(batches.cursor - 1)  # The run saves, and resumes with this batch.
            raise

    def train_step(self, batch: Batch) -> tuple[dict[str, float], Verdict]:
        """Returns the step's row of metrics, and what the guard made of it."""
        state, optim, scaler = self.state, self.settings.optim, self.state.loss_scaler
        state.step, state.tokens = state.step + 1, state.tokens + batch.tokens
        with self.monitor.observing_passes():
            own_metrics = self._accumulate_gradients(batch)
        gradients = [p.grad for p in state.model.parameters() if p.grad is not None]
        totals = self.layout.norm_and_sums(state.model, scaler.value, list(own_metrics.values()))
        read_totals = start_reading(totals)
        self.monitor.recorder.before_update(scaler.value, will_update=True)

        # `skip` stays on the device, so the update is queued without a GPU sync.
        grad_norm, loss = totals[:2]
        skip = state.guard.will_skip(loss, grad_norm, scaler.overflow_is_expected)
        clipping = (optim.clip / grad_norm).nan_to_num(1.0).clamp(max=1.0) if optim.clip else 1.0
        gradient_factor = torch.where(skip, 1.0, clipping / scaler.value)
        torch_compat.foreach_mul_([local(each) for each in gradients], gradient_factor)
        steps = self.settings.train.steps
        factor = rate_factor(self.settings.schedule, state.step, steps, state.updates)
        state.optimizers.step(state.step, factor, skip)

        read = dict(zip(["grad_norm", *own_metrics], read_totals(), strict=True))
        row = {"tokens": state.tokens, "loss": read["loss"], "lr": optim.lr * factor, **read}
        row |= batch.metrics
        # A lower loss scale can cure an overflow in the backward pass, but not in the forward pass.
        unscalable = row["loss"] if scaler.overflow_is_expected else row["loss"] + row["grad_norm"]
        if self.layout.compute.may_widen and not math.isfinite(unscalable):
            raise Fp16Overflow
        verdict = self.monitor.judge(
            row["loss"], row["grad_norm"], lambda: self._replay(batch), self.log
        )
        state.updates += not verdict.skip
        if scaler.enabled:
            row["loss_scale"] = scaler.value
        scaler.update(overflowed=verdict.skip == "overflow")
        self.layout.zero_gradients(state.model)
        return row, verdict

    def _accumulate_gradients(self, batch: Batch) -> dict[str, Tensor]:
        """Returns this rank's part of the step's mean loss, and of the objective's metrics."""
        layout, objective, model = self.layout, self.objective, self.state.model
        # Normalising by the global weight makes the result independent of the micro-batch split.
        micro_batches, scale = batch.micro_batches, self.state.loss_scaler.value
        own = sum(map(objective.weight, micro_batches)), sum(len(m.targets) for m in micro_batches)
        global_weight, targets = (total or 1 for total in layout.total(*own))
        micro_batches = self.state.balancing.start_step(micro_batches, scale / targets)

        def loss_of(micro_batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
            loss, metrics = objective.loss(model, layout.start_pass(micro_batch))
            self.monitor.add_local_loss(loss, objective.weight(micro_batch))
            means = {name: each / global_weight for name, each in {"loss": loss, **metrics}.items()}
            return means["loss"] * scale, means

        self.monitor.start_work()
        self._start_passes()
        layout.cast_weights()
        means = layout.run_passes(model, micro_batches, loss_of, on_done=self.monitor.end_work)
        return means | self.state.balancing.end_step()

    def _start_passes(self) -> None:
        self.state.model.train()
        # Dropout follows from the seed and the step, so a checkpoint needs no random state.
        seed = derive_seed(self.settings.train.seed, self.state.step, *self.layout.dropout_place)
        seed_device(self.layout.compute.device, seed)

    def _replay(self, batch: Batch) -> None:
        """The forward passes again, for the monitor to find where a NaN began."""
        layout, model = self.layout, self.state.model
        self._start_passes()
        with layout.evaluating(model):
            for micro_batch in batch.micro_batches:
                self.objective.loss(model, micro_batch.to(layout.compute.device))
