import warnings

import pytest

from stoker.config.settings import ScheduleSettings
from stoker.optim.schedules import lr_factor


@pytest.mark.parametrize(
    ("name", "floor", "expected"),
    [
        ("linear", 0.0, {11: 1, 51: 1, 76: 0.5, 100: 0.02}),
        ("linear", 0.2, {51: 1, 76: 0.6}),
        ("cosine", 0.1, {11: 1, 41: 0.775, 56: 0.55, 100: 0.1}),
        ("inverse_sqrt", 0.4, {40: 0.5, 100: 0.4}),
        ("constant", 0.0, {11: 1, 100: 1}),
    ],
)
def test_shapes(name, floor, expected):
    schedule = ScheduleSettings(name, warmup=10, tail=0.5, floor=floor)
    expected = {1: 0.1, 5: 0.5, 10: 1} | expected
    actual = {step: lr_factor(schedule, step, 100) for step in expected}
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["linear", "cosine", "inverse_sqrt", "constant"])
@pytest.mark.parametrize(("warmup", "steps"), [(0, 1), (1, 1), (1, 2), (0, 9), (8, 9), (20, 9)])
def test_no_step_is_wasted_or_above_the_peak(name, warmup, steps):
    schedule = ScheduleSettings(name, warmup, floor=0.0)
    assert all(0 < lr_factor(schedule, step, steps) <= 1 for step in range(1, steps + 1))


@pytest.mark.parametrize("name", ["linear", "cosine", "inverse_sqrt"])
def test_a_decay_that_ends_early_is_that_of_a_shorter_run_and_then_the_floor(name):
    early = ScheduleSettings(name, warmup=5, decay_steps=40, floor=0.1)
    whole = ScheduleSettings(name, warmup=5, floor=0.1)
    expected = [lr_factor(whole, step, 40) for step in range(1, 41)] + [0.1] * 60
    assert [lr_factor(early, step, 100) for step in range(1, 101)] == expected


@pytest.mark.parametrize(
    ("formula", "learning_rates"),
    [
        ("megatron-1.1", [0, 4.6875e-6, 1.5e-4, 1.1861e-4, 7.7356e-5, 1.8547e-5, 1e-5, 1e-5]),
        ("megatron", [0, 4.6875e-6, 1.5e-4, 1.2015e-4, 8.1111e-5, 2.6199e-5, 1.8430e-5, 1e-5]),
    ],
)
def test_cosine_of_the_pangu_script(formula, learning_rates):
    schedule = ScheduleSettings(
        "cosine", 3200, decay_steps=320_000, formula=formula, floor=1e-5 / 1.5e-4
    )
    updates = [0, 100, 3200, 100_000, 160_000, 250_000, 270_000, 320_000]
    actual = [1.5e-4 * lr_factor(schedule, done + 1, 500_000) for done in updates]
    assert actual == pytest.approx(learning_rates, rel=5e-5)


@pytest.mark.parametrize(
    ("name", "floor", "expected"),
    [
        ("linear", 0.0, {0: 0, 5: 0.5, 10: 1, 60: 0.5, 90: 0.2, 500: 0.2}),
        ("linear", 0.3, {1: 0.1, 60: 0.5, 90: 0.3}),
        ("constant", 0.3, {1: 0.1, 11: 1, 500: 1}),
    ],
)
def test_megatron_1_1_stops_decaying_one_warmup_before_the_end(name, floor, expected):
    schedule = ScheduleSettings(name, 10, decay_steps=100, formula="megatron-1.1", floor=floor)
    actual = {done: lr_factor(schedule, done + 1, 600) for done in expected}
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(
    ("formula", "expected"), [("megatron", 0.2), ("megatron-1.1", 0.2), ("stoker", 0.8)]
)
def test_skipped_steps_hold_back_only_megatrons_curves(formula, expected):
    schedule = ScheduleSettings("cosine", 10, formula=formula, floor=0.0)
    assert lr_factor(schedule, 8, 100, updates=2) == expected


@pytest.mark.parametrize("name", ["linear", "cosine", "inverse_sqrt", "constant"])
@pytest.mark.parametrize("warmup", [0, 2.5, 10])
def test_agrees_with_megatron_core(name, warmup):
    with warnings.catch_warnings(action="ignore"):
        import torch

        upstream = pytest.importorskip("megatron.core.optimizer_param_scheduler")
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    oracle = upstream.OptimizerParamScheduler(
        optimizer,
        init_lr=0.0,
        max_lr=1.0,
        min_lr=0.2,
        lr_warmup_steps=warmup,
        lr_decay_steps=50,
        lr_decay_style=name.replace("inverse_sqrt", "inverse-square-root"),
        start_wd=0.0,
        end_wd=0.0,
        wd_incr_steps=60,
        wd_incr_style="constant",
    )
    schedule = ScheduleSettings(name, warmup, decay_steps=50, formula="megatron", floor=0.2)
    for step in range(1, 61):
        assert lr_factor(schedule, step, 60) == pytest.approx(optimizer.param_groups[0]["lr"])
        oracle.step(1)


@pytest.mark.parametrize(("warmup", "unit", "first"), [(0.1, "auto", 1 / 30), (0.1, "steps", 1)])
def test_a_warm_up_below_one_is_a_fraction_of_the_run(warmup, unit, first):
    schedule = ScheduleSettings("constant", warmup, warmup_unit=unit, floor=0.0)
    assert [lr_factor(schedule, step, 300) for step in (1, 30)] == pytest.approx([first, 1])
