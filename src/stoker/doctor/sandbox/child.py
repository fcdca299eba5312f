"""One launch of a script in the sandbox: its environment, its process, and waiting for it."""

import contextlib
import json
import math
import os
import re
import select
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from stoker.doctor.observe.record import Record
from stoker.doctor.observe.stops import REFUSAL
from stoker.doctor.sandbox import scratch
from stoker.doctor.sandbox.scratch import launched_rank

BOOT = Path(__file__).resolve().parents[1] / "observe" / "boot"
SANDBOX_VARIABLES = {
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "GIT_OPTIONAL_LOCKS": "0",  # Or `git status` rewrites the index.
    # Xet and hf_transfer write their downloads from Rust, which bypasses the overlay.
    "HF_HUB_DISABLE_XET": "1",
    "HF_HUB_ENABLE_HF_TRANSFER": "0",
    # A few steps should not appear among the user's experiments.
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
}

TAIL_BYTES, TAIL_LINES, LINE_CHARACTERS = 65_536, 30, 500

POLL_SECONDS = 0.1
SETTLING_SECONDS = 0.3  # between a dying process's last record and its "exiting" or "raised" file
DYING_SECONDS = 10
RESERVED_BYTES = 2**30  # The script is stopped before it leaves less disk space than this.

Ending = Literal["enough", "exit", "crash", "timeout", "disk", "refused"]


def _env_path(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser()


def _compiler_caches() -> dict[str, Path]:
    cache = _env_path("XDG_CACHE_HOME", Path("~/.cache"))
    defaults = {
        "TRITON_CACHE_DIR": Path("~/.triton/cache"),
        "TORCH_EXTENSIONS_DIR": cache / "torch_extensions",
        "CUDA_CACHE_PATH": Path("~/.nv/ComputeCache"),
    }
    return {variable: _env_path(variable, default) for variable, default in defaults.items()}


def caches(script: Path) -> list[Path]:
    """Lists the download and compiler caches that the script may add to.

    They are named one by one, since some projects keep checkpoints in ~/.cache or in HF_HOME.
    """
    cache = _env_path("XDG_CACHE_HOME", Path("~/.cache"))
    hugging_face = _env_path("HF_HOME", cache / "huggingface")
    candidates = [
        _env_path("HF_HUB_CACHE", _env_path("HUGGINGFACE_HUB_CACHE", hugging_face / "hub")),
        _env_path("TRANSFORMERS_CACHE", hugging_face / "hub"),
        _env_path("HF_DATASETS_CACHE", hugging_face / "datasets"),
        _env_path("HF_MODULES_CACHE", hugging_face / "modules"),
        _env_path("MODELSCOPE_CACHE", cache / "modelscope"),
        _env_path("TORCH_HOME", cache / "torch") / "hub",
        *_compiler_caches().values(),
    ]
    project = (Path.cwd(), script.resolve())
    folders = {path.resolve() for path in candidates if os.access(path, os.W_OK) and path.is_dir()}
    return sorted(path for path in folders if not any(w.is_relative_to(path) for w in project))


def environment(folder: Path, writable: list[Path], settings: dict[str, Any]) -> dict[str, str]:
    """Returns the script's variables. `folder` is this rank's part of the scratch folder."""
    shared = folder.parent
    (temporary := shared / "tmp").mkdir(exist_ok=True)
    # Compilers bypass the overlay. In the download caches, only new files reach the real disk.
    passthrough = {path.resolve() for path in _compiler_caches().values()}.intersection(writable)
    overlay = {
        "folder": str(shared),
        "passing": list(map(str, passthrough)),
        "caches": [str(path) for path in writable if path not in passthrough],
    }
    overrides = {
        "STOKER_DOCTOR_DIR": str(folder),
        "STOKER_DOCTOR_OVERLAY": json.dumps(overlay),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(BOOT), os.environ.get("PYTHONPATH")])),
        "TMPDIR": str(temporary),
        "WANDB_DIR": str(temporary),
        "TORCHINDUCTOR_CACHE_DIR": str(temporary / "inductor"),
    }
    # Compilers are not Python, so they need a folder that is really there.
    for variable, path in _compiler_caches().items():
        if path.resolve() not in passthrough:
            overrides[variable] = str(temporary / variable.lower())
    if "MLFLOW_TRACKING_URI" in os.environ:
        overrides["MLFLOW_TRACKING_URI"] = f"sqlite:///{temporary}/mlflow.db"
    overrides["STOKER_DOCTOR_SETTINGS"] = json.dumps(settings)
    if settings.get("experiment") == "twin":  # Sets must iterate alike in every twin.
        overrides["PYTHONHASHSEED"] = os.environ.get("PYTHONHASHSEED", "0")
    return {**os.environ, **SANDBOX_VARIABLES, **overrides}


