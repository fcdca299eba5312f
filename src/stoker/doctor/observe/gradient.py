"""Reading what a loss really did from the gradient of the logits.

Under cross-entropy, with or without label smoothing and z-loss, a position's row is
a * softmax - b * one-hot - c. A row of zeros had no target. A row that is pushed
down, as a rejected answer is, has a and b below zero.
"""

import math
from typing import Any

import torch
from torch import Tensor

# A piece takes about 40 bytes an element while it is read. Smaller ones leave a GPU idle.
PIECES, FEWEST_ELEMENTS, MOST_ELEMENTS = 32, 1 << 20, 1 << 24
NO_TARGET = -1
FEWEST_TO_FIT = 8  # classes: a line through fewer points would fit anything


def score_kind(scores: Tensor) -> str:
    """Whether a model's output is `logits`, `probabilities` or `log_probabilities`."""
    rows = scores.detach().flatten(0, -2)[:8].float()
    if rows.min() >= 0 and (rows.sum(1) - 1).abs().max() < 0.02:
        return "probabilities"
    return "log_probabilities" if rows.logsumexp(1).abs().max() < 0.02 else "logits"


def rows_at_once(rows: int, width: int) -> int:
    elements = min(max(rows * width // PIECES, FEWEST_ELEMENTS), MOST_ELEMENTS)
    return math.ceil(elements / width)


@torch.no_grad()
def read_loss(scores: Tensor, gradient: Tensor, signed: bool = True) -> dict[str, Any]:
    """Each position's target and weight, and a summary of the rows that have one."""
    kind = score_kind(scores)
    scores, gradient = scores.detach().flatten(0, -2), gradient.flatten(0, -2)
    size = rows_at_once(*scores.shape)
    with torch.autocast("cpu" if scores.is_cpu else "cuda", enabled=False):
        chunks = zip(scores.split(size), gradient.split(size), strict=True)
        table = torch.cat([_read_rows(*chunk, kind, signed) for chunk in chunks], dim=1)
    return summarise(table.cpu().double(), kind)


def summarise(table: Tensor, kind: str) -> dict[str, Any]:
    if not table.isfinite().all():
        return {"finite": False}
    targets, weight, log_prob, misfit, imbalance, spread = table[:, table[0] != NO_TARGET]
    summary = {"finite": True, "count": len(targets), "kind": kind}
    summary |= {"targets": table[0].long(), "weights": table[1]}
    if not len(targets):
        return summary
    return summary | {
        "loss": -log_prob.mean().item(),
        "weight": weight.abs().median().item(),
        "misfit": misfit.median().item(),
        "imbalance": imbalance.median().item(),
        "logit_std": spread.mean().item(),
        "damping": _damping(weight.abs(), log_prob),
    }


def _read_rows(scores: Tensor, gradient: Tensor, kind: str, signed: bool) -> Tensor:
    scores, gradient = scores.float(), gradient.float()
    log_probs = (scores.clamp_min(1e-38).log() if kind == "probabilities" else scores).log_softmax(
        1
    )
    probs = log_probs.exp()
    # Backpropagate through the model's own softmax, to the logits.
    if kind == "probabilities":
        gradient = probs * (gradient - (gradient * probs).sum(1, keepdim=True))
    elif kind == "log_probabilities":
        gradient = gradient - probs * gradient.sum(1, keepdim=True)
    scale = gradient.abs().amax(1, keepdim=True)
    gradient = gradient / scale.clamp_min(1e-38)

    # The target's entry is the lowest, unless the model is confident and the labels are smoothed,
    # or the row's weight is negative.
    target = gradient.argmin(1, keepdim=True)
    weight, residual = _fit_without(target, probs, gradient)
    if scores.size(1) < FEWEST_TO_FIT:
        own = probs.gather(1, target)
        weight = -gradient.gather(1, target) / (1 - own).clamp_min(1e-6)
    else:
        others = [(probs.argmax(1, keepdim=True), 1), (gradient.argmax(1, keepdim=True), -1)]
        for other, sign in others if signed else others[:1]:
            other_weight, other_residual = _fit_without(other, probs, gradient)
            is_better = other_residual < residual / 4
            is_better &= other_weight > weight if sign > 0 else other_weight < 0
            target, weight = other.where(is_better, target), other_weight.where(is_better, weight)
            residual = other_residual.where(is_better, residual)
    size = weight.abs().clamp_min(1e-12)
    columns = (
        target.where(scale != 0, NO_TARGET).float(),
        weight * scale,
        log_probs.gather(1, target).clamp_min(-1e6),
        residual / size,
        gradient.sum(1, keepdim=True).abs() / size,
        log_probs.clamp_min(-1e6).std(1, keepdim=True),
    )
    return torch.cat(columns, dim=1).T


def _fit_without(left_out: Tensor, probs: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Fits a line to the other entries. How far that one falls below it, and the residual."""
    centred, own = [], []
    for values in (probs, gradient):
        others = values.scatter(1, left_out, 0)
        mean = others.sum(1, keepdim=True) / (values.size(1) - 1)
        centred.append(others.sub_(mean).scatter_(1, left_out, 0))
        own.append(values.gather(1, left_out) - mean)
    x, y = centred
    slope = (x * y).sum(1, keepdim=True) / (x * x).sum(1, keepdim=True).clamp_min(1e-30)
    return slope * own[0] - own[1], (y - slope * x).norm(dim=1, keepdim=True)


def _damping(weight: Tensor, log_prob: Tensor) -> float:
    """The slope of log weight against log probability, where the two go together.

    Cross-entropy weighs a target alike however likely it was: 0. Behind a second softmax, 1.
    """
    x, y = log_prob - log_prob.mean(), weight.clamp_min(1e-300).log()
    y = y - y.mean()
    together = (x @ y / (x.norm() * y.norm())).item()
    return (x @ y / (x @ x)).item() if math.isfinite(together) and together > 0.9 else 0.0
