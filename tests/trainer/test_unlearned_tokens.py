"""Tokens that a base has no row for, or never learned; and its named chat templates."""

import pytest
from hf_models import CLOSE, OPEN, PICTURE, TEMPLATE, write_base
from support import slow, tune_words, write_rows
from transformers import AutoTokenizer

from stoker.models.loading import open_model
from stoker.models.weights import untrained_rows

LORA = {"lora.rank": 2, "train.steps": 2, "optim.lr": 0.01}


@pytest.fixture
def chats(tmp_path):
    rows = [{"prompt": f"Is {n} odd?", "completion": "yes" if n % 2 else "no"} for n in range(12)]
    write_rows(path := tmp_path / "chats.jsonl", rows)
    return path


@pytest.mark.parametrize(
    ("twins", "tied", "expected"),
    [
        ({"lm_head": [OPEN, CLOSE, PICTURE]}, False, [CLOSE]),  # Only <close> is ever written.
        slow({"model.embed_tokens": [OPEN, CLOSE, PICTURE]}, True, [OPEN, CLOSE]),
        slow({}, False, None),
    ],
)
def test_lora_trains_the_rows_never_learned(stoker, chats, run, tmp_path, twins, tied, expected):
    base = write_base(tmp_path / "base", tied=tied, twins=twins)
    words = tune_words(base, chats, run, LORA)
    assert ("never learned" in stoker(*words).err) == bool(expected)
    assert "Resuming" in stoker(*words, "--train.steps", 3).out
    stoker("export", run, "--adapters", "--out", tmp_path / "adapters")
    assert open_model(str(run)).run_settings.lora.token_ids == expected
    before, after = (open_model(str(path)).model for path in (base, tmp_path / "adapters"))
    moved = (before.head.weight != after.head.weight).any(1)
    assert moved.nonzero().flatten().tolist() == (expected or [])


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["dpo", "grpo"])
def test_so_do_dpo_and_grpo(stoker, run, tmp_path, verb):
    base = write_base(tmp_path / "base", twins={"lm_head": [CLOSE]})
    answers = {"chosen": "yes", "rejected": "no"} if verb == "dpo" else {}
    rows = [{"prompt": f"Is {n} odd?"} | answers for n in range(12)]
    write_rows(data := tmp_path / "rows.jsonl", rows)
    own = {"grpo.reward": "regex:e", "grpo.group_size": 2, "grpo.max_new_tokens": 4}
    stoker(*tune_words(base, data, run, LORA | (own if verb == "grpo" else {}), verb))
    assert open_model(str(run)).run_settings.lora.token_ids == [CLOSE]


@pytest.mark.parametrize(("rows", "grown"), [(PICTURE, PICTURE), slow(CLOSE, 261)])
def test_the_embedding_grows_only_for_tokens_in_use(stoker, chats, run, tmp_path, rows, grown):
    stoker(*tune_words(write_base(tmp_path / "base", rows), chats, run, LORA))
    trained = open_model(str(run))
    assert len(trained.model.embedding.weight) == grown
    assert trained.run_settings.lora.token_ids == ([CLOSE] if grown > rows else None)


def test_a_prompt_cannot_use_a_token_that_has_no_row(stoker, tmp_path):
    words = ["generate", write_base(tmp_path, CLOSE), "--prompt", "Hi", "--data.format", "chat"]
    assert f"token {CLOSE}" in stoker(*words, status=2).err


def test_another_models_tokenizer_is_refused(stoker, chats, run, tmp_path):
    words = tune_words(write_base(tmp_path / "base", 200), chats, run)
    assert "only 200 rows" in stoker(*words, status=2).err


def test_every_named_template_reaches_the_export(stoker, chats, run, tmp_path):
    named = {"default": TEMPLATE, "rag": "R" + TEMPLATE}
    named["tool_use"] = "\n{{ tools | tojson }}" + TEMPLATE + "\n"
    base = write_base(tmp_path / "base", template=named)
    stoker(*tune_words(base, chats, run, {"train.steps": 1}))
    stoker("export", run, "--out", out := tmp_path / "out")
    theirs = AutoTokenizer.from_pretrained(out)
    assert theirs.chat_template == named
    theirs.save_pretrained(out)  # which moves them to files
    ours = open_model(str(out)).tokenizer.chat_template
    for tools in None, [{"name": "add"}]:
        asked = {"conversation": [{"role": "user", "content": "Hi"}], "tools": tools}
        served = theirs.apply_chat_template(**asked)
        assert theirs.apply_chat_template(**asked, chat_template=ours) == served


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", set()),
        ("HuggingFaceTB/SmolLM2-135M", {1, 2}),
        ("openai-community/gpt2", set()),
    ],
)
def test_real_models(name, expected):
    trained = open_model(name)
    text = "The 12 cats sat down, and 3 of them slept.\n\ndef f(x): return x + 1  # 你好"
    ids = sorted({0, 1, 2, *trained.tokenizer.encode(text)})
    assert untrained_rows(next(trained.weights())[1], ids) == expected
