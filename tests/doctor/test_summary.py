"""The report's opening figures, against those that a known loop sets."""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import stoker
from stoker.doctor.findings import Diagnosis, Finding
from stoker.doctor.observe import record as facts
from stoker.doctor.observe.places import Place
from stoker.doctor.rules.live import summary
from stoker.doctor.rules.live.run import Run
from stoker.i18n import Message


@pytest.fixture(scope="module")
def lines():
    """By their labels."""
    torch.manual_seed(0)
    embedding, head = nn.Embedding(100, 16).requires_grad_(False), nn.Linear(16, 100)
    model = nn.Sequential(embedding, head)
    groups = [{"params": [head.weight]}, {"params": [head.bias], "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, 4e-3, betas=(0.8, 0.95), weight_decay=0.05)
    factors = {0: 0.25, 1: 0.5, 2: 1}
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: factors.get(step, 0.75))

    def train():
        for count, rows in enumerate(DataLoader(torch.randint(100, (1200, 25)), 6, True), 1):
            with torch.autocast("cpu", torch.bfloat16):
                scores = model(rows[:, :-1])
            (F.cross_entropy(scores.float().mT, rows[:, 1:]) / 2).backward()
            if count % 2 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.125)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()

    context = stoker.diagnose(train, model, optimizer, scheduler, steps=100).context
    return dict(line.strip().split(": ", 1) for line in context if ": " in line)


@pytest.mark.parametrize(
    ("label", "text"),
    [
        ("Model", "Sequential, 3,300 parameters, 1,700 of them trainable"),
        ("Loss", f"uniform guessing gives {math.log(100):.2f}"),
        ("Data", "1,200 rows in the data set"),
        ("A step", "288 tokens; 2 micro-batches"),
        ("Trained", "100% of the tokens"),
        ("Learning rate", "0.001 at step 1, at most 0.004 at step 3, 0.003 at step 8"),
        ("Learning rate", "the run plans 100 steps"),
        ("Optimizer", "AdamW; betas (0.8, 0.95)"),
        ("Optimizer", "weight decay 0.05 on 1,600 parameters; weight decay 0 on 100 parameters"),
        ("Clipping", "to a norm of 0.125; the optimizer gets a gradient of norm 0.125"),
        ("Precision", "trained weights float32; frozen weights float32"),
        ("Precision", "layers' outputs bfloat16; loss float32; optimizer state float32"),
    ],
)
def test_a_figure_is_the_scripts(lines, label, text):
    assert text in lines[label]


def test_a_schedule_that_is_a_list_costs_no_observation():
    model = nn.Sequential(nn.Embedding(100, 16), nn.Linear(16, 100))
    optimizer, factors = torch.optim.AdamW(model.parameters()), torch.linspace(1, 0, 21).tolist()
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: factors[step])

    def train():
        for rows in DataLoader(torch.randint(100, (120, 25)), 6, True):
            F.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:]).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    report = str(stoker.diagnose(train, model, optimizer, scheduler))
    assert "observation failed" not in report and "120 rows in the data set" in report


def test_a_fast_forwards_error_is_shown():
    later = facts.FastForward("error", "KeyError: 'aux' (train.py:9)")
    run = Run(facts.Record(steps_taken=12, fast_forward=later))
    last = [line for describe in summary.PARTS for line in describe(run)][-1]
    assert last.startswith("Fast-forwarded to step 12, until an error")
    assert "KeyError: 'aux' (train.py:9)" in last


def test_a_record_comes_back_from_json_with_its_types():
    place = Place("train.py", 7)
    reading = facts.Reading(5, 2, math.inf, targets=[[1, -1]])
    step = facts.Step([facts.Backward([0.0], [1.5], 2.0, 1.0)], [], None, {"data": 0.5})
    record = facts.Record(
        places=facts.Places(loss=place),
        passes=[facts.Pass(0, 0, [1, 2], 5, None, False, tokens=[[3, 1]], logits=reading)],
        steps=[step],
        schedule=facts.Schedule(["LambdaLR"], [(0, 0.1), (4, 0.2)]),
        stray_scheduler=("StepLR", place),
        aliased_state=place,
        decoded=[facts.DecodedRow([(True, "你好")], -1.0)],
        structure=facts.Structure(weak_norm=("norm", 0.5), places={"a": place, "b": None}),
        loader=facts.Loader("list", 0, False, False, examples=[{"chosen": [1, 2], "text": "a"}]),
        launch=facts.Launch(first=[facts.OptimizerState([[1.0]], [{"exp_avg": [0.5]}])]),
    )
    copy = facts.Record.from_json(record.to_json())
    assert copy == record
    assert copy.places.loss.line == copy.stray_scheduler[1].line == 7
    assert copy.structure.places["a"].file == "train.py"


def test_the_terminal_shows_the_source_line(stoker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "train.py").write_text("if True:\n    loss = nll(logits[rows])\n")
    place = Place(str(script), 2)
    finding = Finding("wrong-loss", "error", Message("Wrong."), Message("Mend."), where=place)
    diagnosis = Diagnosis([finding], ["wrong-loss"], context=[Message("The summary.")])
    monkeypatch.setattr("stoker.doctor.live.examine", lambda *_: (diagnosis, None))
    printed = stoker("doctor", "--json", "a.json", "train.py", status=1).out
    assert "The summary.\n\nerror: wrong-loss\n  train.py:2: loss = nll(logits[rows])\n" in printed
    (written,) = json.loads(Path("a.json").read_bytes())["findings"]
    assert written["where"] == {"file": str(script), "line": 2}
