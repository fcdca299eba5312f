"""The log-likelihood of continuations. Those of one prompt share the prompt's forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.data.batches import Collator, MicroBatch
from stoker.data.examples import packing
from stoker.data.examples.encoding import Encoded
from stoker.data.examples.packing import Group
from stoker.data.tokenizer.base import Tokenizer
from stoker.kernels.matmul import ONEDNN_ROW_MULTIPLE
from stoker.models.causal_lm import CausalLM

GROUPS_AT_ONCE = 256


class Likelihoods(NamedTuple):
    """Each array is [continuations]. Those that other data-parallel ranks scored are 0."""

    log_probs: np.ndarray
    misses: np.ndarray  # tokens that greedy decoding would not choose; 0 without `count_misses`


def encode_continuations(
    tokenizer: Tokenizer, prompt: str, continuations: Sequence[str]
) -> tuple[list[int], list[list[int]]]:
    """As in lm-eval, a continuation is tokenised with the prompt, and takes its trailing spaces."""
    texts = [prompt.rstrip(), *(prompt + continuation for continuation in continuations)]
    context, *joined = tokenizer.encode_batch(texts)
    prompt_ids = (tokenizer.opening_ids + context) or [prefix_id(tokenizer)]
    return prompt_ids, [ids[len(context) :] for ids in joined]


def prefix_id(tokenizer: Tokenizer) -> int:
    """The token that lm-eval puts before a text that has no prompt."""
    return tokenizer.end_id if tokenizer.start_id is None else tokenizer.start_id


def truncated_example(prompt: list[int], continuation: list[int], seq_len: int) -> Encoded:
    """The prompt is truncated on the left to fit, but keeps at least one token."""
    prompt = prompt[-max(seq_len + 1 - len(continuation), 1) :]
    if not continuation:  # A masked dummy token stands in, so its log-likelihood is 0.
        return Encoded(np.array([*prompt, 0]), np.zeros(len(prompt) + 1, bool))
    ids = np.array(prompt + continuation)
    return Encoded(ids, np.arange(len(ids)) >= len(prompt))


@dataclass
class LikelihoodScorer:
    """Scores groups of examples. A group is one prompt with each of its continuations."""

    model: CausalLM
    collate: Collator
    micro_batch_tokens: int

    def __post_init__(self) -> None:
        # Pads even in fp32: some CPUs multiply faster at a multiple of ONEDNN_ROW_MULTIPLE tokens.
        multiple = max(self.collate.token_multiple, ONEDNN_ROW_MULTIPLE)
        self.collate = replace(self.collate, token_multiple=multiple)

    @torch.no_grad()
    def score(
        self,
        groups: Sequence[Group],
        count_misses: bool = False,
        on_progress: Callable[[int], None] = lambda groups: None,
    ) -> Likelihoods:
        """Each data-parallel rank scores its share, in the same number of forward passes."""
        self.model.eval()
        starts = np.cumsum([0, *map(len, groups)])
        totals = np.zeros((2, starts[-1]))  # log-probabilities and misses, for each continuation
        lengths = np.array([packing.packed_length(group) for group in groups])
        # The longest go first, so that a lack of memory shows at once.
        order = np.argsort(-lengths, kind="stable")
        capacity, groups_done = self.micro_batch_tokens, 0
        for offset in range(0, len(order), GROUPS_AT_ONCE):
            indices = order[offset : offset + GROUPS_AT_ONCE]
            parts = packing.rank_micro_batches(lengths[indices], capacity, self.collate, pack=True)
            for part in parts:
                slots = [slot for i in indices[part] for slot in range(starts[i], starts[i + 1])]
                totals[:, slots] = self._sums([groups[i] for i in indices[part]], count_misses)
                groups_done += len(part)
                on_progress(groups_done)
        return Likelihoods(*totals)

    def _sums(self, groups: Sequence[Group], count_misses: bool) -> list[np.ndarray]:
        """Returns log-probabilities and misses, summed over each example's targets."""
        examples = [example for group in groups for example in group]
        longest = max((len(ids) - 1 for ids, _ in examples), default=1)
        micro_batch = packing.micro_batch(groups, self.collate, longest)
        losses, misses = self._per_token(micro_batch.to(self.model.device), count_misses)
        targets = np.array([mask.sum() for _, mask in examples], np.int64)
        example_ids = np.repeat(np.arange(len(examples)), targets)  # [targets]: the example of each
        return [np.bincount(example_ids, t.cpu().numpy(), len(examples)) for t in (-losses, misses)]

    def _per_token(self, micro_batch: MicroBatch, count_misses: bool) -> tuple[Tensor, Tensor]:
        """Returns each target's loss, and whether greedy decoding misses it. Both are [targets]."""
        if not count_misses:
            losses = self.model.next_token_loss(micro_batch, per_token=True)
            return losses, torch.zeros_like(losses)
        losses, likeliest = self.model.losses_and_predictions(micro_batch)
        return losses, likeliest != micro_batch.targets
