"""Reading what a loss really did from the gradient of the logits or of the last hidden state.

Under cross-entropy, with or without label smoothing and z-loss, the gradient of one position's
logits is a * softmax - b * one-hot - c. Its "weight" is b, the position's factor in the loss. An
all-zero gradient means no target. For a rejected answer, a and b are below zero.

A fused or chunked loss shows no logits. With an LM head W, the gradient of a position's last
hidden state is weight * (softmax - one-hot) @ W. So the target is the token t for which
softmax @ W - W[t] points along the gradient.
"""

import itertools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .record import Reading

# Logits are read in chunks, at about 40 bytes an element. Smaller chunks leave a GPU idle.
CHUNKS, MIN_ELEMENTS, MAX_ELEMENTS = 32, 1 << 20, 1 << 24
NO_TARGET = -1
MIN_CLASSES_TO_FIT = 8  # A line through fewer points would fit anything.

TRIAL_ROWS, SCORED_POSITIONS = 16, 256
# Temperatures and the factors that some families put on their logits.
SCALES = [2 ** (power / 4) for power in sorted(range(-20, 9), key=abs)]
GOOD_MISFIT, USABLE_MISFIT = 0.02, 0.35
TIE_BONUS = 0.02


class Fit(NamedTuple):
    """A reading, with each position's target and weight."""

    reading: Reading
    targets: Tensor
    weights: Tensor


def score_kind(scores: Tensor) -> str:
    """Whether a model's output is `logits`, `probabilities` or `log_probabilities`."""
    rows = scores.detach().flatten(0, -2)[:8].float()
    if rows.min() >= 0 and (rows.sum(1) - 1).abs().max() < 0.02:
        return "probabilities"
    return "log_probabilities" if rows.logsumexp(1).abs().max() < 0.02 else "logits"


