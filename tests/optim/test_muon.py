import pytest
import torch
from torch.testing import assert_close

from stoker.optim import muon

SHAPES = [(16, 16), (16, 16), (16, 16), (40, 12), (12, 40)]
HYPERPARAMETERS = {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.1}


class PlainMuon(torch.optim.Optimizer):
    """One matrix at a time, with the polynomial applied to the singular values themselves."""

    def __init__(self, weights, **defaults):
        super().__init__(weights, defaults)

    def step(self):
        lr, momentum, decay = HYPERPARAMETERS.values()
        for weight in self.param_groups[0]["params"]:
            total = momentum * self.state[weight].get("total", 0) + weight.grad
            self.state[weight]["total"] = total
            u, s, v = torch.linalg.svd(weight.grad + momentum * total, full_matrices=False)
            s = s / s.norm()
            for _ in range(5):
                s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
            scale = max(1, weight.size(0) / weight.size(1)) ** 0.5
            weight.mul_(1 - lr * decay).sub_(lr * scale * (u * s) @ v)


def movement(kind):
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in SHAPES]
    weights = [weight.clone() for weight in start]
    optimizer = kind(weights, **HYPERPARAMETERS)
    for _ in range(4):
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        optimizer.step()
    return [weight - before for weight, before in zip(weights, start, strict=True)]


@pytest.mark.parametrize(("oracle", "tolerance"), [(PlainMuon, 1e-5), (torch.optim.Muon, 3e-3)])
@pytest.mark.parametrize("max_batch_elements", [1, 512, 1 << 20])
def test_muon_equals_its_references(monkeypatch, oracle, tolerance, max_batch_elements):
    monkeypatch.setattr(muon, "max_batch_elements", lambda on_cpu: max_batch_elements)
    assert_close(movement(muon.Muon), movement(oracle), atol=tolerance, rtol=0)


@pytest.mark.parametrize("rank", [1, 8, 64])
def test_the_shortcut_for_wide_matrices_holds_at_any_rank(rank):
    torch.manual_seed(0)
    spectrum = torch.logspace(0, -5, rank)
    matrices = (torch.randn(3, 64, rank) * spectrum) @ torch.randn(3, rank, 256)
    exact = muon.orthogonalize(matrices.double(), torch.float64)
    assert (muon.orthogonalize(matrices) - exact).norm() < 0.01 * exact.norm()


def test_a_zero_gradient_gives_a_zero_update():
    assert_close(muon.orthogonalize(torch.zeros(2, 4, 6)), torch.zeros(2, 4, 6))


def test_a_skipped_step_changes_nothing():
    torch.manual_seed(0)
    weights = [torch.randn(shape) for shape in SHAPES]
    optimizer = muon.Muon(weights, **HYPERPARAMETERS)
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer.step()
    weights[0].grad[0, 0] = torch.nan
    tensors = [(w, w.grad, optimizer.state[w]["momentum"]) for w in weights]
    before = [[tensor.clone() for tensor in three] for three in tensors]
    optimizer.found_inf = torch.ones(())
    optimizer.step()
    assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)
