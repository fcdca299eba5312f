"""The processes of a run: how they find each other, exchange values, and exit together."""

import contextlib
import functools
import os
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from stoker import console
from stoker.config.settings import ParallelSettings
from stoker.distributed.watchdog import Watchdog
from stoker.dtensor import rank_and_size
from stoker.environment import (
    launched_rank,
    launched_ranks,
    local_rank,
    restarts_on_failure,
    separate_srun_tasks,
)
from stoker.errors import StokerError, explaining_os_errors
from stoker.i18n import current_language, language, tr

Result = TypeVar("Result")

# Ranks may wait hours for rank 0 to tokenise. `Watchdog` and `_watch_neighbour` detect failures.
HOST_GROUP_TIMEOUT = timedelta(days=365)

JOIN_SECONDS = 1800
DEFAULT_PORT = "29500"
_PROCESS_ID = uuid.uuid4().hex


class _SharedError(StokerError):
    """An error that every rank raises at the same point, so only rank 0 prints it."""


class World:
    """This rank, and collectives of Python values. They go over gloo, so they never sync a GPU."""

    def __init__(self) -> None:
        self.rank, self.size = rank_and_size()
        self.is_rank0 = self.rank == 0
        self._control, self._failures = self.new_host_group(), self.new_host_group()
        self.final_status = FinalStatus(None)
        self.watchdog: Watchdog | None = None

    def without_timeout(self) -> contextlib.AbstractContextManager[None]:
        return self.watchdog.paused() if self.watchdog else contextlib.nullcontext()

    def new_host_group(self) -> Any:
        """Returns a new gloo group. Each thread that talks to other ranks needs its own."""
        return dist.new_group(backend="gloo", timeout=HOST_GROUP_TIMEOUT) if self.size > 1 else None

    def run_on_rank0(self, work: Callable[[], Result]) -> Result:
        """Runs `work` on rank 0, and broadcasts its result or its error."""
        if self.size == 1:
            return work()
        result = failure = None
        if self.is_rank0:
            try:
                with explaining_os_errors():
                    result = work()
            except StokerError as error:
                failure = error.message
        outcome: list[Any] = [result, failure]
        dist.broadcast_object_list(outcome, 0, self._control)
        if outcome[1] is not None:
            raise _SharedError(outcome[1])
        return outcome[0]

    def fail(self, error: StokerError) -> NoReturn:
        """Raises an error that every rank has met at the same point, so that it is shown once."""
        raise error if self.size == 1 else _SharedError(error.message)

    def barrier_within(self, seconds: float = 60) -> bool:
        """Returns whether all ranks arrive in time, which shows that all met the same failure."""
        if self.size > 1:
            try:
                dist.monitored_barrier(self._failures, timedelta(seconds=seconds))
            except RuntimeError:
                return False
        return True

    def all_gather(self, local_value: Result) -> list[Result]:
        """Every rank's value, in order of rank."""
        values = [local_value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, local_value, self._control)
        return values

    def all_reduce_sum(self, *values: float) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def all_reduce_max(self, *values: float) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def _reduce(self, values: tuple[float, ...], operation: Any) -> list[float]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, operation, self._control)
        return tensor.tolist()


@contextlib.contextmanager
def join_world(parallel: ParallelSettings) -> Iterator[World]:
    """Joins the other ranks, if there are any. An error on any rank then ends them all."""
    if launched_ranks() == 1:
        with _single_process() as world:
            yield world
        return
    store = open_store()
    launch_store = init_process_group(store, parallel.backend, parallel.timeout)
    world = World()
    world.final_status = FinalStatus(store)
    on_hang = functools.partial(_exit_on_hang, world, parallel.timeout, current_language())
    world.watchdog = Watchdog(launch_store, parallel.timeout, on_hang)
    say_goodbye = _watch_neighbour(world)
    try:
        with console.muted(not world.is_rank0), explaining_os_errors():
            if status := world.run_on_rank0(lambda: _earlier_exit_status(world)):
                world.all_reduce_sum(0)  # a barrier
                _exit_now(status)
            yield world
    except _SharedError as error:
        # Print before any rank exits, since the launcher then kills them all.
        if world.is_rank0:
            console.error(error.message)
            world.final_status.record(2)
        world.all_reduce_sum(0)  # a barrier
        _exit_now(2)
    except (StokerError, OSError) as error:
        console.error(tr("rank {rank}: {error}", rank=world.rank, error=error))
        _exit_now(2)
    except BaseException:
        traceback.print_exc()
        _exit_now(1)
    world.watchdog.close()
    say_goodbye()
    dist.destroy_process_group()


@contextlib.contextmanager
def _single_process() -> Iterator[World]:
    world = World()
    if tasks := separate_srun_tasks():
        console.note(
            tr(
                "srun has started {tasks} tasks, and each is a run of its own. For one run over "
                "all of them, export MASTER_ADDR as the first node's name, or use torchrun.",
                tasks=tasks,
            )
        )
    world.final_status = FinalStatus(open_store() if restarts_on_failure() else None)
    if status := _earlier_exit_status(world):
        raise SystemExit(status)
    try:
        yield world
    except StokerError:
        world.final_status.record(2)
        raise


