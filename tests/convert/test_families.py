"""Each family against its Transformers class; and the other forms that weights come in."""

import json

import peft
import pytest
import safetensors.torch
import torch
from hf_models import SHAPE, made_by_transformers
from support import slow, tune_words
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

from stoker.errors import StokerError
from stoker.inference.generate import generate
from stoker.inference.sampling import Sampling
from stoker.kernels.attention import Documents
from stoker.models.loading import open_model
from stoker.models.native.hf_config import export_family, to_hf_config
from stoker.models.native.hf_weights import hf_tensors
from stoker.models.size import parameter_count

GEMMA = {
    "head_dim": 16,
    "sliding_window": 5,
    "sliding_window_pattern": 3,
    "query_pre_attn_scalar": 9,
}
LONG = {"type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.1, 3.0, 4.0]}
CASES = [
    ("mistral", {"sliding_window": 5, "head_dim": 12}),
    slow("mistral", {"sliding_window": None}),
    ("gemma3_text", GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    slow("gemma3_text", GEMMA | {"sliding_window_pattern": 6, "tie_word_embeddings": False}),
    slow("phi3", {"sliding_window": 7}),
    (
        "phi3",
        {
            "rope_scaling": LONG,
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 16,
        },
    ),
    ("smollm3", {"no_rope_layer_interval": 2}),
    ("mixtral", {"num_local_experts": 5, "sliding_window": 9}),
    ("qwen3_moe", {"num_experts": 30, "num_experts_per_tok": 3, "moe_intermediate_size": 8}),
    slow("qwen3_moe", {"num_experts": 9, "moe_intermediate_size": 12, "norm_topk_prob": True}),
    slow("smollm3", {"no_rope_layers": [1, 1, 1, 1]}),
]


def read_by_transformers(model, folder):
    family = export_family(model.settings)
    folder.mkdir()
    safetensors.torch.save_file(dict(hf_tensors(model, family)), folder / "model.safetensors")
    config = to_hf_config(model.settings, family) | {"pad_token_id": None}
    (folder / "config.json").write_text(json.dumps(config))
    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(("model_type", "options"), CASES)
@torch.no_grad()
def test_logits_match_in_and_out(tmp_path, model_type, options):
    (theirs := made_by_transformers(model_type, options)).save_pretrained(tmp_path)
    ours = open_model(str(tmp_path)).model
    back = read_by_transformers(ours, tmp_path / "out")
    assert type(back) is type(theirs)
    assert parameter_count(ours.settings) == theirs.num_parameters()
    for length in (12, 40):
        tokens = torch.randint(97, (2, length))
        assert_close(ours(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)
        assert_close(back(tokens).logits, theirs(tokens).logits, atol=1e-4, rtol=0)
        positions = torch.arange(length).repeat(2)[None]
        for documents in Documents(length), Documents.of_lengths([length] * 2):
            packed = ours(tokens.view(1, -1), positions, documents)
            assert_close(packed.view(2, length, -1), ours(tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("model_type", "options"), [CASES[2], CASES[5]])
@torch.no_grad()
def test_generation_follows_the_window_and_the_change_of_rope(tmp_path, model_type, options):
    (theirs := made_by_transformers(model_type, options)).save_pretrained(tmp_path)
    prompts = [[*range(3, 14)], [*range(20, 27)]][: 1 if model_type == "phi3" else 2]
    texts = [list(prompt) for prompt in prompts]
    for row, token in generate(open_model(str(tmp_path)).model, prompts, 12, Sampling(0)):
        assert token == theirs(torch.tensor([texts[row]])).logits[0, -1].argmax()
        texts[row].append(token)


@pytest.mark.parametrize("arch", ["gemma3", *map(slow, ["mistral", "phi3", "smollm3"])])
def test_a_family_trains_from_scratch(train, run, tmp_path, arch):
    window = {"model.sliding_window": 8} if arch != "smollm3" else {"model.no_rope_every": 2}
    printed = train({"model.arch": arch, "train.steps": 3} | window)
    assert "within 0.0%" in printed.out
    assert "Note" not in printed.err
    model, tokens = open_model(str(run)).model, torch.randint(320, (1, 32))
    assert_close(read_by_transformers(model, tmp_path / "out")(tokens).logits, model(tokens))


@pytest.mark.slow
def test_the_text_model_of_a_gemma_that_sees(tmp_path):
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = AutoConfig.for_model("gemma3", text_config=SHAPE | GEMMA, vision_config=vision)
    (theirs := AutoModelForCausalLM.from_config(config).eval()).save_pretrained(tmp_path)
    tokens = torch.randint(97, (1, 20))
    assert_close(open_model(str(tmp_path)).model(tokens), theirs(tokens).logits)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "chatglm", "auto_map": {"AutoConfig": "own.Config"}}, "is never run"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "mlp_only_layers"),
    ],
)
def test_another_model_is_refused_before_the_data_is_read(stoker, run, tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    words = tune_words(tmp_path, tmp_path / "absent.jsonl", run)
    assert cause in stoker(*words, "--model.backend", "native", status=2).err


@pytest.mark.parametrize("sharded", [False, True])
def test_bin_weights_are_read_and_never_executed(tmp_path, sharded):
    theirs, tokens = made_by_transformers("llama", {}), torch.randint(97, (1, 9))
    theirs.config.save_pretrained(tmp_path)
    weights = theirs.state_dict()
    names = {
        name: f"part-{len(name) % 2}.bin" if sharded else "pytorch_model.bin" for name in weights
    }
    if sharded:
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": names}))
    for file in set(names.values()):
        part = {name: weights[name] for name in weights if names[name] == file}
        torch.save(part, tmp_path / file, _use_new_zipfile_serialization=sharded)
    assert_close(open_model(str(tmp_path)).model(tokens), theirs(tokens).logits)

    class Harmful:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"x": Harmful()}, tmp_path / file)
    with pytest.raises(StokerError, match="No model could be loaded"):
        next(open_model(str(tmp_path)).weights())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        (
            "phi3",
            {"use_rslora": True, "alpha_pattern": {"o_proj": 3}, "rank_pattern": {"qkv_proj": 5}},
        ),
        slow("llama", {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
        slow("gpt2", {"bias": "all", "fan_in_fan_out": True}),
    ],
)
@torch.no_grad()
def test_pefts_adapters_are_merged_into_their_base(tmp_path, model_type, options):
    made_by_transformers(model_type, {}).save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    theirs = peft.get_peft_model(
        base, peft.LoraConfig(r=2, target_modules="all-linear", **options)
    ).eval()
    for parameter in filter(lambda each: each.requires_grad, theirs.parameters()):
        parameter += 0.1 * torch.randn_like(parameter)
    theirs.save_pretrained(adapters := tmp_path / "adapters")
    tokens = torch.randint(97, (1, 9))
    assert_close(open_model(str(adapters)).model(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)

    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(StokerError, match="base_model_name_or_path"):
        open_model(str(adapters))


def test_our_own_adapters_open_and_can_be_tuned_further(stoker, base, pairs, run, tmp_path):
    settings = {"lora.rank": 2, "optim.lr": 0.01, "train.steps": 3}
    stoker(*tune_words(base, pairs, run, settings | {"tokenizer.add_tokens": ["The cat"]}))
    stoker("export", run, "--adapters", "--out", adapters := tmp_path / "adapters")
    stoker(*tune_words(adapters, pairs, again := tmp_path / "again", settings | {"optim.lr": 0}))
    tokens = torch.tensor([[5, 320, 7]])
    for folder in adapters, again:
        assert_close(open_model(str(folder)).model(tokens), open_model(str(run)).model(tokens))
