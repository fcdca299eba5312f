"""The one generation loop, for any number of prompts.

As rows of the batch finish, waiting prompts take their places. Tokens are sampled on the device,
and a GPU is asked for them only now and then, so that it never waits for the host.
"""

import math
from collections import deque
from collections.abc import Collection, Container, Iterator, Sequence

import torch
from torch import Tensor

from stoker.device import on_device
from stoker.errors import StokerError
from stoker.inference.sampling import PolicySampling, Sampler, Sampling
from stoker.models.causal_lm import CausalLM
from stoker.models.kv_cache import Cache, left_padded
from stoker.models.padding import group_by_length

MAX_BATCH_SIZE = 256
CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 16_384, 65_536  # These bound the size of the KV cache.
GPU_STEPS_PER_SYNC = 8  # A row that ends is decoded for at most this many steps too long.
REFILL_SHARE = 0.25  # Refilling copies the cache, so it waits until this much of the batch is free.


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
    sampler, batch = sampling.start(len(prompts)), _CachedBatch(model)
    # The longest go first, so that the shorter ones that follow add no padding to the batch.
    waiting = deque(sorted(range(len(prompts)), key=lambda index: -len(prompts[index])))
    sequences: dict[int, list[int]] = {}  # the unfinished ones, in the order of the batch's rows
    left = dict.fromkeys(waiting, max_new_tokens)
    while max_new_tokens and (waiting or sequences):
        for index in _admitted(waiting, prompts, max_new_tokens, batch, len(sequences)):
            sequences[index] = list(prompts[index])
        if _must_start_over(model, sequences.values()):
            batch = _CachedBatch(model)
        steps = 1 if model.device.type == "cpu" else GPU_STEPS_PER_SYNC
        steps = min(steps, max(left[i] for i in sequences), _valid_steps(model, sequences.values()))
        indices = list(sequences)
        for tokens, log_probs in batch.decode(sequences, steps, sampler, vocab_size):
            for index, token, log_prob in zip(indices, map(int, tokens), log_probs, strict=True):
                if index not in sequences:
                    continue
                sampler.accept(index, log_prob)
                yield index, token
                sequences[index].append(token)
                left[index] -= 1
                if token in stop_ids or index in ended or not left[index]:
                    del sequences[index]
        batch.keep([row for row, index in enumerate(indices) if index in sequences])


