"""A loss that shows no logits is read from the gradient of the last hidden state."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import stoker
from stoker.doctor.observe.gradient import Head, read_fused_loss, read_loss


@pytest.mark.parametrize("shift", [1, 0])
def test_hidden_states_as_wide_as_the_vocabulary_are_not_taken_for_logits(shift):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Embedding(65, 64), nn.Linear(64, 64), nn.LayerNorm(64))
    head = nn.Linear(64, 65)
    model = nn.ModuleList([body, head])
    optimizer = torch.optim.AdamW(model.parameters())

    def train():
        for rows in torch.randint(65, (20, 8, 33)):
            targets = rows[:, shift : 32 + shift]
            chunks = zip(body(rows[:, :-1]).chunk(4, 1), targets.chunk(4, 1), strict=True)
            sum(F.cross_entropy(head(x).flatten(0, 1), y.flatten()) for x, y in chunks).backward()
            optimizer.step()
            optimizer.zero_grad()

    diagnosis = stoker.diagnose(train, model, optimizer)
    assert [finding.code for finding in diagnosis.errors] == ([] if shift else ["label-shift"])
    assert "wrong-loss" in diagnosis.checked


@given(st.integers(0, 1000), st.sampled_from([0.02, 0.2]), st.sampled_from([1, 0.125, 2**0.5]))
def test_targets_and_weights_of_either_sign_are_recovered(seed, spread, scale):
    chance = torch.Generator().manual_seed(seed)
    hidden = torch.randn(40, 64, generator=chance).requires_grad_()
    weight = spread * torch.randn(300, 64, generator=chance)
    targets = torch.randint(300, (40,), generator=chance)
    weights = torch.randn(40, generator=chance).masked_fill(torch.arange(40) % 5 == 0, 0)
    logits = hidden @ weight.T * scale
    logits.retain_grad()
    losses = F.cross_entropy(logits, targets, reduction="none")
    (losses * weights).sum().backward()

    heads = [Head(torch.randn(300, 64, generator=chance), None, None), Head(weight, None, None)]
    head, fused = read_fused_loss(hidden.detach(), hidden.grad, heads, torch.zeros_like(targets))
    assert head.weight.equal(weight)
    for fit in (fused, read_loss(logits, logits.grad)):
        assert fit.targets.equal(targets.where(weights != 0, -1))
        assert fit.weights.sign().equal(weights.sign().double())
        assert fit.reading.loss == pytest.approx(losses[weights != 0].mean().item(), abs=0.1)


def test_a_loss_that_no_head_explains_is_not_read():
    torch.manual_seed(0)
    hidden, gradient = torch.randn(2, 40, 64)
    heads = [Head(torch.randn(300, 64), None, None)]
    assert read_fused_loss(hidden, gradient, heads, torch.zeros(40, dtype=torch.long)) is None
