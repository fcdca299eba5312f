"""The ordinary examination: watch the first steps, experiment, then fast-forward the rest."""

import os
import sys
import threading
import traceback
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .fast_forward import FastForwarder
from .observer import Observer
from .places import Place, is_users, users_place
from .record import FastForward
from .saves import tensors_in
from .session import Session

MAX_STEPS = 100_000
MAX_SAVED_BYTES = 2**31  # of weights. Writing more would take longer than the examination.
# These write or upload from native code, which the sandbox may not stop. They must never be
# handed the fast-forward's untrained weights.
UNGUARDED = {"grpc", "lmdb", "obstore", "pycurl", "ray", "tensorflow", "tensorstore", "uvloop"}


class Examination(Session):
    def __init__(self, folder: str, settings: dict[str, Any]) -> None:
        super().__init__(folder, settings)
        self.observer = Observer(self.hooks, self.write, self._enough)
        self._forwarder: FastForwarder | None = None
        self._is_described, self._optimizers, self._saved_bytes = False, 0, 0

    def _describe(self, with_peers: bool) -> None:
        if not self._is_described:
            self._is_described = True
            self.observer.finish(with_peers, may_restart_data=True)

    def _enough(self) -> None:
        # A NaN or a bad id may stop one rank alone, which must then not wait for the others.
        is_orderly = not self.record.non_finite and not self.record.bad_id
        self._describe(with_peers=is_orderly)
        if not (is_orderly and self.settings.get("fast_forward") and self._start_fast_forward()):
            self.end("enough")

    def _start_fast_forward(self) -> bool:
        hooks, captured = self.hooks, self.observer.passes.captured()
        if self.record.ranks > 1 or not hooks.optimizers or not captured or captured.call is None:
            return False
        with hooks.patches.observing():
            self._forwarder, self.pid = (
                FastForwarder(hooks, captured, self.observer.steps),
                os.getpid(),
            )
            # From here on an error may be the stand-in's doing, and is not held against the script.
            self.record.fast_forward = FastForward()
            self.write()
            hooks.listeners += [self._forwarder, self]
            self._optimizers = len(hooks.optimizers)
            # PEFT would otherwise ask the hub a question before each save, and so end the run.
            os.environ["HF_HUB_OFFLINE"] = "1"
            self.guard()
            sys.addaudithook(self._audit)
            timer = threading.Timer(self.settings["fast_forward"], self.end, ["time"])
            timer.daemon = True
            timer.start()
            return True
        return False

    def before_step(self, optimizer: Optimizer) -> None:
        if len(self.hooks.optimizers) > self._optimizers:
            self.end("stage")

    def after_step(self, optimizer: Optimizer) -> None:
        if self.record.steps_taken >= MAX_STEPS:
            self.end("steps")
        elif self.record.plan and self.record.steps_taken == self.record.plan.steps:
            self._end_if_unguarded()  # What follows the last step is usually an export.

    def before_state_dict(self, module: nn.Module) -> None:
        self._end_if_unguarded()

    def _end_if_unguarded(self) -> None:
        if not UNGUARDED.isdisjoint(sys.modules):
            self.end("unguarded")

    def _audit(self, event: str, args: Any) -> None:
        if event == "import" and args[0] in UNGUARDED and os.getpid() == self.pid:
            self.end("unguarded")

    def before_save(self, contents: Any, is_safetensors: bool) -> None:
        with self.hooks.unwatched():
            tensors = [tensor for _, tensor in tensors_in(contents) if tensor is not None]
        self._saved_bytes += sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        if self._saved_bytes > MAX_SAVED_BYTES:
            self.end("save")

    def conclude(self, why: str) -> None:
        if self._forwarder is not None:
            facts = self.record.fast_forward = self._forwarder.describe()
            facts.ended = why  # type: ignore[assignment]
            facts.error, facts.place = _last_error() if why == "error" else (None, users_place())
        # A save that is followed by an upload is complete too.
        self.observer.finish_the_rest(is_over=why in ("exit", "outside", "stage"))

    def at_exit(self) -> None:
        why = "error" if hasattr(sys, "last_value") else "exit"
        if self._forwarder is not None:
            if os.getpid() == self.pid:
                self.end(why)
        elif self.record.passes or self.record.steps or self.record.saves_untrained:
            # The process goes on to its exit, so that the doctor learns its status.
            self._describe(with_peers=False)
            self.conclude(why)
            self.record.finished = True
            self.write()


def _last_error() -> tuple[str, Place | None]:
    frames = traceback.extract_tb(sys.last_traceback)
    places = [Place(f.filename, f.lineno or 0) for f in frames if is_users(f.filename)]
    text = f"{type(sys.last_value).__name__}: {sys.last_value}".splitlines()[0]
    return text, places[-1] if places else None
