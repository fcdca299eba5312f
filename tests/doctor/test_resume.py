"""`stoker doctor --resume`, and the counters of a run that starts from a checkpoint."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from stoker.doctor.findings import Diagnosis
from stoker.doctor.observe.record import Record, Step

HERE = Path(__file__).parent
STYLES = ["by_hand", "with_lightning", "with_trainer", "with_accelerate"]
LOSSES = ["nothing", "weights", "moments", "schedule", "data order", "loss scale"]
QUICK = ("by_hand", "moments")


@pytest.fixture
def examine(stoker, tmp_path, monkeypatch):
    """Returns what `resume` says is lost, and all that was printed."""
    monkeypatch.setenv("PYTHONPATH", str(HERE / "scripts"), prepend=os.pathsep)
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)

    def run(*words):
        before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
        printed = stoker("doctor", "--json", tmp_path / "d.json", *words, status=None).out
        assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before
        found = json.loads((tmp_path / "d.json").read_text())
        assert "resume" in found["checked"], printed
        findings = [each for each in found["findings"] if each["code"] == "resume"]
        return [each["evidence"]["lost"] for each in findings], printed

    return run


@pytest.mark.parametrize(
    ("style", "lost"),
    [
        pytest.param(*each, marks=[] if each == QUICK else [pytest.mark.slow])
        for each in ((style, lost) for style in STYLES for lost in LOSSES)
    ],
)
def test_what_is_lost_is_named_and_nothing_else(examine, monkeypatch, style, lost):
    if (style, lost) == QUICK:  # The examination before the two launches is a third of the time.
        record = Record(steps=[Step([], [], None, {})])
        monkeypatch.setattr("stoker.doctor.live.examine", lambda *_: (Diagnosis(), record))
    found, printed = examine("--resume", "--fast_forward", 0, HERE / f"resuming/{style}.py", lost)
    assert found == ([] if lost == "nothing" else [lost]), printed
    assert "weights, optimizer state, loss scale, learning rate, batches" in printed


@pytest.mark.slow
def test_a_script_that_never_saves_or_must_be_asked_to_resume(examine):
    script = HERE / "resuming/by_hand.py"
    assert examine("--resume", script, "never saves")[0] == ["never saves"]
    assert examine("--resume", script, "only when asked")[0] == ["starts afresh"]
    assert examine("--resume", "--resume-args", "--resume", script, "only when asked")[0] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "lost"),
    [("resume_restarts_warmup", "schedule"), ("resume_replays_first_epoch", "data order")],
)
def test_counters_that_disagree_need_no_flag(examine, shared, monkeypatch, name, lost):
    monkeypatch.setenv("CASE_DATA", str(shared / "data/tinyshakespeare.txt"))
    monkeypatch.setenv("CASE_STATE", str(Path.cwd()))
    script = shared / f"cases/doctor/{name}.py"
    assert lost in examine("--resume", script)[0]
    subprocess.run([sys.executable, script], check=True)
    assert examine(script)[0] == [lost]
    assert "No error in" in (printed := examine(script, "--fixed")[1]) and "0 warning" in printed


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["--resume-args", "--go", "train.py"], "--resume-args is for --resume"),
        (["--steps", "5", "train.py"], "--steps is for --prove"),
        (["--resume", "--resume-args", "'open", "train.py"], "cannot be split"),
        (["--prove", "log.csv"], "--prove is for a script"),
    ],
)
def test_mistakes_on_the_command_line(stoker, words, shown):
    assert shown in stoker("doctor", *words, status=2).err
