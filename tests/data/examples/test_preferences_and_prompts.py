"""Rows for DPO and GRPO, in the shapes that people hold them in."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stoker import StokerError
from stoker.config.settings import DataSettings, fill
from stoker.data.batches import Collator
from stoker.data.examples import packing
from stoker.data.examples.encoding import Encoded, Encoder
from stoker.data.examples.preferences import PreferenceBuilder
from stoker.data.examples.prompts import PromptBuilder
from stoker.data.examples.templates import template_for
from stoker.data.prompt_format import choose_format_of, set_prompt_format

END = "<|endoftext|>"


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def read(tokenizer, tmp_path):
    """(prompt, answer) of each example."""

    def run(kind, content, name="rows.json", seq_len=300, **changes):
        path = tmp_path / name
        path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        data = choose_format_of(DataSettings(path=[str(path)], **changes), kind.shapes)
        set_prompt_format(tokenizer, data := fill(data, separator=""))
        builder = kind([path], data, Encoder(template_for(tokenizer)), seq_len)
        run.examples, run.tally, run.account = (
            list(builder.examples()),
            builder.tally,
            builder.account,
        )
        assert all(len(example.encoded.ids) <= seq_len for example in run.examples)
        return [tuple(map(tokenizer.decode, e.encoded.prompt_and_answer())) for e in run.examples]

    return run


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"prompt": "The sky is", "chosen": " blue.", "rejected": " black."}, {}),
        ({"chosen": "The sky is blue.", "rejected": "The sky is black."}, {}),
        ({"Question": "The sky is", "CHOSEN": " blue.", "Rejected ": " black."}, {}),
        ({"query": "The sky is", "response": " blue.", "rejected_response": " black."}, {}),
        (
            {"a": "The sky", "b": "is", "good": " blue.", "bad": " black."},
            {"source": "{a} {b}", "target": "good", "rejected": "bad"},
        ),
    ],
)
def test_plain_pairs(read, row, named):
    expected = [("The sky is", " blue." + END), ("The sky is", " black." + END)]
    assert read(PreferenceBuilder, [row], **named) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("Q")], "chosen": [bot("A")], "rejected": [bot("B")]},
        {"chosen": [user("Q"), bot("A")], "rejected": [user("Q"), bot("B")]},
        {
            "prompt": "Q",
            "chosen": [user("Q"), bot("A")],
            "rejected": [user("Q"), bot("B")],
            "messages": [user("Q"), bot("A")],
        },
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "A"},
            "rejected": {"from": "gpt", "value": "B"},
        },
        {"prompt": [user("Q")], "chosen": "A", "rejected": "B"},
        {"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
        {"system": "", "question": "Q", "chosen": "A", "rejected": "B"},
        {"messages": [user("Q"), bot("A")], "rejected_response": "B"},
        {"messages": [user("Q"), bot("A")], "rejected_messages": [user("Q"), bot("B")]},
    ],
)
def test_each_side_of_a_chat_is_what_sft_would_train_on(read, check, row):
    sides = [{"messages": [user("Q"), bot(answer)]} for answer in "AB"]
    assert read(PreferenceBuilder, [row]) == check("sft.json", sides)[0]


def test_earlier_answers_belong_to_the_prompt(read):
    before = [user("Q"), bot("first"), user("R")]
    row = {"chosen": [*before, bot("A")], "rejected": [*before, bot("B")]}
    (prompt, chosen), (same, rejected) = read(PreferenceBuilder, [row])
    assert prompt == same
    assert "first" in prompt
    assert (chosen[0], rejected[0]) == ("A", "B")


def test_useless_pairs_are_dropped_and_counted(read):
    rows = [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": "Q", "chosen": "A ", "rejected": "A"},
        {"prompt": "Q", "chosen": "x" * 50 + "A", "rejected": "x" * 50 + "B"},
        {"prompt": "Q", "chosen": "A", "rejected": None},
        {"prompt": "", "chosen": "A", "rejected": "B"},
        {"prompt": "q" * 50, "chosen": "A" * 50, "rejected": "B"},
    ]
    texts = read(PreferenceBuilder, rows, seq_len=20)
    assert texts[2:] == [("q" * 10, "A" * 10), ("q" * 10, "B" + END)]
    assert read.tally.counts == dict.fromkeys(
        ("equal", "equal_once_cut", "empty_target", "no_prompt", "shortened"), 1
    )


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"chosen": [user("Q"), bot("A")], "rejected": [user("R"), bot("B")]}, "their prompts"),
        ({"topic": "Q", "chosen": "A", "rejected": "B"}, "--data.source"),
        ({"topic": "Q", "chosen": "I think so", "rejected": "I think not"}, "--data.source"),
        ({"prompt": None, "chosen": "It is so", "rejected": "It is not"}, "--data.source"),
        ({"prompt": "Q", "completion": "A"}, "--data.rejected"),
        ({"prompt": "Q", "chosen": "A", "rejected": "A"}, "chosen and rejected are equal"),
    ],
)
def test_what_is_no_pair_is_refused(read, row, cause):
    with pytest.raises(StokerError, match=cause):
        read(PreferenceBuilder, [row])


@pytest.mark.parametrize(
    ("row", "named", "prompt", "answer"),
    [
        ({"prompt": "Q", "level": 2}, {}, "Q", None),
        ({"Question": "Q", "Answer": "#### 7"}, {}, "Q", "#### 7"),
        ({"problem": "Q", "answer": None, "solution": "7"}, {}, "Q", "7"),
        ({"prompt": "Q", "system": "S", "reward_model": {"ground_truth": "7"}}, {}, "Q", "7"),
        ({"nums": [1, 2]}, {"source": "Q {nums}"}, "Q [1, 2]", None),
        ({"x": "Q", "y": {"z": 7}}, {"source": "{x}?", "target": "y.z"}, "Q?", 7),
        ({"prompt": [user("Q")], "answer": 7}, {}, [user("Q")], 7),
        ({"messages": [user("Q"), bot("7")]}, {}, [user("Q")], "7"),
        ({"instruction": "Q", "input": "R", "output": "7"}, {}, "Q\n\nR", "7"),
    ],
)
def test_a_prompt_keeps_its_row(read, row, named, prompt, answer):
    ((text, nothing),) = read(PromptBuilder, [row], **named)
    reward_columns = read.examples[0].columns
    assert ("Q" in text, "7" in text, nothing) == (True, False, "")
    assert (reward_columns["prompt"], reward_columns["answer"]) == (prompt, answer)
    assert reward_columns["row"].items() >= {k: v for k, v in row.items() if k != "prompt"}.items()


def test_an_answer_that_is_begun_is_continued(read):
    prompt = [user("Q"), bot("So")]
    ((asked, _),) = read(PromptBuilder, [{"prompt": prompt}])
    (shared, chosen), _ = read(
        PreferenceBuilder, [{"prompt": prompt, "chosen": " a", "rejected": " b"}]
    )
    assert (asked, chosen) == (shared + "So", "So a" + END)


def test_a_question_without_its_choices_is_refused(read):
    with pytest.raises(StokerError, match="never see the choices"):
        read(PromptBuilder, [{"question": "Q", "A": "x", "B": "y", "answer": "A"}])


ANSWERS = st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=4), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def model():
    from shared_fixtures import small_decoder

    return small_decoder(kv_heads=2)


@given(
    st.lists(st.tuples(st.integers(1, 5), ANSWERS), min_size=1, max_size=3), st.sampled_from([1, 8])
)
def test_a_shared_prefix_changes_no_loss_or_gradient(model, groups, multiple):
    examples = [
        [Encoded(np.array([*range(n), *a]), np.arange(n + len(a)) >= n) for a in answers]
        for n, answers in groups
    ]
    micro_batch = packing.micro_batch(examples, Collator(97, 1, token_multiple=multiple), 16)
    packed = model.next_token_loss(micro_batch, per_token=True)
    plain = []
    for ids, mask in (map(torch.from_numpy, example) for group in examples for example in group):
        nats = torch.nn.functional.cross_entropy(
            model(ids[None, :-1])[0], ids[1:], reduction="none"
        )
        plain.append(nats[mask[1:]])
    assert (
        micro_batch.tokens.numel()
        == -(-sum(map(packing.packed_length, examples)) // multiple) * multiple
    )
    torch.testing.assert_close(packed, torch.cat(plain), atol=1e-4, rtol=1e-4)
    scales = torch.linspace(-1, 1, len(packed))
    ours, theirs = (
        torch.autograd.grad(losses @ scales, model.embedding.weight)
        for losses in (packed, torch.cat(plain))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


def test_conversations_that_are_read_as_pairs_are_refused_with_the_fix(read):
    row = {"chosen": [user("Q"), bot("Yes")], "rejected": [user("Q"), bot("No")]}
    with pytest.raises(StokerError, match=r"Leave out --data\.format pairs"):
        read(PreferenceBuilder, [row], format="pairs")
