"""Trains one version of a script in a fork, which saves the seconds that importing torch takes."""

import contextlib
import functools
import gc
import hashlib
import io
import json
import os
import resource
import signal
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from types import ModuleType

import torch

from benchmarks.mutation.case import Case

EXTRA_MEMORY = 2 << 30


@dataclass(frozen=True)
class Outcome:
    loss: float | None = None
    fingerprint: str = ""  # Of the weights, the printed text and the saved files.
    seconds: float = 0.0
    error: str = ""


@functools.cache
def preload() -> None:
    """An optimizer's first step imports torch._dynamo, which takes longer than a training."""
    torch.set_num_threads(1)
    weight = torch.nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    optimizer = torch.optim.AdamW([weight])
    optimizer.step()
    optimizer.zero_grad()
    torch.save(weight, io.BytesIO())
    gc.freeze()  # A collection in the fork would copy every page.


def train(case: Case, source: str, data: Path, seed: int, cpu_seconds: int) -> Outcome:
    preload()
    with tempfile.TemporaryDirectory() as folder:
        result, work = Path(folder, "outcome.json"), Path(folder, "work")
        work.mkdir()
        if (child := os.fork()) == 0:
            try:
                os.chdir(work)
                os.environ.update(CASE_DATA=str(data), SEED=str(seed))
                limit(cpu_seconds)
                result.write_text(json.dumps(asdict(attempt(case, source))))
            finally:
                os._exit(0)
        _, status = os.waitpid(child, 0)
        if status or not result.exists():
            return Outcome(error=f"out of time or memory (status {status})")
        return Outcome(**json.loads(result.read_text()))


def limit(cpu_seconds: int) -> None:
    """CPU time, not the clock, so that a busy machine does not change a label."""
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + EXTRA_MEMORY,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds,) * 2)
    signal.alarm(20 * cpu_seconds)  # For a mutant that waits instead of computing.


def attempt(case: Case, source: str) -> Outcome:
    began, printed = time.process_time(), io.StringIO()
    models: list[torch.nn.Module] = []

    def watch(module: torch.nn.Module, *_: object) -> None:
        if type(module).__name__ == case.model_class:
            models.append(module)

    torch.nn.modules.module.register_module_module_registration_hook(watch)
    try:
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(io.StringIO()):
            sys.argv = ["train.py"]
            execute(source, "__main__")
            model = models[-1].eval()
            digest = fingerprint(model, printed.getvalue())
            os.environ["SEED"] = "0"  # Every seed is judged on the same rows.
            original = execute(case.source, "original")
            torch.manual_seed(0)
            with torch.no_grad():
                loss = case.yardstick(model, original)
    except Exception as error:
        return Outcome(error=f"{type(error).__name__}: {error}"[:200])
    return Outcome(loss, digest, time.process_time() - began)


def execute(source: str, name: str) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    exec(compile(source, "train.py", "exec"), vars(module))
    return module


def fingerprint(model: torch.nn.Module, printed: str) -> str:
    digest = hashlib.sha256(printed.encode())
    for _, weight in sorted(model.named_parameters()):
        digest.update(weight.detach().numpy().tobytes())
    # A mutant that saves nothing, or other weights, does not do what the original does.
    for path in sorted(Path().rglob("*")):
        if path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()
