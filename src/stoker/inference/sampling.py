"""Choosing the next token: greedily, or with temperature, top-k, top-p and a repetition penalty."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.errors import StokerError
from stoker.i18n import Message
from stoker.inference.options import OPTIONS

VOCAB_BLOCK = 256  # `PolicySampling` splits the vocabulary into blocks of this many tokens.


class NonFiniteLogits(StokerError):
    def __init__(self) -> None:
        super().__init__(
            Message(
                "The model's output is NaN or infinite, so its weights are probably damaged. "
                "`stoker doctor` on the checkpoint says which."
            )
        )


class SampleFunction(Protocol):
    def __call__(self, logits: Tensor, sequences: Mapping[int, Sequence[int]], /) -> list[int]:
        """Returns a token for each row of `logits`, [batch, vocab].

        `sequences` maps the index of each row's prompt to its tokens so far, in the rows' order.
        """


@dataclass(frozen=True)
class Sampling:
    temperature: float = OPTIONS["temperature"].default
    top_k: int = OPTIONS["top_k"].default
    top_p: float = OPTIONS["top_p"].default
    seed: int | None = None
    repetition_penalty: float = OPTIONS["repetition_penalty"].default

    def penalised(self, logits: Tensor, sequence: Sequence[int]) -> Tensor:
        """As in Transformers, each token of the sequence, prompt included, is penalised once."""
        logits = logits.float()  # [vocab]
        seen = torch.tensor(list(set(sequence)), device=logits.device)
        scores, penalty = logits[seen], self.repetition_penalty
        with_penalty = torch.where(scores < 0, scores * penalty, scores / penalty)
        return logits.index_copy(0, seen, with_penalty)

    def probabilities(self, logits: Tensor) -> Tensor:
        """Applies temperature, top-k and top-p to one row of logits, [vocab]."""
        logits = (logits.double() - logits.max()) / self.temperature
        if 0 < self.top_k < len(logits):
            logits[logits < logits.topk(self.top_k).values[-1]] = -torch.inf
        probs = logits.softmax(-1)
        if self.top_p < 1:
            # Tokens under this threshold sum to at most 1 - top_p, so they need no sorting.
            (likely,) = (probs > (1 - self.top_p) / len(probs)).nonzero(as_tuple=True)
            ordered, order = probs[likely].sort(descending=True)
            kept = likely[order[ordered.cumsum(-1) - ordered < self.top_p]]
            probs = torch.zeros_like(probs).index_copy_(0, kept, probs[kept])
        return probs / probs.sum()

    def start(self) -> SampleFunction:
        """Returns the function that samples, with fresh random state for one `generate` call."""
        generator = torch.Generator()
        generator.manual_seed(generator.seed() if self.seed is None else self.seed)

        def sample_batch(logits: Tensor, sequences: Mapping[int, Sequence[int]]) -> list[int]:
            if self.repetition_penalty != 1:
                logits = torch.stack(list(map(self.penalised, logits, sequences.values())))
            if self.temperature == 0:
                return _greedy(logits)
            return [self._sample(row, generator) for row in logits.cpu()]

        return sample_batch

    def _sample(self, logits: Tensor, generator: torch.Generator) -> int:
        # This takes one random number. `multinomial` would draw one for each vocabulary entry.
        cumulative = self.probabilities(logits).cumsum(-1)
        if not cumulative[-1].isfinite():
            raise NonFiniteLogits
        point = torch.rand((), dtype=cumulative.dtype, generator=generator) * cumulative[-1]
        return int(torch.searchsorted(cumulative, point, right=True))


def _greedy(logits: Tensor) -> list[int]:
    best, ids = logits.max(-1)
    # Marking NaN as -1 on the device saves a second synchronisation with the host.
    tokens = ids.where(best.isfinite(), -1).tolist()
    if -1 in tokens:
        raise NonFiniteLogits
    return tokens


class PolicySampling:
    """Samples for reinforcement learning: with no top-k or top-p, and recording log-probabilities.

    Each prompt has its own seed, so its completion does not depend on the rest of the batch.
    """

    def __init__(self, temperature: float, seeds: Sequence[int]) -> None:
        self.temperature = temperature
        self._rngs = [random.Random(seed) for seed in seeds]
        self.log_probs: list[list[float]] = [[] for _ in seeds]

    def start(self) -> SampleFunction:
        return self._sample

    def _sample(self, logits: Tensor, sequences: Mapping[int, Sequence[int]]) -> list[int]:
        # Sample a block of the vocabulary, then a token in it. That avoids a cumulative sum over
        # the whole vocabulary, so a rounding error seldom changes the outcome.
        scores = F.pad(logits.float(), (0, -logits.size(1) % VOCAB_BLOCK), value=-torch.inf)
        probs = scores.div_(self.temperature).softmax(-1)
        probs = probs.unflatten(1, (-1, VOCAB_BLOCK))  # [batch, blocks, VOCAB_BLOCK]
        uniform = [[1 - self._rngs[index].random() for _ in range(2)] for index in sequences]
        points = torch.tensor(uniform, dtype=torch.float64)  # [batch, 2]
        block = _inverse_cdf(probs.sum(-1).cpu(), points[:, :1])  # [batch]
        block_probs = probs[torch.arange(len(probs)), block].cpu()  # [batch, VOCAB_BLOCK]
        offset = _inverse_cdf(block_probs, points[:, 1:])  # [batch]
        log_probs = block_probs[torch.arange(len(block_probs)), offset].log()
        for index, log_prob in zip(sequences, log_probs.tolist(), strict=True):
            self.log_probs[index].append(log_prob)
        return (block * VOCAB_BLOCK + offset).tolist()


def _inverse_cdf(weights: Tensor, points: Tensor) -> Tensor:
    """Samples an index from each row. A row of NaN gives 0; the trainer then skips the step."""
    cumulative = weights.double().cumsum(-1)
    return (cumulative < points * cumulative[:, -1:]).sum(-1)
