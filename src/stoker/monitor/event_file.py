"""Writing one of TensorBoard's event files."""

import contextlib
import itertools
import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from stoker.errors import writing_to


class EventFile:
    """TensorBoard's own writer has a thread, which meets a full disk with a traceback."""

    _opened = itertools.count()

    def __init__(self, folder: Path, first_step: int) -> None:
        # TensorBoard reads the files in the order of their names.
        owner = f"{socket.gethostname()}.{os.getpid()}.{next(self._opened):06}"
        self.path = folder / f"events.out.tfevents.{int(time.time()):010}.{owner}"
        self._records = RecordWriter(self.path.open("wb"))
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # Tells TensorBoard to drop what an earlier file holds from this step on.
        self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def add_scalars(self, step: int, values: Mapping[str, float | None]) -> None:
        event = Event(wall_time=time.time(), step=step)
        for tag, value in values.items():
            if value is not None:
                event.summary.value.add(tag=tag, simple_value=value)
        if event.summary.value:
            self._write(event)

    def _write(self, event: Event) -> None:
        with writing_to(self.path):
            self._records.write(event.SerializeToString())
            self._records.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Only after a write that has already raised.
            self._records.close()
