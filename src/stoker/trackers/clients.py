"""The interface of a tracker, and each library behind it. These run in the sender's process."""

import html
import os
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple
from urllib.parse import urlparse

from stoker.extras import import_extra

DEFAULT_PROJECT = "stoker"
_SWANLAB_PROBES = ("git", "runtime", "requirements", "conda", "swanlab")
Outcome = Literal["finished", "stopped", "failed"]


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
    id: str | None  # of the run to resume


class Tracker(ABC):
    """A step may have several rows, and comes again after a resume or a rollback."""

    # A submodule, since Python takes a folder of logs named `wandb` for the package itself.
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
        self.wandb, self.id = library, run.id or uuid.uuid4().hex
        self.run = library.init(
            id=self.id,
            resume="allow",
            project=run.project or os.getenv("WANDB_PROJECT") or DEFAULT_PROJECT,
            name=os.getenv("WANDB_NAME") or run.name,
            dir=os.getenv("WANDB_DIR") or run.folder,
            settings=library.Settings(
                console="off",
                # Left alone, it records the git remote, the command line and the packages.
                disable_git=True,
                disable_code=True,
                save_code=False,
                x_disable_meta=True,
                x_save_requirements=False,
            ),
        )
        self.run.config.update(run.config, allow_val_change=True)
        # W&B drops a row whose own step is not the newest, so ours is a metric and the x-axis.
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
        self.id, users = run.id or uuid.uuid4().hex, library.Settings()
        names_a_folder = os.getenv("SWANLAB_LOG_DIR") or os.getenv("SWANLAB_LOGDIR")
        self.run = library.init(
            id=self.id,
            resume="allow",
            project=run.project or users.project.name or DEFAULT_PROJECT,
            name=users.experiment.name or run.name,
            log_dir=None if names_a_folder else str(run.folder),
            config=run.config,
            # Left alone, it records the git remote, the command line, the packages and the output.
            settings=library.Settings(
                probe=users.probe.model_dump() | dict.fromkeys(_SWANLAB_PROBES, False),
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
        own = self._resumed(run.id) or self.client.create_run(
            self._experiment_id(run.project), run_name=run.name
        )
        self.id = own.info.run_id
        self.address = f"{re.sub(r'//[^/]*@', '//', uri)}, run {self.id}"  # with no password
        # A parameter cannot change, so what a resume has changed becomes a tag.
        config, logged = {key: str(value) for key, value in run.config.items()}, own.data.params
        params = [library.entities.Param(key, config[key]) for key in config if key not in logged]
        tags = [
            library.entities.RunTag(key, value)
            for key, value in config.items()
            if own.data.tags.get(key, logged.get(key, value)) != value
        ]
        self.client.log_batch(self.id, params=params, tags=tags)

    def _resumed(self, run_id: str | None) -> Any:
        """None if this store does not have the run, or the user has deleted it."""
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
        if not name and (given := os.getenv("MLFLOW_EXPERIMENT_ID")):
            return given
        found = self.client.get_experiment_by_name(name := name or DEFAULT_PROJECT)
        return found.experiment_id if found else self.client.create_experiment(name)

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
