"""Every verb, on Transformers' own classes."""

import json
import math
import shutil

import pytest
import safetensors.torch
import torch
from hf_models import edit_json, edit_tensors
from support import curves, slow, tiny_tune_words, train_words, write_rows
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import stoker as library
from benchmarks.tiny_models import auto_class
from stoker.models.loading import open_model
from stoker.runs.folder import RunFolder

TOKENS = torch.arange(10, 250, 7)[None]
LORA = {"lora.rank": 2, "optim.lr": 1e-2}


@pytest.fixture
def tune(stoker, tuning_rows, run):
    def tune(base, changes=None, verb="finetune", out=run, status=0):
        return stoker(*tiny_tune_words(base, tuning_rows, out, changes, verb), status=status)

    return tune


@torch.no_grad()
def logits_of(path):
    return library.load(path, precision="fp32").model(TOKENS)


def tensors_in(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("kind", "verb", "changes"),
    [
        ("llama", "dpo", {"train.activation_checkpointing": True}),
        ("llama", "grpo", {"grpo.beta": 0.1}),
        slow("qwen3", "finetune", {"optim.name": "muon", "train.fast_path": False}),
        slow("mixtral", "finetune", {"train.balance_weight": 0.5, "train.micro_batch_size": 1}),
        slow("gemma3", "grpo", {"grpo.beta": 0.1}),
    ],
)
def test_both_back_ends_give_the_same_curves(tune, tiny, tmp_path, kind, verb, changes):
    for backend in "native", "transformers":
        printed = tune(tiny(kind), changes | {"model.backend": backend}, verb, tmp_path / backend)
        assert ("Probe" in printed.out) == (backend == "transformers")
        assert "plain one" not in printed.err
    names = "loss", "grad_norm", "val_loss", "reward", "kl", "balance_loss"
    native, transformers = (curves(tmp_path / name, *names) for name in ("native", "transformers"))
    assert transformers == pytest.approx(native, rel=2e-3, abs=1e-4)
    assert max(curves(tmp_path / "native", "grad_norm")) > 0


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gpt_neox", {"lora.dora": True, "tokenizer.add_tokens": "yes"}),
        slow("qwen3_5", {"lora.targets": "q_proj,in_proj_qkv"}),
        slow("gemma2", {"lora.quantize": "nf4", "lora.token_ids": [3, 120]}),
        slow("openai-gpt", {"lora.dora": True}),
        slow("deepseek_v3", {}),
        slow("mamba2", {}),
        slow("mamba", {"lora.quantize": "nf4"}),
        slow("gpt2", {"lora.dora": True, "lora.targets": ["query", "mlp.c_proj"]}),
        slow("llama", {"lora.dora": True, "lora.quantize": "nf4"}),
    ],
)
def test_peft_and_a_merged_export_compute_what_was_trained(
    stoker, tune, tiny, run, tmp_path, kind, changes
):
    from peft import PeftModel

    tune(tiny(kind), LORA | changes | {"data.eval_path": None})
    stoker("export", run, "--out", (adapters := tmp_path / "adapters"), "--adapters")
    stoker("export", run, "--out", (merged := tmp_path / "merged"))
    base = adapters / "base" if "lora.quantize" in changes else tiny(kind)
    load = auto_class(kind).from_pretrained
    with torch.no_grad():
        expected = PeftModel.from_pretrained(load(base), adapters)(TOKENS).logits
        assert (expected - load(base)(TOKENS).logits).abs().max() > 0.01
        assert_close(load(merged)(TOKENS).logits, expected, atol=2e-4, rtol=0)
    assert_close(logits_of(adapters), expected, atol=2e-4, rtol=0)


