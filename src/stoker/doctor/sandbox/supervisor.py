"""The process between the doctor and the script, which cleans up however the doctor ends.

It reads its job from the first line of stdin. When stdin closes, it kills all that descends from
it, and removes the scratch folder.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

from stoker.doctor.sandbox import landlock, scratch

_ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER
PATIENCE_SECONDS = 30


def main() -> None:
    job = json.loads(sys.stdin.buffer.readline())
    folder = Path(job["folder"])
    if sys.platform == "linux":
        landlock.libc.prctl(_ADOPT_ORPHANS, 1, 0, 0, 0)
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signum, lambda *_: None)  # Clean up only when the doctor closes stdin.
    with scratch.held(folder.parent), (folder / "output").open("ab") as output:
        script = subprocess.Popen(
            job["command"],
            env=job["environment"],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=lambda: landlock.confine(job["writable"]),
        )
        try:
            _report_the_end(script)
            sys.stdin.buffer.read()
        finally:
            _kill_all(script.pid)


def _report_the_end(script: subprocess.Popen[bytes]) -> None:
    while not select.select([sys.stdin], [], [], 0.02)[0]:
        if script.poll() is not None:
            with contextlib.suppress(BrokenPipeError):
                os.write(sys.stdout.fileno(), b"%d\n" % script.returncode)
            return


def _kill_all(group: int) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (survivors := _descendants(group)) and time.monotonic() < deadline:
        # All are stopped first, so that none sees another die and starts to unwind.
        for signum in (signal.SIGSTOP, signal.SIGKILL):
            for pid in survivors:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signum)
        time.sleep(0.01)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _descendants(group: int) -> set[int]:
    processes = _processes()
    family = {os.getpid()}
    if sys.platform != "linux":  # Only Linux re-parents orphans to this process.
        family |= {pid for pid, _, its_group in processes if its_group == group}
    while more := {pid for pid, parent, _ in processes if parent in family} - family:
        family |= more
    return family - {os.getpid()}


def _processes() -> list[tuple[int, ...]]:
    """Returns the id, parent id and group id of every process."""
    processes: list[tuple[int, ...]] = []
    if sys.platform != "linux":
        with subprocess.Popen(["ps", "-Ao", "pid=,ppid=,pgid="], stdout=subprocess.PIPE) as ps:
            processes = [tuple(map(int, line.split())) for line in ps.communicate()[0].splitlines()]
        return [ids for ids in processes if ids[0] != ps.pid]
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            _, parent, group, *_ = (process / "stat").read_bytes().rpartition(b")")[2].split()
            processes.append((int(process.name), int(parent), int(group)))
    return processes


if __name__ == "__main__":
    main()
