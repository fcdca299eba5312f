"""The training loop, for every layout."""

import contextlib
import time
from dataclasses import dataclass

import torch
from torch import Tensor

from stoker.config import Settings
from stoker.data.batches import Batch
from stoker.data.shuffle import derive_seed
from stoker.monitor.guard import Verdict
from stoker.monitor.writers import RunLog
from stoker.optim.schedules import rate_factor
from stoker.sharding import local
from stoker.train.checkup import Checkup
from stoker.train.layout import Layout
from stoker.train.progress import RunProgress
from stoker.train.recovery import go_back
from stoker.train.signals import StopRequest
from stoker.train.state import RunState
from stoker.train.watch import Watch


@dataclass
class Trainer:
    settings: Settings
    layout: Layout
    state: RunState
    watch: Watch
    log: RunLog

    def run(self, progress: RunProgress, checkup: Checkup, stop: StopRequest) -> int:
        """Returns the signal that ended the run early, or 0."""
        settings, state, log = self.settings, self.state, self.log
        if state.step == 0 and settings.data.format != "text" and settings.model.init_from:
            state.validation.before_tuning(state.model, log)
        if state.validation.first_loss is not None:
            checkup.baselines["val_loss_before_tuning"] = state.validation.first_loss
        clock, tokens_since_clock = time.perf_counter(), 0
        while True:
            batch = self.watch.next_batch()
            row, verdict = self.train_step(batch)
            step, tokens_since_clock = state.step, tokens_since_clock + batch.tokens
            last = step == settings.train.steps

            if step == 1 or last or step % settings.log.every == 0:
                now = time.perf_counter()
                row["tokens_per_s"] = tokens_since_clock / (now - clock)
                clock, tokens_since_clock = now, 0
                log.metrics(step, row)
                progress.step(step, row)

            if not verdict.skip:
                checkup.after_update(step, row)
            if trouble := self.watch.end_step(verdict, log):
                go_back(state, trouble, log)
                checkup.rewind(state.step)
                continue

            val_loss, is_best = None, False
            if last or step % settings.eval.every == 0:
                val_loss, is_best = state.validation.run(state.model, step, log, progress)
                checkup.after_validation(step, val_loss)
            if last:
                state.validation.run_test(state.model, step, log)

            (signal,) = self.layout.world.highest(stop.signal)
            ending = last or signal > 0
            state.saver.raise_if_failed()
            if ending or is_best or step % settings.checkpoint.every == 0:
                state.save(log, val_loss, self.watch.health(val_loss), in_background=not ending)
            if ending:
                return 0 if last else int(signal)

    def train_step(self, batch: Batch) -> tuple[dict[str, float], Verdict]:
        state, optim, scale = self.state, self.settings.optim, self.state.loss_scale.value
        state.step, state.tokens = state.step + 1, state.tokens + batch.tokens
        with self.watch.observing_passes():
            own_loss = self._accumulate_gradients(batch)
        gradients = [p.grad for p in state.model.parameters() if p.grad is not None]
        loss, scaled_norm = self.layout.loss_and_norm(own_loss, gradients)
        grad_norm = scaled_norm / scale

        verdict = self.watch.judge(loss, grad_norm, lambda: self._replay(batch), self.log)
        steps = self.settings.train.steps
        factor = rate_factor(self.settings.schedule, state.step, steps, state.updates)
        if not verdict.skip:
            clipping = optim.clip / grad_norm if 0 < optim.clip < grad_norm else 1.0
            if clipping != scale:
                torch._foreach_mul_([local(each) for each in gradients], clipping / scale)
            state.optimizers.step(state.step, factor)
            state.updates += 1
        state.loss_scale.update(overflowed=verdict.skip == "overflow")
        state.model.zero_grad()

        row = {
            "tokens": state.tokens,
            "loss": loss,
            "lr": optim.lr * factor,
            "grad_norm": grad_norm,
        }
        return row | ({"loss_scale": scale} if state.loss_scale.enabled else {}), verdict

    def _accumulate_gradients(self, batch: Batch) -> Tensor:
        """Every target weighs the same, however the batch is split. Returns this rank's share."""
        layout, model = self.layout, self.state.model
        (targets,) = layout.world.total(batch.target_count / layout.tensor_size)
        self.watch.start_work()
        self._start_passes()
        total = torch.zeros((), device=layout.compute.device)
        for micro_batch in batch.micro_batches:
            last = micro_batch is batch.micro_batches[-1]
            with layout.summing_gradients(model) if last else contextlib.nullcontext():
                with layout.compute.autocast():
                    nats = model(*micro_batch.to(layout.compute.device))
                loss = nats / max(round(targets), 1)
                (loss * self.state.loss_scale.value).backward()
                self.watch.end_micro_batch(nats, len(micro_batch.targets), last)
            total += loss.detach()
        return total

    def _start_passes(self) -> None:
        self.state.model.train()
        # Dropout follows from the seed and the step, so a checkpoint needs no random state.
        seed = derive_seed(self.settings.train.seed, self.state.step, self.layout.data_rank)
        torch.manual_seed(seed)

    def _replay(self, batch: Batch) -> None:
        layout, model = self.layout, self.state.model
        self._start_passes()
        with layout.uncompiled(model), layout.evaluating(model), layout.compute.autocast():
            for micro_batch in batch.micro_batches:
                model(*micro_batch.to(layout.compute.device))
