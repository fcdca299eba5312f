"""The shapes that other trainers' users hold: each is read rightly, or refused with its cause."""

import json

import pytest

from stoker.errors import StokerError

END = "<|endoftext|>"


def user(text, **more):
    return {"role": "user", "content": text, **more}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def chat(question, system=None):
    opening = f"### System:\n{system}\n\n" if system else ""
    return f"{opening}### User:\n{question}\n\n### Assistant:\n"


TWO_TURNS = chat("Q") + chat("R"), f"A{END}B{END}"
SECOND_ALONE = f"{chat('Q')}A{END}{chat('R')}", f"B{END}"
READ = {
    "context": ({"context": "C", "question": "Q", "answer": "A"}, "C\n\nQ\n"),
    "instruction": ({"instruction": "I", "question": "Q", "answer": "A"}, "I\n\nQ\n"),
    "quoted context": ({"context": "Bob", "prompt": "Is Bob?", "response": "A"}, "Is Bob?\n"),
    "dolly": ({"instruction": "I", "context": "C", "response": "A"}, chat("I\n\nC")),
    "openorca": ({"system_prompt": "S", "question": "Q", "response": "A"}, chat("Q", "S")),
    "swift query": ({"query": "Q", "response": "A"}, "Q\n"),
    "chatglm": ({"content": "Q", "summary": "A"}, "Q\n"),
    "trl lists": ({"prompt": [user("Q")], "completion": [answer("A")]}, chat("Q")),
    "trl in cells": (
        {"prompt": json.dumps([user("Q")]), "completion": json.dumps([answer("A")])},
        chat("Q"),
    ),
    "xtuner": ({"conversation": [{"system": "S", "input": "Q", "output": "A"}]}, chat("Q", "S")),
    "firefly": ({"conversation": [{"human": "Q", "assistant": "A"}]}, chat("Q")),
    "parts": ({"messages": [user(["Q", "R"]), answer("A")]}, chat("Q\nR")),
    "typed parts": (
        {
            "messages": [
                user([{"type": "input_text", "text": "Q"}, {"type": "text", "value": "R"}]),
                answer([{"type": "output_text", "text": "A"}]),
            ]
        },
        chat("Q\nR"),
    ),
    "axolotl's context_qa": ({"article": "C", "question": "Q", "answer": "A"}, "C\n\nQ\n"),
    "axolotl's oasst": ({"INSTRUCTION": "Q", "RESPONSE": "A"}, chat("Q")),
    "axolotl's gpteacher": ({"instruction": "I", "input": "Q", "response": "A"}, chat("I\n\nQ")),
    "axolotl's metharme": ({"prompt": "Q", "generation": "A"}, "Q\n"),
    "axolotl's camel": ({"message_1": "Q", "message_2": "A"}, "Q\n"),
    "axolotl's pygmalion": (
        {"conversations": [{"role": "human", "value": "Q"}, {"role": "bot", "value": "A"}]},
        chat("Q"),
    ),
    "axolotl's train flags": (
        {"messages": [user("Q", train=False), answer("A", train=True)]},
        chat("Q"),
    ),
    "swift's sharegpt": (
        {"system": "S", "conversation": [{"human": "Q", "assistant": "A"}]},
        chat("Q", "S"),
    ),
    "trl's developer": (
        {"messages": [{"role": "developer", "content": "S"}, user("Q"), answer("A")]},
        chat("Q", "S"),
    ),
    "kto": ({"prompt": "Q", "completion": "A", "label": True}, "Q\n"),
}


@pytest.mark.parametrize("name", READ)
def test_a_known_shape_uses_all_its_columns(check, name):
    row, context = READ[name]
    assert check("a.json", [row])[0] == [(context, "A" + END)]
    assert (set(check.account.used), check.account.unused) == (set(row), [])


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [user("Q"), answer("A", weight=1), user("R"), answer("B")]}, TWO_TURNS),
        ({"messages": [user("Q"), answer("A", weight=0), user("R"), answer("B")]}, SECOND_ALONE),
        ({"messages": [user("Q"), answer("A", loss=False), user("R"), answer("B")]}, SECOND_ALONE),
        (
            {"messages": [user("Q"), answer("A", loss_weight=0.0), user("R"), answer("B")]},
            SECOND_ALONE,
        ),
        ({"history": [["Q", "A"]], "query": "R", "response": "B"}, TWO_TURNS),
        ({"history": [user("Q"), answer("A")], "query": "R", "response": "B"}, TWO_TURNS),
        (
            {"prompt": [user("Q"), answer("A"), user("R")], "completion": [answer("B")]},
            SECOND_ALONE,
        ),
    ],
)
def test_only_weighted_answers_are_learned(check, row, expected):
    assert check("a.json", [row])[0] == [expected]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "completion": "Go away", "label": False},
        {"prompt": "Q", "completion": "Go away", "label": "FALSE"},
        {"prompt": "Q", "completion": "Go away", "label": 0},
        {"prompt": "Q", "completion": "Go away", "label": 0.0},
        {"instruction": "Q", "output": "Go away", "kto_tag": False},
        {"instruction": "Q", "output": "Go away", "kto_tag": "No"},
        {"messages": [user("Q"), answer("Go away", weight="0")]},
        {"messages": [user("Q"), answer("Go away")], "label": False},
        {"messages": [user("Q"), answer("Go away", weight=0)]},
    ],
)
def test_an_unwanted_answer_is_left_out_and_counted(check, row):
    texts, tally = check("a.json", [{"instruction": "Q", "output": "A"}, row])
    assert (texts, tally.counts) == ([(chat("Q"), "A" + END)], {"unwanted": 1})


