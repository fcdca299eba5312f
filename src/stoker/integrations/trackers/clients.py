"""The process that holds one tracker's client, and the clients for W&B, SwanLab and MLflow.

It reads JSON lines: the run, then metrics and texts, then the outcome. It answers with the run's
address once the tracker has started, and with the reason if it fails.
"""

import contextlib
import html
import itertools
import json
import os
import queue
import re
import signal
import sys
import threading
import traceback
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import IO, Any, Literal, NamedTuple
from urllib.parse import urlparse

from stoker import files
from stoker.errors import require_version
from stoker.extras import import_extra

DEFAULT_PROJECT = "stoker"
_SWANLAB_PROBES = ("git", "runtime", "requirements", "conda", "swanlab")
Outcome = Literal["finished", "stopped", "failed"]

RUN_FILE, RUN_FILE_VERSION = "run.json", 1
HANG_SECONDS = 300
MAX_MESSAGES_PER_BATCH = 500


class Row(NamedTuple):
    step: int
    time: float
    values: dict[str, float]


@dataclass
class TrackedRun:
    name: str
    project: str | None
    config: dict[str, Any]
    folder: Path  # for the library's own files
    id: str | None  # the tracker's id of the run, if it resumes


class Tracker(ABC):
    """A library's client. A step may have several rows, and may repeat after a rollback."""

    # This names a submodule, since a folder of logs named `wandb` would import as the package.
    module: str
    id: str
    address: str  # where the user finds the run

    @abstractmethod
    def __init__(self, library: ModuleType, run: TrackedRun) -> None: ...

    @abstractmethod
    def metrics(self, rows: Sequence[Row]) -> None: ...

    @abstractmethod
    def text(self, step: int, key: str, text: str) -> None: ...

    @abstractmethod
    def finish(self, outcome: Outcome) -> None: ...


