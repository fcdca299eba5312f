"""Training chosen weights fully, LoRA on stacked experts, and LoRA+, on both kinds of model."""

import json
import shutil

import pytest
import torch
from support import curves, slow, tiny_tune_words
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import stoker as library
from benchmarks.tiny_models import auto_class
from stoker.config.settings import Settings
from stoker.models.building import meta_model
from stoker.models.freezing import unfrozen_names
from stoker.models.loading import open_model
from stoker.models.run_weights import load_with_adapters
from stoker.models.size import parameter_count, tuning_counts
from stoker.models.tuning import choose_trained
from stoker.optim.groups import Optimizers
from stoker.runs.folder import RunFolder

TOKENS = torch.arange(10, 250, 7)[None]
LORA = {"lora.rank": 2, "optim.lr": 1e-2}
TABLES = {"train.unfrozen": ["embed_tokens", "lm_head"]}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
THEIRS = {"model.backend": "transformers"}


@pytest.fixture
def tune(stoker, tuning_rows, run):
    def tune(base, changes, verb="finetune", out=run, status=0):
        return stoker(*tiny_tune_words(base, tuning_rows, out, changes, verb), status=status)

    return tune


def settings_for(base, changes):
    model = open_model(str(base), backend=changes.get("model.backend")).settings
    return Settings(model=model).changed(changes)


@pytest.mark.parametrize("kind", ["llama", *map(slow, ["mixtral", "gpt2", "qwen3_moe"])])
def test_a_name_chooses_the_same_weights_in_both_kinds_of_model(tiny, kind):
    patterns = {
        "llama": ["lm_head", "layers.1.mlp", r"^model\.layers\.\d\.self_attn", "blocks.-1,norm"],
        "gpt2": ["wte", "lm_head", "h.0.attn.c_attn", "blocks.-1.mlp"],
    }.get(kind, ["mlp.gate", "experts.gate_up_proj", "blocks.0"])
    models = [
        meta_model(open_model(str(tiny(kind)), backend=backend).settings)
        for backend in ("native", "transformers")
    ]
    for pattern in patterns:
        ours, theirs = (
            sum(model.get_parameter(name).numel() for name in unfrozen_names(model, [pattern]))
            for model in models
        )
        assert 0 < ours == theirs < parameter_count(models[0].settings)


@pytest.mark.parametrize("backend", ["native", slow("transformers")])
def test_only_the_chosen_weights_change_and_the_run_outlives_its_base(
    stoker, tune, tiny, run, tmp_path, backend
):
    changes = {"train.unfrozen": ["blocks.-1.mlp", "model.norm"], "model.backend": backend}
    changes |= {"schedule.name": "constant", "schedule.warmup": 1}
    base = shutil.copytree(tiny("llama"), tmp_path / "base")
    tune(base, changes, out=tmp_path / "whole")
    tune(base, changes | {"train.steps": 1})
    shutil.rmtree(base)
    tune(base, changes | {"model.init_from": None})
    assert curves(run, "loss") == curves(tmp_path / "whole", "loss")

    stoker("export", run, "--out", tmp_path / "out")
    before, after = map(AutoModelForCausalLM.from_pretrained, (tiny("llama"), tmp_path / "out"))
    changed = {p for name, p in after.named_parameters() if not p.equal(before.get_parameter(name))}
    assert changed == {*after.model.layers[-1].mlp.parameters(), after.model.norm.weight}
    counts = tuning_counts(RunFolder(run).settings())
    assert counts.trained == sum(p.numel() for p in changed)
    assert counts.trained + counts.frozen == after.num_parameters()


