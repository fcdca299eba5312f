"""Causal attention as batched bf16 products, a block of queries at a time.

SDPA's CPU kernel makes little use of bf16 instructions, while `torch.bmm` does. As in flash
attention, the backward pass computes the scores again. Both passes are custom operators, so that
the compiler neither traces their loops nor breaks its graph at them.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker import torch_compat

QUERY_BLOCK = 128
# oneDNN builds a kernel for each shape, so packed documents are padded to a few lengths.
LENGTH_MULTIPLE = 32


@torch.library.custom_op("stoker::blocked_attention", mutates_args=())
def blocked_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor | None, longest: int
) -> Tensor:
    """Of [tokens, heads, head size]. Without `cu_seqlens`, every document is `longest` long."""
    output = query.new_empty(query.shape)
    for span in _spans(len(query), cu_seqlens, longest, key.size(1)):
        q, k, v = span.read(query), span.read(key).squeeze(2), span.read(value).squeeze(2)
        q = q * q.size(-1) ** -0.5
        for start, end in _blocks(k.size(1)):
            mixed = _probabilities(q, k, start, end) @ v[:, :end]
            span.write(output, mixed, start, end)
    return output


@torch.library.custom_op("stoker::blocked_attention_backward", mutates_args=())
def _backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor | None, longest: int
) -> tuple[Tensor, Tensor, Tensor]:
    grad_query, grad_key, grad_value = (t.new_empty(t.shape) for t in (query, key, value))
    scale = query.size(-1) ** -0.5
    for span in _spans(len(query), cu_seqlens, longest, key.size(1)):
        q, k, v = span.read(query), span.read(key).squeeze(2), span.read(value).squeeze(2)
        q, g = q * scale, span.read(grad)
        grad_k, grad_v = torch.zeros_like(k), torch.zeros_like(v)
        # From the last block, so that a key's small far gradients are summed before its near ones.
        for start, end in reversed(_blocks(k.size(1))):
            probabilities, g_block = _probabilities(q, k, start, end), _rows(g, start, end)
            grad_scores = torch_compat.softmax_backward(
                g_block @ v[:, :end].mT, probabilities, -1, q.dtype
            )
            span.write(grad_query, (grad_scores @ k[:, :end]).mul_(scale), start, end)
            grad_k[:, :end] += grad_scores.mT @ _rows(q, start, end)
            grad_v[:, :end] += probabilities.mT @ g_block
        span.write(grad_key, grad_k, 0, k.size(1))
        span.write(grad_value, grad_v, 0, k.size(1))
    return grad_query, grad_key, grad_value


class _Span:
    """Consecutive documents of one length, as a batch with one entry a document and KV head."""

    def __init__(self, first: int, count: int, length: int, padding: int, kv_heads: int) -> None:
        self.tokens = slice(first, first + count * length)
        self.count, self.length, self.padding, self.kv_heads = count, length, padding, kv_heads

    def _by_head(self, flat: Tensor) -> Tensor:
        heads = flat[self.tokens].unflatten(1, (self.kv_heads, -1))
        return heads.unflatten(0, (self.count, self.length)).transpose(1, 2)

    def read(self, flat: Tensor) -> Tensor:
        """[batch, time, heads that share a KV head, head size]"""
        heads = self._by_head(flat).flatten(0, 1)
        return F.pad(heads, (0, 0, 0, 0, 0, self.padding)) if self.padding else heads.contiguous()

    def write(self, flat: Tensor, values: Tensor, start: int, end: int) -> None:
        place = self._by_head(flat)[:, :, start:end]
        values = values.view(self.count, self.kv_heads, end - start, -1, flat.size(-1))
        place.copy_(values[:, :, : place.size(2)])


def _spans(tokens: int, cu_seqlens: Tensor | None, longest: int, kv_heads: int) -> Iterator[_Span]:
    if cu_seqlens is None:
        yield _Span(0, tokens // longest, longest, 0, kv_heads)
        return
    for first, length in zip(cu_seqlens.tolist(), cu_seqlens.diff().tolist(), strict=False):
        yield _Span(first, 1, length, -length % LENGTH_MULTIPLE, kv_heads)


def _blocks(length: int) -> list[tuple[int, int]]:
    return [(start, min(start + QUERY_BLOCK, length)) for start in range(0, length, QUERY_BLOCK)]


def _rows(heads: Tensor, start: int, end: int) -> Tensor:
    """Folds a GQA group's query heads into the rows of one matmul."""
    return heads[:, start:end].flatten(1, 2)


def _probabilities(query: Tensor, key: Tensor, start: int, end: int) -> Tensor:
    scores, size = _rows(query, start, end) @ key[:, :end].mT, end - start
    future = scores.new_full((size, size), -torch.inf).triu_(1)
    scores.unflatten(1, (size, -1))[..., start:] += future[:, None]
    return torch.softmax(scores, -1, out=scores)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.longest = inputs
    ctx.save_for_backward(*tensors)


blocked_attention.register_autograd(
    lambda ctx, grad: (*_backward(grad, *ctx.saved_tensors, ctx.longest), None, None),
    setup_context=_save,
)
blocked_attention.register_fake(lambda query, *_: query.new_empty(query.shape))
_backward.register_fake(lambda grad, q, k, v, *_: tuple(t.new_empty(t.shape) for t in (q, k, v)))
