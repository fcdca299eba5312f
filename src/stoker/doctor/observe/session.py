"""Observing a whole script, in each of its processes that runs a model."""

import os
import sys
from typing import Any

from .fast_forward import FastForward
from .observer import Observer
from .reporting import Reporter


class Session(Reporter):
    def __init__(self, folder: str, settings: dict[str, Any]) -> None:
        super().__init__(folder, settings)
        self.observer = Observer(self._write, self._enough)
        self._is_over = False
        self._fast_forward: FastForward | None = None

    def _write(self) -> None:
        self.write(self.observer.record)

    def _finish(self, with_peers: bool) -> None:
        if not self._is_over:
            self._is_over = True
            self.observer.finish(with_peers, may_restart_data=True)

    def _enough(self) -> None:
        record = self.observer.record
        # A NaN or a bad id may stop one rank alone, which must then not wait for the others.
        is_orderly = "non_finite" not in record and "out_of_range" not in record
        self._finish(with_peers=is_orderly)
        if not (is_orderly and self.settings.get("fast_forward") and self._start_fast_forward()):
            self._end()

    def _start_fast_forward(self) -> bool:
        record, captured = self.observer.record, self.observer.captured()
        optimizers = list(self.observer.steps.optimizers)
        if record["ranks"] > 1 or not optimizers or captured is None or captured.call is None:
            return False
        with self.observer.patches.recording_errors():
            self._fast_forward = FastForward(captured, optimizers, record, self._end)
            # From here on an error may be the stand-in's doing, and is not held against the script.
            record["fast_forward"] = {"ended": "error"}
            self._write()
            self._fast_forward.start(self.settings["fast_forward"])
            return True
        return False

    def _complete(self) -> None:
        if self._fast_forward is not None:
            self.observer.record["fast_forward"] = dict(self._fast_forward.facts)
        self.observer.record["finished"] = True
        self._write()

    def _end(self) -> None:
        """Ends without unwinding, so that no `finally` of the script gets to save anything."""
        self._complete()
        self.sleep()

    def at_exit(self) -> None:
        record = self.observer.record
        if self._fast_forward is not None:
            if os.getpid() == self._fast_forward.pid:
                self._fast_forward.end("error" if hasattr(sys, "last_value") else "done")
        elif record["passes"] or record["steps"]:
            self._finish(with_peers=False)
            self._complete()