def test_a_label_is_a_flag_only_where_it_is_not_the_target(check):
    rows = [{"q": "Q", "a": "A", "label": False}, {"q": "R", "a": "B", "label": True}]
    assert check("a.json", rows, source="q", target="a")[0] == [("R\n", "B" + END)]
    assert check("a.json", rows, source="q", target="label")[0][0] == ("Q\n", "false" + END)


def test_every_unused_column_and_field_is_named(check):
    messages = [user("Q", name="Bob"), answer("A", score=3, refusal=None)]
    check(
        "a.json", [{"messages": messages, "id": 1, "images": ["a.png"], "label": 2, "tools": "x"}]
    )
    unused = {"id", "images", "label", "tools", "messages.name", "messages.score"}
    assert (check.account.used, set(check.account.unused)) == (["messages"], unused)


PREFERENCE = {"chosen": {"from": "gpt", "value": "A"}, "rejected": {"from": "gpt", "value": "B"}}
ASKED = {"conversations": [{"from": "human", "value": "Q"}]}
CHOICES = {"question": "Q", "A": "x", "B": "y", "C": "z", "D": "w", "answer": "B"}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "preference pairs"),
        (ASKED | PREFERENCE, "preference pairs"),
        (CHOICES, "multiple-choice"),
        ({"question": "Q", "choices": ["x", "y"], "answer": 1}, "multiple-choice"),
        ({"question": "Q", "options": ["x", "yy"], "answer": "yy"}, "multiple-choice"),
        ({"question": "Q", "option_a": "x", "option_b": "y", "answer": "B"}, "multiple-choice"),
        ({"query": "Q", "choices": ["x", "y"], "gold": 0}, "multiple-choice"),
        ({"chosen_messages": [], "rejected_messages": []}, "preference pairs"),
        ({"messages": [user("Q")], "solution": "3"}, "prompts alone"),
        ({"messages": [answer("Tea is green.")]}, "--data.text messages.content"),
        ({"prompt": [user("Q")]}, "name the source and its answer"),
        ({"messages": [user("Q"), answer("A", train_detail=[{"train": 0}])]}, "only whole turns"),
        ({"prompt": "Q", "completions": ["a"], "labels": [True]}, "reward model"),
        ({"input_ids": [1, 2], "labels": [1, 2]}, "token ids"),
        ({"segments": [{"label": True, "text": "a"}]}, "labelled segments"),
        ({"messages": [user("<image>Q"), answer("A")], "images": ["a.png"]}, "text alone"),
    ],
)
def test_another_kind_of_data_is_refused_with_its_cause(check, row, cause):
    with pytest.raises(StokerError, match=cause):
        check("a.json", [row])


@pytest.mark.parametrize(
    ("row", "source", "target", "context"),
    [
        (ASKED | PREFERENCE, "conversations", "chosen", chat("Q")),
        (ASKED | PREFERENCE | {"system": "S"}, "conversations", "chosen", chat("Q", "S")),
        ({"chosen": [user("Q"), answer("A")], "rejected": []}, None, "chosen", chat("Q")),
        ({"chosen_messages": [user("Q"), answer("A")]}, None, "chosen_messages", chat("Q")),
        ({"q": "Q", "choices": ["x", "y"], "a": "A"}, "{q}\\n{choices}", "a", "Q\nx\ny\n"),
        (CHOICES | {"answer": "A"}, "{question}\\nA. {A}\\nB. {B}", "answer", "Q\nA. x\nB. y\n"),
        ({"doc": {"q": "Q"}, "answers": {"text": ["A", "B"]}}, "doc.q", "answers.text[0]", "Q\n"),
    ],
)
def test_named_columns_reach_into_any_row(check, row, source, target, context):
    assert check("a.json", [row], source=source, target=target)[0] == [(context, "A" + END)]


def test_a_prompt_with_no_answer_is_counted(check):
    rows = [{"messages": [user("Q"), answer("A")]}, {"messages": [user("Q")]}]
    assert check("a.json", rows)[1].places == {"no_answer": ["row 2"]}


def test_an_empty_question_is_counted_wherever_it_is(check):
    row = {"messages": [user("Q"), answer("A"), user(None), answer("B")]}
    assert check("a.json", [row])[1].counts == {"empty_source": 1}


def test_a_special_tokens_spelling_in_an_answer_is_counted(check):
    check("a.json", [{"source": "Q", "target": f"A{END}{END}B"}])
    assert check.account.spellings == {END: 2}


def test_an_answer_that_looks_like_a_message_is_text(check):
    text = json.dumps(answer("A"))
    assert check("a.json", [{"source": "Q", "target": text}])[0] == [("Q\n", text + END)]


def test_reader_version_1_reads_as_the_first_release_did(check):
    pairs = [{"context": "C", "question": "Q", "answer": "A", "label": False}]
    assert check("a.json", pairs, reader_version=1)[0] == [("Q\n", "A" + END)]
    parts = [{"type": "text", "text": text} for text in "QR"]
    rows = [
        {"messages": [user(parts), answer("A", thinking="T")], "tools": [{"name": "f"}]},
        {"messages": [user("Q"), answer("A", reasoning_content="T")]},
        {"prompt": [user("Q")], "completion": [answer("A")]},
        {"query": "Q", "response": "A"},
    ]
    texts, tally = check("a.json", rows, reader_version=1, skip_broken=True)
    assert (texts, tally.counts) == ([(chat("QR"), "A" + END)], {"broken": 3})
