"""The reference twin of `stoker doctor --prove`: our decoder and recipe, on a script's batches."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from stoker import console
from stoker.config.presets import block_parameter_count, complete_model, table_parameter_count
from stoker.config.recipe import DataFacts
from stoker.config.settings import Settings
from stoker.data.batches import Batch, Collator, MicroBatch
from stoker.device import choose_compute, restoring_random_state
from stoker.distributed.layout import Layout
from stoker.distributed.world import join_world
from stoker.doctor.proof.twins import NAMES, Reference, Twin
from stoker.kernels.attention import Documents
from stoker.monitor.writers import RunLog
from stoker.objectives.pretrain import Pretraining
from stoker.planner.memory import Machine
from stoker.trainer.loop import Trainer
from stoker.trainer.monitoring import TrainerMonitor
from stoker.trainer.resolve import resolve
from stoker.trainer.run_folder import RunFolder
from stoker.trainer.state import RunState


class _RecordedBatches(Pretraining):
    def __init__(self, settings: Settings, wanted: Reference) -> None:
        self.settings, self.wanted = settings, wanted
        self.collate = Collator(wanted.vocab_size, settings.train.micro_batch_size)

    def batch(self, numbers: range) -> Batch:
        steps = self.wanted.training
        parts = [self.flattened(each) for each in steps[numbers.start // len(numbers) % len(steps)]]
        return Batch(parts, sum(each.tokens.numel() for each in parts))

    def batches_an_epoch(self) -> float:
        return len(self.wanted.training)

    def flattened(self, recorded: Tensor) -> MicroBatch:
        """Each row is one document, from its first real token to its last target."""
        rows = []
        for row in recorded.numpy().astype(np.int64).transpose(1, 0, 2):
            if len(places := np.flatnonzero(row[1] >= 0)):
                start = min(int(np.argmax(row[0] != self.wanted.pad)), places[0])
                rows.append(row[:, start : places[-1] + 1])
        tokens, targets = np.concatenate(rows, axis=1)
        lengths = [row.shape[1] for row in rows]
        positions = np.concatenate([np.arange(length) for length in lengths])
        documents = Documents.of_lengths(lengths, self.settings.train.seq_len)
        return self.collate.flat(tokens, targets, targets >= 0, positions, documents)

    def origin(self, numbers: range) -> dict[str, Any]:
        return {}


def _draft(wanted: Reference) -> Settings:
    """As wide as the script's model, with as many layers as come nearest to its size."""
    batches = [each for step in wanted.training for each in step]
    longest = max(each.size(2) for each in [*batches, *(each for _, each in wanted.held_out)])
    draft = Settings().changed(
        {
            "model.vocab_size": wanted.vocab_size,
            "model.width": wanted.width + -wanted.width % 8,
            "model.tied": wanted.tied,
            "model.context": longest,
            "train.seq_len": longest,
            "train.batch_size": max(
                sum(each.size(1) for each in batches) // len(wanted.training), 1
            ),
            "train.steps": len(wanted.training),
            "train.objective": "pretrain",
            "data.format": "text",
            "train.compile": "never",  # The script's batches may all differ in shape.
        }
    )
    model = complete_model(draft.model)
    layers = round(
        (wanted.parameters - table_parameter_count(model)) / block_parameter_count(model)
    )
    return draft.changed({"model.layers": max(layers, 1)})


def train_reference(wanted: Reference) -> Twin:
    wanted.training = [step for step in wanted.training if step]
    draft, twin = _draft(wanted), Twin([], {})
    with contextlib.ExitStack() as held:
        folder = Path(held.enter_context(tempfile.TemporaryDirectory()))
        world = held.enter_context(join_world(draft.parallel))
        with console.muted():
            facts = DataFacts(wanted.vocab_size, training_tokens=0)
            machine = Machine.of(choose_compute(draft.train, training=True), world.size)
            settings = resolve(draft, facts, machine)
            layout = Layout(settings, choose_compute(settings.train, training=True), world)
        held.enter_context(restoring_random_state(layout.compute.device))
        objective = _RecordedBatches(settings, wanted)
        state = RunState.build(settings, objective, layout, RunFolder(folder))
        held.callback(state.close)
        state.restore(None)
        log = held.enter_context(contextlib.closing(RunLog(folder, 0)))
        monitor = TrainerMonitor(state, layout, objective)
        trainer = Trainer(settings, layout, objective, state, monitor, log)
        label = NAMES["reference"].translated()
        show = held.enter_context(console.progress_bar(label, settings.train.steps))
        while state.step < settings.train.steps:
            monitor.begin_step()
            monitor.batch_arrived(batch := next(state.batches))
            with console.muted():  # The guard's notes are about our run, not the user's.
                row, verdict = trainer.train_step(batch)
                monitor.end_step(verdict, log)
            twin.curve.append(row["loss"])
            show(state.step)
        with layout.evaluating(state.model):
            for name, recorded in wanted.held_out:
                micro_batch = objective.flattened(recorded).to(layout.compute.device)
                total = objective.loss(state.model, micro_batch).total.item()
                twin.held_out[name] = total / objective.weight(micro_batch)
    return twin