class Child:
    def __init__(self, folder: Path, supervisor: subprocess.Popen[bytes]) -> None:
        self.folder, self._supervisor = folder, supervisor
        self.status: int | None = None

    def wait(self, seconds: float) -> bool:
        """Waits up to `seconds`, and returns whether the script has ended."""
        assert self._supervisor.stdout
        if self.status is None and select.select([self._supervisor.stdout], [], [], seconds)[0]:
            self.status = int(self._supervisor.stdout.readline() or 1)
        return self.status is not None

    def records(self) -> dict[int, Record]:
        """Returns the records by process id. Rank 0 also sees those of the other local ranks."""
        folders = self.folder.name if launched_rank() else "[0-9]*"
        return {
            int(path.stem.removeprefix("record-")): Record.from_json(path.read_bytes())
            for path in self.folder.parent.glob(f"{folders}/record-*.json")
        }

    def marked(self, event: str, pid: int) -> bool:
        return (self.folder / f"{event}-{pid}").exists()

    def tail(self) -> str:
        """The end of what the script printed, with progress bars in their last state."""
        if not (path := self.folder / "output").exists():
            return ""
        with path.open("rb") as output:
            output.seek(max(0, path.stat().st_size - TAIL_BYTES))
            text = output.read().decode(errors="replace")
        lines = [line.rstrip().rpartition("\r")[2] for line in text.split("\n") if line.strip()]
        return "\n".join(line[:LINE_CHARACTERS] for line in lines[-TAIL_LINES:])


@contextlib.contextmanager
def running(
    python: str,
    argv: Sequence[str],
    script: Path,
    settings: dict[str, Any] | None = None,
    shared: Path | None = None,
) -> Iterator[Child]:
    """On leaving, every process of the script is dead and all that it wrote is gone.

    A caller that holds `shared` keeps what was written, for another launch.
    """
    shared = shared or scratch.create()
    with scratch.held(shared):
        folder = shared / str(os.getpid())
        shutil.rmtree(folder, ignore_errors=True)  # An earlier launch may have left it.
        folder.mkdir()
        writable_caches = caches(script)
        system = [path for path in ("/dev", "/proc") if Path(path).is_dir()]
        job = {
            "command": [python, *argv],
            "environment": environment(folder, writable_caches, settings or {}),
            "folder": str(folder),
            "writable": [str(shared), *map(str, writable_caches), *system],
        }
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "stoker.doctor.sandbox.supervisor"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        ) as supervisor:
            assert supervisor.stdin
            supervisor.stdin.write(json.dumps(job).encode() + b"\n")
            supervisor.stdin.flush()
            yield Child(folder, supervisor)


@dataclass
class Outcome:
    ending: Ending
    record: Record | None
    status: int | None
    tail: str


def watch(child: Child, timeout: float, on_progress: Callable[[int], None]) -> Outcome:
    ending = _wait(child, timeout, on_progress)
    record = _main_record(child.records())[1]
    if record and record.fast_forward:  # It starts only once the examination is complete.
        ending = "enough"
    outcome = Outcome(ending, record, child.status, child.tail())
    if (rank := launched_rank()) is not None:
        _share_first_crash(outcome, child.folder.parent, rank)
    lines = outcome.tail.split("\n")
    errors = [line for line in lines if re.match(r"\S*\w(Error|Exception)", line)]
    if outcome.ending == "crash" and errors and REFUSAL in errors[-1]:
        outcome.ending = "refused"  # The error is the sandbox's, and no fault of the script.
    return outcome


def _main_record(records: dict[int, Record]) -> tuple[int, Record | None]:
    """Picks the record that stands for the whole run, and returns it with its process id."""

    def priority(pid: int) -> tuple[int, ...]:
        record = records[pid]
        return bool(record.steps_taken), record.finished, -record.rank, record.steps_taken

    pid = max(records, key=priority, default=0)
    return pid, records.get(pid)


def _wait(child: Child, timeout: float, on_progress: Callable[[int], None]) -> Ending:
    deadline, rank_0_deadline = time.monotonic() + timeout, math.inf
    reserve = min(RESERVED_BYTES, shutil.disk_usage(child.folder).free // 4)
    while not child.wait(POLL_SECONDS):
        pid, record = _main_record(child.records())
        record = record or Record()
        on_progress(record.steps_taken)
        if record.finished and (record.fast_forward or record.twin or record.launch):
            return "enough"
        # A process that exits without having stepped may only have prepared the data.
        if record.finished and (record.steps_taken or not child.marked("exiting", pid)):
            # A rank that has stopped alone, as at a NaN, leaves rank 0 waiting for ever.
            rank_0_deadline = min(rank_0_deadline, time.monotonic() + DYING_SECONDS)
            if record.rank <= (launched_rank() or 0) or time.monotonic() > rank_0_deadline:
                return _after_finishing(child, pid)
        if time.monotonic() > deadline:
            return "timeout"
        if shutil.disk_usage(child.folder).free < reserve:
            return "disk"
    return "crash" if child.status else "exit"


def _after_finishing(child: Child, pid: int) -> Ending:
    child.wait(SETTLING_SECONDS)
    if child.marked("raised", pid) or child.marked("exiting", pid):
        child.wait(DYING_SECONDS)
    if child.status or child.marked("raised", pid):
        return "crash"
    return "enough" if child.status is None else "exit"


def _share_first_crash(outcome: Outcome, shared: Path, rank: int) -> None:
    """Hands the first crash of any rank to rank 0, since only that rank reports."""
    first_crash, over = shared / "first-crash", shared / "over"
    if outcome.ending == "crash":  # The other ranks then fail too, of a lost connection.
        (report := shared / f"crash-{rank}").write_text(json.dumps([outcome.status, outcome.tail]))
        with contextlib.suppress(FileExistsError):
            first_crash.hardlink_to(report)
    if rank == 0:
        if outcome.ending in ("crash", "timeout") and first_crash.exists():
            outcome.ending = "crash"
            outcome.status, outcome.tail = json.loads(first_crash.read_text())
        over.touch()
        return
    # Rank 0 may still be receiving this rank's record.
    deadline = time.monotonic() + DYING_SECONDS
    while not over.exists() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
