"""A model that overflows in fp16, on a card that has no bf16, computes in fp32."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import curves, train_words, tune_words

import stoker as package
from stoker.cli import main
from stoker.models.layers import WorkingWeights

OVERFLOWS = "overflows in fp16, so it computes in fp32"


@pytest.fixture(autouse=True)
def card_without_bf16(monkeypatch):
    monkeypatch.setattr("stoker.device.default_precision", lambda kind: "fp16")


def edited(source, folder, factors):
    weights = load_file(shutil.copytree(source, folder) / "model.safetensors")
    for name, factor in factors.items():
        weights[f"model.layers.1.mlp.{name}_proj.weight"] *= factor
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def exported(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported") / "model"
    assert main(["export", str(base), "--out", str(folder), "--dtype", "fp32"]) == 0
    return folder


@pytest.fixture(scope="module")
def large(exported):
    """Its weights fit fp16, and the output of one MLP does not, as in Gemma 3."""
    return edited(exported, exported.with_name("large"), {"up": 3000, "down": 3000})


@pytest.mark.parametrize(
    ("verb", "changes"),
    [
        ("finetune", {"lora.rank": 4}),
        ("finetune", {"train.fast_path": False, "eval.tokens": 0}),  # Only a step can show it.
        ("dpo", {}),
        ("grpo", {"grpo.reward": "regex:a", "grpo.max_new_tokens": 4, "train.fast_path": False}),
    ],
)
def test_training_follows_fp32(stoker, large, pairs, preferences, prompts, tmp_path, verb, changes):
    data = {"finetune": pairs, "dpo": preferences, "grpo": prompts}[verb]
    changes = changes | {"train.steps": 3}
    stoker(*tune_words(large, data, tmp_path / "fp32", changes | {"train.precision": "fp32"}, verb))
    assert OVERFLOWS in stoker(*tune_words(large, data, tmp_path / "auto", changes, verb)).err
    names = "loss", "val_loss", "grad_norm"
    assert curves(tmp_path / "auto", *names) == pytest.approx(curves(tmp_path / "fp32", *names))


def test_an_overflow_late_in_a_run_goes_on_from_the_last_checkpoint(
    stoker, corpus, run, monkeypatch
):
    refresh, casts = WorkingWeights.refresh, []

    def overflowing_from_step_7(working):
        refresh(working)
        casts.append(working)
        for copy in working._copies if len(casts) > 7 else ():
            copy.fill_(60_000)

    monkeypatch.setattr(WorkingWeights, "refresh", overflowing_from_step_7)
    changes = {"checkpoint.every": 5, "eval.every": 10, "loss_scale.initial": 256}
    printed = stoker(*train_words(corpus, run, changes))
    assert OVERFLOWS in printed.err and "Resuming after step 5" in printed.out
    assert len(losses := curves(run, "loss")) == 10 and losses[-1] < losses[0] - 1


def test_fp16_by_name_is_refused_with_the_remedy(stoker, large, pairs, run):
    error = stoker(*tune_words(large, pairs, run, {"train.precision": "fp16"}), status=2).err
    assert "overflows in fp16" in error and "--train.precision auto" in error


def test_generation_and_scores_follow_fp32(stoker, large, corpus, tmp_path):
    prompts, options = ["The cat", "My friend sees"], {"temperature": 0, "max_new_tokens": 8}
    model = package.load(large)
    expected = package.load(large, precision="fp32").generate(prompts, **options)
    assert model.generate(prompts, **options) == expected
    assert {each.dtype for each in model.model.parameters()} == {torch.float16}

    losses = []
    for precision in "auto", "fp32":
        flags = "--eval.tokens", 512, "--train.precision", precision
        stoker("eval", large, "--data.path", corpus, *flags, "--json", tmp_path / precision)
        losses.append(json.loads((tmp_path / precision).read_text())["loss"])
    assert losses[0] == pytest.approx(losses[1], abs=0.01)


@pytest.mark.parametrize("temperature", [0, 1])
def test_damaged_weights_are_an_error_and_not_text(stoker, exported, tmp_path, temperature):
    damaged = edited(exported, tmp_path / "damaged", {"up": torch.nan})
    words = "generate", damaged, "--prompt", "The", "--temperature", temperature
    assert "NaN or infinite" in stoker(*words, "--train.precision", "fp32", status=2).err
