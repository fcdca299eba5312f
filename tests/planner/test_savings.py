"""Which ways to save memory a run is given, and what it is told when none is enough."""

from dataclasses import replace

import pytest

from stoker import StokerError
from stoker.models.building import as_transformers
from stoker.planner.fit import check_machine, find_adapters
from stoker.planner.memory import estimate_memory
from stoker.planner.savings import SAVINGS, describe_savings
from stoker.trainer.plan import Hardware, make_plan

LLAMA_8B = {"model.arch": "llama", "model.layers": 32, "model.width": 4096, "model.heads": 32}
LLAMA_8B |= {"model.kv_heads": 8, "model.ffn_width": 14336, "model.vocab_size": 128_256}
LLAMA_8B |= {"model.tied": False, "train.seq_len": 2048, "train.batch_size": 32}
LLAMA_8B |= {"optim.name": "adamw"}


@pytest.fixture(autouse=True)
def without_speed(monkeypatch):
    monkeypatch.setattr("stoker.trainer.plan._on_cluster", lambda *_: {})


def plan_for(gigabytes, given=None, devices=1):
    return make_plan(LLAMA_8B | (given or {}), devices, gigabytes, Hardware(None, 8, 400))


def savings_of(plan):
    return [name for name, saving in SAVINGS.items() if plan.figures["settings"][name] == saving.on]


@pytest.mark.parametrize(("gigabytes", "count"), [(400, 0), (172, 1), (141, 2), (80, 3), (48, 4)])
def test_it_takes_the_first_that_fits(gigabytes, count):
    plan = plan_for(gigabytes)
    assert plan.figures["fits"] and savings_of(plan) == list(SAVINGS)[:count]


def test_the_leanest_takes_6_bytes_a_parameter():
    plan = plan_for(80)
    memory, parameters = plan.figures["memory"], plan.figures["parameters"]
    state = memory["weights"] + memory["gradients"] + memory["optimizer"]
    assert state / parameters == pytest.approx(6.03, abs=0.01)
    assert plan.figures["disk"] / plan_for(400).figures["disk"] == pytest.approx(
        4.03 / 12, rel=0.01
    )
    assert describe_savings(plan.settings, plan.machine).endswith("state, 16-bit weights")


@pytest.mark.parametrize("name", SAVINGS)
def test_what_the_user_set_stays(name):
    plan = plan_for(24, {name: SAVINGS[name].off, "train.micro_batch_size": 2})
    assert savings_of(plan) == [other for other in SAVINGS if other != name]
    assert plan.settings.train.micro_batch_size == 2


def test_tensor_parallelism_is_not_given_8_bit_state():
    assert "optim.state_bits" not in savings_of(plan_for(24, {"parallel.tensor": 2}, devices=2))


@pytest.mark.parametrize(
    ("gigabytes", "flags"),
    [(24, "--lora.rank 16"), (16, "--lora.rank 16 --lora.quantize nf4"), (6, None)],
)
def test_a_small_card_is_told_of_adapters(gigabytes, flags):
    plan = plan_for(gigabytes)
    assert not plan.figures["fits"] and plan.figures["adapters"] is None  # It has no base model.
    tuning = plan.settings.changed({"model.init_from": "base"})
    assert find_adapters(tuning, plan.machine) == flags
    with pytest.raises(StokerError, match=rf"A layout that fits: \d+ device(?s:.*){flags or ''}"):
        check_machine(tuning, plan.machine)


def test_replicas_are_told_that_sharding_would_keep_32_bits(capsys):
    plan = plan_for(80, devices=8)
    check_machine(plan.settings, plan.machine)
    assert "in 32 bits on 8 device(s) with --parallel.shard true" in capsys.readouterr().err


def test_transformers_keeps_more_activations_and_no_working_copies():
    plan = plan_for(172)
    ours, theirs = (
        estimate_memory(replace(plan.settings, model=model), plan.machine, 1)
        for model in (plan.settings.model, as_transformers(plan.settings.model, "model"))
    )
    assert ours.activations < theirs.activations <= 1.5 * ours.activations
    assert ours.other - theirs.other > 1.8 * plan.figures["parameters"]
