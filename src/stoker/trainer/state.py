"""Everything that a checkpoint holds."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from stoker.checkpoint.checkpoints import Checkpoint, Checkpoints, model_tensors
from stoker.checkpoint.saving import Saver
from stoker.config import recipe
from stoker.config.settings import Settings
from stoker.data.batches import BatchStream
from stoker.distributed.layout import Layout
from stoker.errors import StokerError
from stoker.model.balancing import Balancing
from stoker.model.decoder import Decoder
from stoker.model.initialise import initialise, initialise_adapters
from stoker.monitor.guard import Guard
from stoker.monitor.writers import RunLog
from stoker.objectives.objective import Objective, Start
from stoker.optim.groups import Optimizers
from stoker.optim.loss_scaler import LossScaler
from stoker.trainer.benchmarks import open_benchmarks
from stoker.trainer.origin import find_origin
from stoker.trainer.run_folder import RunFolder
from stoker.trainer.trained import open_trained
from stoker.trainer.validation import Validation


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass
class RunState:
    settings: Settings
    run: RunFolder
    layout: Layout
    objective: Objective
    model: Decoder
    optimizers: Optimizers
    loss_scaler: LossScaler
    batches: BatchStream
    validation: Validation
    guard: Guard
    balancing: Balancing
    saver: Saver
    step: int = 0
    tokens: int = 0
    updates: int = 0  # steps that were not skipped
    troubles: list[int] = field(default_factory=list)  # steps at which the run rolled back

    @classmethod
    def build(
        cls, settings: Settings, objective: Objective, layout: Layout, run: RunFolder
    ) -> "RunState":
        """Its tensors hold no values until `restore`."""
        model, compute = layout.build_model(), layout.compute
        checkpoints = Checkpoints(run.checkpoints)
        return cls(
            settings,
            run,
            layout,
            objective,
            model,
            Optimizers(
                model,
                settings.optim,
                settings.model.tied,
                compute.muon_dtype,
                settings.parallel.offload,
            ),
            LossScaler(settings.loss_scale, enabled=compute.precision == "fp16"),
            BatchStream(objective.batch, settings.train.batch_size),
            Validation(settings, objective, layout, open_benchmarks(settings, objective, run)),
            Guard(settings.monitor, objective.batches_an_epoch()),
            Balancing(
                model,
                settings.train.balance_weight or 0.0,
                layout.shape.pipeline / layout.data_size,
            ),
            Saver(checkpoints, settings.checkpoint.keep, layout.world, layout.tensors_to_save),
        )

    def __post_init__(self) -> None:
        self._at_start = self.values()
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
        moments = {f"optimizer.{name}": t for name, t in self.optimizers.state_dict().items()}
        return model_tensors(self.model, trained=True) | moments | self.balancing.tensors()

    def values(self) -> dict[str, Any]:
        """The state other than tensors."""
        counts = {"step": self.step, "of_steps": self.settings.train.steps, "updates": self.updates}
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return {**counts, "tokens": self.tokens, "troubles": list(self.troubles), **parts}

    def save(
        self, log: RunLog, val_loss: float | None, health: dict[str, Any], in_background: bool
    ) -> None:
        on_saved = functools.partial(log.event, self.step, "checkpoint", **health)
        values = self.values() | {"val_loss": val_loss, **health}
        self.saver.save(self._tensors(), values, on_saved, in_background)

    def restore(self, checkpoint: Checkpoint | None, cursor: int | None = None) -> None:
        """With no checkpoint, resets to step 0. `cursor` is another place in the data to go on."""
        values = self._at_start if checkpoint is None else checkpoint.state()
        if cursor is not None:
            values = values | {"data": {"cursor": cursor}}
        if self.settings.lora.rank:
            self._restore_frozen_weights(self.model)
        first_model = functools.cache(self._set_first_tensors)
        self._let_objective_prepare(values, first_model)
        if checkpoint is None:
            first_model()
        else:
            checkpoint.load_into(self._tensors())
        self.step, self.tokens, self.updates = values["step"], values["tokens"], values["updates"]
        self.troubles = list(values["troubles"])
        for name, part in self._parts().items():
            part.load_state_dict(values.get(name, {}))
        if values["of_steps"] != self.settings.train.steps:
            self.guard.forget()  # The rate rises again, and the loss with it.

    def _let_objective_prepare(
        self, values: dict[str, Any], first_model: Callable[[], Decoder]
    ) -> None:
        train, cursor = self.settings.train, values["data"]["cursor"]
        end = cursor + train.steps - values["step"]
        upcoming = range(cursor * train.batch_size, end * train.batch_size)
        start = Start(
            self.layout, self.run.path, upcoming, first_model, self._frozen_copy, self.run.key()
        )
        self.objective.before_training(start)

    def _build_frozen_copy(self) -> Decoder:
        self._restore_frozen_weights(model := self.layout.build_frozen_model())
        return model

    def _restore_frozen_weights(self, model: Decoder) -> None:
        """They are saved once in the run, in case their source is later deleted."""
        frozen, tensors = self.saver.checkpoints.frozen, model_tensors(model, trained=False)
        if self.saver.world.from_leader(self.saver.checkpoints.has_frozen):
            if frozen.state().get("key") != self.run.key():
                problem = f"{frozen.path} is another run's. Restore this run's own from a copy."
                self.saver.world.fail(StokerError(problem))
            frozen.load_into(tensors)
        else:
            self._load_origin(model)
            self.saver.write(frozen.path, tensors, {"key": self.run.key()})

    def _load_origin(self, model: Decoder) -> None:
        place = self.saver.world.from_leader(lambda: find_origin(self.run, self.settings))
        if self.run.origin().get("revision"):  # Each node may have a hub cache of its own.
            place = find_origin(self.run, self.settings)
        open_trained(place).start(model, self.settings.tokenizer)

    def _set_first_tensors(self) -> Decoder:
        settings = self.settings
        for tensor in (self.optimizers.state_dict() | self.balancing.tensors()).values():
            tensor.zero_()
        if settings.lora.rank:
            initialise_adapters(self.model, settings.train.seed)
        elif settings.model.init_from:
            self._load_origin(self.model)
        else:
            initialise(self.model, settings.train.seed, recipe.has_unit_embedding(settings))
        return self.model
