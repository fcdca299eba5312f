"""Which answers earn `exact_match`, `final_number` and `regex:`, and which keys are refused."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import slow, tune_words, write_rows

from stoker import StokerError
from stoker.objectives.rewards.builtin import CHECKERS, pattern_reward


def final_number(text, key):
    return CHECKERS["final_number"]().score(text, key)


@pytest.fixture
def no_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)


@pytest.mark.parametrize(
    ("key", "right", "wrong"),
    [
        ("2 x 600\n#### 1200", "3 + 4 = 7, so $1,200.00.", "600"),
        (72, "答案是７２。", "720"),
        ("72", "#### Step 1: add. So 72", "no idea"),
        ("72", "#### 72 clips in 2 months", r"\boxed{71} or \boxed{72}"),
        ("72", "<answer>\nWe add 48 and 24.\nThat makes 72.\n</answer>", "<answer>7</answer> 72"),
        ("-5", r"\boxed{-5} after 3 tries", "10-5"),
        ("-5", "温度是-5度", "5"),
        (0.5, "1/2", "2"),
        (0.1 + 0.2, "0.3", "0.30001"),
        (1e-5, "0.00001", "0"),
        (r"3\times10^{-8}", "3e-8", "0.0"),
        (r"so $\boxed{\dfrac12}$.", r"\boxed{\frac{10}{20}}", r"\boxed{\frac{1}{3}}"),
        (r"10,\!000", r"\boxed{10{,}000 \text{ cm}}", "10"),
        (r"1\frac{4}{5}", "It is 1.8", r"\boxed{\frac{14}{5}}"),
        ("1½", "1.5", "11/2"),
        ("50%", "0.5", "0.5%"),
        ("2", r"\boxed{x = 2}", r"\boxed{x=1, y=2}"),
        ("2", "It takes 2 hours", r"We get \sqrt{2}."),
        ("18", "It costs 5$, and in all 18$.", "We meet at 4:18"),
        ("18", "A: 18", "x > 18"),
        ("18", "The answer is `18`!", "18x"),
        ("18", "(18)", "(1, 18)"),
        ("-2", "So x = -2.", "So x = 1 or x = -2."),
        ("0.5", "That is 50% or 0.5", "x = 1 or x = 0.5"),
        ("5", "≈ 5", r"\boxed{5!}"),
        ("72", "= <<48+24=72>>72", "= <<48+24=72>>27"),
        ("12", "<answer>12 km/h</answer>", "12/h5"),
        ("10", "The answer is: 10 a.m.", "10a"),
        ("5 million", r"\boxed{5000000}", r"\boxed{5}"),
        ("5000000", "It comes to $5 million.", "It comes to $5 billion."),
        ("5", "So it is 5 million.", "5000000"),
        ("3万", "一共有30000人", "一共有3人"),
        ("4", "**4**", "The point is (3, 4)."),
        ("1250,5", "1250.5", "5"),
        ("1.250,50 €", r"\boxed{1250,5}", "50"),
        ("1\N{NO-BREAK SPACE}200", "1,200", "200"),
        ("D", "The answer is (D).", r"\boxed{C}"),
        (r"\text{Evelyn}", r"\boxed{Evelyn}", r"\boxed{Carla}"),
        ("2 hours 30 minutes", "The answer is 2 hours 30 minutes.", "30"),
    ],
)
def test_numbers_and_words_need_no_library(no_library, key, right, wrong):
    assert (final_number(right, key), final_number(wrong, key)) == (1, 0)


@pytest.mark.parametrize(
    ("key", "right", "wrong"),
    [
        ("(3, 4)", r"\boxed{\left(3, \frac{8}{2}\right)}", ["4", r"\boxed{(4,3)}", "[3, 4]"]),
        ("2^{10}", "So we get 1024.", ["10", "2"]),
        ("1024", "It is 2^10", ["2^{1024}"]),
        slow("(0.5, 1.25)", r"\boxed{(\frac12, \frac54)}", ["(0.5, 1.2500001)"]),
        slow("x^2+1", "So $1 + x^2$ it is", ["1", "x+1"]),
        slow("$x=-1$ or $x=1$", r"\boxed{-1, 1}", [r"\boxed{1}"]),
        slow(r"a=1 \text{ or } a=-2", "So $a = 1$ or $a = -2$.", ["So $a = -2$."]),
        slow(r"\sqrt{8}", r"\boxed{2\sqrt{2} \text{ cm}}", ["8"]),
        slow("$5 m$", r"\boxed{m \cdot 5}", ["5"]),
        slow(r"\boxed{2.5i}", r"\boxed{\frac{5}{2}i}", ["2.5"]),
    ],
)
def test_formulas_are_compared_by_value(key, right, wrong):
    assert final_number(key, key) == final_number(right, key) == 1
    assert [final_number(text, key) for text in wrong] == [0] * len(wrong)


@pytest.mark.slow
def test_a_formula_too_vast_to_work_out_is_wrong_on_any_thread():
    with ThreadPoolExecutor(1) as thread:
        texts = r"\boxed{9^{9^{9^{9}}}}", r"\boxed{3^{4}}"
        assert list(thread.map(final_number, texts, ["81"] * 2)) == [0, 1]


@pytest.mark.parametrize("name", CHECKERS)
@pytest.mark.parametrize("key", ["#DIV/0!", "#N/A", "Err:502", float("nan"), "", None])
def test_an_error_cell_is_no_key(name, key):
    assert CHECKERS[name]().score("0", key) is None


@pytest.mark.parametrize(
    ("text", "key", "score"),
    [
        (" New  York\n", ["NYC", "New York"], 1),
        ("0", 0.0, 1),
        ("York", "New York", 0),
        ("<answer>blue</answer>", "<think>The sky.</think>\n\nblue", 1),
    ],
)
def test_exact_match(text, key, score):
    assert CHECKERS["exact_match"]().score(text, key) == score


def test_a_pattern_reads_the_answer_unless_it_names_a_tag():
    texts = "<think>maybe</think>42", "42"
    patterns = r"^\d+$", "maybe", r"^<think>.*<\/think>"
    assert [pattern_reward(pattern)(*texts) for pattern in patterns] == [1, 0, 1]


def test_a_comma_that_may_mean_two_things_is_refused():
    with pytest.raises(StokerError, match=r"'1,250' \(line 2\) may mark decimals or thousands"):
        CHECKERS["final_number"]().prepare({"7,5": "line 1", "1,250": "line 2"})


def test_among_formulas_a_comma_may_part_two_roots():
    (verifier := CHECKERS["final_number"]()).prepare({"2,7": "line 1", r"\pi": "line 2"})
    assert verifier.score(r"\boxed{7, 2}", "2,7") == 1


@pytest.mark.parametrize(
    ("key", "cause"),
    [(r"2\pi", "pip install math-verify"), ("#REF!", "line 1: '#REF!'"), ("blue", "--data.target")],
)
def test_unusable_keys_are_refused_before_step_1(no_library, stoker, base, run, key, cause):
    rows = write_rows(run.with_name("rows.jsonl"), [{"prompt": "How much?", "answer": key}])
    words = tune_words(base, rows, run, {"grpo.reward": "final_number"}, "grpo")
    assert cause in stoker(*words, status=2).err
    assert not run.exists()
