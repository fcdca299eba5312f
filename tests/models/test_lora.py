"""LoRA, against PEFT."""

import peft
import pytest
import torch
from support import metric, train_words, tune_words
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from stoker.models.loading import open_model
from stoker.models.lora import add_adapters
from stoker.models.native.decoder import meta_decoder
from stoker.models.run_weights import load_with_adapters
from stoker.models.size import tuning_counts


@pytest.mark.parametrize(
    ("arch", "targets"), [("qwen3", None), ("gpt2", None), ("gpt2", ["query", "value", "down"])]
)
def test_adapters_in_peft_and_the_merged_export_give_our_logits(
    stoker, corpus, pairs, tmp_path, arch, targets
):
    base, run = tmp_path / "base", tmp_path / "run"
    stoker(*train_words(corpus, tmp_path / "first", {"model.arch": arch}))
    stoker("export", tmp_path / "first", "--out", base)
    stoker(
        *tune_words(base, pairs, run, {"lora.rank": 2, "lora.targets": targets, "optim.lr": 0.02})
    )
    stoker("export", run, "--out", tmp_path / "merged")
    stoker("export", run, "--adapters", "--out", tmp_path / "adapters")

    trained, tokens = open_model(str(run)), torch.randint(320, (2, 20))
    ours = load_with_adapters(trained.run_settings, trained.checkpoint)
    untuned = AutoModelForCausalLM.from_pretrained(base)
    assert (untuned(tokens).logits - ours(tokens)).abs().max() > 0.05
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    for theirs in merged, peft.PeftModel.from_pretrained(untuned, tmp_path / "adapters"):
        assert_close(theirs(tokens).logits, ours(tokens), atol=1e-4, rtol=0)
    count = sum(p.numel() for p in ours.parameters() if p.requires_grad)
    assert count == tuning_counts(trained.run_settings).trained


def test_in_bf16_the_frozen_matrices_are_16_bit_and_the_curve_holds(stoker, base, pairs, tmp_path):
    for precision in ("fp32", "bf16"):
        changes = {"lora.rank": 2, "train.precision": precision, "train.steps": 4}
        stoker(*tune_words(base, pairs, tmp_path / precision, changes))
    exact, rounded = (dict(metric(tmp_path / name, "loss")) for name in ("fp32", "bf16"))
    assert rounded == pytest.approx(exact, abs=0.05)
    settings = open_model(str(tmp_path / "bf16")).run_settings
    model = add_adapters(meta_decoder(settings.model), settings.lora, torch.bfloat16)
    kinds = {(p.requires_grad, p.dtype) for p in model.parameters() if p.ndim == 2}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}


def test_damaged_frozen_weights_are_refused(stoker, base, pairs, tmp_path):
    stoker(*tune_words(base, pairs, tmp_path / "run", {"lora.rank": 2}))
    next((tmp_path / "run" / "checkpoints" / "frozen").glob("*.distcp")).write_bytes(b"x")
    assert "frozen" in stoker("generate", tmp_path / "run", status=2).err
