"""Branches of the rules, on a healthy run's record in which one measurement is changed."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stoker
from stoker.doctor.observe import record as facts
from stoker.doctor.observe.places import Place
from stoker.doctor.rules import live

HERE = Place("train.py", 1)


@pytest.fixture(scope="module")
def healthy():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(64, 16), nn.GELU(), nn.Linear(16, 64))
    optimizer = torch.optim.AdamW(model.parameters())

    def train():
        for rows in torch.randint(1, 64, (20, 8, 33)):
            F.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:]).backward()
            optimizer.step()
            optimizer.zero_grad()

    runs, make = [], live.Run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(live, "Run", lambda record: runs.append(make(record)) or runs[-1])
        assert stoker.diagnose(train, model, optimizer).findings == []
    return runs[0].record


def has(**values):
    return lambda record: vars(record).update(values)


def each(parts, **values):
    def change(record):
        for part in parts(record):
            vars(part).update(values)

    return change


def steps(**values):
    return each(lambda record: record.steps, **values)


def groups(**values):
    return each(lambda record: record.optimizers[0].groups, **values)


def head(**values):
    return each(lambda record: [p for p in record.parameters if p.fan_in], **values)


def evaluates(**values):
    return has(evaluation=replace(facts.Evaluation(5, HERE, True, batches=4, rows=32), **values))


def saves(**values):
    return has(save=facts.Save(5, HERE, 3, is_complete=True, moved=3, **values))


def declares(**settings):
    return has(declared={name: [value] for name, value in settings.items()})


def rows_read(text):
    return has(decoded=[facts.DecodedRow([(True, text)], 1.0)] * 8)


def attends(**values):
    usual = facts.Structure(head_width=16, score_factor=0.25, score_std=0.5, block="blocks.0")
    structure = replace(usual, places={"attention": HERE, "embedding": HERE}, **values)
    return [has(structure=structure), each(lambda record: [record.replays], past=0.5)]


def peaks_at(lr):
    return has(fast_forward=facts.FastForward("exit", lrs=[1e-3, lr, lr, lr]))


def two_groups(record):
    record.optimizers[0].groups.append(facts.Group(10, 1e-4, 0.01, [0.9, 0.999]))


def backwards_per_step(count):
    def change(record):
        for step in record.steps:
            step.backwards = [replace(step.backwards[0], before=[1.0], after=[1.0])] * count
        record.passes = [forward for forward in record.passes for _ in range(count)]

    return change


def half_the_positions_have_a_target(record):
    for forward in record.passes:
        forward.logits.count //= 2


# The words of a finding's message, then its severity and code, and the changes that lead to it.
BRANCHES = {
    "A filter kept 5 of 900": (
        "note broken-rows",
        has(dataset_changes=[facts.DatasetChange(900, 5, None, HERE)]),
    ),
    "a printed Python list": (
        "error broken-rows",
        rows_read("[{'role': 'user', 'content': 'Hi'}]"),
    ),
    "padded on the right": ("warning evaluation", has(right_padded_prompts=HERE)),
    "buffers (norm.mean)": (
        "warning evaluation",
        evaluates(in_eval_mode=False, changed_buffers=["norm.mean"]),
    ),
    "the token 0 ahead": ("warning evaluation", evaluates(shift=0)),
    "40% of the evaluation's targets": (
        "warning evaluation",
        evaluates(padding_share=0.4),
    ),
    "encoded differently": ("warning evaluation", evaluates(familiarity=(0.1, 0.9))),
    "also trained on": (
        "note evaluation",
        evaluates(batches=1, trained_rows=1.0, trained_batches=1.0),
    ),
    "does not hold: head": ("warning unsaved-weights", saves(missing=["head"])),
    "does not hold: norm": ("error unsaved-weights", saves(missing=["norm"], were_asked_for=True)),
    "as in module.a": ("note unsaved-weights", saves(wrapped_key="module.a")),
    "as in _orig_mod.a": (
        "warning unsaved-weights",
        saves(wrapped_key="_orig_mod.a", is_safetensors=True),
    ),
    "used only 0 of 3": (
        "error unsaved-weights",
        has(failed_loads=[facts.FailedLoad(3, 3, "a", "module.a", 5, HERE)]),
    ),
    "rate to 0.0003, but the optimizer has 0.001": ("warning ignored-setting", declares(lr=3e-4)),
    "first beta to 0.8": ("warning ignored-setting", declares(beta1=0.8)),
    "second beta to 0.95": ("warning ignored-setting", declares(beta2=0.95)),
    "a gradient of norm": ("warning ignored-setting", declares(clip=0.01)),
    "after every backward pass": ("warning ignored-setting", declares(accumulation=4)),
    "highest in the first step": ("warning ignored-setting", declares(warmup=100)),
    "sets dropout to 0.1": ("warning ignored-setting", declares(dropout=0.1)),
    "in the run is 0.004": ("warning ignored-setting", declares(lr=1e-3), peaks_at(4e-3)),
    "given no gradient": ("warning ignored-setting", steps(clips=[facts.Clip(1.0, False, 1, 0)])),
    "all have the same one": ("warning ignored-setting", two_groups),
    "no step used them": ("error gradient-sum", has(backwards=100)),
    "multiplied by 0 and": ("warning gradient-sum", steps(gradient_factors=[0.0, 1.0])),
    "multiplied by 0.2 and": ("note gradient-sum", steps(gradient_factors=[0.2, 1.0])),
    "4 times that of their mean": ("note accumulation", backwards_per_step(4)),
    "divided by all the positions": ("warning accumulation", half_the_positions_have_a_target),
    "epsilon is 50 times": ("warning learning-rate", steps(epsilon_to_gradient=50.0)),
    "betas are 0.999 and 0.9": ("warning learning-rate", groups(betas=[0.999, 0.9])),
    "removes 2.0% of each weight": ("warning learning-rate", groups(weight_decay=20.0)),
    "spreads 90% of each target": (
        "warning wrong-loss",
        each(lambda record: record.loss_calls, label_smoothing=0.9),
    ),
    "magnify their input 4.0 times": ("warning initial-loss", head(rms=1.0, std=1.0)),
    "the same value everywhere": ("warning initial-loss", head(std=0.0)),
    "Weights were loaded": (
        "note initial-loss",
        each(lambda record: [record.model], was_loaded=True),
    ),
    "scores spread by 20": ("warning attention", *attends(score_std=20.0)),
    "positions make up 2.0%": ("note position-table", *attends(position_share=0.02)),
    "without one step": (
        "error untrained-parameters",
        has(saves_untrained=True, finished=True, steps=[], backwards=0),
    ),
}


def findings_after(healthy, changes):
    record = copy.deepcopy(healthy)
    for change in changes:
        change(record)
    return live.judge(record).findings


@pytest.mark.parametrize("words", BRANCHES)
def test_a_branch_fires_alone(healthy, words):
    verdict, *changes = BRANCHES[words]
    findings = findings_after(healthy, changes)
    assert [f"{finding.severity} {finding.code}" for finding in findings] == [verdict]
    assert words in findings[0].message and findings[0].where


@pytest.mark.parametrize(
    "changes",
    [
        [evaluates(shift=1, familiarity=(0.8, 0.9), trained_rows=0.0, trained_batches=0.0)],
        [saves()],
        [declares(lr=1e-3, beta1=0.9, weight_decay=0.01, accumulation=1, warmup=0, dropout=0)],
        [has(declared={"lr": [3e-4, 1e-3], "accumulation": [1, 4]})],
        [rows_read("Lists such as [1, 2] are text too.")],
        attends(position_share=0.5),
    ],
)
def test_sound_measurements_give_no_finding(healthy, changes):
    assert findings_after(healthy, changes) == []
