import copy
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import stoker
from stoker.doctor.observe.gradient import read_loss

VOCAB = 128


class Recurrent(nn.Module):
    """Its inner layer is as wide as the vocabulary, and its head is no module."""

    def __init__(self, std):
        super().__init__()
        self.embedding, self.rnn = nn.Embedding(VOCAB, 32), nn.GRU(32, 32, batch_first=True)
        self.mlp = nn.Sequential(
            nn.Linear(32, VOCAB), nn.GELU(), nn.Dropout(0.1), nn.Linear(VOCAB, 32)
        )
        self.norm = nn.LayerNorm(32)
        nn.init.normal_(self.embedding.weight, std=std)

    def forward(self, tokens, targets):
        hidden = self.norm(self.mlp(self.rnn(self.embedding(tokens))[0]))
        return F.cross_entropy((hidden @ self.embedding.weight.T).flatten(0, 1), targets.flatten())


def make_run(std=0.02):
    torch.manual_seed(0)
    model = Recurrent(std)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)

    def train(steps=100):
        for _ in range(steps):
            # Rows that count upwards, as positions do.
            rows = (torch.randint(VOCAB, (16, 1)) + random.randrange(9) + torch.arange(33)) % VOCAB
            optimizer.zero_grad()
            model(rows[:, :-1], rows[:, 1:]).backward()
            optimizer.step()
            scheduler.step()

    return train, model, optimizer, scheduler


def test_a_healthy_loop_has_no_finding():
    diagnosis = stoker.diagnose(*make_run(), steps=100)
    assert diagnosis.findings == []
    assert {"label-shift", "causal-leak", "wrong-loss", "schedule"} <= set(diagnosis.checked)


def test_faults_are_named_in_either_language():
    diagnosis = stoker.diagnose(*make_run(std=1), steps=5)
    assert [finding.code for finding in diagnosis.findings] == ["initial-loss", "schedule"]
    assert diagnosis.errors[0].evidence["tensor"] == "embedding.weight"
    assert "第一步的 loss" in diagnosis.to_json("zh")["findings"][0]["message"]


@pytest.mark.parametrize("steps_before", [0, 3])
def test_the_run_goes_on_as_if_it_had_not_been_examined(steps_before):
    ends, call = [], nn.Module._call_impl
    for examined in (False, True):
        random.seed(0)
        train, model, optimizer, scheduler = run = make_run()
        train(steps_before)
        if examined:
            stoker.diagnose(*run)
        train(3)
        ends.append(copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"])))
        assert scheduler.last_epoch == steps_before + 3
    torch.testing.assert_close(ends[0], ends[1], rtol=0, atol=0)
    assert nn.Module._call_impl is call


@given(
    st.integers(0, 1000),
    st.sampled_from([0.1, 1.0, 3.0]),
    st.sampled_from([0.0, 9.0]),
    st.sampled_from([0.0, 0.1]),
    st.sampled_from([0.0, 1e-3]),
)
def test_targets_are_recovered_from_the_gradient(seed, spread, confidence, smoothing, z_loss):
    chance = torch.Generator().manual_seed(seed)
    targets = torch.randint(VOCAB, (40,), generator=chance)
    logits = spread * torch.randn(40, VOCAB, generator=chance)
    logits = (logits + confidence * F.one_hot(targets, VOCAB)).requires_grad_()
    targets[::5] = -1
    loss = F.cross_entropy(logits, targets, ignore_index=-1, label_smoothing=smoothing)
    (loss + z_loss * logits[targets >= 0].logsumexp(1).square().mean()).backward()
    fit = read_loss(logits, logits.grad)
    assert (fit.targets == targets).float().mean() > 0.95
    assert fit.reading.damping < 0.1 and fit.reading.misfit < 0.01


def test_a_second_head_that_predicts_two_ahead_is_no_wrong_shift():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Embedding(VOCAB, 32), nn.Linear(32, 32))
    model = nn.ModuleList([body, nn.Linear(32, VOCAB), nn.Linear(32, VOCAB)])
    optimizer = torch.optim.AdamW(model.parameters())

    def train():
        for rows in torch.randint(VOCAB, (20, 8, 34)):
            hidden = body(rows[:, :32])
            sum(
                F.cross_entropy(model[n](hidden).mT, rows[:, n : 32 + n]) for n in (1, 2)
            ).backward()
            optimizer.step()
            optimizer.zero_grad()

    diagnosis = stoker.diagnose(train, model, optimizer)
    assert not diagnosis.errors and "label-shift" in diagnosis.gaps


@given(st.integers(0, 1000), st.sampled_from([0.125, 1.0, 1 / 0.6, 4.0]))
def test_a_temperature_does_not_hide_the_targets_or_their_signs(seed, scale):
    chance = torch.Generator().manual_seed(seed)
    targets = torch.randint(VOCAB, (40,), generator=chance)
    logits = (2 * torch.randn(40, VOCAB, generator=chance)).requires_grad_()
    weights = torch.tensor([1.0, -0.5]).repeat(20)
    (F.cross_entropy(logits * scale, targets, reduction="none") * weights).sum().backward()
    fit = read_loss(logits, logits.grad)
    assert fit.reading.logit_scale == pytest.approx(scale, rel=1e-3)
    assert fit.targets.equal(targets)
    torch.testing.assert_close(fit.weights.float(), weights, rtol=0.02, atol=0)
