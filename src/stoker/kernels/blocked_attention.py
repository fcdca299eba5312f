"""Causal attention as batched bf16 matmuls on a CPU, one block of queries at a time.

SDPA's CPU kernel makes little use of bf16 instructions, while `torch.bmm` does. As in flash
attention, the backward pass computes the scores again. Forward and backward are custom ops,
so the compiler neither traces their loops nor breaks its graph at them.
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
    """Takes [tokens, heads, head_size]. Without `cu_seqlens`, each document is `longest` long."""
    output = query.new_empty(query.shape)
    for span in _spans(len(query), cu_seqlens, longest, key.size(1)):
        q, k, v = span.read(query), span.read(key).squeeze(2), span.read(value).squeeze(2)
        q = q * q.size(-1) ** -0.5  # q is [batch, time, group, head_size]; k and v have no group.
        for start, end in _blocks(k.size(1)):
            y = _probabilities(q, k, start, end) @ v[:, :end]  # [batch, block * group, head_size]
            span.write(output, y, start, end)
    return output


@torch.library.custom_op("stoker::blocked_attention_backward", mutates_args=())
def _backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor | None, longest: int
) -> tuple[Tensor, Tensor, Tensor]:
    grad_query, grad_key, grad_value = (t.new_empty(t.shape) for t in (query, key, value))
    scale = query.size(-1) ** -0.5
    for span in _spans(len(query), cu_seqlens, longest, key.size(1)):
        q, k, v = span.read(query), span.read(key).squeeze(2), span.read(value).squeeze(2)
        q, grad_y = q * scale, span.read(grad)
        grad_k, grad_v = torch.zeros_like(k), torch.zeros_like(v)
        # Going backwards adds a key's small gradients from distant queries before its large ones,
        # which loses less in bf16.
        for start, end in reversed(_blocks(k.size(1))):
            probabilities = _probabilities(q, k, start, end)
            grad_y_block = _rows(grad_y, start, end)
            grad_scores = torch_compat.softmax_backward(
                grad_y_block @ v[:, :end].mT, probabilities, -1, q.dtype
            )
            span.write(grad_query, (grad_scores @ k[:, :end]).mul_(scale), start, end)
            grad_k[:, :end] += grad_scores.mT @ _rows(q, start, end)
            grad_v[:, :end] += probabilities.mT @ grad_y_block
        span.write(grad_key, grad_k, 0, k.size(1))
        span.write(grad_value, grad_v, 0, k.size(1))
    return grad_query, grad_key, grad_value


class _Span:
    """Consecutive documents of one length, as a batch with an entry per document and KV head."""

    def __init__(self, first: int, count: int, length: int, padding: int, kv_heads: int) -> None:
        self.tokens = slice(first, first + count * length)
        self.count, self.length, self.padding, self.kv_heads = count, length, padding, kv_heads

    def _by_head(self, packed: Tensor) -> Tensor:
        """Returns a view: [documents, kv_heads, time, group, head_size]."""
        heads = packed[self.tokens].unflatten(1, (self.kv_heads, -1))
        return heads.unflatten(0, (self.count, self.length)).transpose(1, 2)

    def read(self, packed: Tensor) -> Tensor:
        """Returns [batch, time, group, head_size]. A group is the heads that share a KV head."""
        heads = self._by_head(packed).flatten(0, 1)
        return F.pad(heads, (0, 0, 0, 0, 0, self.padding)) if self.padding else heads.contiguous()

    def write(self, packed: Tensor, values: Tensor, start: int, end: int) -> None:
        target = self._by_head(packed)[:, :, start:end]
        values = values.view(self.count, self.kv_heads, end - start, -1, packed.size(-1))
        target.copy_(values[:, :, : target.size(2)])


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
    """Returns the attention weights of one block of queries: [batch, block * group, end]."""
    scores = _rows(query, start, end) @ key[:, :end].mT
    size = end - start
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
