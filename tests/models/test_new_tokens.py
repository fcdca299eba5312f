"""`tokenizer.add_tokens`: new rows start as the mean, and train, under LoRA too."""

import json

import peft
import pytest
import torch
from support import train_words, tune_words
from transformers import AutoModelForCausalLM, AutoTokenizer

from stoker.models.loading import open_model
from stoker.models.weights import load_weights, with_new_tokens

NEW = ["<城市>", "<end_of_plan>"]


@pytest.fixture
def rows(tmp_path):
    lines = (json.dumps({"source": f"<城市> {n}", "target": "<end_of_plan>猫"}) for n in range(20))
    (path := tmp_path / "rows.jsonl").write_text("\n".join(lines))
    return path


@pytest.mark.parametrize("tied", [True, False])
def test_new_rows_are_the_mean_and_padding_is_kept(decoder, tied):
    old, new = decoder(vocab_size=16, tied=tied), decoder(vocab_size=20, tied=tied)
    names = "embedding.weight", "head.weight"
    load_weights(new, with_new_tokens(old.named_parameters(), 4, range(12, 14), names))
    for name in ("embedding", "head"):
        before, after = getattr(old, name).weight, getattr(new, name).weight
        kept = [*range(12), 14, 15]
        assert torch.equal(after[kept], before[kept])
        torch.testing.assert_close(after[[12, 13, 16, 19]], before[:12].mean(0).expand(4, -1))
    assert (new.head.weight is new.embedding.weight) == tied


def test_new_tokens_train_and_are_exported(stoker, base, rows, run, tmp_path):
    stoker(*tune_words(base, rows, run, {"tokenizer.add_tokens": NEW}))
    stoker("export", run, "--out", out := tmp_path / "out")
    assert AutoTokenizer.from_pretrained(out).encode("".join(NEW)) == [320, 321]
    first, second = AutoModelForCausalLM.from_pretrained(out).lm_head.weight[320:322]
    assert not torch.allclose(first, second)


@pytest.mark.parametrize("tied", [True, False])
def test_lora_trains_the_new_rows_alone(stoker, corpus, rows, run, tmp_path, tied):
    stoker(*train_words(corpus, base := tmp_path / "base", {"model.tied": tied, "train.steps": 2}))
    words = tune_words(base, rows, run, {"tokenizer.add_tokens": NEW, "lora.rank": 2})
    stoker(*words)
    assert "Resuming" in stoker(*words, "--train.steps", 12).out
    old, new = (open_model(str(folder)).model for folder in (base, run))
    for name in ("embedding", "head"):
        before, after = getattr(old, name).weight, getattr(new, name).weight
        assert torch.equal(after[:320], before[:320])
        assert (after[320:322] - before[:320].mean(0)).abs().amax(1).min() > 1e-4

    stoker("export", base, "--out", tmp_path / "hf")
    stoker("export", run, "--adapters", "--out", tmp_path / "adapters")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    theirs.resize_token_embeddings(new.settings.vocab_size, mean_resizing=False)
    theirs = peft.PeftModel.from_pretrained(theirs, tmp_path / "adapters")
    tokens = torch.tensor([[5, 320, 7, 321]])
    torch.testing.assert_close(theirs(tokens).logits, new(tokens), atol=1e-4, rtol=1e-4)


def test_a_trained_vocabulary_keeps_its_size(train, run):
    train({"tokenizer.add_tokens": NEW, "train.steps": 1})
    assert open_model(str(run)).tokenizer.encode("".join(NEW)) == [318, 319]
