"""Which columns are the prompt, the answer and the choices."""

import json

import pytest

from stoker import StokerError
from stoker.config.settings import DataSettings, Settings, fill
from stoker.data.examples.encoding import Encoder
from stoker.data.examples.preferences import PreferenceBuilder
from stoker.data.examples.prompts import PromptBuilder
from stoker.data.examples.questions import holds_questions, read_questions
from stoker.data.examples.templates import template_for
from stoker.data.prompt_format import choose_format_of, set_prompt_format


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


@pytest.fixture
def write(tmp_path):
    def write(content, name="rows.json"):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return write


@pytest.fixture
def build(tokenizer, write):
    """The text of each example. The builder and the examples are kept on the function."""

    def build(kind, row, reward="exact_match", **changes):
        path = write([row])
        data = choose_format_of(DataSettings(path=[str(path)], **changes), kind.shapes)
        set_prompt_format(tokenizer, data := fill(data, separator=""))
        from_flags = Settings.from_flat(
            {"train.seq_len": 600, "grpo.reward": [reward], "grpo.max_new_tokens": 256}
        )
        settings = Settings(data=data, train=from_flags.train, grpo=from_flags.grpo)
        build.builder = kind.for_run([path], settings, Encoder(template_for(tokenizer)))
        build.examples = list(build.builder.examples())
        return [tokenizer.decode(example.encoded.ids.tolist()) for example in build.examples]

    return build


OPENING = "\n\nHuman: Hi\n\nAssistant: Hello.\n\nHuman: Sky?\n\nAssistant:"


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": OPENING + " It is blue.", "rejected": OPENING + " It is red."},
        {"prompt": OPENING, "chosen": " It is blue.", "rejected": " It is red."},
        {"prompt": OPENING.strip(), "chosen": "It is blue.", "rejected": "It is red."},
    ],
)
def test_a_transcript_is_read_as_turns(build, row):
    sides = {"chosen": "It is blue.", "rejected": "It is red."}
    as_messages = {name: turns("Hi", "Hello.", "Sky?", text) for name, text in sides.items()}
    assert build(PreferenceBuilder, row) == build(PreferenceBuilder, as_messages)
    assert "Human: Sky?" in build(PreferenceBuilder, row, format="pairs")[0]
    assert "Human: Sky?" in build(PreferenceBuilder, row, reader_version=2)[0]


@pytest.mark.parametrize(
    "sides", [("The sky is blue.", "The sky is red."), (turns("Q", "A"), turns("Q", "B"))]
)
def test_where_a_pair_came_from_is_not_its_prompt(build, sides):
    row = {"chosen": sides[0], "rejected": sides[1]}
    assert build(PreferenceBuilder, row) == build(PreferenceBuilder, row | {"source": "wiki"})
    assert build.builder.account.unused == ["source"]


def test_an_explicit_prompt_stands_alone(build):
    row = {"prompt": "Q", "context": "secret", "input": "1 2", "answer": "7"}
    assert build(PromptBuilder, row) == ["Q"]
    assert build.builder.account.unused == ["context", "input"]
    assert build.examples[0].columns["row"]["context"] == "secret"
    assert "secret" in build(PromptBuilder, row, reader_version=2)[0]


def test_a_problem_keeps_its_body(build, check):
    row = {"Body": "Ann has 3.", "Question": "How many?", "Answer": 3, "Type": "easy"}
    assert build(PromptBuilder, row) == ["Ann has 3.\n\nHow many?"]
    assert build.builder.account.unused == ["Type"]
    assert check("a.json", [row])[0][0][0].startswith("Ann has 3.\n\nHow many?")


@pytest.mark.parametrize("worked", ["solution", "answer"])
def test_the_ground_truth_is_the_key(build, worked):
    build(PromptBuilder, {"prompt": "Q", worked: "It is 7, from 3 + 4", "ground_truth": "7"})
    assert build.examples[0].columns["answer"] == "7"


def test_rival_columns_are_a_message(build):
    with pytest.raises(StokerError, match=r"--data\.source"):
        build(PromptBuilder, {"instruction": "Solve it.", "problem": "3 + 4"})
    row = {"prompt": "Q", "answer": "8", "ground_truth": "7"}
    with pytest.raises(StokerError, match=r"--data\.target"):
        build(PromptBuilder, row)
    assert build(PromptBuilder, row, target="answer") == build(PromptBuilder, row, "regex:a")


@pytest.mark.parametrize(
    "more", [{"options": None}, {"choices": []}, {"a": 2, "b": 3}, {"A": "two", "B": "three"}]
)
def test_a_sum_is_no_multiple_choice(build, check, write, more):
    row = {"question": "Add two and three.", "answer": "5", **more}
    assert build(PromptBuilder, row) == ["Add two and three."]
    assert len(check("a.json", [row])[0]) == 1
    assert not holds_questions(write([row]), DataSettings())


def test_choices_that_are_numbers_are_still_choices(check):
    with pytest.raises(StokerError, match="never see the choices"):
        check("a.json", [{"question": "2 + 3?", "a": 5, "b": 6, "answer": "a"}])


@pytest.mark.parametrize(
    "content",
    [
        '"Sky,\nby day?",red,blue,green,B\nGrass?,green,red,blue,A\n',
        "Colours\r\nSky?;red;blue;green;B;\r\n \r\nGrass?;green;red;blue;A;\r\n",
        "question,choice0,choice1,choice2,label\nSky?,red,blue,green,1\nGrass?,green,red,blue,0\n",
        "question,option1,option2,option3,answer\nSky?,red,blue,green,2\nGrass?,green,red,blue,1\n",
    ],
)
def test_questions_with_no_header_or_numbered_choices(write, content):
    path = write(content, "a.csv")
    assert holds_questions(path, DataSettings())
    questions = read_questions(path, DataSettings()).questions
    assert [(len(q.choices), q.choices[q.gold]) for q in questions] == [(3, "blue"), (3, "green")]


def test_moss_conversations(check):
    exchange = {
        "Human": "<|Human|>: Hi<eoh>\n",
        "Inner Thoughts": "<|Inner Thoughts|>: None<eot>\n",
        "Commands": "<|Commands|>: None<eoc>\n",
        "Tool Responses": "<|Results|>: None<eor>\n",
        "MOSS": "<|MOSS|>: Hello.<eom>\n",
    }
    expected = check("a.json", [{"system": "Be kind.", "messages": turns("Hi", "Hello.")}])[0]
    third = {"meta_instruction": "Be kind.\n", "num_turns": 1, "chat": {"turn_1": exchange}}
    text = "[Human]: Hi<eoh> [MOSS]: Hello.<eoa>"
    second = {"prefix": "Be kind.", "num_turns": 1, "plain_text": text}
    assert check("a.json", [third])[0] == check("a.json", [second])[0] == expected


@pytest.mark.parametrize(("indent", "place"), [(None, "row 2"), (1, "line 6")])
def test_rows_of_an_array_can_be_told_apart(check, indent, place):
    rows = [{"prompt": "Q", "completion": "A"}, {"prompt": "R", "completion": ""}]
    assert check("a.json", json.dumps(rows, indent=indent))[1].places == {"empty_target": [place]}
