"""8-bit state and bf16 weights follow plain PyTorch in fp32, and lose no update."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from stoker.config.settings import OptimSettings
from stoker.models.precision import store_in_bf16
from stoker.monitor.weights import moment_norms
from stoker.optim import lean
from stoker.optim.adamw import LeanAdamW
from stoker.optim.groups import Optimizers
from stoker.optim.quantization import dequantize, quantize, round_to_bf16
from stoker.planner.fit import MAX_BF16_MICRO_BATCHES

GO, SKIP = torch.tensor(False), torch.tensor(True)
LR = 0.01
SHAPES = {"matrix": (24, 300), "experts": (3, 8, 20), "table": (40, 16), "gain": (50,)}
ROLES = {"table": "embedding", "gain": "vector"}
LEAN = [(8, torch.float32), (32, torch.bfloat16), (8, torch.bfloat16)]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(lean, "max_piece_elements", lambda on_cpu: 4000)
    torch.manual_seed(0)


class Weights(nn.ParameterDict):
    """One parameter of each kind. The table is always fp32, and "idle" never has a gradient."""

    def __init__(self, dtype):
        chance = torch.Generator().manual_seed(0)
        values = {
            name: (0.01 * torch.randn(shape, generator=chance)).bfloat16()
            for name, shape in (SHAPES | {"idle": (4, 4)}).items()
        }
        super().__init__({n: v.float() if n == "table" else v.to(dtype) for n, v in values.items()})

    def parameter_role(self, name):
        return ROLES.get(name, "matrix")

    def draw_gradients(self, step):
        chance = torch.Generator().manual_seed(step)
        for name, shape in SHAPES.items():
            gradient = (torch.randn(shape, generator=chance) + 0.5).bfloat16()
            self[name].grad = gradient.to(self[name].dtype)


def trained(name, bits, dtype, steps, seed=0, offloaded=False):
    rates = dict.fromkeys(["lr", "embedding_lr", "head_lr", "vector_lr"], LR)
    settings = OptimSettings(
        name, **rates, weight_decay=0.1, beta1=0.9, beta2=0.95, state_bits=bits
    )
    model = Weights(dtype)
    optimizers = Optimizers(model, settings, torch.float32, offloaded)
    for step in range(1, steps + 1):
        model.draw_gradients(step)
        optimizers.step(step, 1.0, GO, seed)
    return model, optimizers


def everything(model, optimizers):
    return {k: t.clone() for k, t in (model.state_dict() | optimizers.state_dict()).items()}


@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize(("bits", "dtype"), LEAN)
def test_it_follows_the_fp32_optimizer(name, bits, dtype):
    """In 32 bits, AdamW is PyTorch's own, and test_muon.py checks Muon."""
    start, (plain, plain_optimizers) = Weights(dtype), trained(name, 32, torch.float32, 12)
    model, optimizers = trained(name, bits, dtype, 12)
    for key in SHAPES:
        assert (model[key] - plain[key]).norm() < 0.07 * (plain[key] - start[key]).norm(), key
    assert torch.equal(model["idle"], start["idle"])
    norms = moment_norms(model, optimizers.optimizers)
    assert norms == pytest.approx(moment_norms(plain, plain_optimizers.optimizers), rel=0.01)


def test_unrounded_it_is_pytorchs_adamw():
    ours, theirs = Weights(torch.float32), Weights(torch.float32)
    group = {"lr": LR, "weight_decay": 0.1}
    optimizers = {
        ours: LeanAdamW([{"params": ours.values(), **group}], (0.8, 0.99), 1e-3, state_bits=32),
        theirs: torch.optim.AdamW(theirs.values(), betas=(0.8, 0.99), eps=1e-3, **group),
    }
    for step in range(5):
        for model, optimizer in optimizers.items():
            model.draw_gradients(step)
            optimizer.step()
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_updates_far_below_half_an_ulp_add_up(name):
    """At 1.5, bf16's ulp is 2**-7, and each update is under 1% of it."""
    moved = []
    for bits, dtype in (32, torch.float32), (8, torch.bfloat16):
        model = nn.ParameterDict({"weight": torch.full((32, 120), 1.5, dtype=dtype)})
        model.parameter_role = lambda _: "matrix"
        settings = OptimSettings(name, 7e-5, weight_decay=0, beta1=0.9, beta2=0.95, state_bits=bits)
        optimizers = Optimizers(model, settings, torch.float32)
        signs = torch.randn(32, 120, generator=torch.Generator().manual_seed(0)).sign()
        model["weight"].grad = signs.to(dtype)
        for step in range(1, 301):
            optimizers.step(step, 1.0 if name == "adamw" else 8.0, GO)
        moved.append(((1.5 - model["weight"].float()) * signs).mean().item())
    assert moved[0] > 2**-7 and moved[1] == pytest.approx(moved[0], rel=0.04)


