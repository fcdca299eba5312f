"""A run keeps hold of its data and its base model, wherever it is resumed from."""

import json
import shutil

import faults
import pytest
import torch
from support import events, metric, train_words, tune_words

from stoker.models.loading import open_model


@pytest.mark.parametrize("out", ["run", "../elsewhere/run"])
def test_a_run_resumes_from_another_directory(stoker, corpus, tmp_path, monkeypatch, out):
    project = tmp_path / "project"
    project.mkdir()
    shutil.copy(corpus, project)
    monkeypatch.chdir(project)
    stoker(*train_words(corpus.name, out))
    run = (project / out).resolve()
    monkeypatch.chdir(tmp_path)
    stoker("train", "--out", run, "--train.steps", 12)
    assert metric(run, "loss")[-1][0] == 12


def test_a_project_that_has_moved_resumes(stoker, corpus, tmp_path, monkeypatch):
    project = tmp_path / "project"
    project.mkdir()
    shutil.copy(corpus, project)
    monkeypatch.chdir(project)
    stoker(*train_words(corpus.name, "runs/one"))
    monkeypatch.chdir(tmp_path)
    project.rename("moved")
    assert "Resuming" in stoker("train", "--out", "moved/runs/one", "--train.steps", 12).out


@pytest.mark.parametrize("exported", [False, True])
def test_the_base_may_move_but_not_change(stoker, train, pairs, run, tmp_path, exported):
    for name, seed in (("first", 0), ("other", 1)):
        train({"train.seed": seed}, out=tmp_path / (f"{name}-run" if exported else name))
        if exported:
            stoker("export", tmp_path / f"{name}-run", "--out", tmp_path / name)
    stoker(*tune_words(tmp_path / "first", pairs, run))
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    longer = {"train.steps": 12}
    refusal = stoker(*tune_words(tmp_path / "other", pairs, run, longer), status=2).err
    assert "names another model" in refusal
    assert "Resuming after step 10" in stoker(*tune_words(moved, pairs, run, longer)).out


def test_a_rollback_returns_to_the_checkpoint_that_the_run_began_from(
    stoker, train, pairs, run, tmp_path, monkeypatch
):
    base = tmp_path / "base"
    train({"train.steps": 20, "checkpoint.every": 10, "eval.every": 10}, out=base)
    later = (base / "checkpoints/step-00000020").rename(tmp_path / "later")
    began_from = open_model(str(base)).model.head.weight

    def base_trains_on_and_ours_breaks(model):
        later.rename(base / "checkpoints/step-00000020")
        model.head.weight.data.fill_(float("nan"))

    faults.once_before(monkeypatch.setattr, 2, base_trains_on_and_ours_breaks)
    stoker(*tune_words(base, pairs, run, {"checkpoint.every": 50, "checkpoint.keep": 9}))
    assert [row["to_step"] for row in events(run, "rollback")] == [0]
    restored = open_model(str(run / "checkpoints/step-00000000")).model.head.weight
    assert torch.equal(restored, began_from)
    assert json.loads((run / "data.json").read_text())["origin"]["source"].endswith("00000010")
