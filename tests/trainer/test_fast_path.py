"""The default precision, the start-up check, and what a run falls back on."""

import functools
import math
import re

import faults
import pytest
import torch
from support import events, metric, train_words

from stoker.config.parsing import read_config
from stoker.kernels import cross_entropy, switch
from stoker.models.layers import WorkingWeights

PASSED = "the fast path gives the plain path's gradients"
WIDE = {"model.width": 128, "model.layers": 1, "train.steps": 2}


@pytest.fixture
def train(stoker, corpus, tmp_path):
    def run(name, changes=None, **expected):
        return stoker(*train_words(corpus, tmp_path / name, changes), **expected)

    return run


@pytest.fixture
def assert_usual_curve(train, tmp_path):
    train("usual")

    def check(name, tolerance=1e-4):
        curve, usual = (metric(tmp_path / each, "loss") for each in (name, "usual"))
        assert [step for step, _ in curve] == [step for step, _ in usual]
        assert dict(curve) == pytest.approx(dict(usual), abs=tolerance)

    return check


@pytest.mark.parametrize(
    ("has_bf16", "width", "precision"),
    [(True, 128, "bf16"), (True, 32, "fp32"), (False, 128, "fp32")],
)
def test_a_cpu_uses_bf16_where_it_gains(train, monkeypatch, has_bf16, width, precision):
    monkeypatch.setattr(switch, "HAS_BF16", has_bf16)
    printed = train("run", WIDE | {"model.width": width})
    assert f"computing in {precision}" in printed.out and PASSED in printed.out
    assert "slower" not in printed.err


def test_a_run_with_a_version_1_config_stays_in_fp32(stoker, train, tmp_path, monkeypatch):
    monkeypatch.setattr(switch, "HAS_BF16", True)
    train("run", WIDE)
    config = tmp_path / "run" / "config.yaml"
    old = config.read_text().replace("version: 2", "version: 1").replace("  cpu_bf16: true\n", "")
    config.write_text(old)
    assert "in fp32" in stoker("train", "--config", config, "--out", tmp_path / "again").out
    for steps in 3, 4:  # The first resume rewrites the config.
        assert "in fp32" in train("run", WIDE | {"train.steps": steps}).out


@pytest.mark.parametrize(("width", "beta1"), [(256, 0.5), (384, 0.8)])
def test_the_low_first_beta_stays_where_it_was_measured(train, tmp_path, width, beta1):
    train("run", WIDE | {"model.width": width})
    assert read_config(tmp_path / "run" / "config.yaml")["optim.beta1"] == beta1


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({"train.fast_path": False}, 1e-4),
        ({"train.fuse_projections": True}, 1e-4),
        ({"train.precision": "bf16"}, 0.02),
        ({"train.precision": "bf16", "train.fp8": True}, 0.1),
    ],
)
def test_each_switch_follows_the_usual_curve(train, assert_usual_curve, changes, tolerance):
    assert (PASSED in train("run", changes).out) == changes.get("train.fast_path", True)
    assert_usual_curve("run", tolerance)


def test_fp8_rounds_the_products(train, tmp_path):
    train("plain"), train("fp8", {"train.fp8": True})
    assert metric(tmp_path / "fp8", "loss")[-1] != metric(tmp_path / "plain", "loss")[-1]


def test_weights_are_cast_once_a_step(train, monkeypatch):
    casts, refresh = [], WorkingWeights.refresh
    monkeypatch.setattr(WorkingWeights, "refresh", lambda self: casts.append(refresh(self)))
    changes = {"train.precision": "bf16", "train.micro_batch_size": 2, "eval.every": 100}
    counts = []
    for steps in 3, 5:
        train(f"run-{steps}", changes | {"train.steps": steps})
        counts.append(len(casts) - sum(counts))
    assert counts[1] - counts[0] == 2


def broken_compiler(setattr):
    def backend(graph, inputs):
        raise OSError("no C++ compiler")

    setattr(torch, "compile", functools.partial(torch.compile, backend=backend))


def leaking_attention(setattr):
    """It lies behind matrices that start at zero, where a naive check would not see it."""
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def backend(graph, inputs):
        for node in graph.graph.find_nodes(op="call_function", target=sdpa):
            node.update_kwarg("is_causal", False)
        graph.recompile()
        return graph

    setattr(torch, "compile", functools.partial(torch.compile, backend=backend))


def wrong_loss(setattr, value):
    def chunk_loss(logits, targets):
        losses, gradient = cross_entropy.stable_chunk_loss(logits, targets)
        return losses + value, gradient

    setattr(cross_entropy, "_cpu_chunk_loss", chunk_loss)


def idle_compiler(setattr):
    setattr(torch, "compile", lambda function, **options: function)


def compiler_that_fails_later(setattr):
    def fail(model):
        raise torch._dynamo.exc.TorchDynamoException("no room for the kernel")

    setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    faults.once_before(setattr, 3, fail)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (broken_compiler, "failed to compile or run .*no C\\+\\+ compiler"),
        (leaking_attention, "gives .* a gradient"),
        (idle_compiler, "was not traced"),
        (compiler_that_fails_later, "no room for the kernel"),
    ],
)
def test_a_faulty_compiler_costs_only_the_compiling(
    train, assert_usual_curve, monkeypatch, fault, said
):
    fault(monkeypatch.setattr)
    printed = train("run", {"train.compile": "always"})
    assert re.search(f"The compiled model .*{said}.*without the compiler", printed.err, re.S)
    assert PASSED in printed.out and "plain one," not in printed.err
    assert "is compiled" not in printed.out.rpartition("Check")[2]
    assert_usual_curve("run")


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (functools.partial(faults.wrong_fast_gradient, factor=1.1), "a gradient that is"),
        (functools.partial(faults.wrong_fast_gradient, factor=math.nan), "a gradient"),
        (functools.partial(wrong_loss, value=0.1), "gives a loss of"),
    ],
)
def test_a_faulty_fast_path_gives_way(
    train, assert_usual_curve, tmp_path, monkeypatch, fault, said
):
    fault(monkeypatch.setattr)
    printed = train("run")
    assert re.search(f"The fast path .*{said}.*goes on with the plain one", printed.err, re.S)
    assert_usual_curve("run")
    assert read_config(tmp_path / "run" / "config.yaml")["train.fast_path"]


def test_out_of_memory_halves_the_micro_batch(train, assert_usual_curve, tmp_path, monkeypatch):
    faults.out_of_memory(monkeypatch.setattr, most_tokens=2 * 32)
    assert train("run").err.count("Out of memory") == 2
    assert_usual_curve("run")
    assert read_config(tmp_path / "run" / "config.yaml")["train.micro_batch_size"] == 2
    assert len(events(tmp_path / "run", "finish")) == 1


def test_then_it_recomputes_and_then_it_gives_up(train, monkeypatch):
    faults.out_of_memory(monkeypatch.setattr, most_tokens=0)
    error = train("run", status=2).err
    tried = re.findall(r"Trying again with --train\.(\w+ \w+)", error)
    assert tried == [*(f"micro_batch_size {n}" for n in (4, 2, 1)), "activation_checkpointing true"]
    assert "more devices" in error


def test_out_of_memory_late_in_a_run_loses_no_steps_to_a_retry(train, monkeypatch):
    faults.once_before(monkeypatch.setattr, 9, lambda model: torch.empty(2**60, dtype=torch.int8))
    error = train("run", status=2).err
    assert "Trying again" not in error and "--train.micro_batch_size 4" in error
