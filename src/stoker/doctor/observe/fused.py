"""Reading a fused or chunked loss, which shows no logits, from the last hidden state's gradient.

With a head W, a position's gradient is weight * (softmax - one-hot) @ W. So the target is the
token whose row of W, taken from the mean row under the softmax, points along the gradient.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .gradient import NO_TARGET, rows_at_once, summarise

TRIAL_ROWS = 16
# Temperatures and the factors that some families put on their logits.
SCALES = [2 ** (power / 4) for power in sorted(range(-20, 9), key=abs)]
GOOD_MISFIT, USABLE_MISFIT = 0.02, 0.35
TIE = 0.02


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    module: nn.Module | None


@torch.no_grad()
def read_fused_loss(
    hidden: Tensor, gradient: Tensor, heads: list[Head], following: Tensor
) -> tuple[Head, dict[str, Any]] | None:
    """None if no head explains the gradient. `following` is each position's next token."""
    hidden, gradient = hidden.flatten(0, -2), gradient.flatten(0, -2)
    following = following.flatten().to(hidden.device)
    places = gradient.any(1).nonzero()[:, 0]
    if not heads or not len(places) or not gradient.isfinite().all():
        return None

    def read(rows: Tensor, head: Head, scale: float) -> Tensor:
        return _read_rows(hidden[rows], gradient[rows], following[rows], head, scale)

    with torch.autocast("cpu" if hidden.is_cpu else "cuda", enabled=False):
        heads = [each._replace(weight=each.weight.to(hidden.device).float()) for each in heads]
        trial = places[:: max(len(places) // TRIAL_ROWS, 1)]
        best, head, scale = USABLE_MISFIT, None, 1.0
        for factor, each in ((factor, each) for factor in SCALES for each in heads):
            if (misfit := read(trial, each, factor)[3].median().item()) < best - GOOD_MISFIT / 4:
                best, head, scale = misfit, each, factor
            if best < GOOD_MISFIT:
                break
        if head is None:
            return None
        table = torch.zeros(6, len(hidden), dtype=torch.float64)
        table[0] = NO_TARGET
        pieces = places.split(rows_at_once(len(places), len(head.weight)))
        columns = torch.cat([read(rows, head, scale) for rows in pieces], dim=1)
        table[:, places.cpu()] = columns.cpu().double()
    return head, summarise(table, "logits")


def _read_rows(
    hidden: Tensor, gradient: Tensor, following: Tensor, head: Head, scale: float
) -> Tensor:
    """The columns of gradient.py's table."""
    logits = hidden.float() @ head.weight.T
    if head.bias is not None:
        logits += head.bias.to(logits)
    log_probs = (logits * scale).log_softmax(1)
    mean = log_probs.exp() @ head.weight
    size = gradient.double().norm(dim=1, keepdim=True)
    direction = (gradient.double() / size).float()

    along = (mean * direction).sum(1, keepdim=True) - direction @ head.weight.T
    squares = mean.square().sum(1, keepdim=True) + head.weight.norm(dim=1).square()
    distances = (squares - 2 * mean @ head.weight.T).maximum(1e-4 * squares).sqrt()
    # Where one token has nearly all the probability, "more of it" and "less of its rival" look
    # alike. The next token, then the likeliest, wins such a tie.
    nearest = (along / distances).abs().argmax(1)
    following = following.clamp(0, len(head.weight) - 1)
    candidates = torch.stack([following, log_probs.argmax(1), nearest], dim=1)
    offsets = mean[:, None] - head.weight[candidates]
    cosines = (F.normalize(offsets, dim=2, eps=1e-30) * direction[:, None]).sum(2)
    bonus = torch.linspace(TIE, 0, 3, device=cosines.device)  # A copy from the host would wait.
    best = (cosines.abs() + bonus).argmax(1, keepdim=True)
    target, cosine = candidates.gather(1, best), cosines.gather(1, best)
    columns = (
        target.float(),
        size.float() * cosine / (scale * offsets.norm(dim=2).gather(1, best).clamp_min(1e-30)),
        log_probs.gather(1, target),
        (1 - cosine.square()).clamp_min(0).sqrt(),
        torch.zeros_like(cosine),
        log_probs.std(1, keepdim=True),
    )
    return torch.cat(columns, dim=1).T
