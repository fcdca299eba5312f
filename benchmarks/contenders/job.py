"""What a contender is given, and how it is timed. Peers import nothing of Stoker."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from benchmarks.peak import peak_bytes

ON_GPU = torch.cuda.is_available()
# On a busy machine, one thread's CPU time is steadier than the time that passes.
TIMER = time.process_time if os.environ.get("BENCHMARK_CPU_TIME") else time.perf_counter


def read_job():
    job = SimpleNamespace(**json.loads(sys.argv[1]))
    job.folder = Path(job.folder)
    job.bf16 = job.bf16 or ON_GPU
    return job


class Clock:
    """Reports each step, and then waits until it is this contender's turn again."""

    def __init__(self):
        # Whatever the trainers print must stay out of the reports.
        self._reports = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        self._in_optimizer = self._in_reference = 0.0
        register_optimizer_step_pre_hook(self._enter_optimizer)
        register_optimizer_step_post_hook(self._leave_optimizer)
        self.start()

    def start(self):
        self._began = _now()

    def _enter_optimizer(self, *_):
        self._entered = TIMER()

    def _leave_optimizer(self, *_):
        self._in_optimizer += TIMER() - self._entered

    @contextlib.contextmanager
    def reference_pass(self):
        """DPO's, where it comes before the first step."""
        began = _now()
        yield
        self._in_reference += _now() - began

    def end_step(self, **values):
        parts = {"optimizer_seconds": self._in_optimizer, "reference_seconds": self._in_reference}
        self.report(seconds=_now() - self._began, **parts, **values)
        self.wait_for_turn()
        self._in_optimizer = 0.0
        self.start()

    def wait_for_turn(self):
        if not sys.stdin.readline():
            os._exit(0)

    def report(self, **values):
        print(json.dumps(values | {"peak_bytes": peak_memory()}), file=self._reports)


def peak_memory():
    return torch.cuda.max_memory_allocated() if ON_GPU else peak_bytes()


def _now():
    if ON_GPU:
        torch.cuda.synchronize()
    return TIMER()


def training_rows(job):
    """Packed rows of seq_len + 1 tokens, in the order that Stoker takes them."""
    rows = np.load(job.folder / "train.npy", mmap_mode="r")
    return torch.from_numpy(np.array(rows[: job.steps * job.batch_size]))


@torch.no_grad()
def validation_loss(job, logits_of):
    nats = count = 0
    for row in torch.from_numpy(np.load(job.folder / "validation.npy")):
        row = row[row >= 0].to("cuda" if ON_GPU else "cpu")
        with torch.compiler.set_stance("force_eager"):
            logits = logits_of(row[None, :-1])[0].float()
        nats += F.cross_entropy(logits, row[1:], reduction="sum").item()
        count += len(row) - 1
    return nats / count
