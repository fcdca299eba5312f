import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from stoker.kernels.cross_entropy import (
    compiled_chunk_loss,
    linear_cross_entropy,
    stable_chunk_loss,
)
from stoker.kernels.switch import reference_kernels


def leaves():
    torch.manual_seed(0)
    hidden, weight = torch.randn(23, 16), torch.randn(41, 16) / 4
    return hidden.requires_grad_(), weight.requires_grad_(), torch.randint(41, (23,))


@pytest.mark.parametrize("chunk_rows", [1, 7, 23, 100, None])
@pytest.mark.parametrize("scale", [1.0, -0.37])
def test_loss_and_gradients_equal_cross_entropy(chunk_rows, scale):
    hidden, weight, targets = leaves()
    ours = linear_cross_entropy(hidden, weight, targets, chunk_rows=chunk_rows)
    theirs = F.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(scale * x, (hidden, weight)) for x in (ours, theirs)))


@pytest.mark.slow
def test_the_compiled_loss_is_the_same_and_compiles_once():
    hidden, weight, targets = leaves()
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        ours = linear_cross_entropy(
            hidden, weight, targets, chunk_rows=7, chunk_loss=compiled_chunk_loss()
        )
    theirs = F.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(x, (hidden, weight)) for x in (ours, theirs)))


def test_a_confidently_wrong_model_gets_its_exact_loss():
    hidden, weight, targets = leaves()
    expected = F.cross_entropy(100 * hidden @ weight.T, targets, reduction="sum")
    assert expected > 100 * len(targets)
    assert_close(linear_cross_entropy(100 * hidden, weight, targets, chunk_rows=7), expected)


@pytest.mark.parametrize("path", ["cpu", "gpu", "reference"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_each_token_has_its_own_differentiable_loss(path, dtype):
    hidden, weight, targets = leaves()
    options = {"chunk_rows": 7, "chunk_loss": stable_chunk_loss if path == "gpu" else None}
    with reference_kernels() if path == "reference" else contextlib.nullcontext():
        ours = linear_cross_entropy(hidden.to(dtype), weight, targets, per_token=True, **options)
    theirs = -(hidden @ weight.T).log_softmax(1)[range(len(targets)), targets]
    tolerance = dict.fromkeys(["rtol", "atol"], 1e-5 if dtype == torch.float32 else 0.03)
    assert_close(ours, theirs, **tolerance)
    advantages = torch.randn(len(targets))
    gradients = [torch.autograd.grad(x, (hidden, weight), advantages) for x in (ours, theirs)]
    assert_close(*gradients, **tolerance)


@pytest.mark.parametrize("loss_scale", [1e-6, 1.0, 65536.0])
@pytest.mark.parametrize("per_token", [False, True])
def test_the_heads_gradient_does_not_overflow_in_fp16(loss_scale, per_token):
    """GPT-2 has hidden values in the hundreds, and a file may end every line on one rare token."""
    torch.manual_seed(0)
    hidden, weight = torch.randn(1000, 16).half(), (torch.randn(41, 16) / 400).requires_grad_()
    hidden[:, 3], targets = 250, torch.full((1000,), 7)
    ours = linear_cross_entropy(hidden, weight, targets, per_token).sum()
    theirs = F.cross_entropy(hidden.float() @ weight.T, targets, reduction="sum")
    actual, expected = (torch.autograd.grad(x * loss_scale, weight)[0] for x in (ours, theirs))
    assert expected.abs().max() / loss_scale > 200_000
    assert_close(actual / loss_scale, expected / loss_scale, rtol=0.005, atol=0.05)


def test_bf16_keeps_the_small_loss_of_a_confident_model():
    hidden, weight = 12 * torch.eye(4, requires_grad=True), torch.eye(4)
    ours = linear_cross_entropy(hidden.bfloat16(), weight, torch.arange(4))
    theirs = F.cross_entropy(hidden.double(), torch.arange(4), reduction="sum")
    assert ours.item() == pytest.approx(theirs.item(), rel=0.02)
    assert_close(*(torch.autograd.grad(x, hidden) for x in (ours, theirs)), rtol=0.02, atol=0)


def test_no_logits_are_kept_for_the_backward_pass():
    hidden, weight, targets = leaves()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.shape) or t, lambda t: t
    ):
        linear_cross_entropy(hidden, weight, targets, per_token=True)
    assert saved == [hidden.shape]
