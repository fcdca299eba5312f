import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from stoker.convert.hf.model import write_hf_model
from stoker.errors import StokerError
from stoker.models.loading import open_model
from stoker.models.native.families import FAMILIES
from stoker.models.native.hf_config import export_family

STRETCH = {"factor": 4.0, "original_max_position_embeddings": 32}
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
    assert export_family(model.settings) is FAMILIES[family]
    write_hf_model(model, FAMILIES[family], tmp_path, None)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(theirs(tokens).logits, model(tokens), atol=1e-4, rtol=0)
    theirs.save_pretrained(tmp_path / "sharded", max_shard_size="30KB")
    for folder in (tmp_path, tmp_path / "sharded"):
        assert_close(open_model(str(folder)).model(tokens), model(tokens))


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("qwen2", {"rope_type": "default"}),
        ("qwen3", {"rope_type": "default"}),
        ("llama", {"rope_type": "linear", "factor": 4.0}),
        ("llama", {"rope_type": "dynamic", "factor": 4.0}),
        (
            "llama",
            {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | STRETCH,
        ),
        ("qwen3", {"rope_type": "yarn"} | STRETCH),
        ("qwen2", {"rope_type": "yarn", "beta_fast": 4.0, "beta_slow": 0.5} | STRETCH),
    ],
)
@torch.no_grad()
def test_a_model_made_by_transformers_comes_in_and_goes_out(tmp_path, family, rope):
    theirs, tokens = made_by_transformers(tmp_path, family, rope), torch.randint(97, (2, 150))
    ours = open_model(str(tmp_path)).model
    assert_close(ours(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)
    (tmp_path / "out").mkdir()
    write_hf_model(ours, FAMILIES[family], tmp_path / "out", None)
    assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "out")(tokens).logits, theirs(tokens).logits
    )


def test_a_rope_option_that_we_cannot_reproduce_is_refused_by_name(tmp_path):
    made_by_transformers(
        tmp_path, "llama", {"rope_type": "yarn", "attention_factor": 2.0} | STRETCH
    )
    with pytest.raises(StokerError, match="attention_factor=2"):
        open_model(str(tmp_path), backend="native")
    assert open_model(str(tmp_path)).settings.backend == "transformers"


def made_by_transformers(folder, family, rope):
    shape = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 97}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
    config = AutoConfig.for_model(family, **shape, rope_parameters=rope | {"rope_theta": 500.0})
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


@pytest.mark.slow
def test_gpt2_generates_by_its_hub_name(stoker):
    name, prompt = "openai-community/gpt2", "The capital of France is"
    words = ["--prompt", prompt, "--temperature", 0, "--max_new_tokens", 8, "--train.device", "cpu"]
    ours = stoker("generate", name, *words).out
    tokenizer = AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(prompt, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained(name).generate(**inputs, max_new_tokens=8)
    assert prompt + ours == tokenizer.decode(ids[0]) + "\n"
