"""AdamW for 8-bit moments or bf16 weights. Where all is fp32, PyTorch's fused one is faster."""

from collections.abc import Iterable
from typing import Any

import torch

from stoker.dtensor import local
from stoker.optim.lean import SECOND_MOMENT, LeanOptimizer, as_rows, pieces


class LeanAdamW(LeanOptimizer):
    moments = ("exp_avg", SECOND_MOMENT)

    def __init__(
        self, params: Iterable[Any], betas: tuple[float, float], eps: float, state_bits: int
    ) -> None:
        super().__init__(params, {"lr": 0.0, "weight_decay": 0.0}, state_bits)
        self.betas, self.eps = betas, eps
        for weight, state in self.state.items():
            state["step"] = torch.zeros((), device=weight.device)

    def update(self, weights: list[Any], group: dict[str, Any]) -> None:
        (beta1, beta2), lr = self.betas, group["lr"]
        for weight in weights:
            step = self.state[weight]["step"].add_(1 - self.found_inf)
            step_size, correction = lr / (1 - beta1**step), 1 - beta2**step
            gradients = as_rows(local(weight.grad).contiguous())
            for rows in pieces(weight):
                gradient = gradients[rows].float()
                mean, square = (self.read_moment(weight, key, rows) for key in self.moments)
                if self.is_quantized(weight):
                    # If rounding took it to zero and not the mean, the step would be mean / eps.
                    square = square.maximum(mean.square().mul_(_least_ratio(beta1, beta2)))
                mean, square = mean.lerp(gradient, 1 - beta1), square.lerp(gradient**2, 1 - beta2)
                for key, values in zip(self.moments, (mean, square), strict=True):
                    self.write_moment(weight, key, rows, values)
                denominator = square.div_(correction).sqrt_().add_(self.eps)
                change = mean.div_(denominator).mul_(-step_size)
                self.add_to_weight(weight, rows, change, lr * group["weight_decay"])


def _least_ratio(beta1: float, beta2: float) -> float:
    """By Cauchy-Schwarz, no gradients make the second moment less than this times the mean²."""
    return (1 - beta2) * (1 - beta1**2 / beta2) / (1 - beta1) ** 2 if beta1**2 < beta2 else 0.0
