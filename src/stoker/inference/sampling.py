"""Choosing the next token: greedily, or with temperature, top-k, top-p and a repetition penalty."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.errors import StokerError
from stoker.inference.options import OPTIONS

BLOCK_TOKENS = 256


class NonFiniteLogits(StokerError):
    def __init__(self) -> None:
        super().__init__(
            "The model's output is NaN or infinite, so its weights are probably damaged. "
            "`stoker doctor` on the checkpoint says which."
        )


class Draw(Protocol):
    def __call__(self, logits: Tensor, texts: Mapping[int, Sequence[int]], /) -> list[int]:
        """A token for each row of `logits`. `texts` has each row's number and tokens so far."""


@dataclass(frozen=True)
class Sampling:
    temperature: float = OPTIONS["temperature"].default
    top_k: int = OPTIONS["top_k"].default
    top_p: float = OPTIONS["top_p"].default
    seed: int | None = None
    repetition_penalty: float = OPTIONS["repetition_penalty"].default

    def penalised(self, logits: Tensor, text: Sequence[int]) -> Tensor:
        """As in Transformers: once for each token that the text has, the prompt included."""
        logits, seen = logits.float(), torch.tensor(list(set(text)), device=logits.device)
        scores, penalty = logits[seen], self.repetition_penalty
        lowered = torch.where(scores < 0, scores * penalty, scores / penalty)
        return logits.index_copy(0, seen, lowered)

    def probabilities(self, logits: Tensor) -> Tensor:
        logits = (logits.double() - logits.max()) / self.temperature
        if 0 < self.top_k < len(logits):
            logits[logits < logits.topk(self.top_k).values[-1]] = -torch.inf
        probs = logits.softmax(-1)
        if self.top_p < 1:
            # Only the likeliest need sorting: all the rest together hold less than 1 - top_p.
            (likely,) = (probs > (1 - self.top_p) / len(probs)).nonzero(as_tuple=True)
            ordered, order = probs[likely].sort(descending=True)
            kept = likely[order[ordered.cumsum(-1) - ordered < self.top_p]]
            probs = torch.zeros_like(probs).index_copy_(0, kept, probs[kept])
        return probs / probs.sum()

    def start(self) -> Draw:
        """For one call to `generate`."""
        generator = torch.Generator()
        generator.manual_seed(generator.seed() if self.seed is None else self.seed)

        def draw(logits: Tensor, texts: Mapping[int, Sequence[int]]) -> list[int]:
            if self.repetition_penalty != 1:
                logits = torch.stack(list(map(self.penalised, logits, texts.values())))
            if self.temperature == 0:
                return _likeliest(logits)
            return [self._sample(row, generator) for row in logits.cpu()]

        return draw

    def _sample(self, logits: Tensor, generator: torch.Generator) -> int:
        # One random number, where `multinomial` would draw one for each token of the vocabulary.
        cumulative = self.probabilities(logits).cumsum(-1)
        if not cumulative[-1].isfinite():
            raise NonFiniteLogits
        point = torch.rand((), dtype=cumulative.dtype, generator=generator) * cumulative[-1]
        return int(torch.searchsorted(cumulative, point, right=True))


def _likeliest(logits: Tensor) -> list[int]:
    best, places = logits.max(-1)
    tokens = places.where(best.isfinite(), -1).tolist()  # Marked there, so that one read serves.
    if -1 in tokens:
        raise NonFiniteLogits
    return tokens


class PolicySampling:
    """For reinforcement learning: from the whole distribution, noting each log-probability.

    Each row has a seed of its own, so its text does not depend on the rows beside it.
    """

    def __init__(self, temperature: float, seeds: Sequence[int]) -> None:
        self.temperature = temperature
        self._chances = [random.Random(seed) for seed in seeds]
        self.log_probs: list[list[float]] = [[] for _ in seeds]

    def start(self) -> Draw:
        return self._draw

    def _draw(self, logits: Tensor, texts: Mapping[int, Sequence[int]]) -> list[int]:
        # First a block of tokens, then a token in it: that needs no sum over the whole vocabulary
        # in order, and a rounding error seldom changes the outcome.
        scores = F.pad(logits.float(), (0, -logits.size(1) % BLOCK_TOKENS), value=-torch.inf)
        blocks = scores.div_(self.temperature).softmax(-1).unflatten(1, (-1, BLOCK_TOKENS))
        chances = [[1 - self._chances[number].random() for _ in range(2)] for number in texts]
        points = torch.tensor(chances, dtype=torch.float64)
        block = _inverse_cdf(blocks.sum(-1).cpu(), points[:, :1])
        inside = blocks[torch.arange(len(blocks)), block].cpu()
        place = _inverse_cdf(inside, points[:, 1:])
        log_probs = inside[torch.arange(len(inside)), place].log()
        for number, log_prob in zip(texts, log_probs.tolist(), strict=True):
            self.log_probs[number].append(log_prob)
        return (block * BLOCK_TOKENS + place).tolist()


def _inverse_cdf(weights: Tensor, points: Tensor) -> Tensor:
    """An index for each row. A row of NaN gives 0, and the guard then refuses the step."""
    cumulative = weights.double().cumsum(-1)
    return (cumulative < points * cumulative[:, -1:]).sum(-1)
