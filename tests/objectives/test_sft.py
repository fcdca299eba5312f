import json
import shutil

import faults
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import events, metric, tune_words
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from stoker.config.settings import Settings
from stoker.data.batches import Collator
from stoker.data.cache import Cache
from stoker.data.examples import packing
from stoker.data.examples.sets import open_examples
from stoker.data.prompt_format import set_prompt_format
from stoker.data.tokenizer.opening import open_tokenizer
from stoker.models.loading import open_model
from stoker.models.native.families import FAMILIES
from stoker.runs.folder import RunFolder


@pytest.fixture
def examples(base, pairs, tmp_path):
    tokenizer = open_tokenizer(base)
    settings = Settings.from_flat(
        {"data.path": [str(pairs)], "data.format": "pairs", "train.seq_len": 32}
    )
    set_prompt_format(tokenizer, settings.data)
    return open_examples(settings, tokenizer, Cache(tmp_path / "cache"))


@pytest.mark.parametrize(("pack", "micro_batch_size"), [(True, 8), (True, 1), (False, 8)])
def test_loss_and_gradients_are_those_of_each_example_alone(
    stoker, base, examples, tmp_path, pack, micro_batch_size
):
    stoker("export", base, "--out", tmp_path / "hf")
    ours, theirs = (
        open_model(str(base)).model,
        AutoModelForCausalLM.from_pretrained(tmp_path / "hf"),
    )
    chosen, expected = examples.training[:8], 0
    for number in chosen.numbers:
        ids, trained = map(torch.tensor, chosen.store.read(number))
        logits = theirs(ids[None, :-1]).logits[0]
        expected += F.cross_entropy(logits, ids[1:], reduction="none")[trained[1:]].sum()
    batch = packing.batch_for_rank(chosen, Collator(320, micro_batch_size), 32, pack)
    loss = sum(ours.next_token_loss(micro_batch) for micro_batch in batch.micro_batches)
    assert_close(loss, expected)
    (loss + expected).backward()
    for name, parameter in ours.named_parameters():
        twin = theirs.get_submodule(FAMILIES["qwen3"].module_name(name.removesuffix(".weight")))
        assert_close(parameter.grad, twin.weight.grad, atol=1e-4, rtol=1e-4)


@given(
    st.lists(st.integers(2, 50), min_size=1, max_size=40),
    st.integers(1, 4),
    st.integers(1, 5),
    st.booleans(),
)
def test_dealing_places_each_example_once_within_the_capacity(lengths, size, ranks, pack):
    parts = packing.balance_micro_batches(np.array(lengths), 50 * size, ranks, pack)
    assert sorted(place for part in parts for place in part) == list(range(len(lengths)))
    assert len(parts) % ranks == 0
    assert all(sum(lengths[place] for place in part) <= 50 * size for part in parts)


def test_each_epoch_has_each_example_once_and_none_held_out(examples):
    training, count = examples.training, len(examples.training)
    first, second = (
        training.shuffled(range(n * count, (n + 1) * count), 0).numbers for n in (0, 1)
    )
    assert (
        sorted(first) == sorted(second) == sorted(set(range(90)) - set(examples.validation.numbers))
    )
    assert list(first) != list(second)
    assert len(examples.validation) == 9


def test_epochs_set_the_steps_and_tokens_are_the_real_ones(stoker, base, pairs, examples, tmp_path):
    changes = {"train.steps": None, "train.epochs": 2, "train.batch_size": 9}
    stoker(*tune_words(base, pairs, tmp_path / "run", changes))
    assert metric(tmp_path / "run", "tokens")[-1] == (18, 2 * examples.training.tokens)
    assert (
        metric(tmp_path / "run", "val_loss")[-1][1]
        < events(tmp_path / "run", "baseline")[0]["val_loss"]
    )


@pytest.mark.parametrize("lora", [{}, {"lora.rank": 2, "lora.dropout": 0.1}])
def test_a_resumed_run_follows_the_whole_one_without_its_origin(
    stoker, base, pairs, tmp_path, lora
):
    origin, run = shutil.copytree(base, tmp_path / "origin"), tmp_path / "run"
    words = tune_words(origin, pairs, run, {"checkpoint.every": 5, **lora})
    stoker(*words)
    whole = metric(run, "loss")
    shutil.rmtree(run / "checkpoints" / "step-00000010")
    shutil.rmtree(origin)
    assert "Resuming after step 5" in stoker(*words).out
    assert metric(run, "loss") == whole


def test_noam_multiplies_the_rate_and_its_true_peak_is_printed(stoker, base, pairs, tmp_path):
    changes = {"schedule.name": "noam", "schedule.warmup": 4, "optim.lr": 3e-4}
    assert (
        "the true peak is 0.00015"
        in stoker(*tune_words(base, pairs, tmp_path / "run", changes)).out
    )
    rates = dict(metric(tmp_path / "run", "lr"))
    assert [rates[1], rates[4], rates[9]] == pytest.approx([3e-4 / 8, 1.5e-4, 1e-4])


def test_a_skipped_step_names_its_rows(stoker, base, pairs, tmp_path, monkeypatch):
    faults.nan_gradient(monkeypatch.setattr, 3)
    stoker(*tune_words(base, pairs, tmp_path / "run", {"lora.rank": 2}))
    (skip,) = events(tmp_path / "run", "skip")
    assert (skip["step"], len(skip["rows"])) == (3, 8)


@pytest.mark.parametrize(("changes", "name"), [({}, "muon"), ({"optim.lr": 1e-4}, "adamw")])
def test_muon_carries_on_unless_a_rate_is_given(stoker, base, pairs, tmp_path, changes, name):
    stoker(*tune_words(base, pairs, tmp_path / "run", changes | {"train.steps": 1}))
    before, after = (RunFolder(run).settings().optim for run in (base, tmp_path / "run"))
    assert (after.name, after.lr) == (name, changes.get("optim.lr", before.lr / 4))


def test_a_named_text_column_is_plain_text_even_beside_a_pair(stoker, base, pairs, tmp_path):
    stoker(*tune_words(base, pairs, tmp_path / "run", {"data.text": "source", "train.steps": 1}))
    assert RunFolder(tmp_path / "run").settings().data.format == "text"


def test_a_rope_model_takes_a_longer_sequence_with_a_note(stoker, base, pairs, tmp_path):
    printed = stoker(*tune_words(base, pairs, tmp_path / "run", {"train.seq_len": 64}))
    assert "trained on at most 32 tokens" in printed.err
    assert open_model(str(tmp_path / "run")).settings.context == 64


def test_plan_counts_frozen_weights_in_16_bits(stoker, base, pairs, tmp_path):
    words = ["plan", "--model.init_from", base, "--data.path", pairs, "--lora.rank", 4]
    stoker(*words, "--device_memory", 24, "--json", tmp_path / "plan.json")
    plan = json.loads((tmp_path / "plan.json").read_text())
    trained = plan["trained_parameters"]
    assert plan["memory"]["weights"] == 2 * plan["parameters"] + 4 * trained
    assert (plan["memory"]["gradients"], plan["memory"]["optimizer"]) == (4 * trained, 8 * trained)
