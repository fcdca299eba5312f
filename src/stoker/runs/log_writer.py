"""Writing a run's metrics and events to JSONL files, TensorBoard and trackers."""

import contextlib
import itertools
import json
import math
import mmap
import os
import re
import socket
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Protocol

from stoker.dtensor import rank_and_size
from stoker.errors import writing_to
from stoker.extras import is_usable
from stoker.runs import EVENTS_FILE, METRICS_FILE

_COMPLETE_ROW = re.compile(rb'\{"step": (\d+)\b.*\}\n')


class Trackers(Protocol):
    """Other receivers of metrics and events, such as W&B: see `integrations/trackers/`."""

    def metrics(self, step: int, values: Mapping[str, float | None]) -> None: ...

    def event(self, step: int, event: str, details: Mapping[str, Any]) -> None: ...


class RunLog:
    """Writes `metrics.jsonl`, `events.jsonl` and `tensorboard/` in a folder.

    Rank 0 writes them. Any other rank writes only its local metrics, in `ranks/N/`.
    """

    def __init__(
        self, folder: Path, step: int | None = None, trackers: Trackers | None = None
    ) -> None:
        """Continues after `step`, or after the last step in the folder."""
        self.rank, _ = rank_and_size()
        self._trackers = trackers
        self._folder = folder / "ranks" / str(self.rank) if self.rank else folder
        self._has_tensorboard = is_usable("tensorboard")
        self._tensorboard: EventFile | None = None
        if self.rank == 0:
            folder.mkdir(parents=True, exist_ok=True)
            _truncate_after(folder / EVENTS_FILE, math.inf)
        self.last_step = _truncate_after(self._metrics_file, math.inf if step is None else step)
        self._purge_from = (self.last_step if step is None else step) + 1

    @property
    def _metrics_file(self) -> Path:
        return self._folder / METRICS_FILE

    def rewind(self, step: int) -> None:
        """Drops the metrics after `step`, which will be taken again. Events stay."""
        self.close()
        self.last_step = _truncate_after(self._metrics_file, step)
        self._purge_from = step + 1

    def metrics(
        self,
        step: int,
        values: Mapping[str, float | None],
        plotted: Collection[str] | None = None,
        is_local: bool = False,
    ) -> None:
        """`plotted` names the tags for TensorBoard, by default all."""
        if not values or (self.rank and not is_local):
            return
        tensorboard = self._tensorboard or self._open_tensorboard()
        _append(self._metrics_file, {"step": step, **values})
        if self._trackers:
            self._trackers.metrics(step, values)
        if tensorboard:
            tags = values if plotted is None else plotted
            tensorboard.add_scalars(step, {tag: values.get(tag) for tag in tags})

    def event(self, step: int, event: str, **details: Any) -> None:
        if self.rank == 0:
            row = {"step": step, "event": event, "time": round(time.time(), 3), **details}
            _append(self._folder / EVENTS_FILE, row)
            if self._trackers:
                self._trackers.event(step, event, details)

    def _open_tensorboard(self) -> "EventFile | None":
        # The folder is made even without TensorBoard, since `logs/` recognises our logs by it.
        folder = self._folder / "tensorboard"
        folder.mkdir(parents=True, exist_ok=True)
        if self._has_tensorboard:
            self._tensorboard = EventFile(folder, self._purge_from)
        return self._tensorboard

    def close(self) -> None:
        if self._tensorboard is not None:
            self._tensorboard.close()
            self._tensorboard = None


def _append(path: Path, row: Mapping[str, Any]) -> None:
    # JSON has no NaN or infinity, and each fp16 overflow gives one.
    row = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
    with writing_to(path), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row, ensure_ascii=False) + "\n")


def _truncate_after(path: Path, step: float) -> int:
    """Removes later steps, and a row that a crash left unfinished. Returns the last step kept."""
    if not path.exists() or not path.stat().st_size:
        return 0
    with path.open("r+b") as file:
        # The search starts at the end, so that resuming takes no longer late in a run.
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            kept_bytes = end = text.rfind(b"\n") + 1
            last_step = 0
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                if row := _COMPLETE_ROW.match(text[start:end]):
                    if int(row[1]) <= step:
                        last_step = int(row[1])
                        break
                    kept_bytes = start
                end = start
        file.truncate(kept_bytes)
    return last_step


class EventFile:
    """A TensorBoard event file. TensorBoard's own writer would print a traceback on a full disk."""

    _file_numbers = itertools.count()

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._new_event = Event
        # TensorBoard reads the files in the order of their names.
        suffix = f"{socket.gethostname()}.{os.getpid()}.{next(self._file_numbers):06}"
        self.path = folder / f"events.out.tfevents.{int(time.time()):010}.{suffix}"
        self._records = RecordWriter(self.path.open("wb"))
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # Tells TensorBoard to drop what an earlier file holds from this step on.
        self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def add_scalars(self, step: int, values: Mapping[str, float | None]) -> None:
        event = self._new_event(wall_time=time.time(), step=step)
        for tag, value in values.items():
            if value is not None:
                event.summary.value.add(tag=tag, simple_value=value)
        if event.summary.value:
            self._write(event)

    def _write(self, event: Any) -> None:
        with writing_to(self.path):
            self._records.write(event.SerializeToString())
            self._records.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # It fails only if a write has already raised.
            self._records.close()
