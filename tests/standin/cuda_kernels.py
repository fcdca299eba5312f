"""Operators that only CUDA has, or checks more strictly, with their published preconditions."""

import itertools

import torch
import torch.nn.attention.varlen  # It registers its operators.
import torch.nn.functional as F
from standin.tensors import gpu
from torch._decomp import decomposition_table

aten = torch.ops.aten


def _documents(query, key, value, cu_seqlens, window):
    """Each one's place, its q, k and v as [heads, tokens, head size], and its probabilities."""
    group, (past, future) = query.size(1) // key.size(1), window or (-1, -1)
    for start, end in itertools.pairwise(cu_seqlens.tolist()):
        length = end - start
        seen = torch.ones(length, length, dtype=torch.bool).tril(length if future < 0 else future)
        seen = seen.triu(-length if past < 0 else -past)
        q, k, v = (each[start:end].transpose(0, 1).float() for each in (query, key, value))
        k, v = k.repeat_interleave(group, 0), v.repeat_interleave(group, 0)
        scores = (q @ k.mT * q.size(-1) ** -0.5).masked_fill(~seen, -torch.inf)
        yield slice(start, end), q, k, v, scores.softmax(-1)


def _varlen(query, key, value, cu_q, cu_k, max_q, max_k, causal=False, scale=None, window=None, *_):
    assert gpu.capability[0] >= 8, "FlashAttention only supports Ampere GPUs or newer."
    assert query.dtype == key.dtype == value.dtype in (torch.float16, torch.bfloat16)
    assert cu_q.dtype == torch.int32 and cu_q.is_contiguous() and cu_q[-1] == len(query)
    assert all(each.stride(-1) == 1 for each in (query, key, value))
    assert query.size(-1) in range(8, 257, 8)
    assert cu_q.diff().max() <= max_q, "a document over max_seqlen gives garbage on a GPU"
    output = torch.empty_like(query)
    for place, _, _, v, probabilities in _documents(query, key, value, cu_q, window):
        output[place] = (probabilities @ v).transpose(0, 1)
    return output, torch.zeros(query.size(1), len(query)), torch.zeros(2, dtype=torch.uint64)


def _varlen_backward(grad, query, key, value, output, log_sums, cu_q, *rest):
    """Written out, since autograd is off inside an operator."""
    gradients, window = [torch.empty_like(each) for each in (query, key, value)], rest[6]
    for place, q, k, v, probabilities in _documents(query, key, value, cu_q, window):
        incoming = grad[place].transpose(0, 1).float()
        weighted = probabilities * (incoming @ v.mT)
        of_scores = (weighted - probabilities * weighted.sum(-1, keepdim=True)) * q.size(-1) ** -0.5
        parts = of_scores @ k, of_scores.mT @ q, probabilities.mT @ incoming
        for total, part in zip(gradients, parts, strict=True):
            total[place] = part.unflatten(0, (total.size(1), -1)).sum(1).transpose(0, 1)
    return tuple(gradients)


def _rms_norm(x, shape, weight, eps):
    scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x.float() * scale * weight.float()).to(x.dtype), scale


def _fused_adamw(*args, **kwargs):
    for alike in zip(*args[:4], strict=True):
        assert len({(t.dtype, t.shape, t.stride()) for t in alike}) == 1, "the layouts differ"
    return aten._fused_adamw_.default(*args, **kwargs)


def _summed_in_fp32(product):
    """As a GPU sums, and many times faster than a CPU's own 16-bit product."""

    def emulated(left, right, out=None):
        assert left.dtype == right.dtype
        result = product(left.float(), right.float())
        return result.to(left.dtype) if out is None else out.copy_(result)

    return emulated


EMULATED = {
    aten.mm.default: _summed_in_fp32(torch.mm),
    aten.mm.out: _summed_in_fp32(torch.mm),
    aten.bmm.default: _summed_in_fp32(torch.bmm),
    torch.ops.torch_attn._varlen_attn.default: _varlen,
    torch.ops.torch_attn._varlen_attn_backward.default: _varlen_backward,
    aten._fused_rms_norm.default: _rms_norm,
    aten._fused_rms_norm_backward.default: decomposition_table[
        aten._fused_rms_norm_backward.default
    ],
    aten._fused_adamw_.default: _fused_adamw,
    aten.histc.default: lambda values, *bins: torch.histc(values.float(), *bins).to(values.dtype),
}


@torch.compiler.assume_constant_result  # In compiled code it runs once, as the graph is traced.
def _count(kernel):
    gpu.kernels[kernel] += 1


def sdpa(
    query,
    key,
    value,
    attn_mask=None,
    dropout_p=0.0,
    is_causal=False,
    *,
    scale=None,
    enable_gqa=False,
):
    """Counts the kernel that CUDA would choose. "math" holds all the scores in memory."""
    mask, dropout = attn_mask, dropout_p
    if not query.is_cuda:
        return _sdpa(
            query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    is_half = query.dtype != torch.float32
    if gpu.capability[0] >= 8 and mask is None and is_half and query.size(-1) <= 256:
        _count("sdpa flash")
    else:
        _count("sdpa math" if enable_gqa else "sdpa efficient")
    # Written out, since PyTorch's own makes new tensors on the device, which cannot be traced here.
    group = query.size(1) // key.size(1) if enable_gqa else 1
    key, value = (each.float().repeat_interleave(group, 1) for each in (key, value))
    scores = query.float() @ key.mT * (scale or query.size(-1) ** -0.5)
    if is_causal:
        mask = torch.ones_like(scores, dtype=torch.bool).tril()
    if mask is not None:
        scores = (
            scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -torch.inf)
        )
    return (F.dropout(scores.softmax(-1), dropout) @ value).to(query.dtype)


_sdpa = F.scaled_dot_product_attention
