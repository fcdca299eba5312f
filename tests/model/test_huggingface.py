import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from stoker.model.huggingface import write_stock_model
from stoker.model.stock import stock_family
from stoker.train.trained import open_trained

BIASES = {"qkv_bias": True, "output_bias": True}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("changes", "family"),
    [
        ({"kv_heads": 2, "head_size": 16, "rope_base": 500.0}, "qwen3"),
        (BIASES | {"norm_eps": 0.01}, "qwen3"),
        ({"qk_norm": False}, "llama"),
        ({"arch": "qwen2", "kv_heads": 1, "head_size": 12}, "qwen2"),
        ({"arch": "llama", "kv_heads": 2, "mlp_bias": True} | BIASES, "llama"),
        ({"arch": "gpt2", "dropout": 0.1}, "gpt2"),
        ({"arch": "gpt2", "activation": "gelu", "ffn_width": 48}, "gpt2"),
    ],
)
def test_transformers_gives_our_logits_and_we_read_it_back(
    decoder, tmp_path, changes, family, tied
):
    model, tokens = decoder(**changes, tied=tied), torch.randint(97, (2, 40))
    assert stock_family(model.settings) == family
    write_stock_model(model, family, tmp_path, None, [0])
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(theirs(tokens).logits, model(tokens), atol=1e-4, rtol=0)
    theirs.save_pretrained(tmp_path / "sharded", max_shard_size="30KB")
    for folder in (tmp_path, tmp_path / "sharded"):
        assert_close(open_trained(str(folder)).model(tokens), model(tokens))


@pytest.mark.slow
def test_gpt2_generates_by_its_hub_name(stoker):
    name, prompt = "openai-community/gpt2", "The capital of France is"
    words = ["--prompt", prompt, "--temperature", 0, "--max_new_tokens", 8, "--train.device", "cpu"]
    ours = stoker("generate", name, *words).out
    tokenizer = AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(prompt, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained(name).generate(**inputs, max_new_tokens=8)
    assert prompt + ours == tokenizer.decode(ids[0]) + "\n"
