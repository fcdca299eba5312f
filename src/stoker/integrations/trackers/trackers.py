"""The trainer's side of the trackers. Each client runs in a process of its own.

A client may hang, crash, ask for a login or install signal handlers, and the caller may have a run
of their own open. In another process none of that touches training.
"""

import contextlib
import importlib.util
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

from stoker import console
from stoker.config.settings import Settings
from stoker.i18n import tr
from stoker.integrations.trackers.clients import Outcome, import_library

CLIENT_COMMAND = ("-P", "-m", "stoker.integrations.trackers.clients")
FINISH_SECONDS = 30
MAX_UNSENT_BYTES = 64_000_000
TEXT_EVENTS = ("sample", "ranked_sample", "finding", "rollback", "give_up")
# These variables belong to a tracker run that the calling program may have open.
NOT_INHERITED = ("WANDB_SERVICE", "WANDB_RUN_ID", "SWANLAB_RUN_ID", "MLFLOW_RUN_ID")


def require_libraries(names: Iterable[str]) -> None:
    """Fails if a tracker's library is missing, without the slow import of one that is there."""
    for name in names:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:
            import_library(name)


class Trackers:
    """Sends to the trackers in `log.trackers`. No method raises, and only `close` waits."""

    def __init__(self, settings: Settings, run: Path) -> None:
        run = run.resolve()
        names = dict.fromkeys(settings.log.trackers or ())
        self._senders = [_Sender(name, run / "trackers" / name) for name in names]
        self._outcome: Outcome = "failed"
        self._send({"name": run.name, "project": settings.log.project, "config": settings.flat()})

    def metrics(self, step: int, values: Mapping[str, float | None]) -> None:
        measured = {tag: value for tag, value in values.items() if value is not None}
        self._send(["metrics", step, time.time(), measured])

    def event(self, step: int, event: str, details: Mapping[str, Any]) -> None:
        if event == "baseline":
            self.metrics(step, details)
        elif event in ("finish", "stop"):
            self._outcome = "finished" if event == "finish" else "stopped"
        elif event in TEXT_EVENTS:
            # One step may have several findings, and both a best and a worst sample.
            key = "/".join(filter(None, [event, details.get("rank") or details.get("code")]))
            fields = "\n".join(f"{name}: {value}" for name, value in details.items())
            self._send(["text", step, key, details["text"] if event == "sample" else fields])

    def close(self) -> None:
        self._send(["finish", self._outcome])
        deadline = time.monotonic() + FINISH_SECONDS
        with contextlib.ExitStack() as stack:  # After a Ctrl-C too, no process is left behind.
            for sender in self._senders:
                stack.callback(sender.kill)
            for sender in self._senders:
                sender.wait(deadline)

    def _send(self, message: object) -> None:
        if self._senders:
            line = json.dumps(message, default=str).encode() + b"\n"
            for sender in self._senders:
                sender.send(line)


class _Sender:
    """One tracker's process, with a thread for each pipe so that neither can block a step."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.log = name, folder / "client.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._unsent = queue.SimpleQueue[bytes]()
        self._queued_bytes = self._sent_bytes = 0
        self._replies: dict[str, str] = {}
        env = {key: value for key, value in os.environ.items() if key not in NOT_INHERITED}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with self.log.open("ab") as log:
                self._process = process = subprocess.Popen(
                    [sys.executable, *CLIENT_COMMAND, name, folder],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env=env | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                    start_new_session=True,  # Ctrl-C is the trainer's to handle.
                )
        except OSError as error:
            self._give_up(str(error))
            return
        threading.Thread(target=self._write, args=[process.stdin], daemon=True).start()
        self._reader = threading.Thread(target=self._read, args=[process.stdout], daemon=True)
        self._reader.start()

    def send(self, line: bytes) -> None:
        if self._process is None:
            return
        self._say_address()
        if self._process.poll() is not None:
            self._give_up(self._reason(self._process.returncode))
        elif self._queued_bytes - self._sent_bytes > MAX_UNSENT_BYTES:
            self._give_up(tr("it does not keep up with the run"))
        else:
            self._queued_bytes += len(line)
            self._unsent.put(line)

    def wait(self, deadline: float) -> None:
        if self._process is None:
            return
        self._unsent.put(b"")
        try:
            status = self._process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self._give_up(tr("it did not finish in {seconds} s", seconds=FINISH_SECONDS))
            return
        self._reader.join(1)
        self._say_address()
        if status:
            self._give_up(self._reason(status))

    def kill(self) -> None:
        process, self._process = self._process, None
        self._unsent.put(b"")
        if process and process.poll() is None:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait(1)

    def _write(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:  # `send` reports a process that has ended.
            for line in iter(self._unsent.get, b""):
                pipe.write(line)
                pipe.flush()
                self._sent_bytes += len(line)

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                with contextlib.suppress(ValueError, TypeError):  # Python's start-up may print.
                    self._replies.update(json.loads(line))

    def _say_address(self) -> None:
        if address := self._replies.pop("address", None):
            console.say(f"{self.name}: {address}")

    def _reason(self, status: int) -> str:
        self._reader.join(1)
        if status == -signal.SIGALRM:
            return tr("it stopped answering")
        ended = tr("its process ended with status {status}", status=status)
        return self._replies.get("error", ended).rstrip(".")

    def _give_up(self, reason: str) -> None:
        self.kill()
        console.note(
            tr(
                "The tracker {name} gets no more of this run: {reason}. Training is not affected, "
                "and the run's folder has everything. See {log}.",
                name=self.name,
                reason=reason,
                log=self.log,
            )
        )
