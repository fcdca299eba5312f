"""A user's script: launching it in the sandbox, and reporting what the sandbox stopped."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from stoker import console
from stoker.doctor.observe.stops import STOPS_FILE
from stoker.doctor.sandbox import scratch
from stoker.doctor.sandbox.child import Child, Outcome, environment, running, watch
from stoker.errors import StokerError
from stoker.i18n import Message, tr

MAX_SHOWN = 12
KINDS = {
    "request": Message("the request"),
    "data": Message("sending data to"),
    "program": Message("the program"),
    "call": Message("the call"),
}

_IS_BOOTED = "import sys; sys.exit('stoker_observe' not in sys.modules)"


class Stop(NamedTuple):
    kind: str
    what: str
    where: str | None  # such as "train.py:42"


def read_stops(shared: Path) -> list[Stop]:
    path = shared / STOPS_FILE
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [Stop(**json.loads(line)) for line in lines]


def describe_stops(stops: list[Stop]) -> list[Message]:
    """One line for each place in the script, since a loop may upload at every step."""
    places: dict[tuple[str, str], list[Stop]] = {}
    for stop in dict.fromkeys(stops):
        places.setdefault((stop.kind, stop.where or stop.what), []).append(stop)
    if not places:
        return []
    lines = [
        Message(
            "Stopped before it could upload, or change anything outside the sandbox. None of this "
            "happened, so what depends on it may differ from a real run:"
        )
    ]
    for (kind, what, where), *others in list(places.values())[:MAX_SHOWN]:
        line = Message(
            "  {place}: {kind} `{what}`{more}",
            place=where or Message("in a library"),
            kind=KINDS[kind],
            what=what,
            more=Message(" (and {count} more)", count=len(others)) if others else "",
        )
        lines.append(line)
    if (not_shown := len(places) - MAX_SHOWN) > 0:
        lines.append(Message("  and at {count} more place(s)", count=not_shown))
    return lines


@dataclass
class Script:
    path: Path
    args: Sequence[str]
    python: str
    timeout: float
    stops: list[Stop] = field(default_factory=list)  # of all its launches so far

    @classmethod
    def checked(
        cls, path: Path, args: Sequence[str], python: str | None, timeout: float
    ) -> "Script":
        if not path.is_file():
            raise StokerError("There is no script {path}.", path=path)
        interpreter = shutil.which(os.path.expanduser(python or sys.executable))  # noqa: PTH111
        if not interpreter:
            raise StokerError(
                "--python: {python} is not a program. Give the path of an interpreter.",
                python=python,
            )
        _require_boot(interpreter)
        return cls(path, args, interpreter, timeout)

    @contextlib.contextmanager
    def running(
        self, settings: dict[str, Any], more_args: Sequence[str] = (), shared: Path | None = None
    ) -> Iterator[Child]:
        argv = [str(self.path), *self.args, *more_args]
        with running(self.python, argv, self.path, settings, shared) as child:
            yield child
            self.stops += read_stops(child.folder.parent)

    def watched(
        self, settings: dict[str, Any], more_args: Sequence[str] = (), shared: Path | None = None
    ) -> Outcome:
        with self.running(settings, more_args, shared) as child, _progress(self.path) as show:
            return watch(child, self.timeout, show)


def _require_boot(python: str) -> None:
    """Without our sitecustomize there is no sandbox, so the script must not start at all."""
    with tempfile.TemporaryDirectory(prefix=scratch.PREFIX) as name:
        (folder := Path(name).resolve() / "probe").mkdir()
        probe = subprocess.run(
            [python, "-c", _IS_BOOTED],
            env=environment(folder, [], {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    if probe.returncode:
        message = Message(
            "{python} did not load the doctor, so the script was not run. It has to be Python "
            "3.10 or later, and to honour PYTHONPATH (no -I, -E or -S).",
            python=python,
        )
        output = probe.stderr.decode(errors="replace").rstrip()
        raise StokerError(message + "\n" + output if output else message)


@contextlib.contextmanager
def _progress(script: Path) -> Iterator[Callable[[int], None]]:
    if scratch.launched_rank() or not console.is_live(console.stderr):
        yield lambda steps: None
        return
    from rich import text

    def label(steps: int) -> text.Text:
        line = tr(
            "Running {script}: {steps} optimizer step(s) seen", script=script.name, steps=steps
        )
        return text.Text(console.printable(line))

    with console.stderr.status(label(0)) as status:
        yield lambda steps: status.update(label(steps))
