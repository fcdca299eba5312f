import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from stoker.kernels.norms import layer_norm, rms_norm


@pytest.mark.parametrize("shape", [(5, 16), (2, 3, 4, 16)])
@pytest.mark.parametrize("size", [1e-4, 1.0, 100.0])
def test_rms_norm_equals_torch(shape, size):
    torch.manual_seed(0)
    x = (size * (torch.randn(shape) + 1)).requires_grad_()
    weight = torch.randn(16, requires_grad=True)
    outputs = rms_norm(x, weight, 1e-6), F.rms_norm(x, (16,), weight, 1e-6)
    incoming = torch.randn(shape)
    ours, theirs = (torch.autograd.grad(y, (x, weight), incoming) for y in outputs)
    assert_close(*outputs)
    assert_close((ours[0] * size, ours[1]), (theirs[0] * size, theirs[1]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "norm", [rms_norm, lambda x, weight, eps: layer_norm(x, weight, torch.zeros(64), eps)]
)
def test_16_bits_keep_a_gradient_that_is_summed_over_many_rows(norm, dtype):
    torch.manual_seed(0)
    x, weight = torch.randn(8192, 64, requires_grad=True), torch.ones(64, requires_grad=True)
    incoming = 0.1 * torch.randn_like(x) + 0.05 * x.detach()
    exact = torch.autograd.grad(norm(x, weight, 1e-6), (x, weight), incoming)
    rounded = torch.autograd.grad(norm(x.to(dtype), weight, 1e-6), (x, weight), incoming.to(dtype))
    for ours, theirs in zip(rounded, exact, strict=True):
        assert (ours - theirs).norm() < 0.01 * theirs.norm()
