"""From a run's folder to curves."""

import numpy as np
from numpy.testing import assert_array_equal

from stoker.runs.logs import read_log


def test_rows_of_any_shape_join_by_tag(write_run):
    rows = [
        {"step": 1, "loss": 3.5},
        {"step": 2, "loss": None, "loss_scale": 8},
        {"step": 2, "val_loss": 4},
        {"step": 3, "loss": float("inf")},
        {"step": 4, "loss": 2.5},
    ]
    curves = read_log(write_run("运行", rows))
    assert (curves.name, curves.baselines, curves.notes) == ("运行", {}, [])
    assert list(curves.series) == ["loss", "loss_scale", "val_loss"]
    assert_array_equal(curves.series["loss"].steps, [1, 2, 3, 4])
    assert_array_equal(curves.series["loss"].values, [3.5, np.nan, np.nan, 2.5])


def test_what_cannot_be_read_is_counted(write_run):
    run = write_run("run", [{"step": 1, "loss": 3}, {"step": 2, "loss": "high"}, [1], {"loss": 1}])
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(b'\xff\n\n{"step": 3, "loss": 2}\n{"step": 4, "lo')
    curves = read_log(run)
    assert_array_equal(curves.series["loss"].values, [3, np.nan, 2])
    assert curves.notes == [
        "Left out (4): unfinished or damaged lines of metrics.jsonl, first at line 3.",
        "Left out (1): values in metrics.jsonl that are not numbers.",
    ]


def test_events_of_abandoned_steps_are_marked(write_run):
    events = [
        {"step": 0, "event": "start", "uniform_loss": 9.0, "unigram_entropy": None},
        {"step": 10, "event": "sample", "text": "kept"},
        {"step": 15, "event": "sample", "text": "rolled back"},
        {"step": 18, "event": "rollback", "to_step": 10},
        {"step": 15, "event": "sample", "text": "kept"},
        {"step": 25, "event": "skip"},
        {"step": 20, "event": "start"},
    ]
    curves = read_log(write_run("run", events=events))
    assert curves.baselines == {"uniform_loss": 9.0}
    assert [sample.abandoned for sample in curves.samples] == [False, True, False]
    assert [event.kind for event in curves.events if event.abandoned] == ["skip"]


def test_a_fine_tuning_run_is_placed_against_its_own_start(stoker, write_run):
    rows = [{"step": step, "loss": 6 + step % 2 / 10} for step in range(1, 601)]
    events = [
        {"step": 0, "event": "start", "uniform_loss": 9.0},
        {"step": 0, "event": "baseline", "val_loss": 6.5},
        {"step": 7, "event": "skip", "reason": "spike", "rows": ["train.csv, line 9"]},
    ]
    run = write_run("run", [*rows, {"step": 600, "val_loss": 6.0}], events)
    (run / "checkpoints/frozen").mkdir(parents=True)
    printed = stoker("doctor", run).out
    assert "6.50 before tuning, and is now 6.00" in printed
    assert "frequencies" not in printed
    stoker("report", run)
    page = (run / "report.html").read_text()
    assert '"val_loss_before_tuning":6.5' in page
    assert "train.csv, line 9" in page
    assert "baseline × 1" not in page


def test_a_newer_format_is_refused(stoker, write_run):
    run = write_run("run", events=[{"step": 0, "event": "start", "version": 2}])
    assert "format version 2" in stoker("doctor", run, status=2).err
