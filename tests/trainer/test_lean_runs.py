"""Whole runs with 8-bit optimizer state and 16-bit weights, and how a run comes to use them."""

import math
import re
import shutil
import sys

import faults
import pytest
import torch
from support import curves, events, metric, slow, tune_words

from stoker import device
from stoker.config.parsing import read_config
from stoker.planner import memory
from stoker.runs.checkpoints import read_tensors
from stoker.runs.folder import RunFolder

LEAN = {"optim.state_bits": 8, "train.weight_bits": 16}
ADAMW = {"optim.name": "adamw", "model.tied": True}


def bits_of(run):
    config = read_config(run / "config.yaml")
    return [config[name] for name in LEAN]


@pytest.mark.parametrize(
    "changes",
    [
        ADAMW | {"train.precision": "bf16", "train.micro_batch_size": 4},
        slow({"model.experts": 4, "model.active_experts": 2, "train.precision": "bf16"}),
        slow({"train.precision": "fp16", "loss_scale.initial": 256}),
        slow({"model.arch": "pangu", "train.precision": "fp32"}),
    ],
    ids=["adamw", "experts", "fp16", "fp32"],
)
def test_a_lean_run_follows_the_default_and_resumes_exactly(train, run, tmp_path, changes):
    changes |= {"checkpoint.every": 5, "checkpoint.keep": 9}
    train(changes, tmp_path / "default")
    printed = train(changes | LEAN).out
    assert "8-bit optimizer state, 16-bit weights" in printed and "the fast path gives" in printed
    losses = curves(run, "loss")
    assert losses == pytest.approx(curves(tmp_path / "default", "loss"), abs=0.03)

    last = run / "checkpoints" / "step-00000010"
    tensors = dict(read_tensors(last))
    assert tensors["model.embedding.weight"].dtype == torch.bfloat16
    assert tensors["optimizer.embedding.weight.exp_avg_codes"].dtype == torch.uint8
    for checkpoint in last.parent.glob("step-*"):
        if checkpoint.name > "step-00000005":
            shutil.rmtree(checkpoint)
    assert "Resuming after step 5" in train(changes).out
    assert curves(run, "loss") == losses
    torch.testing.assert_close(dict(read_tensors(last)), tensors, atol=0, rtol=0)


@pytest.mark.slow
def test_every_verb_opens_a_lean_run(stoker, train, run, corpus, tmp_path):
    train(LEAN | {"monitor.optimizer_state_format": "log", "monitor.target": ".*"})
    assert metric(run, "adam_v_norm/embedding.weight") and metric(run, "update_ratio")
    assert not metric(run, "lost_updates")
    stoker("eval", run, "--data.path", corpus, "--max_new_tokens", 0)
    stoker("generate", run, "--prompt", "The cat", "--max_new_tokens", 2)
    stoker("export", run, "--out", tmp_path / "export")
    stoker("doctor", run / "checkpoints" / "step-00000010")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("verb", "changes"),
    [
        ("finetune", {"lora.rank": 4, "lora.token_ids": [1, 2]}),
        ("finetune", {"lora.rank": 4, "lora.quantize": "nf4"}),
        ("dpo", {}),
        ("grpo", {"grpo.reward": "regex:[a-m]", "grpo.beta": 0.1, "grpo.max_new_tokens": 4}),
    ],
)
def test_tuning_is_lean_too(stoker, base, pairs, preferences, prompts, run, verb, changes):
    data = {"finetune": pairs, "dpo": preferences, "grpo": prompts}[verb]
    changes |= {"train.precision": "bf16", "train.steps": 3}
    stoker(*tune_words(base, data, run, LEAN | changes, verb))
    stoker("export", run, "--out", run.with_name("export"))


@pytest.mark.slow
def test_a_lean_run_rolls_back(train, run, monkeypatch):
    faults.bad_update(monkeypatch.setattr, 6, std=math.inf)
    train(LEAN | {"checkpoint.every": 4, "eval.every": 20, "train.steps": 20})
    assert events(run, "rollback") and all(map(math.isfinite, curves(run, "loss")))


def test_a_run_that_would_not_fit_is_made_lean_and_stays_so(train, run, monkeypatch):
    with monkeypatch.context() as small:
        small.setattr(memory, "CPU_RUNTIME_BYTES", 0)
        small.setattr(device.Compute, "memory", 1_000_000)
        printed = train({"train.steps": 2, "train.precision": "bf16", "optim.name": "adamw"}).out
    assert "Memory saved by micro-batches of 1, activation checkpointing, 8-bit" in printed
    chosen = bits_of(run)
    assert "Resuming" in train({"train.steps": 3}).out and bits_of(run) == chosen


def test_earlier_releases_ran_in_32_bits(stored):
    assert bits_of(stored / "run") == [32, 32]


def test_a_users_file_leaves_the_choice_open(tmp_path):
    (path := tmp_path / "mine.yaml").write_text("version: 2\ntrain: {steps: 3}")
    assert read_config(path) == {"train.steps": 3}


def test_without_bitsandbytes_nothing_is_written(train, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes.functional", None)
    assert "pip install 'stoker[8bit]'" in train(LEAN, status=2).err
    assert not run.exists()


def test_many_micro_batches_in_bf16_get_a_note(train, monkeypatch):
    monkeypatch.setattr("stoker.planner.fit.MAX_BF16_MICRO_BATCHES", 4)
    changes = {"train.weight_bits": 16, "train.micro_batch_size": 1, "train.steps": 1}
    assert "8 micro-batches are summed in bf16" in train(changes).err


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"checkpoint.every": 9, "eval.every": 9}, ["optim.state_bits 8", "train.weight_bits 16"]),
        slow(
            {"checkpoint.every": 9, "eval.every": 9, "optim.state_bits": 32},
            ["train.weight_bits 16"],
        ),
        ({"checkpoint.every": 1}, []),
    ],
)
def test_out_of_memory_lowers_precision_only_before_a_checkpoint(
    train, run, monkeypatch, given, expected
):
    faults.out_of_memory(monkeypatch.setattr, most_tokens=0)
    error = train(given | {"train.micro_batch_size": 1}, status=2).err
    assert re.findall(r"Starting again with --(\S+ \d+)", error) == expected
    assert RunFolder(run).settings().train.weight_bits == (16 if expected else 32)
