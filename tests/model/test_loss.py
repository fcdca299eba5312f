import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from stoker.model.loss import chunked_cross_entropy, compiled_chunk_loss


def leaves():
    torch.manual_seed(0)
    hidden, weight = torch.randn(23, 16), torch.randn(41, 16) / 4
    return hidden.requires_grad_(), weight.requires_grad_(), torch.randint(41, (23,))


@pytest.mark.parametrize("chunk_rows", [1, 7, 23, 100, None])
@pytest.mark.parametrize("scale", [1.0, -0.37])
def test_loss_and_gradients_equal_cross_entropy(chunk_rows, scale):
    hidden, weight, targets = leaves()
    ours = chunked_cross_entropy(hidden, weight, targets, chunk_rows)
    theirs = F.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(scale * x, (hidden, weight)) for x in (ours, theirs)))


@pytest.mark.slow
def test_the_compiled_loss_is_the_same_and_compiles_once():
    hidden, weight, targets = leaves()
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        ours = chunked_cross_entropy(hidden, weight, targets, 7, compiled_chunk_loss())
    theirs = F.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(x, (hidden, weight)) for x in (ours, theirs)))


def test_a_confidently_wrong_model_gets_its_exact_loss():
    hidden, weight, targets = leaves()
    expected = F.cross_entropy(100 * hidden @ weight.T, targets, reduction="sum")
    assert expected > 100 * len(targets)
    assert_close(chunked_cross_entropy(100 * hidden, weight, targets, 7), expected)


def test_autocast_keeps_loss_and_gradients_in_fp32():
    hidden, weight, targets = leaves()
    with torch.autocast("cpu", torch.bfloat16):
        ours = chunked_cross_entropy(hidden, weight, targets, 7)
        theirs = F.cross_entropy(F.linear(hidden, weight), targets, reduction="sum")
    assert_close(ours, theirs, rtol=1e-3, atol=0)
    gradients = [torch.autograd.grad(loss, (hidden, weight)) for loss in (ours, theirs)]
    assert_close(*gradients, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("places", [None, [0, 3, 4, 17]])
def test_decoder_loss_equals_cross_entropy_of_its_logits(decoder, tied, places):
    model = decoder(tied=tied)
    tokens, targets = torch.randint(97, (2, 9)), torch.randint(97, (18,))
    chosen = slice(None) if places is None else places
    ours = model(tokens, targets[chosen], places and torch.tensor(places))
    theirs = F.cross_entropy(model(tokens).flatten(0, 1)[chosen], targets[chosen], reduction="sum")
    assert_close(ours, theirs)
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (ours, theirs)]
    assert_close(*gradients, rtol=1e-4, atol=1e-4)
