import json
import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stoker.config.settings import MonitorSettings
from stoker.monitor.guard import Guard, Verdict


def healthy_steps(count, noise=0.2, seed=0):
    chance = random.Random(seed)
    for step in range(1, count + 1):
        yield 3 + 6 / (1 + step / 50) + chance.gauss(0, noise), math.exp(chance.gauss(0, 0.3))


def settled(noise=0.2, **settings):
    guard = Guard(MonitorSettings(**settings))
    for step, (loss, norm) in enumerate(healthy_steps(500, noise), 1):
        guard.check_step(step, loss, norm)
    return guard


@given(st.integers(0, 10**6), st.sampled_from([0.001, 0.05, 0.3]))
def test_a_healthy_curve_is_left_alone(seed, noise):
    guard = Guard(MonitorSettings())
    verdicts = [guard.check_step(0, *numbers) for numbers in healthy_steps(600, noise, seed)]
    assert sum(verdict.skip is not None for verdict in verdicts) <= 2
    assert not any(verdict.rollback_reason for verdict in verdicts)


@pytest.mark.parametrize(
    ("loss", "norm", "reason"),
    [
        (9, 1, "spike"),
        (3.5, 50, "spike"),
        (math.nan, 1, "non_finite"),
        (3.5, math.inf, "non_finite"),
    ],
)
def test_a_burst_does_not_blind_the_guard(loss, norm, reason):
    guard = settled()
    verdicts = [guard.check_step(0, loss, norm) for _ in range(10)]
    assert {verdict.skip for verdict in verdicts} == {reason}
    assert [bool(verdict.rollback_reason) for verdict in verdicts] == [False] * 9 + [True]
    assert not guard.is_stable
    assert guard.check_step(0, 3.5, 1).skip is None


def test_the_threshold_follows_the_noise():
    assert settled(noise=0.02).check_step(0, 4.4, 1).skip == "spike"
    assert settled(noise=0.4).check_step(0, 4.4, 1).skip is None


def test_a_slow_rise_is_divergence_although_no_step_is_a_spike():
    guard = settled(noise=0.02)
    verdicts = [guard.check_step(0, 3.55 + 0.01 * step, 1) for step in range(100)]
    assert not any(verdict.skip for verdict in verdicts)
    assert 50 < next(step for step, verdict in enumerate(verdicts) if verdict.rollback_reason) < 65


def test_an_overflow_is_no_trouble_unless_the_loss_is_not_finite_too():
    guard = settled()
    assert {guard.check_step(0, 3.5, math.inf, scaled=True)[:2] for _ in range(30)} == {
        ("overflow", None)
    }
    assert guard.check_step(0, math.nan, math.nan, scaled=True).skip == "non_finite"


def test_its_state_survives_json():
    guard, copy = settled(), Guard(MonitorSettings())
    guard.check_step(0, 9, 1)
    copy.load_state_dict(json.loads(json.dumps(guard.state_dict())))
    assert [copy.check_step(0, 9, 1) for _ in range(9)] == [
        guard.check_step(0, 9, 1) for _ in range(9)
    ]


def test_the_fixed_threshold_skips_at_it_and_stops_at_the_count():
    fixed = {"global_norm_spike_threshold": 2.0, "global_norm_spike_count_threshold": 3}
    guard = Guard(MonitorSettings(guard=False, use_skip_data_by_global_norm=True, **fixed))
    skips = [guard.check_step(0, 5, norm).skip for norm in (2, 2, 1.99, 2, 2)]
    assert skips == ["spike", "spike", None, "spike", "spike"]
    with pytest.raises(ValueError, match="3 steps in a row"):
        guard.check_step(0, 5, 2)


@pytest.mark.parametrize("guard_is_on", [False, True])
@pytest.mark.parametrize("by_fixed_norm", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
def test_the_device_skips_the_steps_that_the_guard_refuses(guard_is_on, by_fixed_norm, scaled):
    settings = MonitorSettings(guard=guard_is_on, use_skip_data_by_global_norm=by_fixed_norm)
    guard, chance = Guard(settings), random.Random(0)
    for step in range(400):
        odd = [1.2, 3, 6, math.inf, math.nan]
        ordinary = (chance.gauss(level, 0.05) for level in (4, 0.8))
        pair = torch.tensor(
            [x * (chance.choice(odd) if chance.random() < 0.1 else 1) for x in ordinary]
        )
        foreseen = guard.will_skip(*pair, scaled)
        assert foreseen == bool(guard.check_step(step, *pair.tolist(), scaled).skip)


def test_a_loss_near_zero_is_judged_by_its_highest_gradients():
    guard, chance = Guard(MonitorSettings(loss_near_zero=True)), random.Random(0)
    # The gradient fades and then vanishes, while the loss swings about zero.
    norms = [0.9**step * chance.uniform(0.5, 2) for step in range(80)] + [0.0] * 40 + [1.0]
    for step, norm in enumerate(norms):
        assert guard.check_step(step, chance.gauss(0, 1), norm) == Verdict()
    assert guard.is_stable
    assert guard.check_step(200, 0.0, 1e3).skip == "spike"
    assert guard.check_step(201, math.nan, 1.0).skip == "non_finite"
