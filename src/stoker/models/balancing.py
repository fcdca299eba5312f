"""The load-balancing loss of a mixture of experts (MoE), for either kind of model."""

from typing import Any

import torch
from torch import Tensor

from stoker.data.batches import MicroBatch
from stoker.dtensor import all_reduce_in_stage
from stoker.models.causal_lm import AuxiliaryLoss


class RouterLoad:
    """One router's statistics, which `LoadBalancing` sets up. Each is [experts]."""

    load: Tensor  # each expert's share of the tokens in the previous step
    choices: Tensor  # the tokens routed to each expert so far in this step
    probabilities: Tensor  # the router's probabilities, summed over this step's tokens
    balance_scale = 0.0

    def with_balancing_loss(self, probabilities: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Returns `probabilities`, [tokens, experts]. `weights` is what each token counts for."""
        return _BalancingLoss.apply(probabilities, chosen, weights, self)


class _BalancingLoss(torch.autograd.Function):
    """In the backward pass, adds the balancing loss's gradient and counts the router's choices.

    Counting there is exact, since activation checkpointing repeats the forward pass only.
    """

    @staticmethod
    def forward(
        ctx: Any, probabilities: Tensor, chosen: Tensor, weights: Tensor, layer: RouterLoad
    ) -> Tensor:
        ctx.save_for_backward(probabilities, chosen, weights)
        ctx.layer = layer
        return probabilities.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (probabilities, chosen, weights), layer = ctx.saved_tensors, ctx.layer
        layer.choices += weights @ torch.zeros_like(probabilities).scatter_(1, chosen, 1.0)
        layer.probabilities += weights @ probabilities
        return grad.addr(weights, layer.load, alpha=layer.balance_scale), None, None, None


class LoadBalancing(AuxiliaryLoss):
    """The auxiliary loss that spreads tokens evenly over the experts (Fedus et al., 2021).

    It is experts x sum(load x mean probability), averaged over the layers, and is 1 when the load
    is even. The load is that of the previous step, on all ranks. That makes the loss a plain sum
    over tokens, so neither gradient accumulation nor parallelism changes it. Only positions that
    have a target count.
    """

    def __init__(
        self,
        layers: dict[str, RouterLoad],
        layer_count: int,
        experts: int,
        device: torch.device,
        weight: float,
        share: float,
    ) -> None:
        """`weight` is the loss's coefficient. Ranks' metrics are summed, so each logs a `share`.

        `layer_count` counts the routers on all stages of a pipeline.
        """
        self.layers, self.layer_count, self.experts = layers, layer_count, experts
        self.coefficient, self.share = weight, share
        # [(load, choices, probabilities), layers, experts]. Each layer holds views of it.
        self.statistics = torch.zeros(3, len(self.layers), self.experts, device=device)
        for layer, *views in zip(self.layers.values(), *self.statistics, strict=True):
            layer.load, layer.choices, layer.probabilities = views

    def state_dict(self) -> dict[str, Tensor]:
        return {f"balancing.{name}.load": layer.load for name, layer in self.layers.items()}

    def start_step(self, micro_batches: list[MicroBatch], scale: float) -> list[MicroBatch]:
        self.statistics[1:] = 0
        for layer in self.layers.values():
            layer.balance_scale = self.coefficient * scale * self.experts / self.layer_count
        return list(map(_with_token_weights, micro_batches))

    def end_step(self) -> dict[str, Tensor]:
        """Updates the load, and returns this rank's share of the loss under that new load."""
        totals = all_reduce_in_stage(self.statistics[1:].clone())
        load, probabilities = totals / totals.sum(-1, keepdim=True)
        is_valid = probabilities.isfinite().all(-1, keepdim=True)  # no NaN, and some targets
        self.statistics[0] = load.where(is_valid, self.statistics[0])
        loss = (load * probabilities).nansum() * self.experts / self.layer_count
        return {"balance_loss": loss * self.share}


def _with_token_weights(micro_batch: MicroBatch) -> MicroBatch:
    length, indices = micro_batch.tokens.numel(), micro_batch.target_indices
    weights = torch.ones(length) if indices is None else indices.bincount(minlength=length).float()
    return micro_batch._replace(documents=micro_batch.documents._replace(token_weights=weights))
