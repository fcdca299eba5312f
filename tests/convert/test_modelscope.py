"""Importing ModelScope's GPT-3. Transformers' GPT-2, rearranged, supplies weights and answers."""

import json

import pytest
import torch
from support import snapshot
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel
from vocabularies import TEXT
from vocabularies_modelscope import jieba_ids, write_bert_vocabulary, write_jieba_vocabulary

from stoker.data.tokenizer.modelscope import is_modelscope_folder

WIDTH, HEADS, ROWS = 24, 4, 128
CONFIG = {
    "vocab_size": ROWS,
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "max_position_embeddings": 64,
}
TOKENS = torch.randint(ROWS, (1, 20), generator=torch.Generator().manual_seed(0))
SHARD = "model/mp_rank_{:02}_model_states.pt"


def reference(activation="gelu_new", eps=1e-12, inner=None):
    shape = {"n_embd": WIDTH, "n_layer": 2, "n_head": HEADS, "n_positions": 64, "n_inner": inner}
    options = {"activation_function": activation, "layer_norm_epsilon": eps}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=ROWS, **shape, **options))
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data = (0.4 * torch.randn_like(parameter)).half().float()
    return model.eval()


def upstream_tensors(model, sharded):
    """{name: (tensor, the axis on which ranks split it)}"""
    body, tables = model.transformer, "embedding." * sharded
    stack, attention = ("encoder", "self_attention") if sharded else ("transformer", "attention")
    named = {
        f"{tables}word_embeddings.weight": (body.wte.weight, 0),
        f"{tables}position_embeddings.weight": (body.wpe.weight, None),
    }

    def add(name, weight, bias, axis=None):
        named[f"{stack}.{name}.weight"] = weight, axis
        named[f"{stack}.{name}.bias"] = bias, 0 if axis == 0 else None

    # The sharded class keeps each head's query, key and value together.
    order = torch.arange(3 * WIDTH).view(3, HEADS, -1)
    order = (order.transpose(0, 1) if sharded else order).flatten()
    add("final_layernorm", body.ln_f.weight, body.ln_f.bias)
    for number, block in enumerate(body.h):
        at, fused, mlp = f"layers.{number}", block.attn.c_attn, block.mlp
        add(f"{at}.input_layernorm", block.ln_1.weight, block.ln_1.bias)
        add(f"{at}.post_attention_layernorm", block.ln_2.weight, block.ln_2.bias)
        add(f"{at}.{attention}.query_key_value", fused.weight.T[order], fused.bias[order], 0)
        add(f"{at}.{attention}.dense", block.attn.c_proj.weight.T, block.attn.c_proj.bias, 1)
        add(f"{at}.mlp.dense_h_to_4h", mlp.c_fc.weight.T, mlp.c_fc.bias, 0)
        add(f"{at}.mlp.dense_4h_to_h", mlp.c_proj.weight.T, mlp.c_proj.bias, 1)
    return {f"language_model.{name}": value for name, value in named.items()}


def write_configs(folder, config, **configuration):
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    configuration = {"model": {"type": "gpt3"}} | configuration
    (folder / "configuration.json").write_text(json.dumps(configuration))


def save_sharded(folder, model, count=2, wrap=lambda tensors: {"module": tensors}, **config):
    (folder / "model").mkdir(parents=True)
    for rank in range(count):
        tensors = {
            name: (whole if axis is None else whole.chunk(count, axis)[rank]).detach().half()
            for name, (whole, axis) in upstream_tensors(model, True).items()
        }
        torch.save(wrap(tensors), folder / SHARD.format(rank))
    write_configs(folder, config, megatron={"tensor_model_parallel_size": 8})
    write_jieba_vocabulary(folder)


def assert_same(logits, model):
    assert_close(logits, model(TOKENS).logits, atol=2e-5, rtol=0)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_shards_give_the_reference_logits(imported, saved, out, count):
    save_sharded(saved, model := reference(), count)
    before = snapshot(saved)
    ours = imported()
    assert_same(ours.model(TOKENS), model)
    assert_same(AutoModelForCausalLM.from_pretrained(out)(TOKENS).logits, model)
    assert (ours.settings.norm_eps, ours.settings.dropout) == (1e-12, 0.1)
    assert snapshot(saved) == before
    assert is_modelscope_folder(saved) and not is_modelscope_folder(out)


