import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.config.settings import ModelSettings
from stoker.kernels import attention as kernels
from stoker.kernels.attention import Documents, attention
from stoker.kernels.blocked_attention import blocked_attention
from stoker.models.native.presets import PRESETS, complete_model


def written_out(query, key, value, lengths):
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    seen = (document[:, None] == document).tril().to(query.device)
    key, value = (t.repeat_interleave(query.size(2) // t.size(2), 2) for t in (key, value))
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) / query.size(-1) ** 0.5
    return torch.einsum("bhqk,bkhd->bqhd", scores.where(seen, -torch.inf).softmax(-1), value)


def assert_is_attention(kernel, lengths, kv_heads, tolerance, size=8, device="cpu"):
    torch.manual_seed(0)
    shapes = [(1, sum(lengths), heads, size) for heads in (4, kv_heads, kv_heads)]
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    results, incoming = [], torch.randn(shapes[0], device=device)
    for output in kernel(*inputs).float(), written_out(*inputs, lengths):
        results.append([output, *torch.autograd.grad(output, inputs, incoming)])
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@settings(max_examples=20)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=4), st.sampled_from([1, 2, 4]))
def test_packed_documents(lengths, kv_heads):
    documents = Documents.of_lengths(lengths)

    def blocked(q, k, v):
        return blocked_attention(q[0], k[0], v[0], documents.cu_seqlens, documents.longest)[None]

    assert_is_attention(blocked, lengths, kv_heads, 1e-4)
    assert_is_attention(lambda *qkv: attention(*qkv, documents, 0.0), lengths, kv_heads, 1e-4)


@pytest.mark.parametrize("length", [1, 100, 128, 300])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.06)])
def test_documents_of_one_length(monkeypatch, length, dtype, tolerance):
    monkeypatch.setattr(kernels.switch, "HAS_BF16", True)

    def kernel(*qkv):
        return attention(*(t.to(dtype) for t in qkv), Documents(length), 0.0)

    assert_is_attention(kernel, [length] * 3, 2, tolerance)


def test_the_custom_operator_is_fit_for_the_compiler():
    query, key, value = (torch.randn(40, heads, 8, requires_grad=True) for heads in (4, 2, 2))
    cu_seqlens = Documents.of_lengths([7, 33]).cu_seqlens
    results = torch.library.opcheck(blocked_attention, (query, key, value, cu_seqlens, 40))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("preset", PRESETS)
def test_a_gpu_makes_one_causal_flash_call_for_any_preset(monkeypatch, preset):
    """On the meta device, which checks the call's arguments and computes nothing."""
    model, calls = complete_model(ModelSettings(preset=preset)), []
    assert model.head_size in kernels.FLASH_HEAD_SIZES
    monkeypatch.setattr(kernels, "can_use_varlen", lambda *_: True)
    query, key, value = (
        torch.empty(1, 40, heads, model.head_size, device="meta", requires_grad=True)
        for heads in (model.heads, model.kv_heads, model.kv_heads)
    )

    class Calls(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "attn" in operator.name():
                calls.append(args[7])  # is_causal
            return operator(*args, **kwargs or {})

    with Calls():
        mixed = attention(query, key, value, Documents.of_lengths([7, 33]).to(query.device), 0.0)
    assert calls == [True]
    assert torch.autograd.grad(mixed.sum(), key)[0].shape == key.shape
