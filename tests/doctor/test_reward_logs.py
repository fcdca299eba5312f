"""The checks of DPO's and GRPO's curves."""

import json

import numpy as np
import pytest
from support import findings

from stoker.doctor.rules.logs import diagnose_log
from stoker.runs.logs.curves import Curves, Series

STEPS = 120
# Each is where a curve starts, where it ends, and its noise.
POLICY = {
    "loss": (0, 0, 0.1),
    "reward": (0.2, 0.6, 0.05),
    "reward_std": (0.3, 0.3, 0.02),
    "reward_max": (1, 1, 0),
    "flat_groups": (0.2, 0.3, 0.05),
    "entropy": (1.2, 0.6, 0.05),
    "completion_tokens": (40, 45, 3),
    "cut_answers": (0, 0, 0),
}
PREFERENCE = {
    "loss": (0.69, 0.1, 0.03),
    "reward_margin": (0, 4, 0.2),
    "reward_accuracy": (0.5, 0.9, 0.03),
    "chosen_nll": (2.0, 2.1, 0.15),
}
STUCK = {"reward": (0.3, 0.3, 0.05)}


def codes(shapes, seed):
    chance, steps = np.random.default_rng(seed), np.arange(1, STEPS + 1)
    ramp = np.minimum(2 * (steps - 1) / STEPS, 1)
    series = {
        tag: Series(steps, first + (last - first) * ramp + noise * chance.normal(size=STEPS))
        for tag, (first, last, noise) in shapes.items()
    }
    return [finding.code for finding in diagnose_log(Curves("run", series)).findings]


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        (POLICY, []),
        (POLICY | STUCK, []),
        (POLICY | {"completion_tokens": (40, 200, 5)}, []),  # It earns more for it.
        (POLICY | {"reward": (0.2, 1, 0), "entropy": (1, 0.01, 0), "flat_groups": (0, 1, 0)}, []),
        (POLICY | {"reward": (0, 0, 0), "flat_groups": (1, 1, 0)}, ["no-reward-signal"]),
        (POLICY | STUCK | {"entropy": (1.2, 0.02, 0.005)}, ["entropy-collapse"]),
        (POLICY | STUCK | {"completion_tokens": (40, 200, 5)}, ["length-growth"]),
        (POLICY | {"completion_tokens": (40, 256, 0), "cut_answers": (0, 1, 0)}, ["length-growth"]),
        (POLICY | {"reward": (0.6, 0.02, 0.02)}, ["divergence"]),
        (PREFERENCE, []),
        (PREFERENCE | {"loss": (0.69, 1e-5, 0)}, []),
        (PREFERENCE | {"loss": (25, 20, 1)}, []),  # IPO
        (PREFERENCE | {"chosen_nll": (2.0, 3.0, 0.15)}, ["falling-likelihood"]),
    ],
)
def test_each_fault_is_named_and_no_other(shapes, expected):
    assert [codes(shapes, seed) for seed in range(5)] == [expected] * 5


def test_trls_log_is_judged_as_a_policys(tmp_path):
    row = {"loss": 0.0, "reward": 0.0, "reward_std": 0.0, "frac_reward_zero_std": 1.0}
    state = {"log_history": [row | {"step": step} for step in range(1, 30)]}
    (path := tmp_path / "trainer_state.json").write_text(json.dumps(state))
    assert findings(path) == ["no-reward-signal"]
