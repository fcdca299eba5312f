"""A check that raises is skipped, visibly, and costs nothing else."""

import json

import pytest
from support import events

from stoker.doctor.rules import logs


@pytest.fixture
def strict_checks():
    """Overrides the fixture that lets a check's error through."""


def broken(curves):
    return 1 / 0


def test_the_other_findings_and_the_report_remain(stoker, train, run, tmp_path, monkeypatch):
    monkeypatch.setitem(logs.CHECKS, "schedule", broken)
    monkeypatch.setattr(logs, "is_this_normal", broken)
    printed = train({"model.init_std": 3, "eval.every": 5})
    assert printed.err.count("schedule is skipped: it failed inside Stoker (ZeroDivision") == 1
    assert "initial-loss" in [event["code"] for event in events(run, "finding")]
    page = (run / "report.html").read_text()
    assert "ZeroDivisionError" in page and "initial-loss" in page

    printed = stoker("doctor", "--json", tmp_path / "found.json", run, status=1)
    assert "schedule: it failed inside Stoker" in printed.out and "No summary" in printed.out
    found = json.loads((tmp_path / "found.json").read_text())
    assert "schedule" in found["skipped"] and "schedule" not in found["checked"]
