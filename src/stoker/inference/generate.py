"""The one generation loop, for a batch of prompts, and its KV cache."""

import math
from collections.abc import Collection, Container, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.errors import StokerError
from stoker.inference.sampling import PolicySampling, Sampling
from stoker.models.causal_lm import CausalLM

MAX_BATCH_SIZE = 256
CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 16_384, 65_536  # These bound the size of the KV cache.


@torch.no_grad()
def generate(
    model: CausalLM,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    sampling: Sampling | PolicySampling,
    stop_ids: Collection[int] = (),
    vocab_size: int | None = None,
    *,
    ended: Container[int] = (),
) -> Iterator[tuple[int, int]]:
    """Yields (index of a prompt, its next token). Only ids below `vocab_size` are sampled.

    A sequence ends at one of `stop_ids`, which is yielded too. The caller can also end it after any
    token, by adding its index to `ended`.
    """
    max_id = max((max(prompt, default=0) for prompt in prompts), default=0)
    if max_id >= model.vocab_size:
        raise StokerError(
            "A prompt holds token {token:,}, which the tokenizer has and the model's embedding "
            "does not. Leave it out, or fine-tune on data that uses it.",
            token=max_id,
        )
    sample = sampling.start()
    max_length = model.context if model.has_learned_positions else math.inf
    for indices in _batches_by_length(prompts, max_new_tokens, model.device.type == "cpu"):
        sequences = {index: list(prompts[index]) for index in indices}  # the unfinished ones
        batch = None  # While it is None, the next step begins with a prefill.
        for _ in range(max_new_tokens):
            for sequence in sequences.values():
                # When learned positions run out, prefill again from the latter half of the text.
                if len(sequence) > max_length:
                    del sequence[: -max(model.context // 2, 1)]
                    batch = None
                # At this length RoPE's frequencies change, so the cached keys are stale.
                if len(sequence) == model.rope_switch_length:
                    batch = None
            batch = batch or _CachedBatch(model, list(sequences.values()))
            tokens = sample(batch.next_logits()[:, :vocab_size], sequences)
            next_tokens = {}
            for row, (index, token) in enumerate(zip(list(sequences), tokens, strict=True)):
                yield index, token
                sequences[index].append(token)
                if token in stop_ids or index in ended:
                    del sequences[index]
                else:
                    next_tokens[row] = token
            if not sequences:
                break
            batch.append(next_tokens)


def _batches_by_length(
    prompts: Sequence[Sequence[int]], new_tokens: int, on_cpu: bool
) -> Iterator[list[int]]:
    """Yields batches of indices into `prompts`. Similar lengths go together, to save padding."""
    budget = CPU_BATCH_TOKENS if on_cpu else GPU_BATCH_TOKENS
    waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    while waiting:
        count = min(max(budget // (len(prompts[waiting[0]]) + new_tokens), 1), MAX_BATCH_SIZE)
        yield waiting[:count]
        waiting = waiting[count:]


class _CachedBatch:
    """Left-padded sequences, their KV caches, and the tokens that are not cached yet."""

    def __init__(self, model: CausalLM, sequences: list[list[int]]) -> None:
        self.model, self.device = model, model.device
        self.kv_caches = [KVCache() for _ in range(model.attention_layers)]
        # Rows with the same prompt share one prefill, and its KV cache is copied afterwards.
        distinct = {ids: row for row, ids in enumerate(dict.fromkeys(map(tuple, sequences)))}
        has_duplicates = len(distinct) < len(sequences)
        self.prefill_rows = [distinct[tuple(ids)] for ids in sequences] if has_duplicates else []
        longest = max(map(len, sequences))
        self.padding = [longest - len(ids) for ids in distinct]
        self.new_tokens = [[0] * (longest - len(ids)) + list(ids) for ids in distinct]

    def next_logits(self) -> Tensor:
        logits = self._forward()  # [batch, vocab]
        if rows := self.prefill_rows:
            self.prefill_rows = []
            self._keep(rows)
            return logits[rows]
        return logits

    def _forward(self) -> Tensor:
        tokens = torch.tensor(self.new_tokens, device=self.device)  # [batch, time]
        if not any(self.padding):
            return self.model.next_logits(tokens, self.kv_caches)
        padding = torch.tensor(self.padding, device=self.device)[:, None]  # [batch, 1]
        keys = torch.arange(self.kv_caches[0].length + tokens.size(1), device=self.device)
        queries = keys[-tokens.size(1) :]
        mask = (keys <= queries[:, None]) & (keys >= padding[..., None])  # [batch, queries, keys]
        mask |= keys == queries[:, None]  # Padding attends to itself: a fully masked row is NaN.
        positions = (queries - padding).clamp(min=0)
        return self.model.next_logits(tokens, self.kv_caches, positions, mask[:, None])

    def append(self, tokens: dict[int, int]) -> None:
        """Appends a token to each of these rows. The others leave the batch."""
        self.new_tokens = [[token] for token in tokens.values()]
        if len(tokens) < len(self.padding):
            self._keep(list(tokens))

    def _keep(self, rows: list[int]) -> None:
        self.padding = [self.padding[row] for row in rows]
        kept = torch.tensor(rows, device=self.device)
        for kv_cache in self.kv_caches:
            kv_cache.keep_rows(kept)


class KVCache:
    """Holds one layer's keys and values during one call to `generate`."""

    def __init__(self) -> None:
        self.length = 0
        self._buffers: list[Tensor] = []  # keys and values: [batch, kv_heads, capacity, head_size]

    def extend(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Appends, and returns all keys and values so far: [batch, time, kv_heads, head_size]."""
        start, end = self.length, self.length + key.size(1)
        key, value = key.transpose(1, 2), value.transpose(1, 2)  # Each head is stored contiguously.
        if not self._buffers or end > self._buffers[0].size(2):
            # Doubling the capacity keeps the total copying linear in the length.
            self._buffers = [F.pad(old, (0, 0, 0, end)) for old in self._buffers or (key, value)]
        if self._buffers[0].dtype != key.dtype:  # The model overflowed fp16 and moved to fp32.
            self._buffers = [buffer.to(key.dtype) for buffer in self._buffers]
        keys, values = self._buffers
        keys[:, :, start:end], values[:, :, start:end] = key, value
        self.length = end
        return keys[:, :, :end].transpose(1, 2), values[:, :, :end].transpose(1, 2)

    def crop(self, tokens: int) -> None:
        self.length -= tokens

    def keep_rows(self, rows: Tensor) -> None:
        self._buffers = [buffer[rows] for buffer in self._buffers]
