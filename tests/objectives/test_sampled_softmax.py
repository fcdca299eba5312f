import numpy as np
import pytest
import torch
from support import curves, events
from torch.testing import assert_close

from stoker.data.batches import MicroBatch
from stoker.kernels.attention import Documents
from stoker.objectives.sampled_softmax import CandidateSampler
from stoker.runs.folder import RunFolder

VOCAB = 4000
SAMPLED = {"model.vocab_size": VOCAB, "train.sampled_softmax": True}


@pytest.fixture
def sampler():
    return CandidateSampler(np.random.default_rng(0).zipf(1.2, 50_000) % VOCAB, VOCAB)


def test_the_denominator_is_unbiased_and_every_target_counts_once(sampler):
    targets, weights = np.array([3, 3999, 17, 3]), np.zeros((400, VOCAB))
    for seed, row in enumerate(weights):
        ids, log_weights = sampler.draw(targets, seed)
        assert len(ids) == 1280 and (ids.diff() > 0).all()
        row[ids.numpy()] = log_weights.exp().numpy()
    assert (weights[:, [1, 2, *targets]] == 1).all()  # So do the commonest tokens.
    errors = (weights.mean(0) - 1) / (weights.std(0) / 20 + 1e-9)
    assert abs(errors).max() < 5.5
    assert weights.mean() == pytest.approx(1, abs=0.002)


def test_a_small_vocabulary_is_taken_whole():
    assert CandidateSampler(np.arange(900), 900).draw(np.arange(5), 0) is None


@pytest.mark.parametrize("tied", [False, True])
def test_the_loss_and_gradients_equal_plain_pytorchs(decoder, sampler, tied):
    model, tokens = decoder(vocab_size=VOCAB, tied=tied), torch.randint(VOCAB, (1, 33))
    inputs, targets = tokens[:, :-1], tokens[0, 1:]
    ids, log_weights = candidates = sampler.draw(targets.numpy(), 0)
    batch = MicroBatch(inputs, targets, None, torch.arange(32)[None], Documents(32), {}, candidates)
    logits = model(inputs)[0]
    expected = (logits[:, ids] + log_weights).logsumexp(1) - logits[range(32), targets]
    losses = model.next_token_loss(batch), expected.sum()
    assert_close(*losses)
    ours, plain = (torch.autograd.grad(loss, list(model.parameters())) for loss in losses)
    assert_close(ours, plain, atol=1e-4, rtol=1e-4)


def test_a_run_follows_the_full_softmax_and_resumes_exactly(train, run, tmp_path):
    changes = SAMPLED | {"train.steps": 40, "schedule.name": "constant", "checkpoint.every": 15}
    changes |= {"eval.every": 40}
    train(changes | {"train.sampled_softmax": False}, out=tmp_path / "full")
    train(changes | {"train.micro_batch_size": 3}, out=tmp_path / "split")
    train(changes)
    losses, full = curves(run, "loss", "val_loss"), curves(tmp_path / "full", "loss", "val_loss")
    assert losses != full and losses[-10:] == pytest.approx(full[-10:], abs=0.1)
    assert losses == pytest.approx(curves(tmp_path / "split", "loss", "val_loss"), abs=0.01)
    assert not events(run, "skip")
    for later in sorted((run / "checkpoints").iterdir())[1:]:
        later.rename(tmp_path / later.name)
    assert "Resuming after" in train(changes).out
    assert curves(run, "loss", "val_loss") == losses


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({}, False), ({"model.vocab_size": VOCAB}, True), ({"train.batch_size": 512}, False)],
)
def test_it_is_the_default_where_the_head_dominates(train, run, changes, expected):
    train({"train.steps": 1} | ({"model.vocab_size": VOCAB} if changes else {}) | changes)
    assert RunFolder(run).settings().train.sampled_softmax is expected