def test_dora_trains_as_pefts_does(tiny):
    from peft import LoraConfig, get_peft_model

    from stoker.config.settings import LoraSettings
    from stoker.models.building import meta_model
    from stoker.models.lora import adapted, add_adapters
    from stoker.models.weights import load_weights, materialize

    saved, config = open_model(str(tiny("phi"))), LoraConfig(r=2, lora_alpha=4, use_dora=True)
    ours = add_adapters(meta_model(saved.settings), LoraSettings(rank=2, dora=True))
    load_weights(materialize(ours, torch.device("cpu")), saved.weights())
    config.target_modules = [name for name, _ in adapted(ours)]
    theirs = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny("phi")), config)
    pairs = []
    for name, layer in adapted(ours):
        twin = theirs.base_model.model.get_submodule(name)
        for mine, other in (layer.lora_a, twin.lora_A), (layer.lora_b, twin.lora_B):
            other["default"].weight.data = mine.weight.data.normal_(0, 0.1).clone()
            pairs.append((mine.weight, other["default"].weight))
        magnitude = twin.lora_magnitude_vector["default"].weight
        magnitude.data += layer.lora_magnitude.data.normal_(0, 0.1)
        pairs.append((layer.lora_magnitude, magnitude))
    logits = ours(TOKENS), theirs(TOKENS).logits
    assert_close(*logits, atol=1e-4, rtol=0)
    sum(each.square().mean() for each in logits).backward()
    for mine, other in pairs:
        assert_close(mine.grad, other.grad, atol=1e-4, rtol=1e-3)


def test_a_run_outlives_its_base_and_exports_the_tower_in_the_bases_type(
    stoker, tune, tiny, run, tmp_path
):
    base = shutil.copytree(tiny("qwen3_5"), tmp_path / "base")
    edit_tensors(base / "model.safetensors", lambda t: {n: t[n].bfloat16() for n in t})
    before = tensors_in(base)
    tune(base, {"train.steps": 1})
    shutil.rmtree(base)
    tune(base, {"train.steps": 2, "model.init_from": None})
    stoker("export", run, "--out", (out := tmp_path / "out"))

    after = tensors_in(out)
    assert {tensor.dtype for tensor in after.values()} == {torch.bfloat16}
    unchanged = {name for name in before if before[name].equal(after[name])}
    assert {name for name in before if "visual" in name} <= unchanged != before.keys()
    assert AutoModelForImageTextToText.from_pretrained(out).dtype == torch.bfloat16
    assert json.loads((out / "preprocessor_config.json").read_text())["do_resize"]
    assert AutoTokenizer.from_pretrained(out).chat_template
    assert "AutoModelForImageTextToText" in (out / "README.md").read_text()


def test_our_decoders_export_keeps_its_bases_type_unless_told(stoker, tune, tiny, run, tmp_path):
    base = shutil.copytree(tiny("llama"), tmp_path / "base")
    edit_tensors(base / "model.safetensors", lambda t: {n: t[n].bfloat16() for n in t})
    tune(base, {"train.steps": 1})
    for flags, dtype in ((), torch.bfloat16), (("--dtype", "fp32"), torch.float32):
        stoker("export", run, "--out", tmp_path / "out", *flags)
        assert {tensor.dtype for tensor in tensors_in(tmp_path / "out").values()} == {dtype}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("olmo2", {}),
        slow("llama", {"tokenizer.vocab_size": None}),
        slow("qwen3_next", {"tokenizer.vocab_size": None}),
        slow("deepseek_v3", {}),
    ],
)
def test_train_starts_a_config_from_scratch(stoker, tiny, corpus, run, tmp_path, kind, changes):
    shape = {"model.config": tiny(kind) / "config.json", "model.layers": None, "model.width": None}
    changes = shape | changes | {"schedule.name": "constant", "schedule.warmup": 2}
    stoker(*train_words(corpus, tmp_path / "whole", changes | {"train.steps": 20}))
    stoker(*train_words(corpus, run, changes | {"train.steps": 8}))
    stoker(*train_words(corpus, run, changes | {"train.steps": 20}))
    losses, model = curves(run, "loss"), RunFolder(run).settings().model
    assert losses == curves(tmp_path / "whole", "loss")
    assert (model.backend == "native") == (kind == "llama")
    assert model.vocab_size == (304 if "tokenizer.vocab_size" in changes else 320)
    assert losses[0] == pytest.approx(math.log(model.vocab_size), abs=0.2)
    assert losses[-1] < losses[0] - 1
    stoker("export", run, "--out", tmp_path / "out")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(exported(TOKENS).logits, logits_of(run), atol=2e-4, rtol=0)


