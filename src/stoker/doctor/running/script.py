"""A user's script, with all that is needed to launch it in the sandbox, once or several times."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stoker import console
from stoker.doctor.running import scratch
from stoker.doctor.running.child import Child, running
from stoker.doctor.running.environment import environment
from stoker.doctor.running.stopped import Stop, read_stops
from stoker.doctor.running.watching import Outcome, watch
from stoker.errors import StokerError

_IS_BOOTED = "import sys; sys.exit('stoker_observe' not in sys.modules)"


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
            raise StokerError(f"There is no script {path}.")
        interpreter = shutil.which(os.path.expanduser(python or sys.executable))  # noqa: PTH111
        if not interpreter:
            raise StokerError(
                f"--python: {python} is not a program. Give the path of an interpreter."
            )
        _require_boot(interpreter)
        return cls(path, args, interpreter, timeout)

    @contextlib.contextmanager
    def running(
        self, settings: dict[str, Any], more_args: Sequence[str] = (), shared: Path | None = None
    ) -> Iterator[Child]:
        words = [str(self.path), *self.args, *more_args]
        with running(self.python, words, self.path, settings, shared) as child:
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
        raise StokerError(
            f"{python} did not load the doctor, so the script was not run. It has to be Python "
            "3.10 or later, and to honour PYTHONPATH (no -I, -E or -S).\n"
            f"{probe.stderr.decode(errors='replace')}".strip()
        )


@contextlib.contextmanager
def _progress(script: Path) -> Iterator[Callable[[int], None]]:
    if scratch.launched_rank() or not console.is_live(console.stderr):
        yield lambda steps: None
        return
    from rich.text import Text as Plain

    label = console.printable(f"Running {script.name}")
    with console.stderr.status(Plain(label)) as status:
        yield lambda steps: status.update(Plain(f"{label}: {steps} optimizer step(s) seen"))
