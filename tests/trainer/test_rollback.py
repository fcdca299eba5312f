"""A run survives bad steps unattended."""

import json
import math
import shutil

import faults
import numpy as np
import pytest
from support import events, metric, slow, train_words

from stoker.cli import main
from stoker.data.batches import BatchStream
from stoker.data.pretrain.store import Store
from stoker.trainer.state import TrainState

STEPS = 200
RUN = {"train.steps": STEPS, "eval.every": STEPS, "eval.tokens": 8192, "checkpoint.every": 25}
SHORT = RUN | {"train.steps": 70}
FAULTS = {
    "nan": lambda setattr: faults.nan_gradient(setattr, 110),
    "garbage": lambda setattr: faults.garbage_batches(setattr, 160, 25),
    "weights": lambda setattr: faults.corrupted_weights(setattr, 160),
}


def final_loss(run):
    loss = metric(run, "val_loss")[-1][1]
    return math.inf if loss is None else loss


@pytest.fixture(scope="module")
def clean(corpus, tmp_path_factory):
    run = tmp_path_factory.mktemp("clean") / "run"
    assert main(train_words(corpus, run, RUN)) == 0
    assert events(run, "skip") == events(run, "rollback") == []
    return final_loss(run)


@pytest.mark.parametrize("fault", [slow("nan"), "garbage", slow("weights")])
def test_a_guarded_run_ends_where_the_clean_one_does(train, run, clean, monkeypatch, fault):
    FAULTS[fault](monkeypatch.setattr)
    train(RUN)
    assert final_loss(run) == pytest.approx(clean, rel=0.02)
    assert [step for step, _ in metric(run, "loss")] == list(range(1, STEPS + 1))
    assert bool(events(run, "rollback")) == (fault != "nan")


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_without_guards_the_damage_shows(train, run, clean, monkeypatch, fault):
    FAULTS[fault](monkeypatch.setattr)
    train(RUN | {"monitor.guard": False})
    assert final_loss(run) > 1.04 * clean


def test_a_nan_step_changes_nothing_and_is_traced(train, run, monkeypatch):
    faults.nan_gradient(monkeypatch.setattr, 3)
    saved, batches = {}, {}
    save, batch = TrainState.save, BatchStream.batch

    def remember(state, *args, **kwargs):
        saved[state.step] = {name: t.clone() for name, t in state._tensors().items()}
        save(state, *args, **kwargs)

    monkeypatch.setattr(TrainState, "save", remember)
    monkeypatch.setattr(BatchStream, "batch", lambda s, n: batches.setdefault(n, batch(s, n)))
    printed = train({"checkpoint.every": 1, "train.steps": 5})
    assert all(saved[2][name].equal(tensor) for name, tensor in saved[3].items())
    (skip,) = events(run, "skip")
    assert (skip["step"], skip["module"], skip["where"]) == (3, "blocks.1.mlp.down", "gradient")
    assert "gradient of blocks.1.mlp.down" in printed.err

    store = Store(run.parent / events(run, "start")[0]["stores"][0])
    named = [
        store.tokens[store.index.start(d) : store.index.start(d + 1)] for d in skip["documents"][0]
    ]
    text = np.concatenate(named).astype(np.int64).tobytes()
    assert all(
        row.numpy().tobytes() in text for row in batches[2].micro_batches[0].tokens.view(-1, 32)
    )
    assert len(named) <= 4 * 8


def test_weights_that_are_not_finite_send_the_run_back_at_once(train, run, monkeypatch):
    faults.corrupted_weights(monkeypatch.setattr, 5, std=math.nan)
    train()
    (rollback,) = events(run, "rollback")
    assert (rollback["step"], rollback["to_step"]) == (5, 0)
    assert "blocks.0.mlp.down" in rollback["explanation"]
    assert metric(run, "loss")[0] == (1, pytest.approx(math.log(320), abs=0.05))


@pytest.mark.slow
def test_the_last_healthy_checkpoint_outlives_pruning(train, run, monkeypatch):
    faults.corrupted_weights(monkeypatch.setattr, 42)
    train(SHORT | {"checkpoint.every": 4, "checkpoint.keep": 1})
    marks = [(row["step"], row["healthy"]) for row in events(run, "checkpoint")]
    assert marks[9:13] == [(40, True), (44, False), (48, False), (44, True)]
    assert [(row["step"], row["to_step"]) for row in events(run, "rollback")] == [(51, 40)]


@pytest.mark.parametrize(
    ("every", "bad", "back_to"), [(25, 25, 0), slow(5, 5, 0), slow(25, 24, 0), slow(4, 40, 36)]
)
def test_a_bad_update_just_before_a_checkpoint_is_undone(
    train, run, monkeypatch, every, bad, back_to
):
    faults.bad_update(monkeypatch.setattr, bad)
    train(SHORT | {"checkpoint.every": every, "checkpoint.keep": 2})
    assert [row["to_step"] for row in events(run, "rollback")] == [back_to]
    assert final_loss(run) < 2


def test_a_long_run_is_not_started_over_for_want_of_an_older_checkpoint(train, run, monkeypatch):
    faults.bad_update(monkeypatch.setattr, 40)
    train(SHORT | {"checkpoint.every": 20, "checkpoint.keep": 1}, status=2)
    assert (run / "checkpoints/step-00000040").is_dir()


@pytest.mark.slow
def test_a_run_killed_after_going_back_does_not_meet_the_same_data(
    train, run, tmp_path, monkeypatch
):
    faults.garbage_batches(monkeypatch.setattr, 40, 15)
    train(SHORT | {"checkpoint.keep": 9})
    killed = shutil.copytree(run, tmp_path / "killed")
    for step in (50, 70):
        shutil.rmtree(killed / f"checkpoints/step-{step:08}")
    train(SHORT, killed)
    assert len(events(killed, "rollback")) == 1
    assert metric(killed, "loss") == metric(run, "loss")


def test_the_guard_remembers_across_a_resume(train, run, monkeypatch):
    faults.garbage_batches(monkeypatch.setattr, 50, 1)
    train(SHORT)
    shutil.rmtree(run / "checkpoints/step-00000070")
    train(SHORT)
    assert [row["step"] for row in events(run, "skip")] == [51, 51]


def test_a_hopeless_run_stops_with_an_explanation(train, run, monkeypatch):
    faults.garbage_batches(monkeypatch.setattr, 40, 10**6)
    assert "already gone back 3 time(s)" in train(RUN, status=2).err
    assert [row["attempt"] for row in events(run, "rollback")] == [1, 2, 3]
    assert len(events(run, "give_up")) == 1


def test_check_for_nan_stops_the_run(train, run, monkeypatch):
    faults.nan_gradient(monkeypatch.setattr, 3)
    printed = train({"monitor.check_for_nan_in_loss_and_grad": True}, status=2)
    assert "Step 3 is not finite" in printed.err
    assert events(run, "give_up")[0]["module"] == "blocks.1.mlp.down"


@pytest.mark.parametrize(("threshold", "healthy"), [(1e-9, False), (1e9, True)])
def test_the_embedding_norm_marks_checkpoints(train, run, threshold, healthy):
    flags = {"monitor.use_checkpoint_health_monitor": True, "monitor.use_local_norm": True}
    train(flags | {"monitor.embedding_local_norm_threshold": threshold})
    state = json.loads((run / "checkpoints/step-00000010/state.json").read_text())
    assert state["healthy"] == healthy
    assert state["embedding_local_norm"] == metric(run, "embedding_local_norm")[-1][1]
