"""Mixtures of experts. Their logits are tested with the other families'."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import curves, findings, metric, slow, tune_words
from torch.testing import assert_close
from transformers import AutoModelForCausalLM
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from stoker.config.settings import ModelSettings
from stoker.data.batches import MicroBatch
from stoker.kernels.attention import Documents
from stoker.models.loading import open_model
from stoker.models.native.presets import complete_model
from stoker.models.size import active_parameter_count, parameter_count
from stoker.optim.muon import Muon

MOE = {"model.experts": 4, "train.steps": 6}


def gradients(model):
    grads = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return grads


@pytest.mark.parametrize("experts", [4, 64])  # Most of 64 are idle.
@pytest.mark.parametrize("inner", [16, 7])  # The grouped kernel cannot take 7.
def test_gradients_are_those_of_each_token_through_its_own_experts(decoder, experts, inner):
    layer, x = decoder(experts=experts, ffn_width=inner).blocks[0].mlp, torch.randn(1, 9, 32)
    layer(x).square().sum().backward()
    ours, stacked = gradients(layer), layer.experts
    for token in x[0]:
        gates, chosen = (layer.router.weight @ token).softmax(0).topk(2)
        inner = F.silu(stacked.gate.weight[chosen] @ token) * (stacked.up.weight[chosen] @ token)
        outputs = (stacked.down.weight[chosen] @ inner[..., None])[..., 0]
        (gates / gates.sum() @ outputs).square().sum().backward()
    assert_close(ours, gradients(layer), atol=1e-4, rtol=1e-4)


def test_at_a_steady_load_the_balancing_loss_is_transformers(decoder):
    model, tokens = decoder(experts=4), torch.randint(97, (1, 33))
    micro_batch = MicroBatch(
        tokens[:, :-1], tokens[0, 1:], None, torch.arange(32)[None], Documents(32)
    )
    balancing = model.auxiliary_loss(0.5, 1)
    for _ in range(2):  # The first pass finds the load.
        model.zero_grad()
        (weighed,) = balancing.start_step([micro_batch], scale=1 / 32)
        (model.next_token_loss(weighed) / 32).backward()
        logged = balancing.end_step()["balance_loss"]
    ours, logits = gradients(model), []
    for block in model.blocks:
        block.mlp.router.register_forward_hook(lambda module, inputs, output: logits.append(output))
    loss = model.next_token_loss(micro_batch) / 32
    # Theirs is not divided by the two choices of a token.
    balance = (
        sum(load_balancing_loss_func((layer_logits,), 4, 2) for layer_logits in logits)
        / len(logits)
        / 2
    )
    (loss + 0.5 * balance).backward()
    assert_close(logged, balance)
    assert_close(ours, gradients(model), atol=1e-5, rtol=1e-4)


def test_a_step_that_is_not_finite_leaves_the_load_as_it_was(decoder):
    model, tokens = decoder(experts=4), torch.randint(97, (1, 9))
    micro_batch = MicroBatch(tokens, tokens[0], None, torch.arange(9)[None], Documents(9))
    balancing, loads = model.auxiliary_loss(0.5, 1), []
    for factor in (1, math.nan):
        model.embedding.weight.data *= factor
        model.next_token_loss(*balancing.start_step([micro_batch], scale=1)).backward()
        balancing.end_step()
        loads.append(model.blocks[0].mlp.router_load.load.tolist())
    assert loads[0] == loads[1]
    assert sum(loads[0]) == pytest.approx(1)


@pytest.mark.slow
def test_a_compiled_moe_follows_the_plain_one(train, run, tmp_path):
    flags = MOE | {"train.steps": 3, "model.layers": 1, "train.activation_checkpointing": True}
    train(flags)
    assert "fast path" not in train(flags | {"train.compile": "always"}, tmp_path / "compiled").err
    names = "loss", "grad_norm", "balance_loss"
    assert curves(tmp_path / "compiled", *names) == pytest.approx(curves(run, *names), abs=1e-4)


def test_muon_takes_each_experts_matrix_on_its_own():
    stack = torch.nn.Parameter(torch.randn(3, 12, 8))
    stack.grad = torch.randn_like(stack) * torch.tensor([1.0, 100, 0])[:, None, None]
    apart = [torch.nn.Parameter(matrix.clone()) for matrix in stack.detach()]
    for matrix, gradient in zip(apart, stack.grad, strict=True):
        matrix.grad = gradient.clone()
    Muon([stack, *apart], weight_decay=0.1).step()
    assert_close(stack, torch.stack(apart))


def test_by_default_a_moe_is_as_active_as_the_dense_model():
    dense, moe = (complete_model(ModelSettings(preset="small", experts=n)) for n in (0, 8))
    routers = moe.layers * 8 * moe.width
    assert active_parameter_count(moe) - routers == parameter_count(dense)


@pytest.mark.parametrize("arch", ["qwen3", slow("llama")])
def test_a_run_is_the_same_in_other_micro_batches_and_after_a_resume(
    train, stoker, run, tmp_path, arch
):
    flags = MOE | {"model.arch": arch, "train.balance_weight": 0.5, "schedule.name": "constant"}
    flags |= {"schedule.warmup": 0, "eval.every": 3}
    assert "4 experts per layer" in train(flags).out
    apart = flags | {"train.micro_batch_size": 3, "train.activation_checkpointing": True}
    for steps in (3, 6):
        train(apart | {"train.steps": steps}, tmp_path / "apart")
    names = "loss", "grad_norm", "balance_loss", "val_loss"
    assert curves(run, *names) == pytest.approx(curves(tmp_path / "apart", *names), abs=1e-4)
    assert metric(run, "loss")[0][1] == pytest.approx(math.log(320), abs=0.01)
    assert 0 < metric(run, "router_entropy/blocks.1")[0][1] < math.log(4)
    assert 1 < metric(run, "expert_load_max/blocks.1")[0][1] <= 2

    stoker("export", run, "--out", tmp_path / "model")
    theirs, tokens = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "model"),
        torch.randint(320, (1, 30)),
    )
    assert theirs.config.model_type == {"qwen3": "qwen3_moe", "llama": "mixtral"}[arch]
    assert_close(theirs(tokens).logits, open_model(str(run)).model(tokens), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_balancing_loss_evens_the_load(train, tmp_path):
    ends = []
    for weight in (0, None):
        run = tmp_path / str(weight)
        train(MOE | {"model.experts": 8, "train.steps": 150, "train.balance_weight": weight}, run)
        ends.append(sum(curves(run, "balance_loss")[-20:]) / 20)
    assert ends[1] - 1 < (ends[0] - 1) / 2
    assert findings(run) == []


@pytest.mark.parametrize("precision", ["fp32", slow("bf16"), slow("fp16")])
def test_lora_adapts_each_expert_and_padding_counts_for_nothing(
    train, stoker, pairs, run, tmp_path, precision
):
    train(MOE | {"train.steps": 3})
    flags = {"lora.rank": 4, "optim.lr": 0.01, "train.steps": 4, "train.precision": precision}
    flags |= {"loss_scale.initial": 64}
    for name, pack in ("packed", True), ("apart", False):
        stoker(*tune_words(run, pairs, tmp_path / name, flags | {"data.pack": pack}))
    packed, apart = (
        curves(tmp_path / name, "loss", "balance_loss") for name in ("packed", "apart")
    )
    assert packed == pytest.approx(apart, abs=1e-4 if precision == "fp32" else 0.05)
    before, after = (
        open_model(str(folder)).model.blocks[0].mlp for folder in (run, tmp_path / "packed")
    )
    changes = after.experts.down.weight - before.experts.down.weight
    if precision == "fp32":
        assert torch.linalg.matrix_rank(changes, atol=1e-6).tolist() == [4] * 4
    refusal = stoker("export", tmp_path / "packed", "--adapters", "--out", tmp_path / "a", status=2)
    assert "experts" in refusal.err
    assert "MoE" in stoker("export", run, "--out", tmp_path / "a.gguf", status=2).err


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.active_experts": 2}, "needs model.experts"),
        ({"model.experts": 2, "model.active_experts": 3}, "is more than"),
        ({"model.experts": 2, "model.arch": "gpt2"}, "gated MLPs"),
    ],
)
def test_what_is_no_moe_is_refused(train, changes, cause):
    assert cause in train(changes, status=2).err
