"""Routers that are collapsed or untrained are named, and idle experts are no fault."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import stoker
from stoker.doctor.files import examine_file
from stoker.doctor.rules.logs import diagnose_log
from stoker.runs.logs.curves import Curves, Series


@pytest.fixture
def mixtures(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).with_name("scripts"))
    module = importlib.import_module("mixtures")
    torch.manual_seed(0)
    return module


def alarms(mixtures, model, loss=None, data=None, optimizer=None):
    kit = mixtures.kit
    optimizer = optimizer or kit.adamw(model)
    data = data or kit.loader(kit.packed(kit.documents(200), 32), batch=4)
    diagnosis = stoker.diagnose(
        lambda: kit.train(model, data, loss or mixtures.balanced_loss, optimizer), model, optimizer
    )
    assert not diagnosis.failed and not diagnosis.gaps, str(diagnosis)
    assert "router" in diagnosis.checked
    found = [each for each in diagnosis.findings if each.severity != "note"]
    return [each for each in found if each.code not in ("small-batch", "padding-waste")]


def kinds(findings):
    return [(each.code, each.evidence.get("kind")) for each in findings]


def detached(scores):
    return scores.softmax(-1).detach().topk(2)


def softmax_of_one(scores):
    values, chosen = torch.topk(scores, 1, dim=-1)
    return values.softmax(-1), chosen


def divided_by_itself(scores):
    gates, chosen = scores.softmax(-1).max(-1, keepdim=True)
    return gates / (gates + 1e-6), chosen


def argmax(scores):
    return torch.ones(len(scores), 1), scores.argmax(-1)[:, None]


def sigmoid(scores):
    return scores.sigmoid().topk(2)


def switch(scores):
    return scores.softmax(-1).max(-1, keepdim=True)


def sorting(scores):
    gates, chosen = scores.softmax(-1).sort(descending=True)
    return gates[:, :2], chosen[:, :2]


def in_bf16(loss):
    return torch.autocast("cpu", torch.bfloat16)(loss)


@pytest.mark.slow
@pytest.mark.parametrize("pick", [detached, softmax_of_one, divided_by_itself, argmax])
@pytest.mark.parametrize("kind", ["Listed", "Stacked"])
def test_a_router_without_a_gradient_is_named_once(mixtures, pick, kind):
    loss = mixtures.kit.loss if kind == "Listed" else in_bf16(mixtures.balanced_loss)
    found = alarms(mixtures, mixtures.gpt(getattr(mixtures, kind), pick=pick), loss)
    assert kinds(found) == [("router", "cut")]
    assert found[0].evidence["layers"] == ["blocks.0.down", "blocks.1.down"]


@pytest.mark.slow
def test_a_router_in_no_optimizer_is_a_fault_unless_it_is_frozen(mixtures):
    model = mixtures.gpt()
    rest = [weight for name, weight in model.named_parameters() if "chooser" not in name]
    found = alarms(mixtures, model, optimizer=torch.optim.AdamW(rest, 2e-3))
    assert kinds(found) == [("router", "unoptimised")]
    for block in model.blocks:
        block.down.chooser.requires_grad_(False)
    assert alarms(mixtures, model) == []


@pytest.mark.slow
def test_a_collapse_is_given_with_its_layer_and_loads(mixtures):
    model = mixtures.gpt()
    model.blocks[1].down.chooser.bias.data[2:4] = 30
    (found,) = alarms(mixtures, model)
    assert found.evidence["layers"] == ["blocks.1.down"]
    assert found.evidence["loads"] == [0, 0, 0.5, 0.5, 0, 0, 0, 0]
    assert "100% of its choices to the same 2 of 8" in found.message


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"pick": sigmoid}, {"pick": switch, "capacity": 16}, {"pick": sorting}]
)
def test_healthy_routing_is_no_leak(mixtures, options):
    assert alarms(mixtures, mixtures.gpt(**options), in_bf16(mixtures.balanced_loss)) == []


@pytest.mark.slow
def test_a_real_leak_is_still_found(mixtures):
    model = mixtures.gpt()
    model.allowed = lambda real, positions: real[:, None, :] & real[:, :, None]
    assert [each.code for each in alarms(mixtures, model)] == ["causal-leak"]


@pytest.mark.slow
def test_padding_is_no_collapse_and_experts_that_only_evaluate_are_idle(mixtures):
    kit, model = mixtures.kit, mixtures.gpt(count=96)

    def loss(model, batch):
        with torch.no_grad():
            model(torch.randint(kit.VOCAB, (2, 64)))
        return mixtures.balanced_loss(model, batch)

    def collate(rows):
        return {key: value[1:] for key, value in kit.collate([[5] * 64, *rows]).items()}

    data = kit.loader(kit.documents(100, 6, 8), collate, batch=2)
    assert alarms(mixtures, model, loss, data) == []


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Mixtral", "Qwen3Moe"])
@pytest.mark.parametrize("case", ["healthy", "lora", "one active"])
def test_transformers(mixtures, family, case):
    import transformers

    own = {"num_experts": 16, "moe_intermediate_size": 32, "norm_topk_prob": True}
    config = getattr(transformers, f"{family}Config")(
        **{"num_local_experts": 16} if family == "Mixtral" else own,
        **{"vocab_size": 320, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2},
        num_attention_heads=4,
        num_key_value_heads=4,
        num_experts_per_tok=1 if case == "one active" else 2,
        output_router_logits=True,
    )
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    if case == "lora":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    found = alarms(mixtures, model, mixtures.kit.own_loss)
    assert kinds(found) == [("router", "cut")] * (case == "one active")


@pytest.mark.slow
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_activation_checkpointing_is_no_cut(mixtures, is_reentrant):
    class Recomputed(mixtures.Listed):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=is_reentrant)

    assert alarms(mixtures, mixtures.gpt(Recomputed), mixtures.kit.loss) == []


@pytest.mark.slow
def test_a_loop_that_collects_its_balancing_losses_can_go_on(mixtures):
    model, collected = mixtures.gpt(), []
    for block in model.blocks:
        block.down.register_forward_hook(lambda layer, *_: collected.append(layer.balance))

    def loss(model, batch):
        total = mixtures.kit.loss(model, batch) + 0.01 * sum(collected)
        collected.clear()
        return total

    assert alarms(mixtures, model, loss) == []
    mixtures.kit.train(model, loss=loss, steps=1)


STEPS = np.arange(1, 601)
NOISE = np.random.default_rng(0).normal(size=600)


def judged(**series):
    series["loss"] = 3 + 4 / (1 + STEPS / 40)
    return diagnose_log(Curves("run", {tag: Series(STEPS, each) for tag, each in series.items()}))


def test_a_log_shows_only_a_lasting_collapse():
    (found,) = judged(balance_loss=np.minimum(1 + STEPS / 50, 3.9)).findings
    assert (found.code, found.evidence["balance_loss"]) == ("router", 3.9)
    passing = 1 + 2.5 * np.exp(-(((STEPS - 100) / 80) ** 2))
    for healthy in (passing, 2.4 + 0.1 * NOISE):
        diagnosis = judged(balance_loss=healthy)
        assert diagnosis.findings == [] and "router" in diagnosis.checked
    assert "router" not in str(judged().to_json())


def test_a_monitor_s_log_names_the_layer():
    (found,) = judged(
        **{"expert_load_max/0": 6 + NOISE, "idle_experts/0": 30 + 3 * NOISE},
        **{"expert_load_max/1": np.minimum(1 + STEPS / 50, 4), "idle_experts/1": 6 + 0 * NOISE},
    ).findings
    assert found.evidence["loads"] == {"1": 4}


@pytest.mark.parametrize(("trained", "expected"), [(1, []), (0, ["untrained-parameters"])])
def test_a_checkpoint_may_hold_idle_experts(tmp_path, trained, expected):
    torch.manual_seed(0)
    model = nn.ModuleDict({"experts": nn.ModuleList(nn.Linear(64, 64) for _ in range(3))})
    for expert in model["experts"][:trained]:
        expert.weight.data += 0.01
    torch.save(model.state_dict(), tmp_path / "model.pt")
    assert [f.code for f in examine_file(tmp_path / "model.pt", None, None).findings] == expected
