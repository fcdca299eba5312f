"""Sampled softmax: each step's loss takes only some of the LM head's rows (Jean et al., 2015).

The step's targets always take part. Any other token takes part with a probability that grows with
its frequency, and counts for 1 / that probability, so the softmax's denominator stays unbiased.
"""

import numpy as np
import torch

from stoker.kernels.cross_entropy import Candidates
from stoker.recipe.objectives import sampled_tokens

FULL_SOFTMAX_SHARE = 0.08  # The last steps take every token, to calibrate the rare ones.
COUNTED_TOKENS = 1 << 18  # Frequencies are estimated from this many.
FLATTENING = 0.75  # Frequencies are raised to this power, as in word2vec.
COLUMN_MULTIPLE = 256  # Few different shapes mean few kernels to build.


class CandidateSampler:
    def __init__(self, sample_of_tokens: np.ndarray, vocab_size: int) -> None:
        counts = np.bincount(sample_of_tokens[sample_of_tokens >= 0], minlength=vocab_size)
        self.scores = (counts + 0.5) ** FLATTENING

    def draw(self, targets: np.ndarray, seed: int) -> Candidates | None:
        """`targets` are those of the whole step. Returns None if every token would take part."""
        scores = self.scores.copy()
        scores[targets] = 0
        vocab_size, target_count = len(scores), int((scores == 0).sum())
        total = target_count + sampled_tokens(vocab_size)
        total += -total % COLUMN_MULTIPLE
        if total >= vocab_size:
            return None
        chances = _inclusion_probabilities(scores, total - target_count)
        # Systematic sampling: a comb with a random offset takes exactly that many, each only once.
        generator, uncertain = np.random.default_rng(seed), np.flatnonzero(chances % 1)
        uncertain = generator.permutation(uncertain)
        teeth = np.floor(chances[uncertain].cumsum() + generator.random())
        is_taken = (scores == 0) | (chances == 1)
        is_taken[uncertain] = np.diff(teeth, prepend=0) > 0
        ids = np.flatnonzero(is_taken)
        log_weights = -np.log(np.where(scores[ids] == 0, 1, chances[ids]), dtype=np.float32)
        return Candidates(torch.from_numpy(ids), torch.from_numpy(log_weights))


def _inclusion_probabilities(scores: np.ndarray, count: int) -> np.ndarray:
    """Proportional to `scores` but at most 1, and summing to `count`."""
    is_certain = np.zeros(len(scores), bool)
    while True:
        chances = scores * ((count - is_certain.sum()) / scores[~is_certain].sum())
        if not (chances[~is_certain] > 1).any():
            return np.where(is_certain, 1.0, chances)
        is_certain |= chances > 1
