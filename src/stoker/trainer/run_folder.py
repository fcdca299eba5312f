"""A run's folder: who may use it, and under which settings it resumes."""

import contextlib
import fnmatch
import hashlib
import json
import math
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from stoker import console, files
from stoker.config.parsing import config_text, read_config
from stoker.config.settings import RUN_LENGTHS, Settings
from stoker.console import tr
from stoker.data import sources
from stoker.data.tokenizer import Tokenizer, open_tokenizer
from stoker.data.tokenizer.base import CONFIG_FILE
from stoker.distributed.launcher import launched_ranks, separate_srun_tasks
from stoker.distributed.mesh import SPLITS
from stoker.errors import StokerError, require_version
from stoker.objectives import with_objective
from stoker.objectives.objective import RunData
from stoker.objectives.reference_log_probs import FILE_NAME as REFERENCE_FILE
from stoker.outputs import RUN, RUN_LOCK, Inputs, is_run, require_writable, reward_file

DATA_VERSION = 1

# Settings that may change on resume. Data is compared by content, the length separately.
MAY_CHANGE = (
    *RUN_LENGTHS,
    "data.path",
    "data.eval_path",
    "data.cache",
    "data.pack",
    "tokenizer.path",
    "tokenizer.merges",
    "train.micro_batch_size",
    "train.device",
    "train.fast_path",
    "train.compile",
    "train.fuse_projections",
    "train.cuda_graphs",
    "train.activation_checkpointing",
    "parallel.*",
    "checkpoint.*",
    "eval.every",
    "eval.patience",
    "eval.benchmark",
    "eval.shots",
    "loss_scale.*",
    "log.*",
    "monitor.*",
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.checkpoints = path / "checkpoints"
        self.rows = path / "rows"  # those that were given in memory
        self._data = path / "data.json"

    def exists(self) -> bool:
        return is_run(self.path)

    def has_begun(self) -> bool:
        """A run that failed before its first step has nothing to resume, so settings may change."""
        return self.exists() and self._holds_work()

    def _holds_work(self) -> bool:
        metrics = self.path / "metrics.jsonl"
        logged = metrics.is_file() and metrics.stat().st_size > 0
        return logged or any(self.checkpoints.glob("step-*"))

    def settings(self) -> Settings:
        settings = Settings.from_flat(read_config(self.config))
        # Version 1 of the file names no objective.
        return settings if settings.train.objective else with_objective(settings)

    def tokenizer(self) -> Tokenizer:
        self.require_own_vocabulary()
        return open_tokenizer(self.path / "tokenizer")

    def require_own_vocabulary(self) -> None:
        if not (self.path / "tokenizer").is_dir():
            raise StokerError(f"The run {self.path} has lost its tokenizer folder.")
        saved, now = self._record().get("vocabulary", {}), self._vocabulary_checksums()
        if not saved.items() <= now.items():
            raise StokerError(
                f"The vocabulary in {self.path / 'tokenizer'} has changed since the run began, and "
                "the weights would mean nothing under it. Restore it from a copy."
            )

    def _vocabulary_checksums(self) -> dict[str, int]:
        paths = (path for path in (self.path / "tokenizer").glob("[!.]*") if path.is_file())
        return {path.name: files.checksum(path) for path in paths if path.name != CONFIG_FILE}

    def _record(self) -> dict[str, Any]:
        saved = files.read_json(self._data)
        require_version(saved.get("version"), DATA_VERSION, self._data)
        return saved

    @contextlib.contextmanager
    def claimed(self, inputs: Inputs | None = None) -> Iterator[None]:
        """Locks the folder. If this call created it and it stays empty, it is removed."""
        lock = self.path / RUN_LOCK
        require_writable(self.path, RUN, inputs)
        if self._holds_work() and not self.exists():
            lost = next(p for p in (self.config, self._data, self.checkpoints) if not p.exists())
            raise StokerError(
                f"The run {self.path} has lost its {lost.name}. "
                "Restore it, or choose another --out."
            )
        existed = self.path.exists()
        with files.locked(lock, when_held=self._refuse_as_busy):
            try:
                yield
            finally:
                if list(self.path.iterdir()) == [lock]:
                    lock.unlink()
                    if not existed:
                        self.path.rmdir()

    def _refuse_as_busy(self) -> NoReturn:
        if separate_srun_tasks():
            raise StokerError(
                f"Another task of srun is using the run {self.path}. To make the tasks one run, "
                "export MASTER_ADDR as the first node's name, or start them with torchrun."
            )
        raise StokerError(
            f"Another process is using the run {self.path}. Stop it, or choose another --out."
        )

    def resumed_settings(self, given: Mapping[str, Any]) -> Settings:
        """The saved settings, with those changes that a resume allows."""
        saved = self.settings().flat()
        splits = [f"parallel.{name}" for name in SPLITS]
        if launched_ranks() % math.prod(given.get(name, saved[name]) for name in splits):
            saved |= dict.fromkeys(splits, 1)  # They no longer fit the processes started.
        if size := given.get("model.vocab_size"):
            given = {**given, "model.vocab_size": size + -size % saved["model.vocab_multiple"]}
        saved |= {name: [] for name, value in given.items() if value == [] and not saved[name]}
        if _without_files(given.get("grpo.reward")) == _without_files(saved["grpo.reward"]):
            saved["grpo.reward"] = given.get("grpo.reward")  # Their code is compared instead.
        changed = {name: value for name, value in given.items() if value != saved[name]}
        # Whether it is still the same base is for `origin.follow_move` to judge.
        may_change = (*MAY_CHANGE, "model.init_from") if saved["model.init_from"] else MAY_CHANGE
        conflicts = [
            f"\n  {name} is {saved[name]} in the run, and {value} now"
            for name, value in changed.items()
            if not any(fnmatch.fnmatch(name, pattern) for pattern in may_change)
        ]
        if conflicts:
            raise StokerError(
                f"The run {self.path} cannot resume with other settings:{''.join(conflicts)}\n"
                "Restore them to resume, or choose another --out for a new run."
            )
        if not changed.keys().isdisjoint(RUN_LENGTHS):
            changed = dict.fromkeys(RUN_LENGTHS) | dict(given)
        for name in ("data.path", "data.eval_path"):
            saved[name] = saved[name] and [self.locate(path) for path in saved[name]]
        saved["data.cache"] = saved["data.cache"] and self.locate(saved["data.cache"])
        return Settings.from_flat(saved | changed)

    def locate(self, path: str) -> str:
        """A saved path may be relative to where the run began, and the run may have moved."""
        if Path(path).parent.name == self.rows.name and (self.rows / Path(path).name).is_file():
            return str(self.rows.resolve() / Path(path).name)
        began_in = self._record().get("working_directory", "")
        places = (Path(place, path) for place in (began_in, *self.path.resolve().parents))
        if sources.exists(path):
            return path
        return next((str(place) for place in places if sources.exists(str(place))), path)

    def origin(self) -> dict[str, Any]:
        """See `pins.pin`."""
        return self._record().get("origin") or {}

    def key(self) -> str | None:
        """A hash of all that the run began from, for its derived files. Old runs have none."""
        return self._record().get("key") if self.exists() else None

    def reward_fingerprint(self) -> str | None:
        return self._record().get("reward_fingerprint")

    def require_same_data(self, data: RunData) -> None:
        for part, fingerprints in data.identity().items():
            if self._record()[part] != fingerprints:
                raise StokerError(
                    f"The {part} data is not what the run {self.path} began with. "
                    "Give the same text to resume, or choose another --out for a new run."
                )

    def require_same_run(self, settings: Settings, data: RunData) -> None:
        """The checks of a resume that need the data."""
        before = self.settings()
        self.require_same_data(data)
        if settings.tokenizer.path not in (None, before.tokenizer.path):
            named = open_tokenizer(settings.tokenizer.path or "", settings.tokenizer)
            if named.fingerprint != data.tokenizer.fingerprint:
                raise StokerError(
                    f"tokenizer.path is not the tokenizer that the run {self.path} began with."
                )
        if settings.train.steps < before.train.steps:
            raise StokerError(
                f"The run {self.path} has {before.train.steps:,} steps (train.steps) and cannot be "
                f"shortened to {settings.train.steps:,}. Choose another --out for a shorter run."
            )
        if settings.train.steps > before.train.steps:
            console.note(
                tr(
                    f"The run grows from {before.train.steps:,} to {settings.train.steps:,} steps. "
                    "The schedule stretches to the new end, so a decayed rate rises again.",
                    f"训练从 {before.train.steps:,} 步延长到 {settings.train.steps:,} 步。"
                    "学习率曲线随之拉长，已经衰减的学习率会重新升高。",
                )
            )

    def create(self, settings: Settings, data: RunData, origin: dict[str, Any] | None) -> None:
        # An earlier start that failed before its first step may have had another base.
        (self.path / REFERENCE_FILE).unlink(missing_ok=True)
        shutil.rmtree(self.checkpoints / "frozen", ignore_errors=True)
        self.checkpoints.mkdir(exist_ok=True)
        with files.building_folder(self.path / "tokenizer") as folder:
            data.tokenizer.save(folder)
        record = {"vocabulary": self._vocabulary_checksums(), **data.identity(), **data.counts()}
        places = {"working_directory": str(Path.cwd()), "origin": origin}
        base = origin and origin["fingerprint"]
        made_from = [base, data.identity(), data.tokenizer.fingerprint, _lasting(settings)]
        key = hashlib.sha256(json.dumps(made_from, sort_keys=True).encode()).hexdigest()[:32]
        files.write_json(self._data, {"version": DATA_VERSION, **record, **places, "key": key})

    def amend(self, **values: Any) -> None:
        files.write_json(self._data, self._record() | values)

    def write_settings(self, settings: Settings) -> None:
        files.write_text(self.config, config_text(settings))


def _lasting(settings: Settings) -> dict[str, Any]:
    """The settings that no resume can change."""
    changing = (*MAY_CHANGE, "model.init_from")
    values = settings.flat().items()
    return {k: v for k, v in values if not any(fnmatch.fnmatch(k, p) for p in changing)}


def _without_files(rewards: list[str] | None) -> list[str]:
    return [reward.removeprefix(reward_file(reward) or "") for reward in rewards or ()]
