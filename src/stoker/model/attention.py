"""Grouped-query attention."""

import math
from typing import Any

from torch import Tensor, nn

from stoker.config.settings import ModelSettings
from stoker.inference.kv_cache import KVCache
from stoker.kernels.attention import Mask, attention
from stoker.model.linear import Linear, project
from stoker.model.norms import RMSNorm
from stoker.model.rope import Rotation


class Attention(nn.Module):
    fuse_projections = False
    attend = staticmethod(attention)  # Context parallelism puts its own in this place.

    def __init__(self, settings: ModelSettings, window: int | None) -> None:
        super().__init__()
        width, size = settings.width, settings.head_size
        self.head_size, self.dropout = size, settings.attention_dropout
        self.window = window
        self.query_scale = math.sqrt(size / (settings.query_scale_size or size))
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
        kv_cache: KVCache | None,
    ) -> Tensor:
        if query_input is x:
            projected = project(x, (self.query, self.key, self.value), self.fuse_projections)
        else:
            projected = self.query(query_input), self.key(x), self.value(x)
        query, key, value = (each.unflatten(-1, (-1, self.head_size)) for each in projected)
        query, key = self.query_norm(query), self.key_norm(key)
        if self.query_scale != 1:
            query = query * self.query_scale
        if rotation is not None:
            query, key = rotation.rotate(query), rotation.rotate(key)
        if kv_cache is not None:
            key, value = kv_cache.extend(key, value)
        dropout = self.dropout if self.training else 0.0
        mixed = self.attend(query, key, value, mask, dropout, self.window)
        return self.output(mixed.flatten(2))
