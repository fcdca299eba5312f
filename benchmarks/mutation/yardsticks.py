"""Held-out losses that a leak cannot lower: the model is never shown the token that it predicts."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

Predict = Callable[[torch.Tensor], torch.Tensor]  # Tokens (rows, length) -> the next one's logits.


def windows(tokens: torch.Tensor, length: int, count: int = 128) -> torch.Tensor:
    """Rows far apart, so that a model which mixes rows finds no answer in another."""
    starts = torch.linspace(0, len(tokens) - length, count).long()
    return tokens[starts[:, None] + torch.arange(length)].long()


def prefix_loss(predict: Predict, rows: torch.Tensor, scored: torch.Tensor | None = None) -> float:
    """The mean loss of the `scored` tokens (default: all), each from the tokens before it."""
    losses, context = [], 0
    for end in range(1, rows.shape[1]):
        keep = slice(None) if scored is None else scored[:, end]
        prefixes, targets = rows[keep, :end], rows[keep, end]
        if not len(targets):
            continue
        try:
            logits = predict(prefixes)
            context = end
        except (RuntimeError, IndexError):
            # A mutant with a shorter context is still a model: it reads what fits.
            if not context:
                raise
            logits = predict(prefixes[:, -context:])
        losses.append(F.cross_entropy(logits, targets, reduction="none"))
    return torch.cat(losses).mean().item()
