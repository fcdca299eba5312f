"""Adapters that were trained on a Gemma 3 with a vision tower, as PEFT loads them."""

import warnings

import peft
import pytest
import torch
from hf_models import assert_same_logits, made_by_transformers
from transformers import AutoConfig, AutoModelForCausalLM

import stoker as api
from stoker.data.tokenizer import open_tokenizer


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{}, {"token_ids": [5, 6]}], ids=["plain", "rows"])
def test_peft_gives_the_logits_of_the_run(stoker, base, tmp_path, lora):
    tokenizer, folder = open_tokenizer(base), tmp_path / "gemma"
    text = made_by_transformers("gemma3_text", {"head_dim": 8}).config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    text["vocab_size"] = tokenizer.vocab_size
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save(folder)
    api.finetune(
        out=(run := tmp_path / "run"),
        model={"init_from": folder},
        data={"path": [{"source": "a", "target": "b"}]},
        lora={"rank": 2, **lora},
        optim={"lr": 0.05},
        train={"steps": 3, "precision": "fp32"},
        eval={"tokens": 0},
    )
    stoker("export", run, "--adapters", "--out", out := tmp_path / "adapters")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), out)
    assert_same_logits(run, adapted)
    assert_same_logits(out, adapted)