def _earlier_exit_status(world: World) -> int:
    if status := world.final_status.from_earlier_launch():
        console.error(
            tr(
                "The run ended on purpose, with status {status}, so it is not restarted.",
                status=status,
            )
        )
    return status


def _exit_on_hang(world: World, timeout: float, lang: str, stuck_ranks: str) -> None:
    with language(lang):  # A thread does not inherit the language.
        console.error(
            tr(
                "rank {rank} has waited {seconds:g} seconds (parallel.timeout) for {stuck}. "
                "Check that rank's node, then run the same command to resume.",
                rank=world.rank,
                seconds=timeout,
                stuck=stuck_ranks,
            )
        )
    _exit_now(1)


def _watch_neighbour(world: World) -> Callable[[], None]:
    """Ends this process if the rank before it dies, which NCCL would wait minutes to notice.

    Returns a function to call on a clean exit, which tells the next rank that this is no crash.
    """
    ring, lang = world.new_host_group(), current_language()
    previous_rank, next_rank = (world.rank - 1) % world.size, (world.rank + 1) % world.size

    def wait_for_goodbye() -> None:
        try:
            dist.recv(torch.zeros(1), previous_rank, ring)
        except RuntimeError:
            with language(lang):
                console.error(
                    tr(
                        "rank {rank} ends because rank {other} has ended.",
                        rank=world.rank,
                        other=previous_rank,
                    )
                )
            _exit_now(1)

    watcher = threading.Thread(target=wait_for_goodbye, daemon=True)
    watcher.start()

    def say_goodbye() -> None:
        dist.send(torch.zeros(1), next_rank, ring)
        watcher.join()

    return say_goodbye


def _exit_now(status: int) -> NoReturn:
    """Skips cleanup, which would hang in collectives with ranks that are gone."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


def open_store() -> dist.Store:
    """Connects to the job's key-value store, which torchrun keeps across restarts."""
    url, timeout = "env://", timedelta(seconds=JOIN_SECONDS)
    if "MASTER_ADDR" in os.environ and "MASTER_PORT" not in os.environ:
        url = f"tcp://{os.environ['MASTER_ADDR']}:{DEFAULT_PORT}"
    return next(dist.rendezvous(url, launched_rank(), launched_ranks(), timeout=timeout))[0]


def init_process_group(store: dist.Store, backend: str, timeout: float) -> dist.Store:
    """Returns the part of `store` that belongs to this launch of the job."""
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    if backend == "nccl" and not has_nccl:
        raise StokerError("The backend nccl needs CUDA GPUs, and there are none here. Use gloo.")
    if torch.cuda.is_available():
        torch.cuda.set_device(local_rank() % torch.cuda.device_count())
    rank, size = launched_rank(), launched_ranks()
    store = dist.PrefixStore(_agree_on_launch_id(store, rank, size), store)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if has_nccl and backend != "gloo" else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        # The watchdog must time out first, since it can name the rank that hangs.
        timeout=timedelta(seconds=max(2 * timeout, JOIN_SECONDS)),
    )
    return store


def _agree_on_launch_id(store: dist.Store, rank: int, size: int) -> str:
    """Returns an id that only the ranks of this launch share.

    After a restart the store still holds dead workers' addresses, and nodes count restarts
    differently. So each rank posts a fresh random id, and rank 0 answers it with its own.
    """
    random_id = uuid.uuid4().hex
    if rank != 0:
        store.set(f"stoker/asks/{rank}", random_id)
        launch_id = store.get(f"stoker/answers/{random_id}").decode()
        store.add(f"stoker/joined/{launch_id}", 1)
        return launch_id
    deadline = time.monotonic() + JOIN_SECONDS
    while store.add(f"stoker/joined/{random_id}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise StokerError(
                "Not all {size} ranks started within {seconds} seconds.",
                size=size,
                seconds=JOIN_SECONDS,
            )
        for asker in store.multi_get([f"stoker/asks/{other}" for other in range(1, size)]):
            store.set(f"stoker/answers/{asker.decode()}", random_id)
        time.sleep(0.05)
    return random_id


class FinalStatus:
    """Records an exit that was intended, since torchrun restarts after any non-zero status."""

    def __init__(self, store: dist.Store | None) -> None:
        self._store = store if restarts_on_failure() else None
        # The key has the world size, since an elastic job that is resized also stops its workers,
        # and must then restart.
        self._key = f"stoker/ended/{launched_ranks()}"

    def record(self, status: int) -> None:
        if self._store is not None:
            self._store.set(self._key, f"{status} {_PROCESS_ID}")

    def from_earlier_launch(self) -> int:
        """Returns the status that an earlier launch recorded, or 0 if there is none."""
        if self._store is None or not self._store.check([self._key]):
            return 0
        status, process = self._store.get(self._key).decode().split()
        # A status that this very process recorded does not count: its caller caught the error.
        return 0 if process == _PROCESS_ID else int(status)
