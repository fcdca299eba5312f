"""Building the model and running the loop, and what to try instead if that fails."""

import contextlib
from collections.abc import Callable
from typing import Any

from stoker import console, torch_compat
from stoker.checkpoint.checkpoints import Checkpoint
from stoker.config.settings import Settings
from stoker.console import tr
from stoker.data.batches import Collator
from stoker.device import choose_compute
from stoker.distributed.layout import Layout
from stoker.distributed.world import World
from stoker.doctor.logs.run_folder import LOG_VERSION
from stoker.errors import RewardError, RewardInterrupted, StokerError, Stopped
from stoker.kernels.switch import reference_kernels
from stoker.model.overflow import Fp16Overflow, note_overflow
from stoker.monitor.writers import RunLog
from stoker.objectives import OBJECTIVES
from stoker.objectives.objective import RunData
from stoker.planner.fit import is_out_of_memory, memory_advice, save_memory
from stoker.planner.memory import Machine
from stoker.trackers.trackers import Trackers
from stoker.trainer.checkup import Checkup
from stoker.trainer.ending import say_how_it_ended
from stoker.trainer.loop import Trainer
from stoker.trainer.monitoring import TrainerMonitor
from stoker.trainer.progress import RunProgress
from stoker.trainer.run_folder import RunFolder
from stoker.trainer.signals import StopRequest
from stoker.trainer.startup_check import (
    COMPILING_SECONDS,
    FastPathError,
    check_fast_path,
    describe_failure,
)
from stoker.trainer.state import RunState

FIRST_STEPS = 5  # An OOM within these steps is retried with settings that use less memory.


