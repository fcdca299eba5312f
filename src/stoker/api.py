"""Stoker from Python. The command line calls the same functions."""

import json
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from stoker import console
from stoker.config.parsing import checked, checked_value, flattened, overridden, read_config
from stoker.config.recipe import gains_from_cpu_bf16
from stoker.config.settings import Settings, fill
from stoker.console import tr
from stoker.data.formats import as_trained, choose_chat_template, set_prompt_format
from stoker.data.in_memory import is_rows, json_lines, require_no_texts
from stoker.device import choose_compute, release_memory
from stoker.errors import DISK_FULL, StokerError, Stopped, explaining_os_errors
from stoker.inference.text_generator import TextGenerator
from stoker.objectives import OBJECTIVES
from stoker.objectives.rewards import naming_functions
from stoker.report.page import write_report
from stoker.trackers.trackers import require_libraries
from stoker.trainer.launch import FromPython, launch
from stoker.trainer.run_folder import RunFolder
from stoker.trainer.trained import open_trained
from stoker.transformers_version import require_transformers

PathLike = str | os.PathLike[str]
DATA_PATHS = ("data.path", "data.eval_path")


@dataclass(frozen=True)
class Run:
    """A run's folder. It can be given wherever a path is taken."""

    path: Path

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`."""
        file = self.path / "metrics.jsonl"
        lines = file.read_bytes().splitlines() if file.exists() else []
        return [json.loads(line) for line in lines]

    def __fspath__(self) -> str:
        return str(self.path)


def train(
    *,
    out: PathLike,
    config: PathLike | None = None,
    lang: str = "en",
    **sections: Mapping[str, Any],
) -> Run:
    """Pretrain a model into the folder `out`, or resume the run that is there.

    Each other keyword is a section of the settings, such as `train={"steps": 200}`, and overrides
    the YAML file `config`. `data["path"]` takes paths, or rows: dicts, a Dataset or a DataFrame.
    """
    return _run(out, config, lang, sections, "train")


def finetune(
    *,
    out: PathLike,
    config: PathLike | None = None,
    lang: str = "en",
    **sections: Mapping[str, Any],
) -> Run:
    """As `train`, but from the pretrained model in `model={"init_from": ...}`."""
    return _run(out, config, lang, sections, "finetune")


def dpo(
    *,
    out: PathLike,
    config: PathLike | None = None,
    lang: str = "en",
    **sections: Mapping[str, Any],
) -> Run:
    """As `finetune`, but on preference pairs: rows with a `chosen` and a `rejected` answer."""
    return _run(out, config, lang, sections, "dpo")


def grpo(
    *,
    out: PathLike,
    config: PathLike | None = None,
    lang: str = "en",
    **sections: Mapping[str, Any],
) -> Run:
    """As `finetune`, but on the model's own answers to prompts, scored by `grpo={"reward": ...}`.

    A reward is a built-in one's name, or a function `f(prompts, completions, **columns)` that
    returns a number for each answer; or a list of these.
    """
    own = dict(sections.get("grpo") or {})
    rewards = own.get("reward")
    functions = list(filter(callable, rewards if isinstance(rewards, list | tuple) else [rewards]))
    with naming_functions(rewards) as own["reward"]:
        return _run(out, config, lang, sections | {"grpo": own}, "grpo", functions)


@explaining_os_errors()
def load(
    model: PathLike,
    *,
    checkpoint: str = "latest",
    device: str | None = None,
    precision: str | None = None,
    format: str | None = None,
    separator: str | None = None,
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | str | None = None,
) -> TextGenerator:
    """A run, one of its checkpoints, a Hugging Face folder or a hub name, ready to generate.

    `checkpoint` is `latest` or `best`. The other keywords are those of `train.*` and `data.*`.
    """
    require_transformers()
    given = {
        "train.device": device,
        "train.precision": precision,
        "data.format": format,
        "data.separator": separator,
        "data.chat_template": chat_template,
        "data.chat_template_kwargs": chat_template_kwargs,
    }
    settings = Settings.from_flat(checked(given, ""))
    trained = open_trained(
        os.fspath(model), checked_value("checkpoint", checkpoint, Literal["latest", "best"])
    )
    of_run = trained.run_settings
    cpu_bf16 = of_run.train.cpu_bf16 if of_run else gains_from_cpu_bf16(trained.settings)
    compute = choose_compute(fill(settings.train, cpu_bf16=cpu_bf16))
    tokenizer = trained.tokenizer
    choose_chat_template(tokenizer, settings.data)
    if chat_template_kwargs and format is None:
        settings = settings.changed({"data.format": "chat"})
    set_prompt_format(tokenizer, as_trained(settings.data, tokenizer))
    # A model pretrained here may have a template too, from a borrowed tokenizer.
    from_scratch = of_run is not None and not of_run.model.init_from
    return TextGenerator(
        trained.for_inference(compute),
        tokenizer,
        may_need_template=format is None and not from_scratch,
    )


@explaining_os_errors()
def _run(
    out: PathLike,
    config: PathLike | None,
    lang: str,
    sections: Mapping[str, Any],
    verb: str,
    rewards: Sequence[Callable[..., Any]] = (),
) -> Run:
    require_transformers()
    folder, lang = Path(out).expanduser(), checked_value("lang", lang, Literal["en", "zh"])
    values = flattened(sections)
    for name in DATA_PATHS:
        require_no_texts(values.get(name), name)
    rows = {name: values.pop(name) for name in DATA_PATHS if is_rows(values.get(name))}
    from_file = read_config(Path(config).expanduser()) if config else {}
    given = overridden(from_file, checked(values, ""))
    if verb != "train" and "model.init_from" not in given and not RunFolder(folder).has_begun():
        raise StokerError(
            f"`stoker {verb}` needs --model.init_from: a run, a model folder or a hub name."
        )
    if verb in OBJECTIVES and given.setdefault("train.objective", verb) != verb:
        raise StokerError(f"train.objective is {given['train.objective']}, and the verb is {verb}.")
    saved = RunFolder(folder).settings() if RunFolder(folder).has_begun() else Settings()
    require_libraries(given.get("log.trackers", saved.log.trackers) or ())
    version = given.get("data.reader_version", saved.data.reader_version)
    lines = {name: json_lines(each, name, version) for name, each in rows.items()}
    passed = FromPython(lines, rewards)
    # The caller may be inside `torch.no_grad()`, as a notebook often is.
    with console.language(lang), torch.inference_mode(False), torch.enable_grad():
        stopped_by = launch(given, passed, folder, on_end=lambda: _report(folder, lang))
    if torch.cuda.is_initialized():
        release_memory()
    if stopped_by:
        raise KeyboardInterrupt if stopped_by == signal.SIGINT else Stopped(stopped_by)
    return Run(folder)


def _report(folder: Path, lang: str) -> None:
    run_failed = sys.exc_info()[0] is not None
    try:
        page = write_report([folder], lang=lang)
        console.say(tr(f"Its report is {page}.", f"报告在 {page}。"))
    except Exception as error:  # A finished run must not fail over its report.
        if run_failed and isinstance(error, OSError) and error.errno in DISK_FULL:
            return  # The run's own error is about to say so.
        console.note(tr(f"The run's report was not written: {error}", f"报告没有写成：{error}"))
