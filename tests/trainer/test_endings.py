"""A run says how it ended, and does not call itself finished if it learned nothing."""

import shutil

import faults
import pytest
from support import events, metric, slow, tune_words, write_rows

from stoker.i18n import Message
from stoker.monitor.guard import Guard
from stoker.trainer.loop import Trainer

FP16 = {"train.precision": "fp16", "loss_scale.initial": 2**32}
# The training text soon stops helping with the noise that it is validated on.
OVERFITTING = {"train.steps": 200, "eval.every": 2, "schedule.warmup": 2}


@pytest.fixture
def overfitting(tmp_path):
    noise = tmp_path / "noise.txt"
    noise.write_text("QZ#7&X!9@KJ%" * 100)
    return OVERFITTING | {"data.eval_path": noise}


def test_a_fixed_loss_scale_that_always_overflows_stops_the_run_and_can_be_mended(train, run):
    stuck = FP16 | {"loss_scale.dynamic": False, "train.steps": 30}
    printed = train(stuck, status=2)
    assert "10 steps in a row" in printed.err and "loss_scale.initial" in printed.err
    assert "Finished" not in printed.out
    assert "skipped" not in train(stuck | {"loss_scale.initial": 128}).out


def test_a_run_of_nothing_but_skips_fails_every_time(train):
    for _ in range(2):
        assert "every step was skipped" in train(FP16 | {"train.steps": 4}, status=2).err


def test_overflows_are_shown_and_summed_up(train, run):
    printed = train(FP16 | {"train.steps": 24}).out
    skips = len(events(run, "skip"))
    assert 0 < skips < 24
    assert f"left  {skips} skipped" in printed
    assert f"(fp16 overflow: {skips}) and 0 rollback(s). {24 - skips} of 24 steps" in printed


def test_skips_before_a_resume_count_once(train, run):
    overflowing = FP16 | {"train.steps": 24, "checkpoint.every": 8, "checkpoint.keep": 9}
    (summary,) = [line for line in train(overflowing).out.splitlines() if "rollback(s)" in line]
    for later in sorted(run.glob("checkpoints/step-*"))[1:]:
        shutil.rmtree(later)
    resumed = train(overflowing).out
    assert "Resuming after step 8" in resumed and summary in resumed


def test_rollbacks_are_summed_up(train, monkeypatch):
    faults.corrupted_weights(monkeypatch.setattr, 30)
    assert "and 1 rollback(s)" in train({"train.steps": 50, "checkpoint.every": 10}).out


def test_patience_ends_the_run_until_it_is_raised(train, run, overfitting):
    printed = train(overfitting | {"eval.patience": 3})
    losses = metric(run, "val_loss")
    best_step, end = min(losses, key=lambda row: row[1])[0], losses[-1][0]
    assert end == best_step + 3 * 2 == metric(run, "loss")[-1][0]
    assert f"Stopped early at step {end}" in printed.out
    assert f"The best checkpoint is step {best_step}," in printed.err

    assert "Raise --eval.patience" in train(overfitting | {"eval.patience": 3}).out
    train(overfitting | {"eval.patience": 4})
    assert metric(run, "loss")[-1][0] == end + 2


def test_patience_needs_a_validation(train, run):
    assert "has none" in train({"eval.patience": 2, "eval.tokens": 0}, status=2).err
    assert not run.exists()


def test_export_says_when_an_earlier_checkpoint_is_better(stoker, train, run, overfitting):
    train(overfitting | {"eval.patience": 2})
    assert "--checkpoint best" in stoker("export", run, "--out", run.parent / "last").err
    assert not stoker("export", run, "--out", run.parent / "best", "--checkpoint", "best").err


@pytest.mark.parametrize("verb", ["finetune", slow("train")])
def test_a_run_that_only_harmed_its_base_says_so(stoker, base, pairs, corpus, run, verb):
    harmful = {"train.steps": 2, "optim.lr": 5, "schedule.warmup": 0, "monitor.guard": False}
    printed = stoker(*tune_words(base, corpus if verb == "train" else pairs, run, harmful, verb))
    assert "The base model is better" in printed.err and "best checkpoint" not in printed.err
    best = stoker("generate", run, "--checkpoint", "best", "--prompt", "A", "--max_new_tokens", 1)
    assert "The base model is better" in best.err


@pytest.mark.slow
def test_a_spike_on_the_only_batch_does_not_repeat(stoker, base, run, monkeypatch):
    rows = write_rows(run.with_name("rows.jsonl"), [{"source": "The cat", "target": "小猫"}])
    original = Trainer._forward

    def steeper_from_step_20(trainer, *args, **kwargs):
        loss, metrics = original(trainer, *args, **kwargs)
        return loss * (100 if trainer.state.step >= 20 else 1), metrics

    monkeypatch.setattr(Trainer, "_forward", steeper_from_step_20)
    stoker(*tune_words(base, rows, run, {"train.steps": 32, "optim.lr": 1e-5}))
    assert [event["step"] for event in events(run, "skip")] == [20]


def test_a_run_of_one_batch_that_cannot_go_on_names_the_cause(stoker, base, run, monkeypatch):
    rows = write_rows(run.with_name("rows.jsonl"), [{"source": "The cat", "target": "小猫"}])
    monkeypatch.setattr(Guard, "_explain_spike", lambda *numbers: Message("too steep"))
    own = {"monitor.max_skips": 2, "monitor.max_rollbacks": 1}
    assert "trains on all the data" in stoker(*tune_words(base, rows, run, own), status=2).err