class Attempt:
    """A run with one micro-batch size, one precision, and either the fast path or the plain one."""

    def __init__(self, settings: Settings, data: RunData, run: RunFolder, world: World) -> None:
        self.settings, self.data, self.run, self.world = settings, data, run, world
        kind = OBJECTIVES[settings.train.objective]
        with console.muted():
            compute = choose_compute(settings.train, training=True)
        of_model = settings if kind.uses_dropout else settings.without_dropout()
        self.layout = layout = Layout(of_model, compute, world)
        collate = Collator.for_run(
            settings, data.tokenizer, layout.compute, layout.data_rank, layout.data_size
        )
        self.objective = kind(settings, data, collate)
        self.state: RunState | None = None
        self.first_step = 0

    def train(self, latest: Checkpoint | None, on_start: Callable[[], object]) -> int:
        """Returns the signal that stopped the run early, or 0."""
        settings, layout, objective = self.settings, self.layout, self.objective
        state = RunState.build(settings, objective, layout, self.run)
        state.restore(latest)
        self.state, self.first_step = state, state.step
        if settings.train.fast_path:
            micro_batch = objective.trial_micro_batch(
                state.batches.sequence_numbers(state.batches.cursor)
            )
            (micro_batch,) = state.balancing.start_step([micro_batch], scale=0)
            check_fast_path(state.model, objective, micro_batch, layout)
        if latest:
            console.say(
                tr(f"Resuming after step {state.step:,}.", f"从第 {state.step:,} 步之后继续。")
            )
        on_start()
        kernels = contextlib.nullcontext() if settings.train.fast_path else reference_kernels()
        with (
            kernels,
            self._trackers() as trackers,
            contextlib.closing(state),
            contextlib.closing(RunLog(self.run.path, state.step, trackers)) as log,
        ):
            monitor = TrainerMonitor(state, layout, objective)
            return self._run(Trainer(settings, layout, objective, state, monitor, log))

    def _trackers(self) -> contextlib.AbstractContextManager[Trackers | None]:
        if self.settings.log.trackers and self.world.is_leader:
            return contextlib.closing(Trackers(self.settings, self.run.path))
        return contextlib.nullcontext()

    def _run(self, trainer: Trainer) -> int:
        state, log, out = trainer.state, trainer.log, self.run.path
        baselines = self.objective.baselines()
        stores = [str(store.prefix) for store in self.data.stores]
        with (
            StopRequest() as stop,
            RunProgress(self.settings, self.objective) as progress,
        ):
            log.event(
                state.step,
                "start",
                version=LOG_VERSION,
                ranks=self.world.size,
                stores=stores,
                **baselines,
            )
            try:
                stopped_by = trainer.run(progress, Checkup(out, log, baselines), stop)
            except RewardError as error:
                stopped_by = self._save_after_reward(trainer, error, stop)
            except Exception:
                # In one process an async save can still finish. With more it could deadlock.
                if self.world.size == 1:
                    state.saver.wait()
                raise
            else:
                say_how_it_ended(state, log, stopped_by)
            if stopped_by and self.world.is_leader:
                self.world.final_status.record(Stopped(stopped_by).status)
            return stopped_by

    def _save_after_reward(self, trainer: Trainer, error: RewardError, stop: StopRequest) -> int:
        """Raises, unless a signal interrupted the reward. Then it returns that signal."""
        state, log = trainer.state, trainer.log
        state.saver.wait()
        log.event(state.step, "give_up", explanation=str(error))
        saved = ""
        if state.step:
            if not self.world.from_leader(state.saver.checkpoints.path_of(state.step).exists):
                state.save(log, None, trainer.monitor.health(None), in_background=False)
            saved = f"\nStep {state.step:,} is saved. Fix the reward, and the same command resumes."
        if not isinstance(error, RewardInterrupted):
            self.world.fail(RewardError(f"{error}{saved}"))
        if self.world.is_leader:
            console.error(f"{error}{saved}")
        return int(self.world.highest(stop.signal)[0])

    def fall_back(self, error: Exception) -> Settings:
        """The settings to try next. Raises where nothing is left to try."""
        if isinstance(error, Fp16Overflow):
            change = self._in_fp32()
        elif isinstance(error, FastPathError):
            change = self._slower_path(str(error))
        elif is_out_of_memory(error):
            change = self._with_less_memory()
        elif torch_compat.is_compiler_error(error) and self.world.all_came(COMPILING_SECONDS):
            change = self._slower_path(describe_failure(error))  # A later graph has failed.
        else:
            raise error
        if self.state is not None:
            self.state.saver.wait()
        return self.settings.changed(change)

    def _in_fp32(self) -> dict[str, Any]:
        if not self.layout.compute.may_widen:
            self.world.fail(
                StokerError(
                    "This model overflows in fp16, whatever the loss scale. Give "
                    "--train.precision auto, which finds a precision that works."
                )
            )
        note_overflow()
        return {"train.precision": "fp32"}

    def _slower_path(self, problem: str) -> dict[str, Any]:
        """The compiler goes first, so that its failure does not cost the fast kernels too."""
        if self.layout.compute.compiled:
            console.note(
                tr(
                    f"The compiled model {problem}. The run goes on without the compiler.",
                    f"编译后的模型{problem}。改为不编译，继续训练。",
                )
            )
            return {"train.compile": "never"}
        console.note(
            tr(
                f"The fast path {problem}. The run goes on with the plain one, more slowly.",
                f"快速路径{problem}。改用普通路径继续训练，速度会慢一些。",
            )
        )
        return {"train.fast_path": False}

    def _with_less_memory(self) -> dict[str, Any]:
        settings, state = self.settings, self.state
        machine = Machine.of(self.layout.compute, self.world.size)
        is_early = state is not None and state.step <= self.first_step + FIRST_STEPS
        change = save_memory(settings, machine) if is_early else {}
        if state is None or not change or not self.world.all_came():
            raise memory_advice(settings, machine) from None
        flags = " ".join(f"--{name} {value}".lower() for name, value in change.items())
        console.note(
            tr(
                f"Out of memory. Trying again with {flags}; the result stays the same.",
                f"内存不足。改用 {flags} 重试，结果不变。",
            )
        )
        self.world.from_leader(lambda: self.run.write_settings(self.run.settings().changed(change)))
        return change
