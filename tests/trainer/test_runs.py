import contextlib
import json
import math
import os
import pty
import re
import subprocess
import sys

import pytest
import torch
from support import metric, train_words
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed.checkpoint import FileSystemReader

from stoker.runs.log_writer import RunLog


def values(run, name="loss"):
    return [value for _, value in metric(run, name)]


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_run_learns_and_keeps_the_contract(train, run, optimizer):
    printed = train({"train.steps": 30, "eval.every": 20, "optim.name": optimizer}).out
    for name in ("loss", "lr", "grad_norm", "tokens_per_s"):
        assert [step for step, value in metric(run, name) if value > 0] == list(range(1, 31))
    assert values(run, "tokens") == [256 * step for step in range(1, 31)]
    assert list(dict(metric(run, "val_loss"))) == list(dict(metric(run, "val_bpb"))) == [20, 30]
    assert values(run)[0] == pytest.approx(math.log(320), abs=0.3)
    assert values(run, "val_loss")[-1] < values(run)[0] - 0.5
    scalars = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [scalar.value for scalar in scalars] == pytest.approx(values(run))
    for words in ("uniform 5.77", "unigram", "bits per byte", "tokens/s", "left", "sample:"):
        assert words in printed
    assert "\x1b" not in printed


def test_numbers_that_json_lacks_are_logged_as_null(tmp_path):
    log = RunLog(tmp_path)
    log.metrics(1, {"loss": 2.5, "grad_norm": math.inf, "val_loss": math.nan})
    log.close()
    row = json.loads((tmp_path / "metrics.jsonl").read_text())
    assert row == {"step": 1, "loss": 2.5, "grad_norm": None, "val_loss": None}


@pytest.mark.parametrize(
    ("model", "execution"),
    [
        ({}, {"train.micro_batch_size": 1}),
        ({"data.isolate_documents": True}, {"train.micro_batch_size": 3}),
        ({"model.dropout": 0.1}, {"train.activation_checkpointing": True}),
    ],
)
def test_execution_does_not_change_the_curve(train, run, tmp_path, model, execution):
    train(model)
    train(model | execution, tmp_path / "other")
    for name in ("loss", "grad_norm", "val_loss"):
        assert values(tmp_path / "other", name) == pytest.approx(values(run, name), rel=1e-3)


def test_length_in_tokens(train, run):
    train({"train.steps": None, "train.tokens": 1000})
    assert values(run, "tokens") == [256, 512, 768, 1024]


def test_length_in_epochs(train, run):
    printed = train({"train.steps": None, "train.epochs": 0.1}).out
    tokens = int(re.search(r"([\d,]+) tokens to train on", printed)[1].replace(",", ""))
    assert len(values(run)) == math.ceil(round(0.1 * tokens) / 256)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_low_precision_follows_fp32_and_keeps_fp32_weights(train, run, tmp_path, precision):
    train({"train.steps": 4}, tmp_path / "fp32")
    train({"train.steps": 4, "train.precision": precision})
    assert values(run) == pytest.approx(values(tmp_path / "fp32"), abs=0.05)
    assert values(run) != values(tmp_path / "fp32")
    assert values(run, "grad_norm")[0] == pytest.approx(
        values(tmp_path / "fp32", "grad_norm")[0], rel=0.05
    )
    index = FileSystemReader(run / "checkpoints/step-00000004").read_metadata()
    assert {each.properties.dtype for each in index.state_dict_metadata.values()} == {torch.float32}


def test_a_mixture_follows_its_weights_and_validates_on_eval_path(stoker, train, corpus, tmp_path):
    digits, scores = tmp_path / "digits.jsonl", tmp_path / "scores.json"
    digits.write_text((json.dumps({"text": "1 2 3 4 5 6 7 8 9 " * 5}) + "\n") * 40)
    both = {"data.path": [corpus, digits], "data.eval_path": digits, "eval.tokens": 100_000}
    train(both | {"data.weights": [9, 1]}, tmp_path / "few")
    train(both | {"data.weights": [1, 9]}, tmp_path / "many")
    few, many = (values(tmp_path / name, "val_loss")[-1] for name in ("few", "many"))
    assert many < few
    stoker("eval", tmp_path / "many", "--data.path", digits, "--json", scores)
    assert json.loads(scores.read_text())["loss"] == pytest.approx(many, rel=0.02)


def test_a_prepared_store_and_a_saved_config_repeat_the_run(stoker, train, corpus, run, tmp_path):
    train()
    stoker("prepare", "--data.path", corpus, "--tokenizer.vocab_size", 320, "--out", tmp_path / "s")
    train({"data.path": tmp_path / "s"}, tmp_path / "stored")
    stoker("train", "--config", run / "config.yaml", "--out", tmp_path / "again")
    assert values(tmp_path / "stored") == values(tmp_path / "again") == values(run)


def test_progress_is_live_on_a_terminal(corpus, run):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "stoker", *train_words(corpus, run)]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    shown = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with os.fdopen(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while block := terminal.read(4096):
                shown += block
    assert process.returncode == 0
    assert re.search(rb"step 10/10  loss [\d.]+ \(uniform 5.77, unigram .* tokens/s .* left", shown)
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")  # The cursor is back.


@pytest.mark.slow
def test_demo(stoker, run):
    printed = stoker("demo", "--train.steps", 3, "--out", run).out
    assert len(values(run)) == 3
    assert f"generate {run} --prompt" in printed.split("Try next:")[1]


@pytest.mark.slow
def test_chinese_text_is_learned_with_the_defaults(stoker, shared, run):
    shape = "--tokenizer.vocab_size 8192 --model.layers 4 --model.width 128"
    length = "--train.batch_size 8 --train.seq_len 256 --train.steps 150"
    data = shared / "data/zh.jsonl.gz"
    stoker("train", "--data.path", data, "--out", run, *shape.split(), *length.split())
    assert values(run)[0] == pytest.approx(math.log(8192), abs=0.3)
    # In bits per byte, since a loss per token moves with the tokenizer.
    assert values(run, "val_bpb")[-1] < 2.54
