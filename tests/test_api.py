"""`stoker.train`, `finetune` and `load`."""

import csv
import gc
import json
import math
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import faults
import numpy as np
import pytest
import torch
from support import SMALL_RUN, events, metric, tune_words

import stoker as api
from stoker import i18n
from stoker.config.settings import by_section
from stoker.data.prefetch import prefetch

DOCS = Path(__file__).parents[1] / "docs"


def small(data, changes=None):
    return by_section({"data.path": data, **SMALL_RUN, **(changes or {})})


def losses(run):
    return [(row["step"], row["loss"]) for row in run.metrics if "loss" in row]


@pytest.fixture(scope="module")
def rows(corpus):
    return [json.loads(line) for line in corpus.read_text("utf-8").splitlines()]


@pytest.fixture(scope="module")
def from_file(corpus, tmp_path_factory):
    return api.train(out=tmp_path_factory.mktemp("api") / "run", **small(corpus))


def test_python_trains_as_the_command_line_does(from_file, train, run):
    train()
    assert losses(from_file) == metric(run, "loss")
    assert (from_file.path / "report.html").is_file()


def as_dataset(rows):
    return pytest.importorskip("datasets").Dataset.from_list(rows)


def as_data_frame(rows):
    return pytest.importorskip("pandas").DataFrame(rows)


def with_other_columns(rows):
    return ({**row, "id": np.int64(1), "raw": b"\xff", "at": object()} for row in rows)


@pytest.mark.parametrize("hold", [list, as_dataset, as_data_frame, with_other_columns])
def test_rows_in_memory_train_as_their_file_does(from_file, rows, run, hold):
    assert losses(api.train(out=run, **small(hold(rows)))) == losses(from_file)


def test_the_same_rows_resume_a_run_and_other_rows_do_not(rows, run):
    api.train(out=run, **small(rows))
    assert losses(api.train(out=run, **small(iter(rows), {"train.steps": 12})))[-1][0] == 12
    with pytest.raises(api.StokerError, match="not what the run"):
        api.train(out=run, **small(rows[1:], {"train.steps": 14}))
    assert losses(api.train(out=run, train={"steps": 14}))[-1][0] == 14


def test_finetuning_on_rows_equals_the_command_line(stoker, base, pairs, run, tmp_path):
    stoker(*tune_words(base, pairs, run))
    with pairs.open(encoding="utf-8") as file:
        settings = small(list(csv.DictReader(file)))
    settings |= {"model": {"init_from": base}, "tokenizer": {}}
    assert losses(api.finetune(out=tmp_path / "rows", **settings)) == metric(run, "loss")


def test_keywords_override_a_config_file(corpus, from_file, run):
    config = from_file.path / "config.yaml"
    again = api.train(out=run, config=config, train={"tokens": 3 * 8 * 32})
    assert [step for step, _ in losses(again)] == [1, 2, 3]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"hidden_size": 8}, "Stoker calls it model.width"),
        ({"train": {"stepz": 3}}, "Did you mean train.steps"),
        ({"train": {"steps": 2.5}}, "train.steps: expected a whole number"),
        ({"train": {"steps": True}}, "train.steps: expected a whole number"),
        ({"data": "corpus.jsonl"}, "data is a section. Its settings are path,"),
        ({"data": {"path": []}}, "holds no rows"),
        ({"data": {"path": {"train": []}}}, "one split"),
        ({"data": {"path": [{"text": "a"}, 3]}}, "row 2 is of type int"),
        ({"data": {"path": [{"text": b"\xff"}]}}, "not text"),
        ({"data": {"path": ["A first text.", "很长" * 500]}}, "A list of strings names files"),
        ({"config": "absent.yaml"}, "absent.yaml: No such file"),
        ({"lang": "fr"}, "lang: expected one of en, zh"),
    ],
)
def test_a_mistake_is_a_stoker_error(run, keywords, message):
    with pytest.raises(api.StokerError, match=re.escape(message)):
        api.train(out=run, **keywords)
    assert not run.exists()


def test_a_loaded_model_generates_as_the_command_line_does(stoker, from_file):
    model, prompts = api.load(from_file), ["The cat", "小猫看见了一条河。", ""]
    flags = ["--max_new_tokens", 6, "--temperature", 0]
    printed = [stoker("generate", from_file.path, "--prompt", p, *flags).out for p in prompts]
    made = model.generate(prompts, max_new_tokens=6, temperature=0)
    assert [text + "\n" for text in made] == printed
    assert model.generate(prompts[0], max_new_tokens=6, temperature=0) == made[0]
    assert model.generate("A", seed=1, max_new_tokens=6) == model.generate(
        "A", seed=1, max_new_tokens=6
    )
    assert model.generate([]) == []
    for mistake in ({"temperature": -1}, {"max_new_tokens": "many"}, {"prompt": None}):
        with pytest.raises(api.StokerError):
            model.generate(**{"prompt": "A"} | mistake)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_run_trains_whatever_the_callers_grad_mode(corpus, from_file, run, mode):
    with mode():
        assert losses(api.train(out=run, **small(corpus))) == losses(from_file)


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_and_then_has_its_usual_effect(corpus, run, monkeypatch, number, raised):
    faults.once_before(monkeypatch.setattr, 3, lambda model: os.kill(os.getpid(), number))
    with pytest.raises(raised):
        api.train(out=run, **small(corpus))
    assert (run / "checkpoints/step-00000003").is_dir()


