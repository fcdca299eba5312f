"""`stoker dpo` as a user runs it. Its numbers are held against TRL's in test_against_trl.py."""

import math
import shutil
import signal
import subprocess
import sys

import pytest
from faults import DYING, corrupted_weights
from support import curves, events, findings, metric, slow, tune_words

import stoker as api
from stoker.objectives import dpo as objective

CURVES = "loss", "grad_norm", "reward_margin", "val_loss", "val_reward_margin"


@pytest.fixture
def dpo(stoker, base, preferences, run):
    return lambda changes=None, out=run, status=0: stoker(
        *tune_words(base, preferences, out, changes, "dpo"), status=status
    )


@pytest.mark.parametrize(
    "flags",
    [
        {"model.dropout": 0.3},
        slow({"lora.rank": 4, "lora.dropout": 0.3, "optim.lr": 0.003}),
        slow({"train.precision": "bf16"}),
    ],
)
def test_it_starts_at_ln_2_learns_and_exports(dpo, stoker, run, tmp_path, flags):
    dpo({"train.steps": 25} | flags)
    assert metric(run, "loss")[0][1] == pytest.approx(math.log(2), abs=1e-6)
    assert metric(run, "val_reward_accuracy")[-1][1] > 0.8
    best, worst = events(run, "ranked_sample")[-2:]
    assert best["score"] > worst["score"]
    assert "river" in best["text"]
    assert "moon" in best["rejected"]
    assert findings(run) == []
    stoker("export", run, "--out", tmp_path / "model")
    texts = [
        api.load(m).generate("A dog", temperature=0, max_new_tokens=8)
        for m in (run, tmp_path / "model")
    ]
    assert texts[0] == texts[1]


@pytest.mark.parametrize("loss", ["orpo", slow("sigmoid"), slow("ipo"), slow("simpo")])
def test_micro_batches_change_nothing(dpo, run, tmp_path, loss):
    common = {"dpo.loss": loss, "dpo.sft_weight": 0.5, "train.steps": 4, "optim.name": "adamw"}
    dpo(common)
    dpo(common | {"data.pack": False, "train.fast_path": False}, tmp_path / "apart")
    assert curves(run, *CURVES) == pytest.approx(
        curves(tmp_path / "apart", *CURVES), rel=1e-3, abs=1e-5
    )


@pytest.mark.slow
def test_a_killed_run_resumes_without_its_base(dpo, base, preferences, run, tmp_path):
    copy = shutil.copytree(base, tmp_path / "copy")
    flags = {"checkpoint.every": 2, "model.init_from": copy}
    dpo(flags, tmp_path / "whole")
    words = tune_words(copy, preferences, run, flags, "dpo")
    command = [sys.executable, "-c", DYING, "stoker.optim.groups:Optimizers", "step", "7", *words]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    shutil.rmtree(copy)
    assert "Resuming" in dpo(flags).out
    assert curves(run, *CURVES) == curves(tmp_path / "whole", *CURVES)


def test_the_reference_is_computed_once_and_only_where_needed(dpo, run, tmp_path, monkeypatch):
    seen, original = [], objective.DPO._without_reference

    def noting(self, upcoming):
        for pairs in original(self, upcoming):
            seen.extend(pairs.numbers.tolist())
            yield pairs

    monkeypatch.setattr(objective.DPO, "_without_reference", noting)
    flags = {"schedule.name": "constant", "schedule.warmup": 0, "eval.every": 12, "eval.tokens": 0}
    dpo(flags | {"train.steps": 2})
    assert len(seen) == 16
    dpo(flags | {"train.steps": 12})
    assert sorted(seen) == list(range(0, 160, 2))
    dpo(flags | {"train.steps": 12}, tmp_path / "whole")
    assert curves(run, "loss") == pytest.approx(curves(tmp_path / "whole", "loss"), abs=1e-5)


@pytest.mark.slow
def test_a_rollback_finds_references_for_the_pairs_after_those_passed_over(dpo, run, monkeypatch):
    corrupted_weights(monkeypatch.setattr, 4, std=math.inf)
    dpo({"train.steps": 8, "train.batch_size": 2, "checkpoint.every": 1})
    assert len(events(run, "rollback")) == 1
    assert len(curves(run, "loss")) == 8
    assert None not in curves(run, "loss")


def test_the_wrong_verb_for_the_data_names_the_right_one(stoker, base, preferences, corpus, run):
    assert "`stoker dpo`" in stoker(*tune_words(base, preferences, run), status=2).err
    assert "--data.rejected" in stoker(*tune_words(base, corpus, run, verb="dpo"), status=2).err
    assert not run.exists()


@pytest.mark.slow
def test_real_pairs(stoker, shared, tmp_path):
    base = api.train(
        out=tmp_path / "base",
        data={"path": shared / "data" / "zh.jsonl.gz"},
        tokenizer={"vocab_size": 4096},
        model={"layers": 2, "width": 64},
        train={"steps": 150, "seq_len": 256, "batch_size": 8},
    )
    tuned = api.dpo(
        out=tmp_path / "dpo",
        model={"init_from": base},
        data={"path": shared / "data" / "preferences.json"},
        train={"seq_len": 256},
    )
    assert metric(tuned.path, "val_reward_accuracy")[-1][1] > 0.55
    assert findings(tuned.path) == []
