"""The KV cache."""

import torch.nn.functional as F
from torch import Tensor


class KVCache:
    """Keys and values of one layer, for one call to `generate`."""

    def __init__(self) -> None:
        self.length = 0
        self._stored: list[Tensor] = []

    def extend(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Appends, and returns all so far. Each is (batch, tokens, key/value heads, head size)."""
        start, end = self.length, self.length + key.size(1)
        key, value = key.transpose(1, 2), value.transpose(1, 2)  # Contiguous for each head.
        if not self._stored or end > self._stored[0].size(2):
            # Doubling the capacity keeps the total copying linear in the length.
            self._stored = [F.pad(kept, (0, 0, 0, end)) for kept in self._stored or (key, value)]
        if self._stored[0].dtype != key.dtype:  # The model has moved to fp32: see `overflow.py`.
            self._stored = [kept.to(key.dtype) for kept in self._stored]
        keys, values = self._stored
        keys[:, :, start:end], values[:, :, start:end] = key, value
        self.length = end
        return keys[:, :, :end].transpose(1, 2), values[:, :, :end].transpose(1, 2)

    def drop_last(self, tokens: int) -> None:
        self.length -= tokens

    def keep_rows(self, rows: Tensor) -> None:
        self._stored = [kept[rows] for kept in self._stored]