def _must_start_over(model: CausalLM, sequences: Collection[list[int]]) -> bool:
    """Whether the caches are stale. A sequence that has run out of positions is halved here."""
    is_stale = any(len(sequence) == model.rope_switch_length for sequence in sequences)
    for sequence in sequences:
        if model.has_learned_positions and len(sequence) > model.context:
            del sequence[: -max(model.context // 2, 1)]
            is_stale = True
    return is_stale


def _valid_steps(model: CausalLM, sequences: Collection[list[int]]) -> int:
    """How many tokens can be decoded before `_must_start_over` has to look again."""
    limits = [model.rope_switch_length or 0, (model.context + 1) * model.has_learned_positions]
    gaps = (limit - len(sequence) for limit in limits if limit for sequence in sequences)
    return min((gap for gap in gaps if gap > 0), default=GPU_STEPS_PER_SYNC)


def _admitted(
    waiting: deque[int],
    prompts: Sequence[Sequence[int]],
    new_tokens: int,
    batch: "_CachedBatch",
    running: int,
) -> list[int]:
    """Takes the prompts that the batch has room for from `waiting`."""
    model = batch.model
    if not waiting or (running and not model.joins_caches):
        return []
    length = len(prompts[waiting[0]])
    budget = CPU_BATCH_TOKENS if model.device.type == "cpu" else GPU_BATCH_TOKENS
    capacity = min(max(budget // max(length + new_tokens, batch.length), 1), MAX_BATCH_SIZE)
    if running and capacity - running < min(math.ceil(REFILL_SHARE * capacity), len(waiting)):
        return []
    admitted: list[int] = []
    while waiting and running + len(admitted) < capacity:
        if not model.decodes_with_padding and len(prompts[waiting[0]]) != length:
            break
        admitted.append(waiting.popleft())
    return admitted


class _CachedBatch:
    """The caches of left-padded sequences, and each one's last token, which is not cached yet."""

    def __init__(self, model: CausalLM) -> None:
        self.model, self.device = model, model.device
        self.caches: list[Cache] = []
        self.padding: list[int] = []  # for each row
        self.last_tokens = torch.empty(0)

    @property
    def length(self) -> int:
        return self.caches[0].length if self.padding else 0

    def decode(
        self, sequences: dict[int, list[int]], steps: int, sampler: Sampler, vocab_size: int | None
    ) -> list[list[list[float]]]:
        """Returns [steps, (tokens, log-probabilities), rows]. Sequences with no row get one."""
        is_running, newcomers = bool(self.padding), list(sequences.values())[len(self.padding) :]
        parts = [self._next_logits()] if is_running else []
        parts += [self._prefill(newcomers)] if newcomers else []
        logits = torch.cat(parts) if len(parts) > 1 else parts[0]
        sample, results = sampler.for_rows(sequences, self.device), []
        for step in range(steps):
            logits = self._next_logits() if step else logits
            self.last_tokens, log_probs = sample(logits[:, :vocab_size])
            results.append(torch.stack([self.last_tokens.float(), log_probs]))  # Ids fit in fp32.
        return torch.stack(results).tolist()  # the only wait for the device

    def _next_logits(self) -> Tensor:
        return self._forward(self.last_tokens[:, None], self.caches, self.padding, self.length)

    def _forward(
        self, tokens: Tensor, caches: list[Cache], padding: list[int], cached: int
    ) -> Tensor:
        if not any(padding):
            return self.model.next_logits(tokens, caches)
        layout = left_padded(on_device(padding, self.device), cached, tokens.size(1))
        return self.model.next_logits(tokens, caches, *layout)

    def _prefill(self, sequences: list[list[int]]) -> Tensor:
        """Adds a row for each. Equal prompts are computed once, and similar lengths together."""
        distinct = list(dict.fromkeys(map(tuple, sequences)))
        groups = group_by_length(list(map(len, distinct)))
        if not self.model.joins_caches:
            groups = [[number for group in groups for number in group]]
        running, logits = len(self.padding), []
        rows: dict[tuple[int, ...], int] = {}
        parts = [(self.caches, self.padding)] if running else []
        for prompts in ([distinct[number] for number in group] for group in groups):
            padding = [len(prompts[0]) - len(ids) for ids in prompts]
            padded = [(0,) * count + ids for count, ids in zip(padding, prompts, strict=True)]
            parts.append((caches := self.model.new_caches(), padding))
            logits.append(self._forward(on_device(padded, self.device), caches, padding, 0))
            rows |= {ids: len(rows) + row for row, ids in enumerate(prompts)}
        self._join(parts)
        order = [rows[tuple(ids)] for ids in sequences]
        self._keep_caches([*range(running), *(running + row for row in order)])
        return torch.cat(logits).index_select(0, on_device(order, self.device))

    def _join(self, parts: list[tuple[list[Cache], list[int]]]) -> None:
        """Makes one batch of several, with no more padding than its longest row needs."""
        lengths = [caches[0].length - count for caches, padding in parts for count in padding]
        self.caches, self.padding = parts[0]
        if len(parts) > 1:
            self.padding = [max(lengths) - length for length in lengths]
            for first, *others in zip(*(caches for caches, _ in parts), strict=True):
                first.join(others, max(lengths))

    def keep(self, rows: list[int]) -> None:
        if rows and len(rows) < len(self.padding):
            self.last_tokens = self.last_tokens.index_select(0, on_device(rows, self.device))
        self._keep_caches(rows)

    def _keep_caches(self, rows: list[int]) -> None:
        if rows == list(range(len(self.padding))):
            return
        self.padding = [self.padding[row] for row in rows]
        self.caches, kept = self.caches if rows else [], on_device(rows, self.device)
        for cache in self.caches:
            cache.keep_rows(kept)
