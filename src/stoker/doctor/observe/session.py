"""Observing a whole script, in each of its processes that runs a model."""

import atexit
import json
import os
import threading
from pathlib import Path
from typing import Any

from .observer import Observer


class Session:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.observer = Observer(self._write, self._enough)
        self._is_over = False

    def _write(self) -> None:
        partial = self.folder / f"partial-{os.getpid()}"
        partial.write_text(json.dumps(self.observer.record, default=str))
        partial.replace(self.folder / f"record-{os.getpid()}.json")

    def _finish(self, with_peers: bool) -> None:
        if not self._is_over:
            self._is_over = True
            self.observer.finish(with_peers, may_restart_data=True)
            self._write()

    def _enough(self) -> None:
        """Ends without unwinding, so that no `finally` of the script gets to save anything."""
        record = self.observer.record
        # Only a stop that every rank makes at the same step can wait for the others.
        self._finish(with_peers="non_finite" not in record and "out_of_range" not in record)
        self.sleep()

    def sleep(self) -> None:
        """Until the doctor ends the process."""
        threading.Event().wait()

    def at_exit(self) -> None:
        if self.observer.record["passes"]:
            self._finish(with_peers=False)


def start(folder: str) -> Any:
    session = Session(folder)
    atexit.register(session.at_exit)
    return session
