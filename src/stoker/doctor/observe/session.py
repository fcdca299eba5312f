"""One launch of the script under the doctor, which reads the record from another process."""

import os
import sys
import threading
from pathlib import Path
from typing import Any

import torch

from .fast_forward import stop_before_reaching_out
from .hooks import Hooks, Listener


def _without_compiling(original: Any, model: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Compiling is switched off, but its wrapper stays, since it shows in a checkpoint's keys."""
    compiled = original(model, *args, **kwargs)
    is_bare = compiled is model and isinstance(model, torch.nn.Module)
    return torch._dynamo.disable(model) if is_bare else compiled


class Session(Listener):
    def __init__(self, folder: str, settings: dict[str, Any]) -> None:
        self.folder, self.settings, self.pid = Path(folder), settings, os.getpid()
        self.hooks = Hooks()
        self.record = self.hooks.record
        self._ending = threading.Lock()
        self._is_guarded = False
        self.hooks.patches.wrap(torch, "compile", _without_compiling)

    def write(self) -> None:
        partial = self.folder / f"partial-{os.getpid()}-{threading.get_ident()}"
        partial.write_text(self.record.to_json())
        partial.replace(self.folder / f"record-{os.getpid()}.json")

    def guard(self) -> None:
        """Ends the script before it can send out weights that are not really trained."""
        if not self._is_guarded:
            self._is_guarded = True
            stop_before_reaching_out(lambda: self.end("outside"))

    def end(self, why: str) -> None:
        """Ends without unwinding, so that no `finally` of the script gets to run."""
        with self._ending:  # Any other thread that gets here waits for the process to be killed.
            self.hooks.ending_thread = threading.get_ident()
            self.conclude(why)
            self.record.finished, self.record.ended = True, why
            self.write()
            self.sleep()

    def conclude(self, why: str) -> None:
        """Completes the record."""

    def sleep(self) -> None:
        """Blocks until the doctor kills the process."""
        threading.Event().wait()

    def at_exit(self) -> None:
        if self.hooks.optimizers:
            self.end("error" if hasattr(sys, "last_value") else "exit")
