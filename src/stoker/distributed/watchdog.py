"""Ending the job when a rank hangs, and naming that rank.

Every rank issues the same collectives, so the one that has issued the fewest holds up the rest.
"""

import contextlib
import json
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch.distributed as dist

from stoker import torch_compat

LOOKS_PER_TIMEOUT = 8
RANKS_NAMED = 8


class Heartbeat(NamedTuple):
    collectives: int
    time: float
    place: str  # the line that the rank's training thread is at


def blame(heartbeats: Sequence[Heartbeat], rank: int, timeout: float) -> str | None:
    """Whom `rank` waits for. None if no rank is behind it or silent, since all may be busy."""
    own, fewest = heartbeats[rank], min(beat.collectives for beat in heartbeats)
    silent = [n for n, beat in enumerate(heartbeats) if own.time - beat.time > timeout / 2]
    behind = [n for n, beat in enumerate(heartbeats) if beat.collectives == fewest]
    named = [f"rank {n}, which does not answer" for n in silent]
    if not named and fewest < own.collectives:
        named = [f"rank {n}, which is at {heartbeats[n].place}" for n in behind]
    more = f"; and {len(named) - RANKS_NAMED:,} more" if len(named) > RANKS_NAMED else ""
    return "; ".join(named[:RANKS_NAMED]) + more or None


class Watchdog:
    def __init__(self, store: dist.Store, timeout: float, on_hang: Callable[[str], None]) -> None:
        # A connection of its own: the training thread may be blocked on the other.
        self._store = store.clone()  # type: ignore[attr-defined]
        self._timeout, self._on_hang = timeout, on_hang
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._watched = threading.get_ident()
        self._is_paused, self._closed = False, threading.Event()
        self._last_answer = time.monotonic()
        self._post()
        self._threads = [
            threading.Thread(target=watch, daemon=True)
            for watch in (self._watch_ranks, self._watch_store)
        ]
        for thread in self._threads:
            thread.start()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For work that may rightly take hours."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join()

    def _ticks(self) -> Iterator[float]:
        while not self._closed.wait(self._timeout / LOOKS_PER_TIMEOUT):
            yield time.monotonic()

    def _post(self) -> int:
        frame = sys._current_frames()[self._watched]
        place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        beat = Heartbeat(torch_compat.collectives_issued(), time.time(), place)
        self._store.set(f"heartbeat/{self._rank}", json.dumps(beat))
        return beat.collectives

    def _watch_ranks(self) -> None:
        issued, since = -1, time.monotonic()
        keys = [f"heartbeat/{rank}" for rank in range(self._size)]
        with contextlib.suppress(dist.DistError):  # The store has gone, and the job is ending.
            for now in self._ticks():
                before, issued = issued, self._post()
                self._store.check(keys[:1])  # Unlike `set`, it waits for an answer.
                self._last_answer = time.monotonic()
                if issued != before or self._is_paused:
                    since = now
                elif now - since > self._timeout:
                    beats = [Heartbeat(*json.loads(each)) for each in self._store.multi_get(keys)]
                    if culprit := blame(beats, self._rank, self._timeout):
                        self._on_hang(culprit)

    def _watch_store(self) -> None:
        """A frozen store blocks the other thread. It lives with rank 0."""
        missed = 0  # Counted in ticks, since Slurm may have suspended the whole job.
        for now in self._ticks():
            missed = missed + 1 if now - self._last_answer > self._timeout / 4 else 0
            if missed >= LOOKS_PER_TIMEOUT:
                self._on_hang("rank 0 or its launcher, which does not answer")
