"""The mutation benchmark's own logic. Nothing here trains, or shows an unseen script's text."""

import ast
import functools
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks.mutation import tables
from benchmarks.mutation.case import PARTS
from benchmarks.mutation.examining import Examiner, NoReport
from benchmarks.mutation.labels import Baseline, Row
from benchmarks.mutation.mutate import mutants
from benchmarks.mutation.scoring import Score, judge
from benchmarks.mutation.scripts.cases import DEVELOPMENT
from benchmarks.mutation.yardsticks import prefix_loss

SOURCE = """\
import os

SEED = int(os.environ.get("SEED", 0))
RATE = 0.1


class Net:
    @traced
    def forward(self, x, y):
        x = x.pow(2).softmax(dim=-1) * (y + 1)
        return join(
            "é", x, y, causal=True
        )


def train(model):
    for step in range(10):
        loss = model(step)
        loss -= 1
        if step % 5 == 0:
            print(loss * 3)
    return loss
"""
PART_OF = {"RATE": "optimizer", "Net": "model", "train": "optimizer", "train:loss": "loss"}
ROW = Row("tiny", 7, "harmful", 0.5, "", "axis", "model", "Net.forward", 10, 8, 13, "-1 -> 0")


@functools.cache
def drawn():
    return mutants(SOURCE, PART_OF)


def test_mutants_parse_and_differ_from_the_original():
    original = ast.dump(ast.parse(SOURCE))
    assert all(ast.dump(ast.parse(mutant.source)) != original for mutant in drawn())
    assert len({mutant.source for mutant in drawn()}) == len(drawn())
    kinds = {"operator", "axis", "constant", "argument", "name", "dropped", "doubled", "moved"}
    assert {mutant.kind for mutant in drawn()} == kinds


def test_the_seed_decides_the_draw():
    assert mutants(SOURCE, PART_OF) == drawn()
    assert mutants(SOURCE, PART_OF, seed=1) != drawn()


def test_imports_seeds_and_printing_are_left_alone():
    kept = [SOURCE.splitlines()[line - 1] for line in (1, 3, 20, 21)]
    for mutant in drawn():
        assert all(mutant.source.splitlines().count(line) == 1 for line in kept)


def test_only_doubling_adds_lines():
    for mutant in drawn():
        assert (mutant.source.count("\n") != SOURCE.count("\n")) == (mutant.kind == "doubled")


def test_a_range_is_that_of_the_function_in_the_mutated_source():
    for mutant in drawn():
        expected = (4, 5 if mutant.kind == "doubled" else 4)
        for node in ast.walk(ast.parse(mutant.source)):
            if isinstance(node, ast.FunctionDef) and mutant.function.endswith(node.name):
                expected = (node.lineno - len(node.decorator_list), node.end_lineno)
        lines = mutant.source.splitlines()
        # A dropped statement of several lines leaves blank ones, which may end the range.
        assert (mutant.first_line, mutant.last_line) >= expected
        assert mutant.first_line == expected[0]
        assert not any(lines[expected[1] : mutant.last_line])
        assert mutant.first_line <= mutant.line <= mutant.last_line


def test_the_most_specific_part_wins():
    parts = {mutant.line: mutant.part for mutant in drawn() if mutant.kind == "dropped"}
    assert (parts[4], parts[10], parts[18], parts[22]) == (
        "optimizer",
        "model",
        "loss",
        "optimizer",
    )


@pytest.mark.parametrize("call", ["reset(self)", "self.start()", "self.apply(self.start)"])
def test_a_bare_call_belongs_with_what_it_calls(call):
    source = f"class Net:\n    def __init__(self):\n        {call}\n"
    table = {"Net": "model", "Net.start": "initialisation", "reset": "initialisation"}
    assert {mutant.part for mutant in mutants(source, table)} == {"initialisation"}


@pytest.mark.parametrize("case", DEVELOPMENT, ids=lambda case: case.name)
def test_a_real_script_has_a_part_for_every_mutant(case):
    every = mutants(case.source, case.part_of)
    assert {mutant.part for mutant in every} == set(PARTS)
    for mutant in every[:20]:
        ast.parse(mutant.source)


@pytest.mark.parametrize(
    ("loss", "fingerprint", "label"),
    [
        (None, "", "crashes"),
        (2.0, "same", "equivalent"),
        (2.39, "other", "harmless"),
        (1.0, "other", "harmless"),
        (2.41, "other", "harmful"),
        (math.nan, "other", "harmful"),
    ],
)
def test_labels(loss, fingerprint, label):
    assert Baseline([1.9, 2.0, 2.1], "same", 1.0, "").judge(loss, fingerprint) == label


def test_the_yardstick_never_shows_a_model_its_target():
    def peeking(tokens):
        return 9.0 * torch.eye(8)[tokens.roll(-1, dims=1)][:, -1]

    assert prefix_loss(peeking, torch.arange(8)[None]) > math.log(8)


def finding(code, severity="error", line=None, file="/any/train.py", **evidence):
    where = line and {"file": file, "line": line}
    return {"code": code, "severity": severity, "evidence": evidence, "where": where}


def verdict(plain, proved=(), healthy=(), healthy_proved=(), prove=True):
    def examine(source, with_prove):
        reports = (healthy, healthy_proved) if source.stem == "original" else (plain, proved)
        return reports[with_prove]

    return judge(ROW, Path("labels"), examine, prove)


@pytest.mark.parametrize(
    ("findings", "expected"),
    [
        ([], (False, False, False)),
        ([finding("a", "note", line=10)], (False, False, False)),
        ([finding("usual", line=10)], (False, False, False)),
        ([finding("a", "warning")], (True, False, False)),
        ([finding("a", line=14, part="data")], (True, False, False)),
        ([finding("a", line=10, file="other.py")], (True, False, False)),
        ([finding("a", line=13)], (True, True, True)),
        ([finding("usual"), finding("a", part="model")], (True, True, True)),
        ([finding("a", line=7), finding("b", line=8)], (True, True, False)),
    ],
)
def test_found_and_located(findings, expected):
    result = verdict(findings, healthy=[finding("usual", "warning")])
    assert (result.found, result.located, result.located_first) == expected


def test_prove_is_a_second_chance_against_the_original_under_prove():
    slow = [finding("slow")]
    assert not verdict([finding("a")], slow).proved
    assert verdict([], slow).found
    assert not verdict([], slow, prove=False).found
    assert not verdict([], slow, healthy_proved=slow).found


def test_a_doctor_that_fails_has_missed():
    def examine(source, prove):
        raise NoReport("it died")

    result = Score({"tiny": []}, [judge(ROW, Path(), examine, True)], [])
    assert "no report on 1 mutants" in "\n".join(tables.summary(result))
    assert [line.split()[:2] for line in tables.misses(result)] == [["missed", "+0.500"]]


def test_the_table_counts_by_script_and_kind():
    located = verdict([finding("a", line=10)])
    missed = replace(verdict([]), row=replace(ROW, kind="name"))
    lines = [" ".join(line.split()) for line in tables.summary(Score({}, [located, missed], []))]
    assert "tiny 2 1 (50%) 0 1 (100%) 1 (100%)" in lines
    assert "name 1 0 (0%) 0 - -" in lines


def test_an_examination_is_run_once(tmp_path, monkeypatch):
    runs = []
    monkeypatch.setattr(Examiner, "run", lambda *call: runs.append(call) or b'{"findings": []}')
    for prove in False, True, False, True:
        assert Examiner(tmp_path, tmp_path)(Path("tiny/0007.py"), prove) == []
    assert len(runs) == 2
