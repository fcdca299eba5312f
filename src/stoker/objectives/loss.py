"""The next-token loss, and averaging any objective's loss over a validation set."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.data.batches import Batch, MicroBatch
from stoker.data.tokenizer import Tokenizer
from stoker.distributed.parallelism import Parallelism
from stoker.models.causal_lm import CausalLM


class Loss(NamedTuple):
    """Sums over one micro-batch. The loop divides each by the step's total `Objective.weight`."""

    total: Tensor  # a scalar
    metrics: Mapping[str, Tensor] = {}  # These scalars are logged with the step.


class Score(NamedTuple):
    """Means over a validation or test set."""

    loss: float
    bpb: float | None  # Bits per byte. It is None if the loss is not one of predicting text.
    tokens: int  # the number of terms in the mean: target tokens, pairs or prompts
    metrics: Mapping[str, float] = {}

    @classmethod
    def from_sums(cls, sums: Mapping[str, float]) -> "Score":
        """Averages what `sum_losses` returns."""
        metrics = dict(sums)
        loss, weight = metrics.pop("loss", 0.0), metrics.pop("weight", 0.0)
        text_bytes = metrics.pop("text_bytes", 0.0)
        bpb = loss / math.log(2) / text_bytes if text_bytes else None
        means = {name: total / (weight or math.nan) for name, total in metrics.items()}
        return cls(loss / (weight or math.nan), bpb, round(weight), means)


def language_modelling_loss(model: CausalLM, micro_batch: MicroBatch) -> Loss:
    return Loss(model.next_token_loss(micro_batch))


@torch.no_grad()
def sum_losses(
    model: CausalLM,
    batches: Iterable[Batch],
    tokenizer: Tokenizer,
    loss: Callable[[CausalLM, MicroBatch], Loss] = language_modelling_loss,
    weight: Callable[[MicroBatch], float] = lambda micro_batch: len(micro_batch.targets),
    on_progress: Callable[[int], None] = lambda tokens: None,
) -> dict[str, float]:
    """Sums the loss, its metrics, the weight, and the bytes of text that the targets stand for."""
    model.eval()
    terms: dict[str, list[Tensor]] = defaultdict(list)
    sums = {"weight": 0.0, "text_bytes": 0.0}
    tokens_done = 0
    for batch in batches:
        for micro_batch in batch.micro_batches:
            total, metrics = loss(model, micro_batch.to(model.device))
            for name, value in {"loss": total, **metrics}.items():
                terms[name].append(value)
            sums["weight"] += weight(micro_batch)
            sums["text_bytes"] += int(tokenizer.token_bytes[micro_batch.targets.numpy()].sum())
            tokens_done += micro_batch.tokens.numel()
            on_progress(tokens_done)
    return sums | {name: math.fsum(torch.stack(values).tolist()) for name, values in terms.items()}


def score_over_ranks(local_sums: Mapping[str, float], parallelism: Parallelism) -> Score | None:
    """All-reduces each rank's `sum_losses`. Returns None if no rank had any data."""
    totals = parallelism.all_reduce_dp(*local_sums.values())
    score = Score.from_sums(dict(zip(local_sums, totals, strict=True)))
    return score if score.tokens else None