@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize(("bits", "dtype"), LEAN)
@pytest.mark.parametrize("steps", [0, 2])
def test_a_skipped_step_changes_nothing(name, bits, dtype, steps):
    model, optimizers = trained(name, bits, dtype, steps)
    before = everything(model, optimizers)
    for weight in model.values():
        weight.grad = torch.full_like(weight, torch.nan)
    optimizers.step(3, 1.0, SKIP)
    assert_close(everything(model, optimizers), before, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_rounding_follows_from_the_seed_alone(name):
    first = everything(*trained(name, 8, torch.bfloat16, 3))
    again = everything(*trained(name, 8, torch.bfloat16, 3, offloaded=True))
    other = everything(*trained(name, 8, torch.bfloat16, 3, seed=1))
    assert_close(again, first, atol=0, rtol=0)
    assert not torch.equal(other["matrix"], first["matrix"])


def test_a_slow_average_moves_in_8_bits():
    """With beta2 0.999, each change is far less than the gap between two codes."""
    weight = nn.Parameter(torch.zeros(8, 256))
    optimizer = LeanAdamW([weight], (0.9, 0.999), 1e-10, state_bits=8)
    expected = torch.ones(8, 256)
    optimizer.write_moment(weight, "exp_avg_sq", slice(None), expected)
    weight.grad = torch.zeros_like(weight).index_fill(1, torch.tensor(0), 1.0)
    for _ in range(300):
        optimizer.step()
        expected.lerp_(weight.grad**2, 0.001)
    actual = optimizer.read_moment(weight, "exp_avg_sq", slice(None))
    assert actual.mean().item() == pytest.approx(expected.mean().item(), rel=0.02)


def test_a_second_moment_rounded_to_zero_gives_no_huge_step():
    weight = nn.Parameter(torch.zeros(8, 256))
    optimizer = LeanAdamW([{"params": [weight], "lr": 1.0}], (0.9, 0.95), 1e-10, state_bits=8)
    for step in range(20):
        weight.grad = torch.randn(8, 256) * torch.logspace(-8, 0, 256) * (step < 10)
        optimizer.step()
    assert weight.abs().max() < 20


@pytest.mark.parametrize("signed", [True, False])
def test_quantising_is_unbiased(signed):
    row = torch.randn(300) if signed else torch.rand(300)
    row[0] = -5 if signed else 5
    restored = dequantize(*quantize(row.expand(2000, -1), signed, torch.default_generator), signed)
    assert_close(restored[0], row, atol=0.08, rtol=0)
    assert_close(restored.mean(0), row, atol=0.003, rtol=0)


def test_rounding_keeps_what_bf16_can_hold():
    cuda_nan = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    values = torch.cat([torch.tensor([0, -1.5, torch.inf, -torch.inf]), cuda_nan[None]]).repeat(99)
    rounded = round_to_bf16(values, torch.default_generator)
    assert_close(rounded.float(), values, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("signal", [0.0, 1.0, 10.0])
def test_the_stated_error_of_accumulating_in_bf16(signal):
    """`signal` is what the micro-batches' gradients share, relative to their noise."""
    parts = (signal * torch.randn(4096) + torch.randn(MAX_BF16_MICRO_BATCHES, 4096)).bfloat16()
    exact = parts.float().sum(0)
    assert (sum(parts) - exact).norm() < 0.02 * exact.norm()


def test_casting_keeps_ties_and_frozen_weights():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9))
    model[2].weight = model[0].weight
    model[1].requires_grad_(False)
    store_in_bf16(model)
    assert model[2].weight is model[0].weight and model[0].weight.is_meta
    assert all((p.dtype == torch.bfloat16) == p.requires_grad for p in model.parameters())
