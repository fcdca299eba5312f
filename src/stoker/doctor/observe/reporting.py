"""Handing a record to the doctor, which reads it from another process."""

import json
import os
import threading
from pathlib import Path
from typing import Any

BATCHES_FILE = "batches.pt"  # a twin's, for the reference to train on


class Reporter:
    def __init__(self, folder: str, settings: dict[str, Any]) -> None:
        self.folder, self.settings, self.pid = Path(folder), settings, os.getpid()

    def write(self, record: dict[str, Any]) -> None:
        partial = self.folder / f"partial-{os.getpid()}-{threading.get_ident()}"
        partial.write_text(json.dumps(record, default=str))
        partial.replace(self.folder / f"record-{os.getpid()}.json")

    def report(self, steps: int, result: dict[str, Any] | None = None) -> None:
        """Writes an experiment's progress, or its result."""
        record = {"rank": 0, "steps": [0] * steps, "finished": result is not None}
        self.write(record if result is None else record | {"result": result})

    def sleep(self) -> None:
        """Blocks until the doctor kills the process."""
        threading.Event().wait()