PROCESS_STATE = """
import csv, gc, json, os, random, signal, sys, threading, warnings
import numpy, torch, torch._dynamo, torch.distributed.checkpoint, rich.console, stoker
from stoker import environment

def state():
    return {
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "environment": dict(os.environ),
        "random": (random.getstate(), numpy.random.get_state()[1].tolist()),
        "torch random": torch.get_rng_state().tolist(),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.mkldnn.enabled),
        "python": (gc.isenabled(), gc.get_freeze_count(), csv.field_size_limit(), os.getcwd()),
        "warnings": [each for each in warnings.filters if "torch.dist" in str(each)],
        "streams": (sys.stdout, sys.stderr, sys.stdout.errors),
        "threads": [each for each in threading.enumerate() if not each.daemon],
        "environment": environment.may_tune_malloc,
    }

before, (text, pairs) = state(), json.loads(sys.argv[1])
first = stoker.train(out="first", **text)
tuned = stoker.finetune(out="tuned", model={"init_from": first}, lang="zh", **pairs)
stoker.load(tuned).generate(["a", "b"], max_new_tokens=3)
for thread in set(state()["threads"]) - set(before["threads"]):
    thread.join(10)
after = state()
print("changed:", [name for name in before if before[name] != after[name]])
"""


def test_two_runs_in_one_process_leave_it_as_it_was(corpus, pairs, tmp_path):
    text = small(str(corpus), {"model.dropout": 0.1})
    tuning = {"data": {"path": str(pairs)}, "train": {"steps": 2}}
    command = [sys.executable, "-c", PROCESS_STATE, json.dumps([text, tuning])]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.endswith("changed: []\n"), done.stdout + done.stderr
    assert "Warning" not in done.stderr


def test_a_finished_run_frees_its_model(corpus, run):
    def models():
        gc.collect()
        return sum(type(each).__name__ == "Decoder" for each in gc.get_objects())

    before, threads = models(), set(threading.enumerate())
    api.train(out=run, **small(corpus))
    for thread in set(threading.enumerate()) - threads:  # A run does not wait for them to end.
        thread.join(10)
    assert models() <= before


def test_notes_and_progress_in_chinese(corpus, run, capsys):
    api.train(out=run, lang="zh", **small(corpus))
    printed = capsys.readouterr()
    for line in (printed.out + printed.err).splitlines():
        assert re.search("[\u4e00-\u9fff]", line), line


def test_finetuning_in_chinese_stores_english(base, pairs, run, monkeypatch, capsys):
    faults.nan_gradient(monkeypatch.setattr, 2)
    faults.corrupted_weights(monkeypatch.setattr, 5, std=math.nan)
    settings = small(pairs) | {"model": {"init_from": base}, "tokenizer": {}}
    capsys.readouterr()
    api.finetune(out=run, lang="zh", **settings)
    printed = capsys.readouterr()
    for line in filter(None, (printed.out + printed.err).splitlines()):
        assert re.search("[\u4e00-\u9fff]", line), line
    assert "已跳过第 2 步：损失" in printed.err
    assert "blocks.0.mlp.down 的权重出现 NaN 或 Inf。回滚到第 0 步" in printed.err
    assert re.search(r"^第 \d+ 行的样本", printed.out, re.M)

    skips, (rollback,) = events(run, "skip"), events(run, "rollback")
    assert [skip["step"] for skip in skips] == [2, 5]
    assert rollback["explanation"] == "the weights of blocks.0.mlp.down are not finite"
    assert json.dumps(skips + events(run, "finding"), ensure_ascii=False).isascii()


def test_a_notebook_gets_whole_lines_and_no_cursor_movement(corpus, run, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")  # as ipykernel does
    api.train(out=run, **small(corpus))
    printed = capsys.readouterr()
    assert re.search(r"^step 1/", printed.out, re.M)
    assert not re.search(r"\r|\x1b(?!\[[\d;]*m)", printed.out + printed.err)


def test_the_prefetch_thread_keeps_the_language():
    with i18n.language("zh"):
        assert list(prefetch(i18n.tr("error") for _ in range(3))) == ["错误"] * 3


@pytest.mark.slow
def test_the_example_in_the_manual_runs(tmp_path):
    example = re.search(r"```python\n(.*?)```", (DOCS / "python.md").read_text("utf-8"), re.S)[1]
    printed = subprocess.check_output([sys.executable, "-c", example], cwd=tmp_path, text=True)
    assert printed.endswith("['seven', 'twelve']\n")
