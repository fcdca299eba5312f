"""The state of a run, which is everything that a checkpoint holds: see `_tensors` and `values`.

There is no random state to save, since data order and dropout follow from the seed and the step.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from stoker import console
from stoker.config.settings import Settings
from stoker.data.batches import BatchStream
from stoker.distributed.build_model import build_frozen_model, build_model
from stoker.distributed.parallelism import Parallelism
from stoker.errors import StokerError
from stoker.i18n import tr
from stoker.models.base_model import find_base
from stoker.models.causal_lm import CausalLM
from stoker.models.loading import open_model
from stoker.models.lora import init_adapters
from stoker.monitor.guard import Guard
from stoker.objectives.objective import Objective, TrainingStart
from stoker.optim.groups import Optimizers
from stoker.optim.loss_scaler import LossScaler
from stoker.recipe.learning_rate import has_unit_variance_embedding
from stoker.runs.checkpoints import Checkpoint, Checkpoints, model_tensors
from stoker.runs.folder import RunFolder
from stoker.runs.log_writer import RunLog
from stoker.runs.saving import Saver
from stoker.trainer.validation import Validation, open_benchmarks


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class TrainState:
    """The weights and optimizer moments are uninitialised until `restore` is called."""

    def __init__(
        self, settings: Settings, objective: Objective, parallelism: Parallelism, run: RunFolder
    ) -> None:
        self.settings, self.objective, self.run = settings, objective, run
        self.parallelism, self.world = parallelism, parallelism.world
        compute = parallelism.compute

        self.model = build_model(parallelism)
        self.optimizers = Optimizers(
            self.model, settings.optim, compute.muon_dtype, settings.parallel.offload
        )
        self.auxiliary_loss = self.model.auxiliary_loss(
            settings.train.balance_weight or 0.0, parallelism.shape.pipeline / parallelism.dp_size
        )
        self.loss_scaler = LossScaler(settings.loss_scale, enabled=compute.precision == "fp16")
        self.batches = BatchStream(objective.batch, settings.train.batch_size)
        benchmarks = open_benchmarks(settings, objective, run)
        self.validation = Validation(settings, objective, parallelism, benchmarks)
        self.guard = Guard(settings.monitor, objective.batches_per_epoch())
        self.step = self.tokens = 0
        self.updates = 0  # steps that were not skipped
        self.rollback_steps: list[int] = []  # where recent rollbacks began

        self.started_at = 0  # the step that this process resumed from
        checkpoints, keep = Checkpoints(run.checkpoints), settings.checkpoint.keep
        self.saver = Saver(checkpoints, keep, self.world, parallelism.tensors_to_save)
        self._values_at_step_0 = self.values()
        self._must_load_frozen = bool(model_tensors(self.model, trainable=False))
        self._frozen_copy = functools.cache(self._build_frozen_copy)

    def close(self) -> None:
        self.batches.close()
        self.saver.close()

    @property
    def skipped(self) -> int:
        return self.step - self.updates

    def _parts(self) -> dict[str, Stateful]:
        return {
            "data": self.batches,
            "loss_scale": self.loss_scaler,
            "validation": self.validation,
            "guard": self.guard,
            "objective": self.objective,
        }

    def _tensors(self) -> dict[str, Tensor]:
        """Trainable weights, the optimizers' moments, and a MoE's load on each expert."""
        moments = {f"optimizer.{name}": t for name, t in self.optimizers.state_dict().items()}
        weights = model_tensors(self.model, trainable=True)
        return weights | moments | self.auxiliary_loss.state_dict()

    def values(self) -> dict[str, Any]:
        """The state other than tensors, for `state.json`. "troubles" is `rollback_steps`."""
        counts = {"step": self.step, "of_steps": self.settings.train.steps, "updates": self.updates}
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return {**counts, "tokens": self.tokens, "troubles": list(self.rollback_steps), **parts}

    def save(
        self, log: RunLog, val_loss: float | None, health: dict[str, Any], in_background: bool
    ) -> None:
        on_saved = functools.partial(log.event, self.step, "checkpoint", **health)
        values = self.values() | {"val_loss": val_loss, **health}
        self.saver.save(self._tensors(), values, on_saved, in_background)

    def restore(self, checkpoint: Checkpoint | None, cursor: int | None = None) -> None:
        """With no checkpoint, resets to step 0. `cursor` moves the position in the data."""
        values = self._values_at_step_0 if checkpoint is None else checkpoint.state()
        if cursor is not None:
            values = values | {"data": {"cursor": cursor}}
        if self._must_load_frozen:
            self._restore_frozen_weights(self.model)
            # GRPO's reference model goes to the same folder, and must not be overwritten.
            has_copy = self.settings.needs_reference_copy
            self._must_load_frozen = not (self.settings.trains_all_weights or has_copy)
        # DPO needs the weights of step 0 for its reference, even when it resumes.
        initial_model = functools.cache(self._reset_to_step_0)
        self._let_objective_prepare(values, initial_model)
        if checkpoint is None:
            initial_model()
        else:
            checkpoint.load_into(self._tensors())
            self._probe(self.model)
        self.step, self.tokens, self.updates = values["step"], values["tokens"], values["updates"]
        self.rollback_steps = list(values["troubles"])
        for name, part in self._parts().items():
            part.load_state_dict(values.get(name, {}))
        if values["of_steps"] != self.settings.train.steps:
            self.guard.reset()  # A longer run raises the learning rate again, and so the loss.

    def _let_objective_prepare(
        self, values: dict[str, Any], initial_model: Callable[[], CausalLM]
    ) -> None:
        train, cursor = self.settings.train, values["data"]["cursor"]
        end = cursor + train.steps - values["step"]
        upcoming = range(cursor * train.batch_size, end * train.batch_size)
        self.objective.before_training(
            TrainingStart(self.parallelism, self.run, upcoming, initial_model, self._frozen_copy)
        )

    def _build_frozen_copy(self) -> CausalLM:
        model = build_frozen_model(self.parallelism)
        self._restore_frozen_weights(model)
        with console.muted():
            self._probe(model)
        return model

    def _probe(self, model: CausalLM) -> None:
        if not model.needs_probe:
            return
        earlier = self.world.run_on_rank0(self.run.speed_ups)
        with self.parallelism.evaluating(model):
            taken = model.probe(self.settings.train.fast_path, earlier)
        if taken != earlier and self.settings.train.fast_path:
            self.world.run_on_rank0(lambda: self.run.update_record(speed_ups=taken))
        console.say(tr("Probe  {taken}", taken=model.describe_speed_ups()))

    def _restore_frozen_weights(self, model: CausalLM) -> None:
        """Frozen weights are saved once in the run, in case the base model is later deleted."""
        frozen, tensors = self.saver.checkpoints.frozen, model_tensors(model, trainable=False)
        if self.world.run_on_rank0(self.saver.checkpoints.has_frozen):
            if frozen.state().get("key") != self.run.key():
                self.world.fail(
                    StokerError(
                        "{path} is another run's. Restore this run's own from a copy.",
                        path=frozen.path,
                    )
                )
            frozen.load_into(tensors)
        else:
            self._load_base_weights(model)
            self.saver.write(frozen.path, tensors, {"key": self.run.key()})

    def _load_base_weights(self, model: CausalLM) -> None:
        """Without a base model, the weights are random."""
        settings = self.settings
        if not settings.model.init_from:
            model.init_weights(settings.train.seed, has_unit_variance_embedding(settings))
            return
        location = self.world.run_on_rank0(lambda: find_base(self.run, self.settings))
        if self.run.base_record().get("revision"):  # Each node may have a hub cache of its own.
            location = find_base(self.run, self.settings)
        open_model(location, backend=settings.model.backend).load_into(model, settings.tokenizer)

    def _reset_to_step_0(self) -> CausalLM:
        for tensor in (self.optimizers.state_dict() | self.auxiliary_loss.state_dict()).values():
            tensor.zero_()
        if self.settings.train.unfrozen or not self.settings.lora.rank:
            self._load_base_weights(self.model)
        init_adapters(self.model, self.settings.train.seed)
        self._probe(self.model)
        return self.model