@pytest.mark.slow
def test_everything_may_be_unfrozen(tune, tiny, run, tmp_path):
    tune(tiny("llama"), {"train.unfrozen": ".*"})
    tune(tiny("llama"), {}, out=tmp_path / "full")
    assert_close(*(dict(open_model(str(path)).weights()) for path in (run, tmp_path / "full")))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", TABLES),
        ("qwen3_5_moe", {"lora.targets": ["q_proj", *STACKS]}),
        slow("llama", THEIRS | {"train.unfrozen": ["lm_head"], "tokenizer.add_tokens": "yes"}),
        slow("llama", {"train.unfrozen": ["layers.0.mlp"], "lora.quantize": "nf4"}),
        slow("gemma3", {"train.unfrozen": ["lm_head", "input_layernorm"]}),
        slow("gemma2", TABLES),
        slow("gpt2", {"train.unfrozen": ["wte", "h.0.attn.c_attn"]}),
        slow("gpt_oss", {"lora.targets": STACKS, "train.activation_checkpointing": True}),
        slow("mixtral", THEIRS | {"lora.targets": STACKS[1:], "lora.rank": 1}),
        slow("deepseek_v3", {"lora.targets": ["o_proj", *STACKS], "lora.quantize": "nf4"}),
    ],
)
@torch.no_grad()
def test_peft_and_a_merged_export_compute_what_was_trained(
    stoker, tune, tiny, run, tmp_path, kind, changes
):
    from peft import PeftModel

    with torch.enable_grad():
        tune(tiny(kind), LORA | changes)
    stoker("export", run, "--out", (adapters := tmp_path / "adapters"), "--adapters")
    stoker("export", run, "--out", (merged := tmp_path / "merged"))
    saved = open_model(str(run))
    expected = load_with_adapters(saved.run_settings, saved.checkpoint).eval()(TOKENS)
    load = auto_class(kind).from_pretrained
    base = load(adapters / "base" if "lora.quantize" in changes else tiny(kind))
    assert (expected - base(TOKENS).logits).abs().max() > 0.01
    for logits in (
        PeftModel.from_pretrained(base, adapters)(TOKENS).logits,
        load(merged)(TOKENS).logits,
        library.load(adapters, precision="fp32").model(TOKENS),
    ):
        assert_close(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.slow
def test_stacked_experts_have_pefts_gradients(stoker, tune, tiny, run, tmp_path):
    from peft import PeftModel

    tune(tiny("mixtral"), LORA | THEIRS | {"lora.targets": STACKS[:1]})
    stoker("export", run, "--out", tmp_path / "out", "--adapters")
    saved, base = open_model(str(run)), AutoModelForCausalLM.from_pretrained(tiny("mixtral"))
    ours = load_with_adapters(saved.run_settings, saved.checkpoint)
    theirs = PeftModel.from_pretrained(base, tmp_path / "out", is_trainable=True)
    (ours(TOKENS).square().mean() + theirs(TOKENS).logits.square().mean()).backward()
    norms = ([p.grad.norm() for p in m.parameters() if p.requires_grad] for m in (ours, theirs))
    assert_close(*norms, atol=0, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, THEIRS])
def test_qlora_runs_on_a_moe_in_bf16(tune, tiny, run, changes):
    changes = changes | {"lora.targets": ["all", *STACKS], "train.precision": "bf16"}
    printed = tune(tiny("mixtral"), LORA | TABLES | changes | {"lora.quantize": "nf4"})
    assert "leaves a MoE's experts" in printed.err
    counts = tuning_counts(RunFolder(run).settings())
    assert 0 < counts.quantized < counts.frozen / 2


@pytest.mark.parametrize("changes", [LORA, slow({}), slow(LORA | THEIRS)])
def test_grpos_reference_keeps_the_weights_of_step_0(tune, tiny, run, tmp_path, changes):
    changes = changes | TABLES | {"grpo.beta": 0.1, "optim.lr": 1e-2}
    changes |= {"grpo.reward": "regex:[a-m]", "grpo.max_new_tokens": 8, "train.batch_size": 12}
    changes |= {"schedule.name": "constant", "schedule.warmup": 1}
    if "lora.rank" in changes:  # The adapters stay at zero, so only the tables can cause any KL.
        changes |= {"optim.lr": 0, "optim.head_lr": 1e-2}
    tune(tiny("llama"), changes, "grpo", tmp_path / "whole")
    tune(tiny("llama"), changes | {"train.steps": 2}, "grpo")
    tune(tiny("llama"), changes, "grpo")
    kl = curves(run, "kl")
    assert kl == curves(tmp_path / "whole", "kl")
    assert kl[0] < 1e-6 < kl[-1]


