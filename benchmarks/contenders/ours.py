"""The `stoker` command with its defaults, the monitor and the guards among them."""

import json
import tempfile
from pathlib import Path

from benchmarks.contenders.job import Clock, read_job
from stoker import cli
from stoker.train.loop import Trainer
from stoker.train.watch import Watch

job, clock = read_job(), Clock()
end_step, run = Watch.end_step, Trainer.run


def timed_end_step(*arguments):
    trouble = end_step(*arguments)
    clock.end_step()
    return trouble


def timed_run(*arguments):
    clock.start()
    return run(*arguments)


Watch.end_step, Trainer.run = timed_end_step, timed_run
with tempfile.TemporaryDirectory(dir=job.folder) as out:
    flags = [*job.flags, "--train.steps", job.steps, "--eval.every", job.steps, "--out", out]
    flags += ["--train.seed", job.seed, *["--train.compile", "always"] * job.compiled]
    assert cli.main(list(map(str, flags))) == 0
    rows = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
    clock.report(loss=[row["val_loss"] for row in rows if "val_loss" in row][-1])
