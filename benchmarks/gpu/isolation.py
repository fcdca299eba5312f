"""Runs each case in a process group of its own, so that its crash or hang costs only itself."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import ROOT

SECONDS_TO_DIE = 3


@dataclass
class Case:
    """Its command gets an empty folder as the last argument, and leaves `result.json` there."""

    name: str
    command: list[str]
    seconds: float
    environment: dict[str, str] = field(default_factory=dict)


class _Running:
    def __init__(self, case, log, deadline):
        self.case, self.log, self.began = case, log, time.monotonic()
        self.ends = min(self.began + case.seconds, deadline)
        self.status_if_late = "timed out" if self.ends < deadline else "unfinished"
        self.scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        settings = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [*case.command, self.scratch.name],
                cwd=ROOT,
                env=os.environ | settings | case.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def is_over(self):
        return self.process.poll() is not None or time.monotonic() >= self.ends

    def end(self):
        """Ends all that it started, and returns its result."""
        code, seconds = self.process.poll(), round(time.monotonic() - self.began, 1)
        # On this signal Python prints where each thread is, which is the traceback of a hang.
        self.process.send_signal(signal.SIGABRT)
        self._wait()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self._wait()
        with self.scratch as folder:
            try:
                result = json.loads(Path(folder, "result.json").read_text())
            except (OSError, ValueError):
                result = None
        if code is None:
            result = {"status": self.status_if_late}
        elif code or result is None:
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            result = {"reason": how} | (result or {}) | {"status": "failed"}
        return result | {"seconds": seconds}

    def _wait(self):
        with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in the driver.
            self.process.wait(SECONDS_TO_DIE)


def run_cases(cases, results, deadline, at_once=1):
    """Adds each case to `results` as it ends. None starts or goes on after `deadline`."""
    waiting, running = list(cases), []
    try:
        while running or (waiting and time.monotonic() < deadline):
            while waiting and len(running) < at_once and time.monotonic() < deadline:
                case = waiting.pop(0)
                running.append(_Running(case, results.live_log(case.name), deadline))
            time.sleep(0.05)
            for each in [each for each in running if each.is_over()]:
                results.add(each.case.name, each.end())
                running.remove(each)
    finally:
        for each in running:
            results.add(each.case.name, each.end() | {"status": "unfinished"})
