"""From a user's settings to a finished run. Every check comes before the folder is written to."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from stoker import console, files
from stoker.checkpoint.checkpoints import Checkpoint, Checkpoints, no_single_process_warning
from stoker.config.recipe import complete_shape
from stoker.config.settings import Settings
from stoker.console import tr
from stoker.device import choose_compute, release_memory, restoring_random_state
from stoker.distributed.launcher import launched_rank
from stoker.distributed.mesh import require_layout_fits
from stoker.distributed.world import World, join_world
from stoker.errors import StokerError
from stoker.model.fast_path import require_usable_switches
from stoker.objectives.objective import RunData
from stoker.outputs import inputs_of
from stoker.planner import memory
from stoker.planner.fit import check_machine
from stoker.planner.memory import Machine
from stoker.trainer import origin
from stoker.trainer.announcement import announce
from stoker.trainer.attempt import Attempt
from stoker.trainer.benchmarks import check_benchmarks, read_benchmarks
from stoker.trainer.draft import new_draft, parameter_names, require_one_length, resumed_draft
from stoker.trainer.kept_rows import keeping_rows
from stoker.trainer.pins import pin
from stoker.trainer.resolve import resolve
from stoker.trainer.reward_code import (
    require_named_rewards,
    restart_best_if_changed,
    reward_fingerprint,
)
from stoker.trainer.run_folder import RunFolder
from stoker.trainer.unlearned_tokens import with_rows_to_learn


class FromPython(NamedTuple):
    """What a caller has passed that settings cannot hold."""

    rows: Mapping[str, Iterable[str]]  # JSON lines, by the setting that they were given as
    rewards: Sequence[Callable[..., Any]]


def launch(
    given: Mapping[str, Any], passed: FromPython, out: Path, on_end: Callable[[], None]
) -> int:
    """Start or resume the run in `out`. Returns the signal that stopped it early, or 0.

    Rank 0 calls `on_end` after the last step taken, however the run ends.
    """
    run = RunFolder(out)
    if given.get("monitor.print_struct"):
        _print_parameter_names(given, run)
        return 0
    parallel = (run.settings() if run.has_begun() else Settings()).changed(given).parallel
    with join_world(parallel) as world, contextlib.ExitStack() as held:
        world.from_leader(lambda: held.enter_context(run.claimed(inputs_of(given))))
        opened: list[RunData] = []  # by the leader alone

        def set_up() -> tuple[Settings, Checkpoint | None]:
            with keeping_rows(run, passed.rows) as paths:
                return _set_up({**given, **paths}, passed, run, world, opened.append)

        with world.without_timeout():
            settings, latest = world.from_leader(set_up)
        if latest and (limit := _limit_reached(settings, latest)):
            console.say(
                tr(
                    f"{out} has finished its {latest.step:,} steps. Raise --{limit} to go on.",
                    f"{out} 已完成 {latest.step:,} 步。要继续训练，请调大 --{limit}。",
                )
            )
            if world.is_leader and not (out / "report.html").exists():
                on_end()
            return 0
        if not run.exists():
            raise StokerError(f"{out} cannot be seen here. All nodes must share the run's folder.")

        # The leader has already shown the notes about the data. A rank may have to tokenise it.
        with console.muted(), world.without_timeout():
            data = opened[0] if opened else resumed_draft(settings, run).open_data(run)
            world.total(0)
        run.require_same_data(data)
        attempt = Attempt(settings, data, run, world)
        announce(settings, attempt.objective.describe(), attempt.layout)
        held.enter_context(restoring_random_state(attempt.layout.compute.device))
        held.enter_context(no_single_process_warning())
        on_start = functools.cache(lambda: held.callback(on_end) if world.is_leader else None)
        while True:
            try:
                with attempt.layout.entered():
                    return attempt.train(latest, on_start)
            except Exception as error:
                settings = attempt.fall_back(error)
            latest = world.from_leader(Checkpoints(run.checkpoints).latest)
            attempt = Attempt(settings, data, run, world)
            release_memory()


def _set_up(
    given: Mapping[str, Any],
    passed: FromPython,
    run: RunFolder,
    world: World,
    on_data: Callable[[RunData], None],
) -> tuple[Settings, Checkpoint | None]:
    """What the leader does alone: check everything, prepare the data, and write the folder."""
    require_one_length(given)
    if resuming := run.has_begun():
        require_named_rewards(given, run)
    draft = resumed_draft(run.resumed_settings(given), run) if resuming else new_draft(given)
    require_layout_fits(complete_shape(draft.settings, None), world.size)
    compute = choose_compute(draft.settings.train, training=True)
    machine = Machine.of(compute, world.size)
    benchmarks = read_benchmarks(draft.settings, run)  # A mistake must not wait for tokenising.
    on_data(data := draft.open_data(run))
    settings = draft.settings
    if draft.origin:
        settings = with_rows_to_learn(settings, draft.origin, data, given)
    settings = resolve(settings, data.facts(), machine)
    if settings.eval.patience and not (settings.eval.tokens and data.facts().validation_tokens):
        raise StokerError(
            "eval.patience stops by the validation loss, and this run has none. "
            "Give --data.eval_path, and an eval.tokens above 0."
        )
    if resuming:
        run.require_same_run(settings, data)
        origin.follow_move(run, settings)

    checkpoints = Checkpoints(run.checkpoints)
    latest = checkpoints.latest()
    rewards = settings.grpo.reward if settings.train.objective == "grpo" else None
    fingerprint = reward_fingerprint(rewards, passed.rewards) if rewards else None
    if fingerprint and resuming and not (latest and latest.step >= settings.train.steps):
        restart_best_if_changed(run, fingerprint)
    if latest and _limit_reached(settings, latest):
        checkpoints.prune(settings.checkpoint.keep, latest.step)  # A crash may have cut it short.
        return settings, latest
    check_benchmarks(benchmarks, settings, data)
    require_usable_switches(settings, compute)
    check_machine(settings, machine)
    needed = memory.disk_bytes(
        settings, machine, latest.step if latest else 0, len(checkpoints.all())
    )
    files.require_space(checkpoints.folder, needed, "checkpoints", "lower --checkpoint.keep")
    if not resuming:
        run.create(settings, data, pin(draft.origin) if draft.origin else None)
        if fingerprint:
            run.amend(reward_fingerprint=fingerprint)
    run.write_settings(settings)
    return settings, latest


def _limit_reached(settings: Settings, latest: Checkpoint) -> str | None:
    """The setting that has ended the run, if one has."""
    if latest.step >= settings.train.steps:
        return "train.steps"
    since_best = latest.state()["validation"].get("since_best", 0)
    return "eval.patience" if 0 < settings.eval.patience <= since_best else None


def _print_parameter_names(given: Mapping[str, Any], run: RunFolder) -> None:
    settings = run.settings() if run.has_begun() else new_draft(given, needs_data=False).settings
    if launched_rank() == 0:
        console.say("\n".join(parameter_names(complete_shape(settings, None))))
