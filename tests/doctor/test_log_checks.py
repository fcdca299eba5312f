"""Sick curves are named, and healthy ones that look suspicious are left alone."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from stoker.doctor.files import examine_file
from stoker.doctor.rules.logs import CHECKS, diagnose_log
from stoker.runs.logs import read_log
from stoker.runs.logs.curves import Curves, Event, Series

STEPS = np.arange(1, 1001)
FALLING = 3 + 7.8 / (1 + STEPS / 40)
COSINE = 3e-4 * np.minimum(STEPS / 60, (1 + np.cos(np.pi * STEPS / 1000)) / 2)
GPT2 = {"uniform_loss": 10.82, "unigram_entropy": 7.4}


def run(loss, every=1, baselines=GPT2, facts=None, **others):
    series = {}
    for tag, values in {"loss": loss, **others}.items():
        interval = every * len(loss) // len(values)
        series[tag] = Series(interval * np.arange(1, len(values) + 1), np.array(values, float))
    return Curves("run", series, baselines, **(facts or {}))


def after(step, value, before=FALLING):
    return np.where(step < STEPS, value, before)


def alarms(diagnosis):
    return {f.code: f.severity for f in diagnosis.findings if f.severity != "note"}


def tuning(count):
    return 1 + 0.7 * np.exp(-8 * np.arange(count) / count)


# Each takes a function that gives noise of a size and a length.
HEALTHY = {
    "pretraining": lambda n: run(FALLING + n(0.1), lr=COSINE, val_loss=FALLING[49::50]),
    "a clean resume": lambda n: run(
        FALLING + n(0.1), lr=COSINE, facts={"events": [Event(600, "start")]}
    ),
    "batches of one": lambda n: run(tuning(1000) * np.exp(n(0.5))),
    "noisy and short": lambda n: run(tuning(30) * np.exp(n(0.2, 30)), every=10),
    "noisy, 100 steps": lambda n: run(tuning(100) * np.exp(n(0.35, 100))),
    "five steps": lambda n: run(FALLING[:5] + n(0.3, 5), lr=COSINE[:5]),
    "long warm-up": lambda n: run(10.9 - STEPS[:200] / 2000 + n(0.02, 200), lr=STEPS[:200] * 1e-9),
    "sorted by length": lambda n: run((tuning(1000) + 0.8 * (-STEPS % 50) / 50 + n(0.05))[:160]),
    "a fall at each epoch": lambda n: run(1.5 - 0.4 * (STEPS // 334) + n(0.05)),
    "slow continued pretraining": lambda n: run(2.1 - STEPS / 20000 + n(0.04)),
    "noisy validation": lambda n: run(tuning(1000) + n(0.1), val_loss=tuning(20) + n(0.02, 20)),
    "planned restarts": lambda n: run(FALLING + n(0.1), lr=np.tile(COSINE[100::3], 4)[:1000]),
    "Muon's rate": lambda n: run(FALLING + n(0.1), lr=COSINE * 150),
    "a rate rounded to 0": lambda n: run(FALLING + n(0.1), lr=0 * STEPS),
    "fp16 skips": lambda n: run(
        FALLING + n(0.1),
        grad_norm=np.where((STEPS < 18) | (STEPS % 200 == 0), np.nan, 1),
        lr=after(17, COSINE, 0),
    ),
    "guard skips": lambda n: run(
        np.select([STEPS == 500, STEPS == 1000], [30, np.nan], FALLING + n(0.1)),
        facts={"events": [Event(500, "skip"), Event(1000, "skip")]},
    ),
}
STALLED = 11 + 112 * np.exp(-STEPS / 150)
SICK = [
    ("initial-loss:error plateau:error", STALLED, {"baselines": {"uniform_loss": 6.93}}),
    ("initial-loss:error plateau:warning", STALLED + 0.2, {"baselines": {}}),
    ("plateau:error", 10.82 + 0 * STEPS, {}),
    ("plateau:error", np.maximum(FALLING, 7.45), {}),
    ("divergence:error", after(700, 7), {}),
    ("divergence:error learning-rate:error", after(700, 7), {"lr": COSINE * 1000}),
    ("resume:warning", FALLING, {"lr": after(500, np.roll(COSINE, 500), COSINE)}),
    (
        "resume:warning",
        FALLING + 0.6 * (abs(STEPS - 603) < 4),
        {"facts": {"events": [Event(600, "start")]}},
    ),
    ("spike:warning", FALLING + 3 * (abs(STEPS - 600) < 6), {}),
    ("non-finite:error", after(700, np.nan), {}),
    ("non-finite:warning", np.where(STEPS == 9, np.nan, FALLING), {}),
    ("non-finite:error", FALLING, {"grad_norm": after(700, np.nan)}),
    ("non-finite:error zero-loss:error", after(700, 0), {"grad_norm": after(700, np.nan)}),
    ("zero-loss:error", 0 * STEPS, {"grad_norm": 0 * STEPS}),
    ("zero-loss:error", 0.004 + 10.8 * np.exp(-STEPS / 30), {}),
    ("overfit:error", FALLING, {"val_loss": [5, 4, 4.5, 5, 6]}),
    ("learning-rate:error", FALLING, {"lr": 1e-4 * (1 - STEPS / 900)}),
    ("schedule:error", FALLING, {"lr": 1e-4 * np.maximum(1 - STEPS / 250, 0)}),
    ("schedule:warning", FALLING, {"lr": 1e-4 * (1 + np.cos(STEPS / 80))}),
    ("schedule:warning", FALLING, {"lr": 1e-8 * STEPS, "facts": {"planned_steps": 1000}}),
    (
        "schedule:warning",
        FALLING,
        {"lr": np.cos(STEPS / 1e4) / 1e4, "facts": {"planned_steps": 1000}},
    ),
]


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy(name):
    for seed in range(30):
        normal = np.random.default_rng(seed).normal
        curves = HEALTHY[name](lambda size, count=1000, normal=normal: normal(0, size, count))
        assert alarms(diagnose_log(curves)) == {}, seed


@pytest.mark.parametrize(("expected", "loss", "others"), SICK)
def test_sick(expected, loss, others):
    diagnosis = diagnose_log(run(loss * np.random.default_rng(0).normal(1, 0.01, 1000), **others))
    assert alarms(diagnosis) == dict(each.split(":") for each in expected.split())
    assert all(t.in_language("zh") != t for f in diagnosis.findings for t in (f.message, f.fix))


def test_what_lacks_data_is_not_passed():
    assert set(diagnose_log(Curves("empty")).skipped) == CHECKS.keys() - {"router"}
    resumed = Curves("resumed", {"loss": Series(STEPS + 5000, FALLING)})
    assert list(diagnose_log(resumed).skipped) == [
        "initial-loss",
        "learning-rate",
        "resume",
        "schedule",
        "overfit",
    ]


def test_is_this_loss_normal(tmp_path):
    (tmp_path / "log.csv").write_text("step,loss\n1,6.9\n2,4\n")
    assert examine_file(tmp_path / "log.csv", 1024, 5.5).context[1] == (
        "Is this loss normal? It went from 6.90 to 4.00. That is 2.93 below uniform guessing "
        "(6.93). It is 1.50 below the unigram entropy (5.50), so the model is using context."
    )


DIVERGED = {"divergence": "error", "spike": "warning"}
READINGS = {
    "llmc_gpt2.log": {},
    "build_nanogpt_linear_lr.txt": {},
    "megatron_fp16_warmup_skips.out": {},
    "hf_injected_healthy.trainer_state.json": {},
    "megatron_diverged.out": {"divergence": "error", "schedule": "warning"},
    "hf_spikes_diverged.trainer_state.json": DIVERGED,
    "hf_spikes_diverged.tfevents": DIVERGED,
    "hf_injected_lr_zero.trainer_state.json": {"learning-rate": "error", "plateau": "warning"},
    "hf_injected_overfit.trainer_state.json": {"overfit": "error"},
}


@pytest.mark.parametrize("name", READINGS)
def test_real_logs(shared, name):
    diagnosis = examine_file(shared / "logs" / name, None, None)
    assert alarms(diagnosis) == READINGS[name]
    assert all("not scalars" in note for note in diagnosis.context[2:])  # Only text is left out.


def test_two_readers_agree(shared):
    state, events = (
        read_log(shared / f"logs/hf_spikes_diverged.{kind}").series
        for kind in ("trainer_state.json", "tfevents")
    )
    assert (len(state["loss"]), len(events["loss"])) == (140, 156)
    assert math.isnan(state["grad_norm"].values[46])
    for tag in ("loss", "val_loss", "lr", "grad_norm"):
        assert_allclose(state[tag].values, events[tag].values[: len(state[tag])], rtol=1e-6)
