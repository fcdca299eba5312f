import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from stoker.kernels import matmul, switch
from stoker.kernels.cross_entropy import linear_cross_entropy
from stoker.kernels.matmul import grouped_linear, linear, prepacked
from stoker.models.layers import Linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def onednn_on_any_cpu(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(switch, "ONEDNN_BEATS_MKL", True)
    monkeypatch.setattr(matmul, "MIN_ONEDNN_MULTIPLICATIONS", 1)
    monkeypatch.setattr(matmul, "ONEDNN_BLOCK_ROWS", 20)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("expanded", [False, True])
def test_onednn_gives_the_values_and_gradients_of_pytorch(bias, frozen, expanded):
    layer = Linear(24, 37, bias).requires_grad_(not frozen)
    leaf = torch.randn(1 if expanded else 2, 32, 24, requires_grad=True)
    x = leaf.expand(2, -1, -1)
    assert matmul.can_use_onednn(x, layer.weight)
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
    assert matmul.can_use_onednn(hidden, weight)
    ours = linear_cross_entropy(hidden, weight, targets, chunk_rows=chunk_rows)
    theirs = F.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    assert_close(ours, theirs)
    gradients = [torch.autograd.grad(loss, (hidden, weight)) for loss in (ours, theirs)]
    assert_close(*gradients, rtol=1e-4, atol=1e-4 * confidence)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1024, 1025])
def test_one_row_is_the_same_product(monkeypatch, rows, dtype):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(switch, "IS_AMD", True)
    x, weight, bias = (
        torch.randn(shape, dtype=dtype) for shape in ((1, 1, 128), (rows, 128), rows)
    )
    with torch.inference_mode():
        ours = matmul.linear(x, weight, bias)
    assert_close(
        ours, F.linear(x, weight, bias), atol=1e-4 if dtype == torch.float32 else 0.1, rtol=0.01
    )
    assert torch.backends.mkldnn.enabled


def test_ragged_batches_build_no_kernels():
    assert not matmul.can_use_onednn(torch.empty(3, 21, 8), torch.empty(8, 8))


@torch.no_grad()
def test_a_few_rows_give_what_pytorch_gives(monkeypatch):
    monkeypatch.setattr(switch, "IS_AMD", True)
    monkeypatch.setattr(matmul, "MIN_WEIGHTS_FOR_FEW_ROWS", 1)
    layer, x = Linear(24, 37), torch.randn(5, 3, 24)[:, -1:]
    assert matmul._has_few_rows(x, layer.weight)
    assert_close(layer(x), F.linear(x, layer.weight, layer.bias))


@pytest.mark.skipif(not switch.HAS_BF16, reason="This CPU has no bf16.")
@pytest.mark.parametrize("rows", [1, 7, 300])
@torch.no_grad()
def test_a_prepacked_weight_gives_the_same_product(rows):
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in [(1, rows, 72), (50, 72), (50,)])
    expected = x.float() @ weight.float().T + bias
    product = linear(x, prepacked(weight), bias)
    torch.testing.assert_close(product.float(), expected, atol=0.05, rtol=0.01)


def test_experts_with_padded_rows_give_the_plain_products_and_gradients():
    counts, generator = torch.tensor([130, 0, 64, 71]), torch.Generator().manual_seed(0)
    shapes = (265, 24), (4, 16, 24)
    rows, weights = (
        torch.randn(s, generator=generator).bfloat16().requires_grad_() for s in shapes
    )
    ours = grouped_linear(rows, weights, counts).float()
    plain = torch.einsum("ri,roi->ro", rows.float(), weights.float().repeat_interleave(counts, 0))
    torch.testing.assert_close(ours, plain, atol=0.05, rtol=0.01)
    gradients = (torch.autograd.grad(y.square().mean(), [rows, weights]) for y in (ours, plain))
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=0.02)
