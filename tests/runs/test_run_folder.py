import shutil
from types import SimpleNamespace

import pytest
from support import metric, snapshot

from stoker.runs.folder import RunFolder


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model.width": 64}, "model.width is 32 in the run, and 64 now"),
        ({"train.seed": 1}, "train.seed"),
        ({"train.steps": 5}, "cannot be shortened"),
        ({"train.tokens": 9000}, "Give one of them"),
    ],
)
def test_conflicting_settings_are_refused(train, run, changes, reason):
    train()
    before = snapshot(run)
    assert reason in train(changes, status=2).err
    assert snapshot(run) == before


def test_changed_data_and_a_busy_folder_are_refused(train, corpus, run, tmp_path):
    train()
    before, other = snapshot(run), tmp_path / "other.jsonl"
    other.write_bytes(corpus.read_bytes().replace(b"cat", b"dog", 1))
    assert "data is not what" in train({"data.path": other}, status=2).err
    with RunFolder(run).locked():
        assert "Another process" in train(status=2).err
    assert snapshot(run) == before


@pytest.mark.parametrize("names", [["notes.txt"], ["config.yaml", "checkpoints/last.ckpt"]])
def test_a_foreign_folder_is_refused(train, run, names):
    for name in names:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("mine: true")
    before = snapshot(run)
    assert "is not a Stoker run" in train(status=2).err
    assert snapshot(run) == before


@pytest.mark.parametrize(
    "length", [{"train.steps": 14}, {"train.steps": None, "train.tokens": 3584}]
)
def test_a_run_grows_with_moved_data_and_other_intervals(train, corpus, run, tmp_path, length):
    train()
    losses, moved = metric(run, "loss"), shutil.copy(corpus, tmp_path / "moved.jsonl")
    changes = length | {"data.path": moved, "train.micro_batch_size": 2, "eval.every": 2}
    assert "grows from 10 to 14" in train(changes).err
    assert metric(run, "loss")[:10] == losses
    assert list(dict(metric(run, "loss"))) == list(range(1, 15))
    assert "has finished its 14 steps" in train(changes).out


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model.heads": 5}, "does not divide model.width"),
        ({"model.kv_heads": 3, "model.heads": 4}, "does not divide model.heads"),
        ({"train.seq_len": 1_000_000}, "Too little text"),
        ({"data.path": "missing.jsonl"}, "missing.jsonl"),
        ({"train.epochs": 1}, "Give one of them"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_no_folder(train, run, changes, reason):
    error = train(changes, status=2).err
    assert reason in error
    assert error.count("Error:") == 1
    assert not run.exists()


def test_too_little_disk_is_found_before_the_first_step(train, run, tmp_path, monkeypatch):
    train(out=tmp_path / "fills-the-cache")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    assert "Not enough disk space for checkpoints" in train(status=2).err
    assert not run.exists()
