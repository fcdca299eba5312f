"""Waiting until the script has shown enough, has ended, or has to be stopped."""

import contextlib
import json
import math
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from stoker.doctor.observe.stops import REFUSAL
from stoker.doctor.running.child import Child
from stoker.doctor.running.scratch import launched_rank

POLL_SECONDS = 0.1
SETTLING_SECONDS = 0.3  # from a dying process's last record to its mark
DYING_SECONDS = 10
RESERVED_BYTES = 2**30

Ending = Literal["enough", "exit", "crash", "timeout", "disk", "refused"]


@dataclass
class Outcome:
    ending: Ending
    record: dict[str, Any]
    status: int | None
    tail: str


def watch(child: Child, timeout: float, on_progress: Callable[[int], None]) -> Outcome:
    ending = _wait(child, timeout, on_progress)
    record = _best(child.records())[1]
    if "fast_forward" in record:  # However that ended, the examination itself was complete.
        ending = "enough"
    outcome = Outcome(ending, record, child.status, child.tail())
    if (rank := launched_rank()) is not None:
        _agree(outcome, child.folder.parent, rank)
    errors = [
        line for line in outcome.tail.split("\n") if re.match(r"\S*\w(Error|Exception)", line)
    ]
    if outcome.ending == "crash" and errors and REFUSAL in errors[-1]:
        outcome.ending = "refused"  # The error is the sandbox's, and no fault of the script.
    return outcome


def _best(records: dict[int, dict[str, Any]]) -> tuple[int, dict[str, Any]]:
    """The process and record that speak for the run."""

    def merit(pid: int) -> tuple[int, ...]:
        record = records[pid]
        return bool(record["steps"]), record["finished"], -record["rank"], len(record["steps"])

    pid = max(records, key=merit, default=0)
    return pid, records.get(pid, {})


def _wait(child: Child, timeout: float, on_progress: Callable[[int], None]) -> Ending:
    deadline, lonely_until = time.monotonic() + timeout, math.inf
    reserve = min(RESERVED_BYTES, shutil.disk_usage(child.folder).free // 4)
    while not child.wait(POLL_SECONDS):
        pid, record = _best(child.records())
        on_progress(len(record.get("steps", ())))
        if record.get("finished") and ("fast_forward" in record or "result" in record):
            return "enough"
        # A process that exits without having stepped may only have prepared the data.
        if record.get("finished") and (record["steps"] or not child.marked("exiting", pid)):
            # A rank that has stopped alone, as at a NaN, leaves rank 0 waiting for ever.
            lonely_until = min(lonely_until, time.monotonic() + DYING_SECONDS)
            if record["rank"] <= (launched_rank() or 0) or time.monotonic() > lonely_until:
                return _after_finishing(child, pid)
        if time.monotonic() > deadline:
            return "timeout"
        if shutil.disk_usage(child.folder).free < reserve:
            return "disk"
    return "crash" if child.status else "exit"


def _after_finishing(child: Child, pid: int) -> Ending:
    child.wait(SETTLING_SECONDS)
    if child.marked("raised", pid) or child.marked("exiting", pid):
        child.wait(DYING_SECONDS)
    if child.status or child.marked("raised", pid):
        return "crash"
    return "enough" if child.status is None else "exit"


def _agree(outcome: Outcome, shared: Path, rank: int) -> None:
    """Among the doctors of one launch, only rank 0's reports."""
    first_crash, over = shared / "first-crash", shared / "over"
    if outcome.ending == "crash":  # The other ranks then fail too, of a lost connection.
        (own := shared / f"crash-{rank}").write_text(json.dumps([outcome.status, outcome.tail]))
        with contextlib.suppress(FileExistsError):
            first_crash.hardlink_to(own)
    if rank == 0:
        if outcome.ending in ("crash", "timeout") and first_crash.exists():
            outcome.ending = "crash"
            outcome.status, outcome.tail = json.loads(first_crash.read_text())
        over.touch()
        return
    # Rank 0 may still be receiving this rank's record.
    deadline = time.monotonic() + DYING_SECONDS
    while not over.exists() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