def rows_at_once(rows: int, width: int) -> int:
    elements = min(max(rows * width // CHUNKS, MIN_ELEMENTS), MAX_ELEMENTS)
    return math.ceil(elements / width)


@torch.no_grad()
def read_loss(scores: Tensor, gradient: Tensor, signed: bool = True) -> Fit:
    kind = score_kind(scores)
    scores, gradient = scores.detach().flatten(0, -2), gradient.flatten(0, -2)
    size = rows_at_once(*scores.shape)
    with torch.autocast("cpu" if scores.is_cpu else "cuda", enabled=False):
        scale = _logit_scale(scores, gradient, signed) if kind == "logits" else 1.0
        chunks = zip(scores.split(size), gradient.split(size), strict=True)
        columns = [_read_rows(s if scale == 1 else s * scale, g, kind, signed) for s, g in chunks]
    fit = _summarise(torch.cat(columns, dim=1).cpu().double(), scores.size(1))
    fit.weights.div_(scale)
    fit.reading.weight, fit.reading.logit_scale = fit.reading.weight / scale, scale
    return fit


def _logit_scale(scores: Tensor, gradient: Tensor, signed: bool) -> float:
    """Finds a factor between the scores and their softmax, such as 1 / temperature.

    Away from the target, the gradient's logarithm is that factor times the score, plus a constant.
    """
    if scores.size(1) < MIN_CLASSES_TO_FIT:
        return 1.0
    rows = gradient.amax(1).float().topk(min(TRIAL_ROWS, len(scores))).indices
    scores, gradient = scores[rows].float(), gradient[rows].float()
    sizes, columns = gradient.abs().topk(min(SCORED_POSITIONS, scores.size(1)), dim=1)
    x, y = scores.gather(1, columns[:, 1:]), sizes[:, 1:].log()
    x, y = x - x.mean(1, keepdim=True), y - y.mean(1, keepdim=True)
    slope = ((x * y).sum(1) / x.square().sum(1)).nanmedian().nan_to_num(1.0).clamp(0.02, 50)
    misfits = (_read_rows(scores * s, gradient, "logits", signed)[3].median() for s in (1, slope))
    scale, as_is, scaled = torch.stack([slope, *misfits]).tolist()
    return scale if abs(scale - 1) > 0.02 and scaled < min(as_is / 4, GOOD_MISFIT) else 1.0


def _summarise(table: Tensor, classes: int) -> Fit:
    if not table.isfinite().all():
        return Fit(Reading(classes), torch.empty(0), torch.empty(0))
    targets, weight, log_prob, misfit, imbalance, spread = table[:, table[0] != NO_TARGET]
    reading = Reading(classes, count=len(targets))
    if len(targets):
        reading.loss = -log_prob.mean().item()
        reading.weight = weight.abs().median().item()
        reading.logit_std = spread.mean().item()
        reading.misfit, reading.imbalance = misfit.median().item(), imbalance.median().item()
        reading.damping = _damping(weight.abs(), log_prob)
    return Fit(reading, table[0].long(), table[1])


def _read_rows(scores: Tensor, gradient: Tensor, kind: str, signed: bool) -> Tensor:
    scores, gradient = scores.float(), gradient.float()
    logits = scores.clamp_min(1e-38).log() if kind == "probabilities" else scores
    log_probs = logits.log_softmax(1)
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
    if scores.size(1) < MIN_CLASSES_TO_FIT:
        target_prob = probs.gather(1, target)
        weight = -gradient.gather(1, target) / (1 - target_prob).clamp_min(1e-6)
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
    """Fits gradient = slope * probs + c to all classes but `left_out`.

    Returns how far `left_out` lies below the line (a target's weight), and the residual.
    """
    centred, left_out_values = [], []
    for values in (probs, gradient):
        others = values.scatter(1, left_out, 0)
        mean = others.sum(1, keepdim=True) / (values.size(1) - 1)
        centred.append(others.sub_(mean).scatter_(1, left_out, 0))
        left_out_values.append(values.gather(1, left_out) - mean)
    x, y = centred
    slope = (x * y).sum(1, keepdim=True) / (x * x).sum(1, keepdim=True).clamp_min(1e-30)
    residual = (y - slope * x).norm(dim=1, keepdim=True)
    return slope * left_out_values[0] - left_out_values[1], residual


@torch.no_grad()
def next_token_loss(logits: Tensor, tokens: Tensor) -> float | None:
    """The cross-entropy on some true next tokens, along whichever axis of the batch suits them."""
    if score_kind(logits) == "probabilities":
        return None
    losses = []
    for scores, ids in ((logits, tokens), (logits.transpose(0, 1), tokens.T)):
        positions = (ids[:, 1:] != ids[:, :-1]).nonzero()  # Padding repeats itself.
        row, column = positions[:: len(positions) // SCORED_POSITIONS + 1].T
        if len(row) >= TRIAL_ROWS:
            targets = ids[row, column + 1].long().clamp_max(scores.size(-1) - 1)[:, None]
            log_probs = scores[row, column].float().log_softmax(1)
            losses.append(-log_probs.gather(1, targets.to(scores.device)).mean().item())
    return min(losses, default=None)


def _damping(weight: Tensor, log_prob: Tensor) -> float:
    """The slope of log weight against the target's log-probability, or 0 if uncorrelated.

    Cross-entropy gives 0, since a target's weight is constant. A softmax applied twice gives 1.
    """
    x, y = log_prob - log_prob.mean(), weight.clamp_min(1e-300).log()
    y = y - y.mean()
    correlation = (x @ y / (x.norm() * y.norm())).item()
    return (x @ y / (x @ x)).item() if math.isfinite(correlation) and correlation > 0.9 else 0.0


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    module: nn.Module | None


@torch.no_grad()
def read_fused_loss(
    hidden: Tensor, gradient: Tensor, heads: list[Head], next_tokens: Tensor
) -> tuple[Head, Fit] | None:
    """Returns the head that explains the gradient, and what `read_loss` would; or None."""
    hidden, gradient = hidden.flatten(0, -2), gradient.flatten(0, -2)
    next_tokens = next_tokens.flatten().to(hidden.device)
    positions = gradient.any(1).nonzero()[:, 0]
    if not heads or not len(positions) or not gradient.isfinite().all():
        return None

    def read(rows: Tensor, head: Head, scale: float) -> Tensor:
        return _read_fused_rows(hidden[rows], gradient[rows], next_tokens[rows], head, scale)

    with torch.autocast("cpu" if hidden.is_cpu else "cuda", enabled=False):
        heads = [h._replace(weight=h.weight.to(hidden.device).float()) for h in heads]
        trial = positions[:: max(len(positions) // TRIAL_ROWS, 1)]
        best, head, scale = USABLE_MISFIT, None, 1.0
        for factor, candidate in itertools.product(SCALES, heads):
            misfit = read(trial, candidate, factor)[3].median().item()
            if misfit < best - GOOD_MISFIT / 4:
                best, head, scale = misfit, candidate, factor
            if best < GOOD_MISFIT:
                break
        if head is None:
            return None
        table = torch.zeros(6, len(hidden), dtype=torch.float64)
        table[0] = NO_TARGET
        chunks = positions.split(rows_at_once(len(positions), len(head.weight)))
        columns = torch.cat([read(rows, head, scale) for rows in chunks], dim=1)
        table[:, positions.cpu()] = columns.cpu().double()
    return head, _summarise(table, len(head.weight))


def _read_fused_rows(
    hidden: Tensor, gradient: Tensor, next_tokens: Tensor, head: Head, scale: float
) -> Tensor:
    """Returns the same columns as `_read_rows`, without the logits' gradient."""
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
    next_tokens = next_tokens.clamp(0, len(head.weight) - 1)
    candidates = torch.stack([next_tokens, log_probs.argmax(1), nearest], dim=1)
    offsets = mean[:, None] - head.weight[candidates]
    cosines = (F.normalize(offsets, dim=2, eps=1e-30) * direction[:, None]).sum(2)
    bonus = torch.linspace(TIE_BONUS, 0, 3, device=cosines.device)  # Built here, to avoid a sync.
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