def test_a_fine_tuned_folder_with_other_options(imported, saved):
    options = {"bias_gelu_fusion": False, "layernorm_epsilon": 0.01, "ffn_hidden_size": 40}
    options |= {"hidden_dropout": 0.2, "attention_dropout": 0, "kv_channels": WIDTH // HEADS}
    save_sharded(saved, model := reference("gelu", 0.01, 40), wrap=dict, **options)
    ours = imported()
    assert_same(ours.model(TOKENS), model)
    assert (ours.settings.dropout, ours.settings.attention_dropout) == (0.2, 0)


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_single_file_of_the_small_models(imported, saved, monkeypatch, wrapped):
    write_bert_vocabulary(saved)
    write_configs(saved, {"hidden_dropout_prob": 0.3})
    upstream = upstream_tensors(model := reference("gelu"), False)
    tensors = {"model." * wrapped + name: tensor.detach() for name, (tensor, _) in upstream.items()}
    torch.save({"state_dict": tensors} if wrapped else tensors, saved / "pytorch_model.bin")
    monkeypatch.chdir(saved)
    ours = imported(folder=".")
    assert_same(ours.model(TOKENS), model)
    assert ours.settings.dropout == 0.3
    assert (ours.tokenizer.encode_prompt("小猫 Cats"), ours.tokenizer.end_id) == (
        [2, 5, 6, 8, 9],
        3,
    )
    assert ours.tokenizer.decode([5, 6, 7, 5, 8, 9]) == "小猫，小 cats"


def test_the_tokenizer_is_imported_from_wherever_it_is(imported, saved, tmp_path):
    save_sharded(saved, reference())
    ids = jieba_ids(saved / "tokenizer.json", TEXT)
    tokenizer = imported().tokenizer
    assert (tokenizer.encode(TEXT), tokenizer.end_token) == (ids, "<sep>")
    moved = (saved / "tokenizer.json").rename(tmp_path / "words.json")
    flags = "--tokenizer.path", moved, "--tokenizer.end_token", "<|endoftext|>"
    tokenizer = imported(*flags).tokenizer
    assert (tokenizer.encode(TEXT), tokenizer.end_token) == (ids, "<|endoftext|>")


def test_the_pickle_is_not_executed(imported, saved, tmp_path):
    class Creates:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    save_sharded(saved, reference(), wrap=lambda tensors: {"module": tensors, "args": Creates()})
    imported()
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("apply_residual_connection_post_layernorm", True),
        ("kv_channels", 8),
        ("num_hidden_layers", 3),
        ("vocab_size", 51200),
        ("ffn_hidden_size", 48),
        ("num_attention_heads", 3),
    ],
)
def test_an_option_is_refused_by_name(refusal, saved, key, value):
    save_sharded(saved, reference(), **{key: value})
    assert key in refusal()


@pytest.mark.parametrize(
    "name", ["encoder.layers.1.self_attention.dense.bias", "embedding.tokentype_embeddings.weight"]
)
def test_a_tensor_is_refused_by_its_own_name(refusal, saved, name):
    save_sharded(saved, reference(), wrap=lambda t: t | {f"language_model.{name}": torch.ones(5)})
    assert name in refusal()


def test_incomplete_folders(refusal, saved):
    save_sharded(saved, reference(), 4)
    assert "says 4" in refusal("--model.heads", 2)
    for name, message in [
        ("tokenizer.json", "tokenizer.json is missing"),
        (SHARD.format(3), "one of 4 shard(s)"),
        (SHARD.format(1), SHARD.format(1)),
        ("config.json", "config.json is missing"),
    ]:
        (saved / name).unlink()
        assert message in refusal()
    write_configs(saved, {}, model={"type": "gpt-moe"})
    assert "is a gpt-moe model" in refusal()
    (saved / "configuration.json").write_text("{,}")
    assert "configuration.json is not valid JSON" in refusal()


def test_other_folders_are_not_taken_for_one(tmp_path):
    write_configs(tmp_path, {"model_type": "qwen2"}, model={"type": "qwen2"})
    for path in (tmp_path, tmp_path / "config.json", tmp_path / "gone"):
        assert not is_modelscope_folder(path)
