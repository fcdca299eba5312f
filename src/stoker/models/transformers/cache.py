"""Decoding with a model's own cache, which may hold a recurrent state or a convolution's inputs."""

import inspect
from typing import Any

import torch
from torch import Tensor

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")


def cache_argument(network: Any) -> str:
    """What this class, in this version of Transformers, calls its cache."""
    arguments = inspect.signature(network.forward).parameters
    return next((name for name in _CACHE_ARGUMENTS if name in arguments), "past_key_values")


class OwnCache:
    """Holds the tokens so far, and whatever the model returned as its cache, if it is used."""

    def __init__(self) -> None:
        self.tokens: Tensor | None = None  # [batch, length]
        self.contents: Any = None

    @property
    def length(self) -> int:
        return 0 if self.tokens is None else self.tokens.size(1)

    def append(self, tokens: Tensor) -> Tensor:
        self.tokens = tokens if self.tokens is None else torch.cat([self.tokens, tokens], 1)
        return self.tokens

    def keep_rows(self, rows: Tensor) -> None:
        self.tokens = None if self.tokens is None else self.tokens[rows]
        if isinstance(self.contents, list):  # RWKV's state
            self.contents = [tensor[rows] for tensor in self.contents]
        elif self.contents is not None:
            self.contents.reorder_cache(rows)
