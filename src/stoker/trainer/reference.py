"""The reference run of `stoker doctor --prove`: our decoder and recipe, on a script's batches."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from stoker import console
from stoker.config.settings import Settings
from stoker.data.batches import Batch, Collator, MicroBatch
from stoker.data.run_data import DataFacts
from stoker.device import choose_compute, restoring_random_state
from stoker.distributed.parallelism import Parallelism
from stoker.distributed.world import join_world
from stoker.doctor.experiments.twins import TWIN_NAMES, Reference
from stoker.doctor.observe.record import Twin
from stoker.kernels.attention import Documents
from stoker.models.native.presets import complete_model
from stoker.models.size import block_parameter_count, embedding_and_head_parameter_count
from stoker.objectives.pretrain import Pretraining
from stoker.planner.memory import Machine
from stoker.recipe.resolve import resolve
from stoker.runs.folder import RunFolder
from stoker.runs.log_writer import RunLog
from stoker.trainer.loop import Trainer
from stoker.trainer.state import TrainState


class _RecordedBatches(Pretraining):
    def __init__(self, settings: Settings, recording: Reference) -> None:
        self.settings, self.recording = settings, recording
        self.collate = Collator(recording.vocab_size, settings.train.micro_batch_size)

    def batch(self, indices: range) -> Batch:
        steps = self.recording.training
        parts = list(map(self.packed, steps[indices.start // len(indices) % len(steps)]))
        return Batch(parts, sum(part.tokens.numel() for part in parts))

    def batches_per_epoch(self) -> float:
        return len(self.recording.training)

    def packed(self, recorded: Tensor) -> MicroBatch:
        """Packs a recorded batch, [2 (inputs, targets), rows, time], without its padding.

        Each row is one document, from its first real token to its last target.
        """
        rows = []
        for row in recorded.numpy().astype(np.int64).transpose(1, 0, 2):
            if len(target_indices := np.flatnonzero(row[1] >= 0)):
                start = min(int(np.argmax(row[0] != self.recording.pad)), target_indices[0])
                rows.append(row[:, start : target_indices[-1] + 1])
        tokens, targets = np.concatenate(rows, axis=1)
        lengths = [row.shape[1] for row in rows]
        positions = np.concatenate([np.arange(length) for length in lengths])
        documents = Documents.of_lengths(lengths, self.settings.train.seq_len)
        return self.collate.flat(tokens, targets, targets >= 0, positions, documents)

    def locate_sequences(self, indices: range) -> dict[str, Any]:
        return {}


def _draft(recording: Reference) -> Settings:
    """As wide as the script's model, with as many layers as come nearest to its size."""
    batches = [batch for step in recording.training for batch in step]
    held_out = [batch for _, batch in recording.held_out]
    longest = max(batch.size(2) for batch in batches + held_out)
    mean_rows = sum(batch.size(1) for batch in batches) // len(recording.training)
    draft = Settings().changed(
        {
            "model.vocab_size": recording.vocab_size,
            "model.width": recording.width + -recording.width % 8,  # up to a multiple of 8
            "model.tied": recording.tied,
            "model.context": longest,
            "train.seq_len": longest,
            "train.batch_size": max(mean_rows, 1),
            "train.steps": len(recording.training),
            "train.objective": "pretrain",
            "data.format": "text",
            "train.compile": "never",  # The script's batches may all differ in shape.
        }
    )
    model = complete_model(draft.model)
    in_blocks = recording.parameters - embedding_and_head_parameter_count(model)
    layers = round(in_blocks / block_parameter_count(model))
    return draft.changed({"model.layers": max(layers, 1)})


def train_reference(recording: Reference) -> Twin:
    recording.training = [step for step in recording.training if step]
    draft, twin = _draft(recording), Twin()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        world = stack.enter_context(join_world(draft.parallel))
        with console.muted():
            facts = DataFacts(recording.vocab_size, training_tokens=0)
            machine = Machine.of(choose_compute(draft.train, training=True), world.size)
            settings = resolve(draft, Pretraining.defaults, facts, machine)
            compute = choose_compute(settings.train, training=True)
            parallelism = Parallelism(settings, compute, world)
        stack.enter_context(restoring_random_state(parallelism.compute.device))
        objective = _RecordedBatches(settings, recording)
        state = TrainState(settings, objective, parallelism, RunFolder(folder))
        stack.callback(state.close)
        state.restore(None)
        log = stack.enter_context(contextlib.closing(RunLog(folder, 0)))
        trainer = Trainer(state, log)
        label = TWIN_NAMES["reference"].translated()
        show = stack.enter_context(console.progress_bar(label, settings.train.steps))
        while state.step < settings.train.steps:
            with console.muted():  # The guard's notes are about our run, not the user's.
                metrics, verdict = trainer.train_step(trainer.next_batch())
                trainer.monitor.end_step(verdict, log)
            twin.curve.append(metrics["loss"])
            show(state.step)
        with parallelism.evaluating(state.model):
            for name, recorded in recording.held_out:
                micro_batch = objective.packed(recorded).to(parallelism.compute.device)
                total = objective.loss(state.model, micro_batch).total.item()
                twin.held_out[name] = total / objective.weight(micro_batch)
    return twin
