"""Our own trainer judges its run as it goes."""

import pytest
from support import events, train_words

from stoker.doctor.files import examine_file
from stoker.runs.log_writer import RunLog
from stoker.trainer.live_diagnosis import MAX_POINTS, LiveDiagnosis

BASELINES = {"uniform_loss": 6.93, "unigram_entropy": 5.5}


def found(run):
    return [(event["step"], event["code"]) for event in events(run, "finding")]


def test_a_healthy_run_hears_nothing(stoker, corpus, tmp_path):
    stoker(*train_words(corpus, tmp_path / "run", {"train.steps": 120, "eval.every": 10}))
    assert found(tmp_path / "run") == []
    assert examine_file(tmp_path / "run", None, None).findings == []


def test_a_run_that_cannot_learn_is_told_and_goes_on(stoker, corpus, tmp_path):
    changes = {"train.steps": 120, "eval.every": 60, "optim.lr": 1e-9, "optim.name": "adamw"}
    printed = stoker(*train_words(corpus, tmp_path / "run", changes))
    assert (120, "plateau") in found(tmp_path / "run")
    assert printed.err.count("plateau (error)") == 1


def test_each_finding_comes_once_even_across_a_resume(tmp_path):
    for _ in range(2):
        diagnosis = LiveDiagnosis(tmp_path, RunLog(tmp_path), BASELINES)
        diagnosis.after_update(1, {"loss": 123.0, "lr": 1e-4})
        assert found(tmp_path) == [(1, "initial-loss")]
        diagnosis.after_validation(1, 120.0)
    assert found(tmp_path) == [(1, "initial-loss")]


def test_a_long_run_is_thinned_and_undone_steps_are_forgotten(tmp_path):
    diagnosis = LiveDiagnosis(tmp_path, RunLog(tmp_path), BASELINES)
    for step in range(1, 50_001):
        diagnosis.after_update(step, {"loss": 2 + 5 / step if step <= 40_000 else 9, "lr": 1e-4})
    assert MAX_POINTS / 2 <= len(diagnosis.histories["loss"].points) <= MAX_POINTS
    diagnosis.rewind(40_000)
    diagnosis.after_validation(40_000, 2.0)
    assert not (tmp_path / "events.jsonl").exists()


@pytest.mark.slow
def test_a_healthy_mixture_hears_nothing(stoker, corpus, tmp_path):
    changes = {"train.steps": 240, "eval.every": 40, "model.experts": 8}
    stoker(*train_words(corpus, tmp_path / "run", changes))
    diagnosis = examine_file(tmp_path / "run", None, None)
    assert found(tmp_path / "run") == diagnosis.findings == []
    assert "router" in diagnosis.checked
