"""`stoker eval` on benchmarks: files of multiple-choice questions, and lm-eval's tasks."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stoker import console
from stoker.config.settings import Settings
from stoker.data.batches import Collator
from stoker.data.cache import Cache
from stoker.data.examples.questions import read_questions, show_files
from stoker.data.pretrain.indexed import IndexedTokens
from stoker.data.pretrain.store import store_file
from stoker.data.sources import find_tables, require_paths
from stoker.device import choose_compute
from stoker.doctor.logs.run_folder import EVENTS
from stoker.errors import StokerError
from stoker.evaluation.contamination import check_contamination
from stoker.evaluation.likelihood import Scorer
from stoker.evaluation.multiple_choice import Asking, Benchmark, benchmark_names, with_error
from stoker.evaluation.request import PREDICTIONS_FILE, Request, show_figure
from stoker.extras import import_extra
from stoker.trainer.run_folder import RunFolder
from stoker.trainer.trained import Trained

CPU_MICRO_BATCH_TOKENS, GPU_MICRO_BATCH_TOKENS = 1024, 8192


def on_questions(trained: Trained, given: dict[str, Any], request: Request) -> dict[str, Any]:
    settings = _settings(trained, given)
    data, shots, seq_len = settings.data, settings.eval.shots, settings.train.seq_len
    paths = find_tables(require_paths(data.path), data, "test").show("test").files
    read = [read_questions(path, data) for path in paths]
    show_files(read)
    if settings.eval.tokens:
        console.note("eval.tokens does not limit questions; --limit does.")
    by_letter = request.choices == "letters"
    asking = Asking(seq_len, shots, settings.train.seed, by_letter, request.limit)
    parts = [
        Benchmark.of(name, [file], trained.tokenizer, trained.settings, asking)
        for name, file in zip(benchmark_names(paths), read, strict=True)
    ]
    whole = Benchmark("all", [posed for part in parts for posed in part.posed])
    contamination = _contamination(trained, whole)
    console.say()

    scorer = _scorer(trained, settings)
    with console.progress_bar("Scoring", len(whole.posed)) as show:
        log_probs = scorer.score(whole.groups, on_progress=show).log_probs
    ends = np.cumsum([sum(map(len, part.groups)) for part in parts])
    by_file = zip(parts, np.split(log_probs, ends[:-1]), strict=True)
    scores = whole.scores(log_probs) | {
        "shots": shots,
        "skipped": sum(len(file.skipped) for file in read),
        "files": {part.name: part.scores(own) for part, own in by_file},
        "contamination": contamination,
    }
    _show(scores, sum(len(file.questions) for file in read), seq_len)
    if request.predictions:
        _write_predictions(request.predictions, whole, log_probs)
        scores["predictions"] = str(request.predictions)
    return scores


def on_tasks(trained: Trained, given: dict[str, Any], request: Request) -> dict[str, Any]:
    if given.get("data.path") or request.predictions or request.choices:
        raise StokerError(
            "lm-eval's tasks bring their own data and prompts. With --tasks, leave out "
            "--data.path, --choices and --predictions."
        )
    import_extra("lm_eval", "lm-eval", "--tasks")
    from stoker.evaluation.lm_eval_model import StokerLM
    from stoker.evaluation.lm_eval_tasks import Tasks

    settings, tasks = _settings(trained, given), Tasks(request.tasks, request.include_path)
    train, scorer = settings.train, _scorer(trained, settings)
    model = StokerLM(scorer, trained.tokenizer, train.seq_len, train.seed, request.max_new_tokens)
    scores = tasks.run(model, given.get("eval.shots"), request.limit)
    _show_shortened(model.shortened, train.seq_len)
    return scores


def _settings(trained: Trained, given: dict[str, Any]) -> Settings:
    """The run's seed, so that the shots are those of its validations."""
    model, seed = trained.settings, (trained.run_settings or Settings()).train.seed
    settings = Settings.from_flat({"train.seq_len": model.context, "train.seed": seed} | given)
    if model.has_position_table and settings.train.seq_len > model.context:
        raise StokerError(
            f"train.seq_len is {settings.train.seq_len}, and the model has {model.context} "
            "positions."
        )
    if "data.parse_special_tokens" in given:
        parse = settings.data.parse_special_tokens
        trained.tokenizer.use(replace(trained.tokenizer.prompting, parse_special_tokens=parse))
    return settings


def _scorer(trained: Trained, settings: Settings) -> Scorer:
    compute, train = choose_compute(settings.train), settings.train
    tokens = CPU_MICRO_BATCH_TOKENS if compute.device.type == "cpu" else GPU_MICRO_BATCH_TOKENS
    if train.micro_batch_size:
        tokens = train.micro_batch_size * train.seq_len
    model = trained.for_inference(compute)
    return Scorer(model, Collator.for_run(settings, trained.tokenizer, compute), tokens)


def _contamination(trained: Trained, benchmark: Benchmark) -> dict[str, Any] | None:
    """None where the training data is not at hand."""
    if not (trained.checkpoint and trained.run_settings):
        return None
    run = RunFolder(trained.checkpoint.path.parents[1])
    cache = Cache.of_run(run.path, trained.run_settings.data.cache).folder
    stores, lost = [], []
    for saved in _stores_of(run):
        places = Path(run.locate(saved)), cache / Path(saved).name  # The cache may have moved too.
        if prefix := next((each for each in places if store_file(each, "bin").is_file()), None):
            stores.append(IndexedTokens(prefix).tokens)
        else:
            lost.append(saved)
    if lost or not stores:
        console.note(
            f"The run's tokenised data is gone ({', '.join(lost) or f'{EVENTS} names none'}), so "
            "it is not known whether the model was trained on these questions."
        )
    return check_contamination(benchmark.posed, trained.tokenizer, stores) if stores else None


def _stores_of(run: RunFolder) -> Sequence[str]:
    """Their prefixes, as the run's latest start recorded them."""
    path, stores = run.path / EVENTS, []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        # A crash may have cut a line short.
        if b'"event": "start"' in line and line.endswith(b"}"):
            stores = json.loads(line).get("stores", [])
    return stores


def _show(scores: dict[str, Any], questions: int, seq_len: int) -> None:
    if len(by_file := scores["files"]) > 1:
        width = max(map(len, by_file)) + 2
        for name, own in by_file.items():
            both = "  ".join(f"{n} {with_error(own, n)}" for n in ("accuracy", "accuracy_norm"))
            console.say(f"{name:{width}}{both}  ({own['questions']:,})")
        console.say()
    for name in "accuracy", "accuracy_norm":
        show_figure(name, with_error(scores, name))
    show_figure("chance", f"{scores['chance']:.4f}")
    show_figure("questions", f"{scores['questions']:,} of {questions:,}, {scores['shots']}-shot")
    _show_shortened(scores["shortened"], seq_len)


def _show_shortened(prompts: int, seq_len: int) -> None:
    if prompts:
        show_figure("shortened", f"{prompts:,} prompts lost their start, to fit {seq_len:,} tokens")


def _write_predictions(path: Path, benchmark: Benchmark, log_probs: np.ndarray) -> None:
    rows = (
        {
            "place": each.place,
            "question": each.question.text,
            "choices": each.question.choices,
            "gold": each.question.gold,
            "prediction": each.chosen(own),
            "log_likelihoods": own.tolist(),
        }
        for each, own in zip(benchmark.posed, benchmark.by_question(log_probs), strict=True)
    )
    PREDICTIONS_FILE.write(
        path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    )
    show_figure("predictions", str(path))
