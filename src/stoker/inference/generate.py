"""The one generation loop, for a batch of prompts."""

import math
from collections.abc import Collection, Container, Iterator, Sequence

import torch
from torch import Tensor

from stoker.errors import StokerError
from stoker.inference.kv_cache import KVCache
from stoker.inference.sampling import PolicySampling, Sampling
from stoker.model.decoder import Decoder

MOST_ROWS, CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 256, 16_384, 65_536


@torch.no_grad()
def generate(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    sampling: Sampling | PolicySampling,
    stop_ids: Collection[int] = (),
    vocab_size: int | None = None,
    *,
    ended: Container[int] = (),
) -> Iterator[tuple[int, int]]:
    """Yields a prompt's number and its next token, one of the first `vocab_size` ids.

    A prompt ends with one of `stop_ids`, which is yielded too, or when the caller answers a token
    by putting the prompt's number in `ended`.
    """
    highest = max((max(prompt, default=0) for prompt in prompts), default=0)
    if highest >= model.settings.vocab_size:
        raise StokerError(
            f"A prompt holds token {highest:,}, which the tokenizer has and the model's embedding "
            "does not. Leave it out, or fine-tune on data that uses it."
        )
    draw = sampling.start()
    context = model.settings.context if model.settings.has_position_table else math.inf
    # LongRoPE turns every key by other angles once a text outgrows the first context.
    is_longrope = model.settings.rope_scaling == "longrope"
    rope_switch = (model.settings.rope_context or 0) + 1 if is_longrope else None
    for numbers in _batches_of_like_length(prompts, max_new_tokens, model.head.weight.is_cpu):
        texts = {number: list(prompts[number]) for number in numbers}
        batch = None
        for _ in range(max_new_tokens):
            # When learned positions run out, prefill again from the latter half of the text.
            for text in texts.values():
                if len(text) > context:
                    del text[: -max(model.settings.context // 2, 1)]
                    batch = None
                if len(text) == rope_switch:
                    batch = None
            batch = batch or _CachedBatch(model, list(texts.values()))
            tokens = draw(batch.next_logits()[:, :vocab_size], texts)
            going_on = {}
            for row, (number, token) in enumerate(zip(list(texts), tokens, strict=True)):
                yield number, token
                texts[number].append(token)
                if token in stop_ids or number in ended:
                    del texts[number]
                else:
                    going_on[row] = token
            if not texts:
                break
            batch.append(going_on)


def _batches_of_like_length(
    prompts: Sequence[Sequence[int]], new_tokens: int, on_cpu: bool
) -> Iterator[list[int]]:
    budget = CPU_BATCH_TOKENS if on_cpu else GPU_BATCH_TOKENS
    waiting = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))
    while waiting:
        count = min(max(budget // (len(prompts[waiting[0]]) + new_tokens), 1), MOST_ROWS)
        yield waiting[:count]
        waiting = waiting[count:]


class _CachedBatch:
    """Left-padded sequences, their KV caches, and the tokens that are not cached yet."""

    def __init__(self, model: Decoder, texts: list[list[int]]) -> None:
        self.model, self.device = model, model.head.weight.device
        self.kv_caches = [KVCache() for _ in range(len(model.blocks) + model.settings.query_layer)]
        # Rows with the same prompt share its prefill.
        distinct = {text: row for row, text in enumerate(dict.fromkeys(map(tuple, texts)))}
        self.copies = (
            [distinct[tuple(text)] for text in texts] if len(distinct) < len(texts) else []
        )
        longest = max(map(len, texts))
        self.padding = [longest - len(text) for text in distinct]
        self.new_tokens = [[0] * (longest - len(text)) + list(text) for text in distinct]

    def next_logits(self) -> Tensor:
        logits = self._forward()
        if rows := self.copies:
            self.copies = []
            self._keep(rows)
            return logits[rows]
        return logits

    def _forward(self) -> Tensor:
        tokens = torch.tensor(self.new_tokens, device=self.device)
        if not any(self.padding):
            return self.model.next_logits(tokens, self.kv_caches)
        padding = torch.tensor(self.padding, device=self.device)[:, None]
        keys = torch.arange(self.kv_caches[0].length + tokens.size(1), device=self.device)
        queries = keys[-tokens.size(1) :]
        mask = (keys <= queries[:, None]) & (keys >= padding[..., None])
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
