import os
import pickle
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import metric

from stoker.distributed.world import World
from stoker.errors import StokerError
from stoker.objectives.objective import Objective
from stoker.runs.checkpoints import Checkpoints
from stoker.runs.saving import Saver


def save(checkpoints, step, val_loss=None):
    tensors, state = {"x": torch.tensor([step])}, {"step": step, "val_loss": val_loss}
    Saver(checkpoints, 2, World(), dict).save(tensors, state, lambda: None, in_background=False)


def test_a_background_save_holds_the_values_of_its_own_step(tmp_path, monkeypatch):
    may_write, write = threading.Event(), dcp.save
    monkeypatch.setattr(dcp, "save", lambda *a, **k: may_write.wait(30) and write(*a, **k))
    checkpoints, tensors = Checkpoints(tmp_path), {"x": torch.tensor([1])}
    saver = Saver(checkpoints, 2, World(), dict)
    saver.save(tensors, {"step": 1}, lambda: None, in_background=True)
    tensors["x"] += 1
    assert checkpoints.all() == []
    may_write.set()
    saver.wait()
    checkpoints.latest().load_into(tensors)
    assert tensors["x"].item() == 1


def test_the_last_few_and_the_best_are_kept(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for step, loss in enumerate([3.0, 1.0, None, 2.0, float("nan"), None], 1):
        save(checkpoints, step, loss)
    assert [checkpoint.step for checkpoint in checkpoints.all()] == [2, 5, 6]
    checkpoints.best().load_into(loaded := {"x": torch.tensor([0])})
    assert loaded["x"].item() == 2


@pytest.mark.parametrize("name", ["state.json", ".metadata", "__0_0.distcp"])
def test_a_damaged_checkpoint_is_passed_over(train, run, name):
    train({"checkpoint.every": 4, "eval.every": 10})
    losses, file = metric(run, "loss"), run / "checkpoints/step-00000010" / name
    file.write_bytes(file.read_bytes()[:-20])
    printed = train()
    assert "damaged" in printed.err
    assert "Resuming after step 8" in printed.out
    assert metric(run, "loss") == losses
    assert "has finished" in train().out


def test_an_index_that_names_a_foreign_class_is_not_run(tmp_path):
    class Foreign:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    checkpoints = Checkpoints(tmp_path)
    save(checkpoints, 1)
    (checkpoint,) = checkpoints.all()
    (checkpoint.path / ".metadata").write_bytes(pickle.dumps(Foreign()))
    with pytest.raises(StokerError, match="mkdir, which is not allowed"):
        checkpoint.load_into({"x": torch.ones(1)})
    assert not (tmp_path / "ran").exists()


def test_state_that_json_changes_is_not_taken_for_damage(train, run, monkeypatch):
    monkeypatch.setattr(Objective, "state_dict", lambda self: {"pair": (1, 2), "counts": {3: 4}})
    train({"train.steps": 2})
    assert "Resuming after step 2" in train({"train.steps": 3}).out
