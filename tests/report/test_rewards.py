"""Reports of DPO and GRPO."""

import json
import re

import pytest

from stoker.report.charts import panel_data
from stoker.report.page import write_report
from stoker.report.tables import Tables
from stoker.runs.logs import read_log

MARKUP = '</script><img src=x onerror="window.ran=1">{0}'


def ranked(step, **texts):
    for rank, score in ("best", 1), ("worst", None):
        yield {"step": step, "event": "ranked_sample", "rank": rank, "score": score} | texts


@pytest.fixture
def grpo(write_run):
    parts = {"reward/right": 0.5, f"reward/{MARKUP}": -1}
    rows = [
        {"step": step, "loss": -0.01, "reward": step / 40 - 1, "reward_std": 0.3} | parts
        for step in range(1, 41)
    ]
    rows.append({"step": 40, "val_loss": -0.5, "val_bpb": None, "val_reward": 0.5})
    events = [
        {"step": 0, "event": "baseline", "val_loss": 1.0, "val_reward": -1.0},
        *(
            event
            for step in range(1, 41)
            for event in ranked(step, prompt="问" * 4005, text=MARKUP)
        ),
        {"step": 40, "event": "give_up", "explanation": f"{MARKUP}\n  row 3"},
    ]
    return write_run("grpo", rows, events)


@pytest.fixture
def dpo(write_run):
    rows = [
        {"step": step, "loss": 0.6, "reward_accuracy": 0.75, "reward_margin": 0.2}
        for step in range(1, 11)
    ]
    return write_run("dpo", rows, ranked(10, prompt="1+1=", text="2", rejected="3"))


def words(report):
    return re.search("<main>.*</main>", report.read_text(), re.DOTALL)[0]


def test_ranked_samples_are_bounded_in_pairs_and_are_no_events(grpo):
    tables = Tables.of(read_log(grpo))
    assert [sample.rank for sample in tables.ranked] == ["best", "worst"] * 12
    assert (tables.ranked[0].step, tables.ranked[-1].step) == (40, 1)
    assert tables.ranked[0].texts["prompt"].endswith("问… (5 more characters)")
    assert list(tables.event_counts) == ["give up"]


@pytest.mark.parametrize(
    ("lang", "expected"),
    [
        ("en", ["Validation reward", "Reward margin", "24 of 80 samples"]),
        ("zh", ["验证奖励", "奖励差", "共 80 条，等间隔显示其中 24 条"]),
    ],
)
def test_the_words_are_of_rewards(grpo, dpo, tmp_path, lang, expected):
    page = words(write_report([grpo, dpo], tmp_path / "both.html", lang))
    assert all(text in page for text in [*expected, "-1 → 0.5", "rejected", "&lt;img"])
    assert not re.search("(?i)<img|perplexity|bits per byte|uniform|困惑度", page)


def test_a_run_that_ends_before_its_first_step(write_run):
    run = write_run("run", events=[{"step": 0, "event": "baseline", "val_reward": 0.25}])
    page = words(write_report([run]))
    assert "Validation reward" in page
    assert "Bits per byte" not in page


def test_a_log_of_trl(tmp_path):
    history = [
        {"step": step, "loss": 0.6, "rewards/accuracies": 0.7, "rewards/margins": 0.1}
        for step in range(1, 11)
    ]
    (log := tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    panels = panel_data([read_log(log)])
    assert [panel["title"] for panel in panels if panel["leads"]] == [
        "Reward accuracy",
        "Reward margin",
    ]


@pytest.mark.slow
@pytest.mark.xdist_group("browser")
def test_each_kind_of_run_has_its_own_charts(grpo, dpo, eventful_run, visit, tmp_path):
    def lines(card):
        script = "plot => plot.data.map(({name, y}) => [name, y])"
        return dict(page.eval_on_selector(f"#{card} .plot", script))

    page = visit(write_report([grpo]))
    assert page.locator("main .card:visible").nth(1).get_attribute("id") == "policy-reward"
    assert not page.is_visible("#loss")
    assert not page.is_visible("#heat")
    assert lines("policy-reward")["validation"] == [-1, 0.5]
    assert "give up" in lines("policy-reward")
    assert list(lines("policy-loss")) == ["training"]
    assert page.locator("#policy-parts .legendtext").all_text_contents() == ["right", MARKUP]
    assert page.locator("#other option").all_text_contents() == ["reward_std"]
    assert page.locator("#ranked blockquote").nth(1).inner_text() == MARKUP
    assert page.inner_text("#events .lines") == f"{MARKUP}\n  row 3"
    assert page.locator("img").count() == 0

    page = visit(write_report([grpo, dpo, eventful_run("base", 40)], tmp_path / "all.html"))
    assert page.locator("#summary table").count() == 3
    assert {name.split(":")[0] for name in lines("loss")} == {"base"}
    assert list(lines("preference-loss")) == ["dpo: training"]
