import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

TIMEOUT_SECONDS = 400


def launch_words(ranks, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}"]
    launcher += ["--standalone", "--local-addr=127.0.0.1"]
    return [*launcher, str(Path(__file__).with_name("jobs.py")), *map(str, arguments)]


@pytest.fixture(scope="session")
def torchrun():
    """Runs command lines in a torchrun job of their own."""

    def run(ranks, *commands, succeeds=True):
        words = launch_words(ranks, json.dumps(commands))
        done = subprocess.run(words, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
        assert (done.returncode == 0) == succeeds, done.stderr[-6000:]
        return done

    return run


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    """Runs command lines on two ranks that stay alive between tests, and returns their stderr.

    Starting the ranks takes longer than most runs. Its users are in one xdist group, to share it.
    """
    launcher = queue = None

    def run(*commands):
        nonlocal launcher, queue
        if launcher is None or launcher.poll() is not None:  # A failed command ends the job.
            queue = tmp_path_factory.mktemp("two-ranks")
            with (queue / "stderr").open("w") as stderr:
                words = launch_words(2, "--queue", queue, os.getpid())
                launcher = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=stderr)
        earlier_stderr = len((queue / "stderr").read_text())
        number = len(list(queue.glob("*.json")))
        (queue / "next").write_text(json.dumps(commands))
        (queue / "next").rename(queue / f"{number}.json")
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while len(list(queue.glob(f"{number}.done-*"))) < 2:
            if time.monotonic() > deadline:
                launcher.terminate()
            assert launcher.poll() is None, (queue / "stderr").read_text()[-6000:]
            time.sleep(0.05)
        return (queue / "stderr").read_text()[earlier_stderr:]

    yield run
    if launcher is not None:
        launcher.terminate()
        launcher.wait()
