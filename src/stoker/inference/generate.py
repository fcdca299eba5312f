"""The one generation loop, for a batch of prompts."""

import math
from collections.abc import Collection, Container, Iterator, Sequence

import torch
from torch import Tensor

from stoker.errors import StokerError
from stoker.inference.sampling import PolicySampling, Sampling
from stoker.models.causal_lm import CausalLM
from stoker.models.kv_cache import left_padded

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
    for indices in _batches_by_length(prompts, max_new_tokens, model):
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
    prompts: Sequence[Sequence[int]], new_tokens: int, model: CausalLM
) -> Iterator[list[int]]:
    """Yields batches of indices into `prompts`. Similar lengths go together, to save padding."""
    budget = CPU_BATCH_TOKENS if model.device.type == "cpu" else GPU_BATCH_TOKENS
    waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    while waiting:
        count = min(max(budget // (len(prompts[waiting[0]]) + new_tokens), 1), MAX_BATCH_SIZE)
        if not model.decodes_with_padding:
            count = sum(len(prompts[i]) == len(prompts[waiting[0]]) for i in waiting[:count])
        yield waiting[:count]
        waiting = waiting[count:]


class _CachedBatch:
    """Left-padded sequences, their KV caches, and the tokens that are not cached yet."""

    def __init__(self, model: CausalLM, sequences: list[list[int]]) -> None:
        self.model, self.device = model, model.device
        self.caches = model.new_caches()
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
            return self.model.next_logits(tokens, self.caches)
        padding = torch.tensor(self.padding, device=self.device)
        positions, mask = left_padded(padding, self.caches[0].length, tokens.size(1))
        return self.model.next_logits(tokens, self.caches, positions, mask)

    def append(self, tokens: dict[int, int]) -> None:
        """Appends a token to each of these rows. The others leave the batch."""
        self.new_tokens = [[token] for token in tokens.values()]
        if len(tokens) < len(self.padding):
            self._keep(list(tokens))

    def _keep(self, rows: list[int]) -> None:
        self.padding = [self.padding[row] for row in rows]
        kept = torch.tensor(rows, device=self.device)
        for cache in self.caches:
            cache.keep_rows(kept)