@pytest.mark.slow
def test_a_preset_and_a_run_of_our_decoder_can_move_to_transformers(stoker, base, corpus, run):
    stoker(*train_words(corpus, run, {"model.backend": "transformers"}))
    assert RunFolder(run).settings().model.arch == "qwen3"
    assert curves(run, "loss")[-1] < curves(run, "loss")[0]
    ours, theirs = (
        dict(open_model(str(base), backend=b).weights()) for b in (None, "transformers")
    )
    assert ours["blocks.1.mlp.up.weight"].equal(theirs["model.layers.1.mlp.up_proj.weight"])


def test_eval_plan_and_the_monitor_know_it(stoker, tune, tiny, tuning_rows, run, tmp_path):
    monitor = {"monitor.local_norm_format": "log", "monitor.target": "conv.conv"}
    tune(tiny("lfm2"), monitor | {"data.eval_path": tuning_rows["finetune"], "eval.tokens": 9999})
    assert any("conv.conv.weight" in name for name in RunFolder(run).metrics()[1])
    stoker("eval", run, "--data.path", tuning_rows["finetune"], "--json", tmp_path / "eval.json")
    scores = json.loads((tmp_path / "eval.json").read_text())
    assert scores["loss"] == pytest.approx(curves(run, "val_loss")[-1], abs=1e-4)
    stoker("plan", "--model.init_from", tiny("lfm2"), "--json", tmp_path / "plan.json")
    count = AutoModelForCausalLM.from_pretrained(tiny("lfm2")).num_parameters()
    assert json.loads((tmp_path / "plan.json").read_text())["parameters"] == count


@pytest.mark.parametrize("kind", ["qwen3_5_moe", *map(slow, ["gemma2", "gpt_oss", "bloom"])])
@pytest.mark.parametrize("changes", [slow({}), LORA])
def test_bf16_follows_fp32(tune, tiny, tmp_path, kind, changes):
    printed = {
        precision: tune(
            tiny(kind), changes | {"train.precision": precision}, out=tmp_path / precision
        )
        for precision in ("fp32", "bf16")
    }
    probes = [line for p in printed.values() for line in p.out.splitlines() if "Probe" in line]
    assert probes[0] == probes[1]
    losses = [curves(tmp_path / precision, "loss") for precision in printed]
    assert losses[1] == pytest.approx(losses[0], rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "is_compiled"), [("olmo2", True), ("lfm2", False)])
def test_only_a_packed_model_is_compiled(tune, tiny, tmp_path, kind, is_compiled):
    tune(tiny(kind), out=tmp_path / "eager")
    printed = tune(tiny(kind), {"train.compile": "always"}, out=tmp_path / "compiled")
    assert ("it is compiled" in printed.out) == is_compiled
    assert "without the compiler" not in printed.err
    eager, compiled = (curves(tmp_path / name, "loss") for name in ("eager", "compiled"))
    assert compiled == pytest.approx(eager, abs=1e-3)


def test_a_tied_config_with_two_different_tables_is_untied(tiny, tmp_path):
    base = shutil.copytree(tiny("gemma2"), tmp_path / "base")
    edit_tensors(
        base / "model.safetensors",
        lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"].flip(0)},
    )
    assert not open_model(str(base)).settings.tied
    assert_close(logits_of(base), AutoModelForCausalLM.from_pretrained(base)(TOKENS).logits)


@pytest.mark.slow
def test_mxfp4_weights_are_unpacked(stoker, tiny, tmp_path):
    base, generator = shutil.copytree(tiny("gpt_oss"), tmp_path / "base"), torch.Generator()
    fp4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    tensors, expected = tensors_in(base), {}
    for name in [name for name in tensors if name.endswith("_proj") and "experts" in name]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
        tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        tensors[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 - 5, dtype=torch.uint8)
        expected[name] = (fp4[codes] / 32).flatten(2).mT
    edit_tensors(base / "model.safetensors", lambda _: tensors)
    edit_json(base / "config.json", quantization_config={"quant_method": "mxfp4"})
    stoker("export", base, "--out", tmp_path / "out")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert len(expected) > 1
    for name, values in expected.items():
        assert exported.get_parameter(name).float().equal(values)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"parallel.tensor": 2}, "--parallel.shard true"),
        ({"train.fuse_projections": True}, "needs Stoker's own decoder"),
        ({"model.backend": "native"}, "is a gpt_neox model"),
        (LORA | {"lora.targets": "q_proj"}, "It has dense, dense_4h_to_h"),
        ({"model.config": "config.json"}, "Give one of them"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tune, tiny, run, changes, cause):
    assert cause in tune(tiny("gpt_neox"), changes, status=2).err
    assert not (run / "config.yaml").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t | {"model.gain.weight": torch.ones(3)}, "no place for model.gain.weight"),
        (lambda t: {n: t[n] for n in t if n != "model.norm.weight"}, "lacks model.norm.weight"),
        (lambda t: t | {"model.norm.weight": torch.ones(3)}, "shape of model.norm.weight"),
    ],
)
def test_a_checkpoint_must_match_its_config(stoker, tiny, tmp_path, change, cause):
    base = shutil.copytree(tiny("olmo2"), tmp_path / "base")
    edit_tensors(base / "model.safetensors", change)
    assert cause in stoker("generate", base, "--prompt", "Hi", status=2).err


