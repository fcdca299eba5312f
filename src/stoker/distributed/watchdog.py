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
from stoker.i18n import Message

CHECKS_PER_TIMEOUT = 8
MAX_RANKS_NAMED = 8


class Heartbeat(NamedTuple):
    collectives: int
    time: float
    location: str  # the file and line that the rank's training thread is at


def describe_stuck_ranks(heartbeats: Sequence[Heartbeat], rank: int, timeout: float) -> str | None:
    """Names the ranks that `rank` waits for. If none is silent or behind, all may just be busy."""
    ours = heartbeats[rank]
    stuck = [
        Message("rank {rank}, which does not answer", rank=other)
        for other, beat in enumerate(heartbeats)
        if ours.time - beat.time > timeout / 2
    ]
    fewest = min(beat.collectives for beat in heartbeats)
    if not stuck and fewest < ours.collectives:
        stuck = [
            Message("rank {rank}, which is at {location}", rank=other, location=beat.location)
            for other, beat in enumerate(heartbeats)
            if beat.collectives == fewest
        ]
    if (unnamed := len(stuck) - MAX_RANKS_NAMED) > 0:
        stuck[MAX_RANKS_NAMED:] = [Message("and {count:,} more ranks", count=unnamed)]
    return Message("; ").join(stuck) if stuck else None


class Watchdog:
    """Threads that post this rank's heartbeat to the store, and call `on_hang` after a timeout."""

    def __init__(self, store: dist.Store, timeout: float, on_hang: Callable[[str], None]) -> None:
        # A connection of its own, since the training thread may be blocked on the original.
        self._store = store.clone()  # type: ignore[attr-defined]
        self._timeout, self._on_hang = timeout, on_hang
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._watched = threading.get_ident()
        self._is_paused, self._closed = False, threading.Event()
        self._last_answer = time.monotonic()
        self._post_heartbeat()
        self._threads = [
            threading.Thread(target=watch, daemon=True)
            for watch in (self._watch_ranks, self._watch_store)
        ]
        for thread in self._threads:
            thread.start()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Wraps work that may take hours without being stuck, such as tokenising."""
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
        while not self._closed.wait(self._timeout / CHECKS_PER_TIMEOUT):
            yield time.monotonic()

    def _post_heartbeat(self) -> int:
        frame = sys._current_frames()[self._watched]
        location = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        beat = Heartbeat(torch_compat.collectives_issued(), time.time(), location)
        self._store.set(f"heartbeat/{self._rank}", json.dumps(beat))
        return beat.collectives

    def _watch_ranks(self) -> None:
        issued, last_progress = -1, time.monotonic()
        keys = [f"heartbeat/{rank}" for rank in range(self._size)]
        with contextlib.suppress(dist.DistError):  # The store has gone, and the job is ending.
            for now in self._ticks():
                before, issued = issued, self._post_heartbeat()
                self._store.check(keys[:1])  # Unlike `set`, it waits for an answer.
                self._last_answer = time.monotonic()
                if issued != before or self._is_paused:
                    last_progress = now
                elif now - last_progress > self._timeout:
                    beats = [Heartbeat(*json.loads(text)) for text in self._store.multi_get(keys)]
                    if stuck_ranks := describe_stuck_ranks(beats, self._rank, self._timeout):
                        self._on_hang(stuck_ranks)

    def _watch_store(self) -> None:
        """Notices that rank 0's store has frozen, which would block `_watch_ranks`."""
        missed = 0  # In ticks and not seconds, since Slurm may have suspended the whole job.
        for now in self._ticks():
            missed = missed + 1 if now - self._last_answer > self._timeout / 4 else 0
            if missed >= CHECKS_PER_TIMEOUT:
                self._on_hang(Message("rank 0 or its launcher, which does not answer"))
