"""Published models and real data."""

import json

import pytest
import torch
from support import events, metric
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from stoker.config.settings import DataSettings
from stoker.data.examples.building import ExampleBuilder
from stoker.data.examples.encoding import Encoder
from stoker.data.examples.templates import template_for
from stoker.data.prompt_format import set_prompt_format
from stoker.data.tokenizer import open_tokenizer
from stoker.models.loading import open_model

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M"


@pytest.mark.parametrize("name", ["openai-community/gpt2", SMOL])
@torch.no_grad()
def test_logits_are_those_of_transformers(name):
    trained, text = open_model(name), "Four score and seven years ago, 我们的祖先 brought forth"
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    assert trained.tokenizer.encode_prompt(text) == tokens[0].tolist()
    expected = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(tokens).logits
    assert_close(trained.model(tokens), expected, atol=1e-3, rtol=0)


def test_real_chats_train_on_assistant_turns_alone(shared):
    ours, theirs = (
        open_tokenizer(f"{SMOL}-Instruct"),
        AutoTokenizer.from_pretrained(f"{SMOL}-Instruct"),
    )
    set_prompt_format(ours, data := DataSettings(format="chat"))
    examples = list(
        ExampleBuilder(
            [shared / "data/chat.jsonl"], data, Encoder(template_for(ours)), 10**5
        ).examples()
    )
    assert len(examples) == 500
    for row, (ids, trained), _ in examples:
        whole = theirs.apply_chat_template([turn._asdict() for turn in row.turns], tokenize=False)
        assert theirs.decode(ids) + "\n" == theirs.decode(theirs.encode(whole))
        answers = "".join(turn.content + "<|im_end|>" for turn in row.turns if turn.is_target)
        assert theirs.decode(ids[trained]) == theirs.decode(theirs.encode(answers))


def test_smollm2_lowers_its_held_out_loss(stoker, shared, tmp_path):
    short = [
        row for row in json.loads((shared / "data/alpaca.json").read_text()) if len(str(row)) < 220
    ]
    (data := tmp_path / "alpaca.json").write_text(json.dumps(short))
    words = [
        "--data.path",
        data,
        "--train.steps",
        4,
        "--train.batch_size",
        4,
        "--log.sample_tokens",
        0,
    ]
    stoker("finetune", "--model.init_from", SMOL, *words, "--out", run := tmp_path / "run")
    assert metric(run, "val_loss")[-1][1] < events(run, "baseline")[0]["val_loss"] - 0.1