def test_a_gguf_export_names_llama_cpps_converter(stoker, tiny, tmp_path):
    error = stoker("export", tiny("olmo2"), "--out", tmp_path / "a b.gguf", status=2).err
    assert f"convert_hf_to_gguf.py '{tmp_path}/a b' --outfile '{tmp_path}/a b.gguf'" in error


@pytest.mark.parametrize("kind", ["phi", *map(slow, ["gemma4_text", "mllama"])])
def test_new_tokens_grow_every_table_by_token(stoker, tiny, run, tmp_path, kind):
    from peft import PeftModel

    tokens = [f"<new{n}>" for n in range(50)]
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": t, "completion": t} for t in tokens])
    changes = LORA | {"tokenizer.add_tokens": tokens, "data.parse_special_tokens": True}
    stoker(*tiny_tune_words(tiny(kind), {"finetune": rows}, run, changes))
    stoker("export", run, "--out", tmp_path / "merged")
    ids, load = torch.tensor([[20, 310, 305, 30]]), auto_class(kind).from_pretrained
    expected = library.load(run).model(ids)
    assert_close(load(tmp_path / "merged")(ids).logits, expected, atol=2e-4, rtol=0)
    if kind == "phi":  # Its LM head has a bias.
        stoker("export", run, "--out", tmp_path / "adapters", "--adapters")
        (base := load(tiny(kind))).resize_token_embeddings(311)
        logits = PeftModel.from_pretrained(base, tmp_path / "adapters")(ids).logits
        assert_close(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "precision"), [("gpt_oss", "bf16"), slow("gpt_neox", "fp32"), slow("jamba", "fp32")]
)
def test_16_bit_weights_resume_exactly(tune, tiny, run, tmp_path, kind, precision):
    changes = {"train.precision": precision, "train.weight_bits": 16, "model.dropout": 0.1}
    changes |= {"schedule.name": "constant", "schedule.warmup": 0}
    changes |= {"train.activation_checkpointing": True}
    tune(tiny(kind), changes, out=tmp_path / "whole")
    tune(tiny(kind), changes | {"train.steps": 2})
    assert "the chunked loss" in tune(tiny(kind), changes).out.partition("without")[0]
    assert curves(run, "loss") == curves(tmp_path / "whole", "loss")


def test_plan_allocates_nothing_for_a_huge_model(stoker, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v3"}')
    stoker("plan", "--model.config", tmp_path, "--json", tmp_path / "plan.json")
    figures = json.loads((tmp_path / "plan.json").read_text())
    assert round(figures["parameters"] / 1e9) == 671
    assert round(figures["active_parameters"] / 1e9) in (37, 38)


def test_rope_lets_a_sequence_outgrow_the_context(tune, tiny):
    assert "has yet to learn" in tune(tiny("olmo2"), {"train.seq_len": 512, "train.steps": 1}).err


@pytest.mark.slow
def test_the_card_of_adapters_beside_a_tower_loads_them(
    stoker, tune, tiny, run, tmp_path, monkeypatch
):
    tune(tiny("qwen3_5"), LORA)
    stoker("export", run, "--out", tmp_path / "adapters", "--adapters")
    code = (tmp_path / "adapters/README.md").read_text().split("```python")[1].split("```")[0]
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    assert_close(names["model"](TOKENS).logits, logits_of(run), atol=2e-4, rtol=0)
