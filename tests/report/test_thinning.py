"""What is kept of a long run."""

import numpy as np
import pytest

from stoker.report import charts
from stoker.report import charts as thinning
from stoker.report.tables import Tables
from stoker.runs.logs.curves import Curves, Event, Sample, Series


def series(values):
    return Series(np.arange(1, len(values) + 1), np.array(values, dtype=float))


@pytest.mark.parametrize(("length", "points"), [(41, 40), (5000, 40), (100_000, 2400)])
def test_ends_spikes_and_dips_are_kept(length, points):
    values = np.random.default_rng(0).normal(size=length)
    values[[length // 3, length // 3 + 1]] = 50, -50
    kept = thinning.extremes(series(values), points)
    assert len(kept.steps) <= points
    assert {1, length // 3 + 1, length // 3 + 2, length} <= set(kept.steps)
    assert (kept.values == values[kept.steps - 1]).all()


def test_the_trend_ignores_a_spike():
    assert set(thinning.trend(series([2] * 5000 + [99] + [2] * 5000), 100).values) == {2}


def test_a_heat_cell_holds_its_highest_value_and_its_nan():
    values = np.ones(2400)
    values[[15, 27]] = 7, np.nan
    heat = charts.heat_map("norm", {"a": series(values), "b": series([3] * 10)})
    assert heat["x"][:3] == [1, 11, 21]
    assert [row[:3] for row in heat["z"]] == [[1, 7, 1], [3, None, None]]
    assert (heat["nonFiniteCells"], heat["logged"]) == ([[0, 2]], 2400)


def test_common_events_do_not_crowd_out_rare_ones():
    events = [Event(step, "skip", {"reason": "overflow"}) for step in range(5000)]
    events[77] = Event(77, "rollback")
    samples = [Sample(step, "字" * 4005) for step in range(100)]
    tables = Tables.of(Curves("run", events=events, samples=samples))
    assert tables.event_counts == {"skip: overflow": 4999, "rollback": 1}
    assert len(tables.events) == 300
    assert [row.step for row in tables.events if row.kind == "rollback"] == [77]
    assert (tables.sample_count, len(tables.samples), tables.samples[0].step) == (100, 24, 99)
    assert tables.samples[0].text.endswith("字… (5 more characters)")


def test_the_summary():
    logged = {"loss": [3, np.nan], "val_loss": [4, 3.25, 3.5], "tokens_per_s": [1, 2000, 3000]}
    summary = Tables.of(Curves("run", {tag: series(v) for tag, v in logged.items()})).summary
    assert list(summary.values()) == ["3", "–", "not finite", "3.25", "–", "2,000", "0", "0"]