class WandB(Tracker):
    module = "wandb.sdk"

    def __init__(self, library: ModuleType, run: TrackedRun) -> None:
        self.wandb = library
        self.id = run.id or uuid.uuid4().hex
        self.run = library.init(
            id=self.id,
            resume="allow",
            project=run.project or os.getenv("WANDB_PROJECT") or DEFAULT_PROJECT,
            name=os.getenv("WANDB_NAME") or run.name,
            dir=os.getenv("WANDB_DIR") or run.folder,
            settings=library.Settings(
                console="off",
                # By default it records the git remote, the command line and the packages.
                disable_git=True,
                disable_code=True,
                save_code=False,
                x_disable_meta=True,
                x_save_requirements=False,
            ),
        )
        self.run.config.update(run.config, allow_val_change=True)
        # W&B drops a row whose `step=` goes back (a rollback), so the step is logged as a metric.
        self.run.define_metric("*", step_metric="step")
        self.address = str(run.folder if self.run.disabled else Path(self.run.dir).parent)
        if not (self.run.offline or self.run.disabled):
            self.address = self.run.url

    def metrics(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self.run.log({**row.values, "step": row.step})

    def text(self, step: int, key: str, text: str) -> None:
        page = f'<meta charset="utf-8"><pre style="white-space:pre-wrap">{html.escape(text)}</pre>'
        self.run.log({key: self.wandb.Html(page, inject=False), "step": step})

    def finish(self, outcome: Outcome) -> None:
        self.run.finish(exit_code=int(outcome == "failed"))


class SwanLab(Tracker):
    module = "swanlab.sdk"

    def __init__(self, library: ModuleType, run: TrackedRun) -> None:
        self.id = run.id or uuid.uuid4().hex
        user_settings = library.Settings()
        has_log_dir = os.getenv("SWANLAB_LOG_DIR") or os.getenv("SWANLAB_LOGDIR")
        self.run = library.init(
            id=self.id,
            resume="allow",
            project=run.project or user_settings.project.name or DEFAULT_PROJECT,
            name=user_settings.experiment.name or run.name,
            log_dir=None if has_log_dir else str(run.folder),
            config=run.config,
            # By default it records the git remote, the command line, the packages and the output.
            settings=library.Settings(
                probe=user_settings.probe.model_dump() | dict.fromkeys(_SWANLAB_PROBES, False),
                terminal={"proxy_type": "none"},
            ),
        )
        self.address = self.run.url if self.run.mode == "online" else str(self.run.dir)

    def metrics(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self.run.log(row.values, step=row.step)

    def text(self, step: int, key: str, text: str) -> None:
        self.run.log_text(key=key, data=text, step=step)

    def finish(self, outcome: Outcome) -> None:
        states = {"finished": "success", "stopped": "aborted", "failed": "crashed"}
        error = "The training run failed." if outcome == "failed" else None
        self.run.finish(states[outcome], error)


class MLflow(Tracker):
    module = "mlflow.tracking"

    def __init__(self, library: ModuleType, run: TrackedRun) -> None:
        # MLflow's default store is a database, which mlflow-skinny cannot open.
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        uri = os.getenv("MLFLOW_TRACKING_URI") or (run.folder / "mlruns").as_uri()
        self.mlflow, self.client = library, library.MlflowClient(uri)
        # In a folder each metric is a file, so `a` and `a/b` cannot both be there.
        slash = "" if urlparse(uri).scheme in ("", "file") else "/"
        self._not_allowed = re.compile(rf"[^{slash}\w.\- :]")
        mlflow_run = self._resumed(run.id) or self.client.create_run(
            self._experiment_id(run.project), run_name=run.name
        )
        self.id = mlflow_run.info.run_id
        self.address = f"{re.sub(r'//[^/]*@', '//', uri)}, run {self.id}"  # with no password
        # A parameter cannot change, so what a resume has changed becomes a tag.
        config = {key: str(value) for key, value in run.config.items()}
        known = mlflow_run.data.params
        params = [library.entities.Param(key, config[key]) for key in config if key not in known]
        tags = [
            library.entities.RunTag(key, value)
            for key, value in config.items()
            if mlflow_run.data.tags.get(key, known.get(key, value)) != value
        ]
        self.client.log_batch(self.id, params=params, tags=tags)

    def _resumed(self, run_id: str | None) -> Any:
        """Returns the run to resume, or None if the store lacks it or the user has deleted it."""
        if run_id is None:
            return None
        try:
            run = self.client.get_run(run_id)
        except self.mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        if run.info.lifecycle_stage != "active":
            return None
        self.client.update_run(run_id, status="RUNNING")
        return run

    def _experiment_id(self, project: str | None) -> str:
        name = project or os.getenv("MLFLOW_EXPERIMENT_NAME")
        if not name and (experiment_id := os.getenv("MLFLOW_EXPERIMENT_ID")):
            return experiment_id
        name = name or DEFAULT_PROJECT
        experiment = self.client.get_experiment_by_name(name)
        return experiment.experiment_id if experiment else self.client.create_experiment(name)

    def metrics(self, rows: Sequence[Row]) -> None:
        metrics = [
            self.mlflow.entities.Metric(
                self._not_allowed.sub(".", tag), value, int(row.time * 1000), row.step
            )
            for row in rows
            for tag, value in row.values.items()
        ]
        self.client.log_batch(self.id, metrics=metrics)

    def text(self, step: int, key: str, text: str) -> None:
        self.client.log_text(self.id, text, f"{key}/step-{step:08}.txt")

    def finish(self, outcome: Outcome) -> None:
        states = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
        self.client.set_terminated(self.id, states[outcome])


TRACKERS: dict[str, type[Tracker]] = {"wandb": WandB, "swanlab": SwanLab, "mlflow": MLflow}


def import_library(name: str) -> ModuleType:
    import_extra(TRACKERS[name].module, name, "log.trackers")
    return import_extra(name, name, "log.trackers")


@contextlib.contextmanager
def _deadline() -> Iterator[None]:
    """SIGALRM ends a process whose client hangs, even if the trainer is gone."""
    signal.alarm(HANG_SECONDS)
    yield
    signal.alarm(0)


def _start(name: str, folder: Path, description: dict[str, Any]) -> Tracker:
    path, project, run_id = folder / RUN_FILE, description["project"], None
    if path.exists():
        saved = files.read_json(path)
        require_version(saved.get("version"), RUN_FILE_VERSION, path)
        run_id = saved["id"] if saved["project"] == project else None
    run = TrackedRun(**description, folder=folder, id=run_id)
    tracker = TRACKERS[name](import_library(name), run)
    files.write_json(path, {"version": RUN_FILE_VERSION, "id": tracker.id, "project": project})
    return tracker


def _batches(lines: IO[bytes]) -> Iterator[list[list[Any]]]:
    """Yields all waiting messages at once, so that a slow server gets few requests."""
    waiting = queue.Queue[list[Any]](MAX_MESSAGES_PER_BATCH)

    def read() -> None:
        for line in lines:
            if line.endswith(b"\n"):
                waiting.put(json.loads(line))
        waiting.put(["finish", "failed"])  # Reached only if the trainer was killed.

    threading.Thread(target=read, daemon=True).start()
    while True:
        yield [waiting.get() for _ in range(waiting.qsize() or 1)]


def _forward(tracker: Tracker, lines: IO[bytes]) -> None:
    for batch in _batches(lines):
        for kind, messages in itertools.groupby(batch, key=lambda message: message[0]):
            arguments = [message[1:] for message in messages]
            with _deadline():
                if kind == "metrics":
                    tracker.metrics([Row(*row) for row in arguments])
                elif kind == "text":
                    for step, key, text in arguments:
                        tracker.text(step, key, text)
                else:
                    tracker.finish(*arguments[0])
                    return


def main(name: str, folder: str) -> int:
    # The library gets no stdin, so it cannot wait for a login, and its stdout goes to the log.
    lines, replies = os.fdopen(os.dup(0), "rb"), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def reply(**values: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(replies, json.dumps(values).encode() + b"\n")

    try:
        with _deadline():
            tracker = _start(name, Path(folder), json.loads(lines.readline()))
        reply(address=tracker.address)
        _forward(tracker, lines)
    except Exception as error:
        traceback.print_exc()
        reply(error=" ".join(f"{type(error).__name__}: {error}".split())[:300])
        return 1
    finally:
        signal.alarm(HANG_SECONDS)  # The library's exit handlers may hang too.
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
