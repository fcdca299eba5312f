import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from stoker.model import linear
from stoker.model.loss import chunked_cross_entropy

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def onednn_on_any_cpu(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(linear, "ONEDNN_IS_FASTER", True)
    monkeypatch.setattr(linear, "FEWEST_ONEDNN_MULTIPLICATIONS", 1)
    monkeypatch.setattr(linear, "ONEDNN_BLOCK_ROWS", 20)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("expanded", [False, True])
def test_onednn_gives_the_values_and_gradients_of_pytorch(bias, frozen, expanded):
    layer = linear.Linear(24, 37, bias).requires_grad_(not frozen)
    leaf = torch.randn(1 if expanded else 2, 32, 24, requires_grad=True)
    x = leaf.expand(2, -1, -1)
    assert linear.suits_onednn(x, layer.weight)
    ours, theirs = layer(x), F.linear(x, layer.weight, layer.bias)
    assert_close(ours, theirs)
    leaves = [leaf] if frozen else [leaf, *layer.parameters()]
    grad = torch.randn(37, 32, 2).permute(2, 1, 0)
    assert_close(*(torch.autograd.grad(y, leaves, grad) for y in (ours, theirs)))


@pytest.mark.parametrize("chunk_rows", [1, 24, None])
@pytest.mark.parametrize("confidence", [1, 100])
def test_the_loss_through_onednn_equals_cross_entropy(chunk_rows, confidence):
    hidden = (confidence * torch.randn(64, 16)).requires_grad_()
    weight, targets = torch.randn(41, 16, requires_grad=True), torch.randint(41, (64,))
    assert linear.suits_onednn(hidden, weight)
    ours = chunked_cross_entropy(hidden, weight, targets, chunk_rows)
    theirs = F.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    assert_close(ours, theirs)
    gradients = [torch.autograd.grad(loss, (hidden, weight)) for loss in (ours, theirs)]
    assert_close(*gradients, rtol=1e-4, atol=1e-4 * confidence)


def test_autocast_is_honoured():
    with torch.autocast("cpu", torch.bfloat16):
        assert linear.Linear(8, 8)(torch.randn(64, 8)).dtype == torch.bfloat16


def test_ragged_batches_build_no_kernels():
    assert not linear.suits_onednn(torch.empty(3, 21, 8), torch.empty(8, 8))
