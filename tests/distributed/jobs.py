"""Runs several command lines in one torchrun job, since starting the ranks takes longest.

`jobs.py COMMANDS` runs a JSON list of them. `jobs.py --queue FOLDER PID` runs the lists in
FOLDER/0.json, FOLDER/1.json and so on as they appear, for as long as the process PID lives.

A first word such as `fault=nan_gradient,4` injects that fault at that step, on rank 1.
With `faults=`, every rank gets it.
"""

import itertools
import json
import os
import re
import sys
import time
from pathlib import Path

import pytest

from stoker.cli import main


def run_commands(commands):
    import faults

    for words in commands:
        with pytest.MonkeyPatch.context() as patch:
            if words[0].startswith("fault"):
                kind, fault, step = re.split("[=,]", words.pop(0))
                if kind == "faults" or os.environ["RANK"] == "1":
                    getattr(faults, fault)(patch.setattr, int(step))
            assert main(words) == 0


def run_queue(folder, parent_pid):
    import psutil  # test_versions.py runs this file where there is only pytest.

    for number in itertools.count():
        while not (folder / f"{number}.json").exists():
            if not psutil.pid_exists(parent_pid):
                return
            time.sleep(0.05)
        run_commands(json.loads((folder / f"{number}.json").read_text()))
        (folder / f"{number}.done-{os.environ['RANK']}").touch()


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    if sys.argv[1] == "--queue":
        run_queue(Path(sys.argv[2]), int(sys.argv[3]))
    else:
        run_commands(json.loads(sys.argv[1]))
