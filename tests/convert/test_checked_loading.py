"""A checkpoint gives Transformers' logits, or is refused by the name of a tensor or a field."""

import peft
import pytest
import torch
from hf_models import assert_same_logits, edit_json, edit_tensors, made_by_transformers
from support import slow
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

from stoker.errors import StokerError
from stoker.models.loading import open_model

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
UP = "model.layers.1.mlp.up_proj"
IRREGULAR = {
    "sliding_window": 5,
    "head_dim": 8,
    "layer_types": [f"{kind}_attention" for kind in ("full", "sliding", "sliding", "full")],
}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


@pytest.fixture
def llama(tmp_path):
    made_by_transformers("llama", {"tie_word_embeddings": True}).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("change", "tied"),
    [
        (lambda found: found | {HEAD: found[EMBEDDING].flip(0)}, False),
        (lambda found: found | {HEAD: found[EMBEDDING]}, True),
        (lambda found: {name.replace(EMBEDDING, HEAD): found[name] for name in found}, True),
        (lambda found: {name.removeprefix("model."): found[name] for name in found}, True),
        (lambda found: found | {"model.rotary_emb.inv_freq": torch.ones(4)}, True),
    ],
    ids=["own head", "both", "head alone", "bare", "buffer"],
)
def test_each_way_to_store_a_tied_model(llama, change, tied):
    edit_tensors(llama / "model.safetensors", change)
    assert assert_same_logits(llama).settings.tied == tied


def test_shards_left_by_an_earlier_save_are_not_read(llama):
    newer = (llama / "model.safetensors").read_bytes()
    older = made_by_transformers("llama", {"tie_word_embeddings": True})
    older.model.norm.weight.data *= 2
    older.save_pretrained(llama, max_shard_size="30KB")
    (llama / "model.safetensors").write_bytes(newer)
    assert_same_logits(llama)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({f"{UP}.bias": torch.ones(48)}, f"{UP}.bias"),
        ({"score.weight": torch.ones(1, 32)}, "score.weight"),
        ({"norm.weight": torch.ones(32)}, "twice"),
        ({f"{UP}.weight_scale": torch.ones(())}, "quantised.*weight_scale"),
        ({f"{UP}.weight": torch.ones(48, 32, dtype=torch.int8)}, "quantised.*integers"),
        ({f"{UP}.weight": torch.ones(40, 32)}, r"\[40, 32\]"),
    ],
)
def test_a_tensor_that_cannot_be_used_is_refused_on_opening(llama, extra, cause):
    edit_tensors(llama / "model.safetensors", lambda found: found | extra)
    with pytest.raises(StokerError, match=cause):
        open_model(str(llama))


def test_modelopts_config_file_marks_a_quantised_model(llama):
    (llama / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    with pytest.raises(StokerError, match="quantised"):
        open_model(str(llama))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"num_hidden_layers": 3}, "model.layers.3"),
        ({"is_causal": False}, "is_causal"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
    ],
)
def test_a_field_that_changes_the_model_is_refused(llama, fields, cause):
    edit_json(llama / "config.json", **fields)
    with pytest.raises(StokerError, match=cause):
        open_model(str(llama), backend="native")


def test_fields_that_transformers_ignores_are_ignored(llama):
    edit_json(llama / "config.json", final_logit_softcapping=3.0, use_sliding_window=True)
    assert_same_logits(llama)


def test_a_field_that_a_later_transformers_defines_must_have_its_default(llama, monkeypatch):
    today = LlamaConfig.to_dict
    monkeypatch.setattr(LlamaConfig, "to_dict", lambda self: {"logit_gain": 1} | today(self))
    assert open_model(str(llama)).settings.layers == 4
    edit_json(llama / "config.json", logit_gain=2)
    with pytest.raises(StokerError, match="logit_gain=2"):
        open_model(str(llama), backend="native")
    assert open_model(str(llama)).settings.backend == "transformers"


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("ministral", IRREGULAR),
        ("qwen2", WINDOW | {"max_window_layers": 4}),
        slow("qwen2", WINDOW | {"max_window_layers": 2}),
        slow("qwen3", WINDOW | IRREGULAR),
        slow("qwen3_moe", WINDOW | MIXTURE),
        slow("gemma3_text", IRREGULAR),
        slow("smollm3", WINDOW | {"no_rope_layers": [0, 1, 1, 0]}),
        slow("phi3", {"head_dim": 12}),
    ],
)
def test_any_pattern_of_windows_comes_in_and_goes_out(tmp_path, model_type, options):
    made_by_transformers(model_type, options).save_pretrained(tmp_path)
    if model_type == "ministral":  # as its makers publish it
        edit_json(tmp_path / "config.json", model_type="mistral")
    assert_same_logits(tmp_path, exported=True)


@pytest.mark.parametrize(("model_type", "options"), [("mixtral", {}), slow("qwen3_moe", MIXTURE)])
def test_experts_saved_as_transformers_holds_them(tmp_path, model_type, options):
    made_by_transformers(model_type, options).save_pretrained(tmp_path, save_original_format=False)
    assert_same_logits(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("tied", [True, False])
def test_each_form_of_a_gemma_that_sees(tmp_path, original_format, tied):
    text = made_by_transformers("gemma3_text", IRREGULAR).config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision, tie_word_embeddings=tied
    )
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(base := tmp_path / "base", save_original_format=original_format)
    assert_same_logits(base)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora)
    adapted.save_pretrained(tmp_path / "adapters")
    assert_same_logits(tmp_path / "adapters", adapted)
