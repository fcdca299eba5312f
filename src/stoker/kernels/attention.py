"""Causal attention within documents. Tensors are [batch, time, heads, head size].

| Case                                        | Kernel                            |
|---------------------------------------------|-----------------------------------|
| Documents of one length                     | SDPA: cuDNN or flash on a GPU     |
| Packed documents, 16 bits, Ampere or later  | `varlen_attn`: flash, in one call |
| bf16 on a CPU that has it                   | `blocked_attention`               |
| Many packed documents of few lengths        | SDPA, one length at a time        |
| Anything else, and the reference            | SDPA, one document at a time      |

`varlen_attn` came in PyTorch 2.10, and its sliding window in 2.11.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from stoker import torch_compat
from stoker.kernels import cpu
from stoker.kernels.blocked_attention import blocked_attention
from stoker.kernels.switch import is_fast

_FOR_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
FLASH_HEAD_SIZES = range(8, 257, 8)


class Documents(NamedTuple):
    """The document boundaries in a packed row. Attention does not cross them."""

    longest: int  # max_seqlen, the same for every batch so as to avoid recompiles.
    cu_seqlens: Tensor | None = None  # Start offsets, then the end. None: all are `longest`.
    host_cu_seqlens: Tensor | None = None  # A CPU copy, readable without a GPU sync.
    # Documents that begin alike may hold that prefix once in the row. Attention then spreads the
    # row out into whole documents by the first of these indices, and gathers it by the second.
    shared_prefixes: tuple[Tensor, Tensor] | None = None
    token_weights: Tensor | None = None  # in a mixture's balancing loss
    whole_length: int | None = None  # under context parallelism, where a rank has part of the row

    @classmethod
    def of_lengths(cls, lengths: Sequence[int], longest: int | None = None) -> "Documents":
        cu_seqlens = torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32)
        return cls(longest or max(lengths), cu_seqlens, cu_seqlens)

    def to(self, device: torch.device) -> "Documents":
        if self.token_weights is not None:
            self = self._replace(token_weights=self.token_weights.to(device, non_blocking=True))
        if self.host_cu_seqlens is None:
            return self
        moved = self.host_cu_seqlens.to(device, non_blocking=True)
        for each in (moved, self.host_cu_seqlens):
            # The number of documents varies by batch, and must not cause recompiles.
            torch_compat.mark_length_dynamic(each)
        shared: Any = self.shared_prefixes
        shared = shared and tuple(each.to(device, non_blocking=True) for each in shared)
        for each in shared or ():
            torch_compat.mark_length_dynamic(each)
        return self._replace(cu_seqlens=moved, shared_prefixes=shared)


Mask = Documents | Tensor | None  # A tensor is an explicit attention mask. None is causal.


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, dropout: float, window: int | None = None
) -> Tensor:
    """With a sliding `window`, a query sees only so many keys, its own included."""
    sdpa = functools.partial(_sdpa, dropout=dropout, window=window)
    if not isinstance(mask, Documents):
        return sdpa(query, key, value, mask)
    if mask.shared_prefixes is not None:
        spread, gather = mask.shared_prefixes
        q, k, v = (each.index_select(1, spread) for each in (query, key, value))
        whole = mask._replace(shared_prefixes=None)
        return attention(q, k, v, whole, dropout, window).index_select(1, gather)
    fast = is_fast("attention") and not dropout
    window = window if window and window < mask.longest else None
    if fast and suits_blocked(query.device, query.dtype, window):
        flat = query[0], key[0], value[0]
        return blocked_attention(*flat, mask.host_cu_seqlens, mask.longest)[None]
    if mask.cu_seqlens is None:
        q, k, v = (each.reshape(-1, mask.longest, *each.shape[2:]) for each in (query, key, value))
        return sdpa(q, k, v).reshape(query.shape)
    if fast and suits_varlen(query.device, query.dtype, query.size(-1), window):
        return _varlen(query[0], key[0], value[0], mask.cu_seqlens, mask.longest, window)[None]
    return _each_document(query, key, value, mask.host_cu_seqlens, sdpa)


def suits_blocked(device: torch.device, dtype: torch.dtype, window: int | None) -> bool:
    return device.type == "cpu" and dtype == torch.bfloat16 and cpu.HAS_BF16 and not window


def suits_varlen(
    device: torch.device, dtype: torch.dtype, head_size: int, window: int | None = None
) -> bool:
    return (
        device.type == "cuda"
        and torch_compat.varlen_attn is not None
        and (torch_compat.VARLEN_HAS_WINDOW or not window)
        and dtype != torch.float32
        and head_size in FLASH_HEAD_SIZES
        and torch.cuda.get_device_capability(device)[0] >= 8
    )


def _varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    longest: int,
    window: int | None = None,
) -> Any:
    """Of [tokens, heads, head size]."""
    options: dict[str, Any] = {"is_causal": True}
    if torch_compat.VARLEN_HAS_WINDOW:
        # All of the past (-1), or some; and none of the future, which is what makes it causal.
        options = {"window_size": ((window or 0) - 1, 0)}
    group = query.size(1) // key.size(1)
    if torch_compat.VARLEN_HAS_GQA:
        options["enable_gqa"] = group > 1
    elif group > 1:
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    bounds = cu_seqlens, cu_seqlens, longest, longest
    return torch_compat.varlen_attn(query, key, value, *bounds, **options)


@torch.compiler.disable
def _each_document(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, sdpa: Callable[..., Tensor]
) -> Tensor:
    lengths = cu_seqlens.diff().tolist()
    if len(set(lengths)) <= len(lengths) // 2 and is_fast("attention"):
        return _each_length(query, key, value, cu_seqlens.diff(), sdpa)
    documents = zip(*(each.split(lengths, dim=1) for each in (query, key, value)), strict=True)
    return torch.cat([sdpa(q, k, v) for q, k, v in documents], dim=1)


def _each_length(
    query: Tensor, key: Tensor, value: Tensor, lengths: Tensor, sdpa: Callable[..., Tensor]
) -> Tensor:
    """Short documents are bound by call overhead, so those of one length go as a batch."""
    own_length, order = lengths.repeat_interleave(lengths).sort(stable=True)
    distinct, tokens = (each.tolist() for each in own_length.unique_consecutive(return_counts=True))
    order = order.to(query.device, non_blocking=True)
    parts = zip(
        *(t[0].index_select(0, order).split(tokens) for t in (query, key, value)), strict=True
    )
    mixed = []
    for length, part in zip(distinct, parts, strict=True):
        q, k, v = (each.unflatten(0, (-1, length)) for each in part)
        mixed.append(sdpa(q, k, v).flatten(0, 1))
    return torch.cat(mixed).index_select(0, order.argsort())[None]


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    dropout: float,
    window: int | None,
) -> Tensor:
    queries, keys = query.size(1), key.size(1)
    if window and window < keys:
        near = query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        near = near.triu(keys - queries - window + 1)
        mask = near if mask is None else mask & near
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    grouped = query.size(1) != key.size(1)
    if grouped and query.is_cuda and (mask is not None or query.dtype != torch.bfloat16):
        # Only the flash kernel supports GQA; SDPA's fallback would materialise all scores.
        group = query.size(1) // key.size(1)
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
        grouped = False
    if mask is None and 1 < queries < keys:
        # SDPA's `is_causal` is top-left aligned, which is wrong with a KV cache.
        mask = query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    causal = queries > 1 and mask is None  # In this order it is a plain bool when compiled, too.
    # cuDNN's kernel is rebuilt for every new length, and only compiled blocks keep to one.
    varying = query.is_cuda and not torch.compiler.is_compiling()
    with sdpa_kernel(_FOR_ANY_LENGTH) if varying else contextlib.nullcontext():
        return F.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal=causal, enable_gqa=grouped
        ).transpose(1, 2)
