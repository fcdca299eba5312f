"""What PyTorch's loss functions are given, and how exactly they compute."""

from typing import Any, Literal

import torch
from torch import Tensor

from .gradient import SCORED_POSITIONS, score_kind
from .hooks import Hooks, Listener, Loss
from .places import users_place
from .record import LossCall
from .tensors import SIXTEEN_BITS, dtype_name

Misuse = Literal["probabilities", "logits", "shapes"]
MIN_CLASSES_TO_ROUND = 32  # Fewer classes are a router's or a classifier's.


class LossWatcher(Listener):
    def __init__(self, hooks: Hooks) -> None:
        self.hooks, self.calls = hooks, hooks.record.loss_calls

    def after_loss(self, loss: Loss, result: Tensor) -> None:
        is_known = any(call.function == loss.function for call in self.calls)
        if is_known or not loss.input.requires_grad:
            return
        if loss.function == "log_softmax" and loss.input.size(-1) < MIN_CLASSES_TO_ROUND:
            return
        self.hooks.note_place("loss")
        call = LossCall(loss.function, users_place(), _misuse(loss), dtype=dtype_name(result))
        call.is_in_a_module = bool(self.hooks.stack)
        call.label_smoothing = loss.options.get("label_smoothing", 0.0)
        if result.dtype in SIXTEEN_BITS and loss.function in ("cross_entropy", "log_softmax"):
            is_class_first = loss.function == "cross_entropy" and loss.input.ndim > 1
            call.rounding = _rounding(loss.input.movedim(1, -1) if is_class_first else loss.input)
        self.calls.append(call)


@torch.no_grad()
def _rounding(scores: Tensor) -> float | None:
    """Computes some log-probabilities again in fp32, and returns the largest difference."""
    while scores.ndim > 2:
        scores = scores[0]
    rows = scores.detach()[:SCORED_POSITIONS]
    if rows.size(-1) < MIN_CLASSES_TO_ROUND:
        return None
    exact = rows.float().log_softmax(-1)
    return (exact.to(rows.dtype) - exact).nan_to_num(0, 0, 0).abs().max().item()


def _misuse(loss: Loss) -> Misuse | None:
    """Returns what the function was wrongly given."""
    name, input, target, _ = loss
    if name == "cross_entropy" and input.ndim > 1:
        is_squashed = score_kind(input.movedim(1, -1)) == "probabilities"
        return "probabilities" if is_squashed or _is_squashed(input) else None
    if name in ("cross_entropy", "binary_cross_entropy_with_logits"):
        return "probabilities" if _is_squashed(input) else None
    if name in ("nll_loss", "kl_div"):
        # Log-probabilities are never positive, whatever axis or part of them is passed.
        if input.max() <= 1e-3:
            return None
        return "probabilities" if input.min() >= 0 and input.max() <= 1 else "logits"
    if target is None:
        return None
    is_crossed = input.shape != target.shape and input.numel() == target.numel() > 1
    return "shapes" if is_crossed and input.shape[-1:] != target.shape[-1:] else None


def _is_squashed(scores: Tensor) -> bool:
    node: Any = scores.grad_fn
    while type(node).__name__.startswith(("View", "Squeeze", "Reshape", "ToCopy", "Select")):
        node = node.next_functions[0][0]
    return type(node).__name__.startswith(("Sigmoid", "Softmax"))
