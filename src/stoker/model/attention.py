"""Grouped-query attention, its masks and its key/value cache."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from stoker.config import ModelSettings
from stoker.model.linear import Linear
from stoker.model.norms import RMSNorm
from stoker.model.rope import Rotation

_FOR_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class DocumentLengths:
    """Attention a document at a time, which spends nothing on pairs that cannot meet."""

    def __init__(self, documents: Tensor) -> None:
        self.lengths = [
            length
            for row in documents
            for length in row.unique_consecutive(return_counts=True)[1].tolist()
        ]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        parts = (
            each.transpose(1, 2).flatten(0, 1).split(self.lengths) for each in (query, key, value)
        )
        mixed = [
            attend(
                q.transpose(0, 1)[None],
                k.transpose(0, 1)[None],
                v.transpose(0, 1)[None],
                None,
                dropout,
            )
            for q, k, v in zip(*parts, strict=True)
        ]
        joined = torch.cat([each.squeeze(0).transpose(0, 1) for each in mixed])
        return joined.unflatten(0, (len(query), -1)).transpose(1, 2)


Mask = Tensor | BlockMask | DocumentLengths | None  # None is causal.


def document_mask(documents: Tensor) -> Tensor:
    """The portable mask, and the reference: earlier keys of the query's own document."""
    return (documents[:, None, :, None] == documents[:, None, None, :]).tril()


def document_block_mask(documents: Tensor) -> BlockMask:
    """The same for FlexAttention, which skips the blocks that are wholly masked."""

    def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (documents[row, query] == documents[row, key])

    rows, length = documents.shape
    return create_block_mask(visible, rows, None, length, length, device=documents.device)


class LayerCache:
    """Keys and values of one layer, for one call to `generate`."""

    def __init__(self) -> None:
        self.length = 0
        self._stored: list[Tensor] = []

    def extend(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        start, end = self.length, self.length + key.size(2)
        if not self._stored or end > self._stored[0].size(2):
            # Doubling the room keeps the copying linear in the length.
            self._stored = [F.pad(kept, (0, 0, 0, end)) for kept in self._stored or (key, value)]
        keys, values = self._stored
        keys[:, :, start:end], values[:, :, start:end] = key, value
        self.length = end
        return keys[:, :, :end], values[:, :, :end]

    def keep_rows(self, rows: Tensor) -> None:
        self._stored = [kept[rows] for kept in self._stored]


class Attention(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width, size = settings.width, settings.head_size
        self.head_size, self.dropout = size, settings.attention_dropout
        self.query = Linear(width, settings.heads * size, bias=settings.qkv_bias)
        self.key = Linear(width, settings.kv_heads * size, bias=settings.qkv_bias)
        self.value = Linear(width, settings.kv_heads * size, bias=settings.qkv_bias)
        self.output = Linear(settings.heads * size, width, bias=settings.output_bias)
        norm: Any = RMSNorm if settings.qk_norm else nn.Identity
        self.query_norm = norm(size, settings.norm_eps)
        self.key_norm = norm(size, settings.norm_eps)

    def forward(
        self,
        x: Tensor,
        query_input: Tensor,
        rotation: Rotation | None,
        mask: Mask,
        cache: LayerCache | None,
    ) -> Tensor:
        heads = (-1, self.head_size)
        query = self.query_norm(self.query(query_input).unflatten(-1, heads))
        key = self.key_norm(self.key(x).unflatten(-1, heads))
        value = self.value(x).unflatten(-1, heads)
        if rotation is not None:
            query, key = rotation(query), rotation(key)
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        if cache is not None:
            key, value = cache.extend(key, value)
        mixed = attend(query, key, value, mask, self.dropout if self.training else 0.0)
        return self.output(mixed.transpose(1, 2).flatten(2))


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Mask, dropout: float) -> Any:
    if isinstance(mask, DocumentLengths):
        return mask.attend(query, key, value, dropout)
    grouped = query.size(1) != key.size(1)
    if isinstance(mask, BlockMask):
        return flex_attention(query, key, value, block_mask=mask, enable_gqa=grouped)
    if grouped and query.is_cuda and (mask is not None or query.dtype != torch.bfloat16):
        # Only the flash kernel takes grouped heads; without it SDPA would store every score.
        group = query.size(1) // key.size(1)
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
        grouped = False
    causal = mask is None and query.size(2) > 1
    # cuDNN's kernel is rebuilt for every new length, and only compiled blocks keep to one.
    varying = query.is_cuda and not torch.compiler.is_compiling()
    with sdpa_kernel(_FOR_ANY_LENGTH) if varying else contextlib.nullcontext():
        return F.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal=causal, enable_gqa=grouped
        )
