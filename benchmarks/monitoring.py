"""The monitor's share of step time."""

import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

import torch
from tensorboard.summary.writer.record_writer import RecordWriter

from stoker import cli
from stoker.monitor.activations import ActivationScales
from stoker.monitor.recorder import Recorder
from stoker.trainer.monitoring import TrainerMonitor

STEPS, STEP_TOKENS = 60, 8 * 256
NORMS = "local_norm", "device_local_norm", "optimizer_state", "weight_state"
CASES = {
    "Default monitoring and guards": [],
    "With every norm at every step": [f"--monitor.{name}_format=tensorboard" for name in NORMS],
}
spent = []


def timed(function, clock=time.perf_counter):
    def wrapper(*args, **kwargs):
        began = clock()
        result = function(*args, **kwargs)
        spent.append(clock() - began)
        return result

    return wrapper


def time_the_monitor():
    """Every way in: the loop's calls, the hooks, and TensorBoard's writing thread."""
    Recorder.begin, Recorder.before_update = timed(Recorder.begin), timed(Recorder.before_update)
    for name in ("add_local_loss", "stop_compute_timer", "check_step", "end_step"):
        setattr(TrainerMonitor, name, timed(getattr(TrainerMonitor, name)))
    ActivationScales._add = timed(ActivationScales._add)
    register = torch.Tensor.register_post_accumulate_grad_hook
    torch.Tensor.register_post_accumulate_grad_hook = lambda self, hook: register(self, timed(hook))
    RecordWriter.write = timed(RecordWriter.write, time.thread_time)


def monitor(arguments):
    corpus = arguments.corpora[0]
    time_the_monitor()
    with tempfile.TemporaryDirectory() as scratch:
        for number, (name, flags) in enumerate(CASES.items()):
            run = Path(scratch, str(number))
            words = ["train", f"--out={run}", f"--data.path={corpus}", "--model.preset=tiny"]
            words += ["--train.batch_size=8", f"--train.steps={STEPS}", "--eval.tokens=0", *flags]
            spent.clear()
            with contextlib.redirect_stdout(io.StringIO()):
                cli.main(words)
            rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
            total = sum(STEP_TOKENS / row["tokens_per_s"] for row in rows if "tokens_per_s" in row)
            print(f"{name}: {sum(spent) / total:.2%} of {1000 * total / STEPS:.0f} ms a step")