@pytest.mark.slow
def test_dpos_reference_is_the_base_when_a_longer_run_resumes(tune, tiny, run, tmp_path):
    changes = LORA | TABLES | {"schedule.name": "constant", "schedule.warmup": 1}
    tune(tiny("llama"), changes, "dpo", tmp_path / "whole")
    tune(tiny("llama"), changes | {"train.steps": 1}, "dpo")
    tune(tiny("llama"), changes, "dpo")
    assert curves(run, "loss") == pytest.approx(curves(tmp_path / "whole", "loss"), abs=1e-5)


def test_loraplus_raises_the_learning_rate_of_b_and_of_vectors(tiny):
    rates = {f"optim.{name}": 1.0 for name in ("lr", "head_lr", "embedding_lr", "vector_lr")}
    optim = {"optim.name": "adamw", "optim.beta1": 0.9, "optim.beta2": 0.9, "optim.weight_decay": 0}
    changes = {"lora.rank": 2, "lora.dora": True, "optim.loraplus_ratio": 16}
    settings = settings_for(tiny("llama"), rates | optim | changes | TABLES)
    model = choose_trained(meta_model(settings.model), settings).to_empty(device="cpu")
    optimizers = Optimizers(model, settings.optim, torch.float32)
    for group in optimizers.optimizers[0].param_groups:
        for name in map(optimizers.names.get, group["params"]):
            assert group["peak_lr"] == (16 if "lora_b" in name or "magnitude" in name else 1)


def test_a_target_may_be_a_regular_expression(tiny):
    pattern = r"model\.layers\.\d{1,2}\.(self_attn\.[qv]|mlp\.up)_proj"
    counts = [
        tuning_counts(settings_for(tiny("llama"), LORA | backend | {"lora.targets": [targets]}))
        for backend in ({}, THEIRS)
        for targets in (pattern, "q_proj,v_proj,up_proj")
    ]
    assert len(set(counts)) == 1


def test_the_plan_counts_what_trains(stoker, tiny, tmp_path):
    flags = "--train.unfrozen", "lm_head", "--json", tmp_path / "plan.json"
    stoker("plan", "--model.init_from", tiny("llama"), *flags)
    model = open_model(str(tiny("llama"))).settings
    figures = json.loads((tmp_path / "plan.json").read_text())
    assert figures["trained_parameters"] == model.vocab_size * model.width


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("llama", {"train.unfrozen": "lm_hea"}, "It has embedding, blocks.N.attention_norm"),
        ("llama", {"train.unfrozen": "layers.(1"}, "is not a regular expression"),
        ("llama", {"optim.loraplus_ratio": 4}, "does nothing without LoRA"),
        ("gpt_oss", LORA | {"lora.targets": "down_proj"}, "It has experts.down_proj"),
        ("gpt_oss", LORA | {"lora.targets": STACKS, "lora.dropout": 0.1}, "on stacked experts"),
    ],
)
def test_mistakes_are_refused(tune, tiny, kind, changes, cause):
    assert cause in " ".join(tune(tiny(kind), changes, status=2).err.split())


@pytest.mark.slow
def test_peft_cannot_hold_a_trained_bias_beside_an_adapter(stoker, tune, tiny, run, tmp_path):
    tune(tiny("gpt2"), LORA | {"train.unfrozen": "bias"})
    printed = stoker("export", run, "--out", tmp_path / "out", "--adapters", status=2)
    assert "Export without --adapters" in printed.err


@pytest.mark.slow
def test_stacked_experts_train_alike_in_compiled_blocks(tune, tiny, tmp_path):
    changes = LORA | THEIRS | {"lora.targets": STACKS, "train.activation_checkpointing": True}
    for mode in "never", "always":
        printed = tune(tiny("mixtral"), changes | {"train.compile": mode}, out=tmp_path / mode)
    assert "it is compiled" in printed.out
    assert "without the compiler" not in printed.err
    eager, compiled = (curves(tmp_path / mode, "loss", "grad_norm") for mode in ("never", "always"))
    assert compiled == pytest.approx(eager, abs=1e-3)
