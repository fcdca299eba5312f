"""Each speed-up is taken only where it gives the numbers of Transformers' plain forward pass."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import slow
from torch.testing import assert_close
from transformers.models.llama import modeling_llama

from benchmarks.model_types import check_model_type
from benchmarks.tiny_models import auto_class
from stoker import StokerError
from stoker.data.batches import Collator
from stoker.data.examples.encoding import Encoded
from stoker.data.examples.packing import micro_batch
from stoker.inference.generate import generate
from stoker.inference.sampling import Sampling
from stoker.models.loading import open_model
from stoker.models.padding import group_by_length
from stoker.models.transformers.model import TransformersLM
from stoker.models.weights import load_weights, materialize


def probed(folder):
    saved = open_model(str(folder), backend="transformers")
    model = materialize(TransformersLM(saved.settings), torch.device("cpu"))
    load_weights(model, saved.weights())
    model.probe()
    return model


@pytest.mark.parametrize(
    ("kind", "lora", "packs"),
    [
        ("qwen3_5", False, False),  # a hybrid, with a vision tower
        ("gemma2", True, True),  # soft-capped logits and attention
        ("gpt_oss", False, True),  # a MoE, with attention sinks
        slow("gemma3", True, None),  # Our decoder tunes it, and the export gets its tower back.
        slow("lfm2", True, False),
        slow("mamba2", False, False),
        slow("deepseek_v3", True, True),
        slow("granite", False, True),
        slow("bert", True, None),
        slow("openai-gpt", True, False),
        slow("gemma4", True, True),
    ],
)
def test_it_tunes_resumes_exports_and_generates_as_transformers_would(kind, lora, packs, tmp_path):
    result = check_model_type(kind, tmp_path, lora=lora)
    assert (result.outcome, result.detail) == ("ok", "")
    assert packs is None or ("with packing" in result.probe) == packs


@pytest.mark.parametrize(
    "kind", ["gemma2", "lfm2", "phi", *map(slow, ["cohere", "llama4_text", "mistral", "falcon_h1"])]
)
def test_answers_that_share_a_prompt_get_transformers_losses_and_gradients(tiny, kind):
    ours, theirs = probed(tiny(kind)), auto_class(kind).from_pretrained(tiny(kind))
    chance, groups = np.random.default_rng(0), []
    for prompt_length, answer_lengths in (40, [3, 150]), (2, [1]), (9, [20, 4, 11]):
        prompt = chance.integers(5, 260, prompt_length)
        examples = (np.append(prompt, chance.integers(5, 260, n)) for n in answer_lengths)
        groups.append([Encoded(ids, np.arange(len(ids)) >= prompt_length) for ids in examples])
    packed = micro_batch(groups, Collator(ours.vocab_size, 1, token_multiple=64), 256)
    losses = ours.train().next_token_loss(packed, per_token=True, temperature=0.7)

    expected = []
    for ids, is_answer in (map(torch.tensor, example) for group in groups for example in group):
        logits = theirs(ids[None]).logits[0, :-1] / 0.7
        expected.append(F.cross_entropy(logits, ids[1:], reduction="none")[is_answer[1:]])
    assert_close(losses, torch.cat(expected), atol=1e-4, rtol=1e-4)
    weights = torch.linspace(-1, 2, len(losses)) / len(losses)
    (losses @ weights + torch.cat(expected) @ weights).backward()
    for name, parameter in theirs.named_parameters():
        assert_close(ours.get_parameter(name).grad, parameter.grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "cache"), [("gemma2", "static"), ("lfm2", "own"), ("openai-gpt", "none")]
)
def test_a_batch_decodes_as_each_prompt_would_alone(tiny, kind, cache):
    ours, theirs = probed(tiny(kind)), auto_class(kind).from_pretrained(tiny(kind))
    assert ours.speed_ups.cache == cache
    texts = [list(range(20, 41)), [50], [60, 61, 62], [60, 61, 62]]
    ended = set()
    prompts = [list(text) for text in texts]
    for row, token in generate(ours.eval(), prompts, 12, Sampling(temperature=0), ended=ended):
        assert token == theirs(torch.tensor([texts[row]])).logits[0, -1].argmax()
        texts[row].append(token)
        if len(texts[1]) == 4:
            ended.add(1)
    assert list(map(len, texts)) == [33, 4, 15, 15]


def test_a_leak_far_below_rounding_keeps_a_model_from_being_packed(tiny, monkeypatch):
    assert probed(tiny("llama")).speed_ups.packing
    plain = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(
        modeling_llama.LlamaMLP, "forward", lambda self, x: plain(self, x + 1e-9 * x.cumsum(1))
    )
    speed_ups = probed(tiny("llama")).speed_ups
    assert not speed_ups.packing
    assert speed_ups.head


def test_logits_that_are_bent_in_an_unknown_way_are_not_chunked(tiny, monkeypatch):
    plain = modeling_llama.LlamaForCausalLM.forward

    def forward(self, **inputs):
        output = plain(self, **inputs)
        output.logits = output.logits.clamp(max=40)  # No token of the probe comes near.
        return output

    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", forward)
    speed_ups = probed(tiny("llama")).speed_ups
    assert speed_ups.head is None
    assert speed_ups.packing


def test_a_model_that_sees_later_tokens_is_refused(tiny):
    with pytest.raises(StokerError, match="depends on the tokens after it"):
        probed(tiny("xlnet"))


@pytest.mark.parametrize("seed", range(5))
def test_padded_batches_hold_each_document_once_and_waste_little(seed):
    lengths = np.random.default_rng(seed).lognormal(4, 1.2, 60).astype(int) + 1
    groups = group_by_length(lengths.tolist())
    assert sorted(index for group in groups for index in group) == list(range(60))
    for group in groups:
        padding = (lengths[group[0]] - lengths[group]).sum()
        assert lengths[group[0]] == lengths[group].max()
        assert padding <= max(128, 0.2 * lengths[group].sum())


@pytest.mark.parametrize(("kind", "count"), [("gemma2", 4), ("qwen3", 4), ("cohere", 0)])
def test_only_true_rms_norms_are_replaced(tiny, kind, count):
    """Cohere's norm has one weight and an epsilon too, but subtracts the mean."""
    block = probed(tiny(kind)).all_blocks()[0]
    assert sum("forward" in vars(module) for module in list(block.modules())[1:]) == count
