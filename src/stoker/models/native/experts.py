"""A mixture of experts (MoE): a router sends each token to a few of many MLPs. None is dropped."""

from typing import Any

import torch
from torch import Tensor, nn

from stoker.config.settings import ModelSettings
from stoker.data.batches import MicroBatch
from stoker.dtensor import all_reduce_in_stage, local
from stoker.kernels.matmul import grouped_linear
from stoker.models.causal_lm import AuxiliaryLoss, CausalLM
from stoker.models.layers import ACTIVATIONS, CastWeight


class GroupedLinear(CastWeight, nn.Module):
    """A matrix for each expert, as one tensor of [experts, outputs, inputs]."""

    def __init__(self, experts: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.experts, self.in_features, self.out_features = experts, in_features, out_features
        self.weight = nn.Parameter(torch.empty(experts, out_features, in_features))

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        weight = local(self.cast_weight())  # this rank's experts, or its part of each
        return grouped_linear(rows.to(weight.dtype), weight, counts)


class Experts(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        count, width, ffn_width = settings.experts or 0, settings.width, settings.ffn_width
        self.gate = GroupedLinear(count, width, ffn_width)
        self.up = GroupedLinear(count, width, ffn_width)
        self.down = GroupedLinear(count, ffn_width, width)
        self.activation = ACTIVATIONS[settings.activation]

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        """`rows` is [routed tokens, width], sorted by expert. `counts` is the rows per expert."""
        return self.down(self.activation(self.gate(rows, counts)) * self.up(rows, counts), counts)


class Router(nn.Module):
    """Scores the experts for each token. It computes in fp32, since rounded logits would tie."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.top_k = settings.active_experts or 1
        self.weight = nn.Parameter(torch.empty(settings.experts or 0, settings.width))

    def forward(self, x: Tensor) -> Tensor:
        return x.float() @ self.weight.float().T  # [tokens, experts]


class MixtureOfExperts(nn.Module):
    # `LoadBalancing` sets these statistics. Each is [experts].
    load: Tensor  # each expert's share of the tokens in the previous step
    choices: Tensor  # the tokens routed to each expert so far in this step
    probabilities: Tensor  # the router's probabilities, summed over this step's tokens

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.router, self.experts = Router(settings), Experts(settings)
        self.normalizes = settings.normalize_routing
        self.balance_scale = 0.0

    def forward(self, x: Tensor, token_weights: Tensor | None = None) -> Tensor:
        """`token_weights` is what each token counts for in the balancing loss."""
        flat = x.flatten(0, 1)  # [tokens, width]
        gates, order, counts = self._route(flat, token_weights)
        return self.mix(flat, gates, order, counts).view_as(x)

    @torch.compiler.disable
    def _route(self, x: Tensor, token_weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the gates, the order that sorts all choices by expert, and choices per expert."""
        probabilities = self.router(x).softmax(-1)  # [tokens, experts]
        chosen = probabilities.detach().topk(self.router.top_k).indices  # [tokens, top_k]
        if token_weights is not None:
            probabilities = _BalancingLoss.apply(probabilities, chosen, token_weights, self)
        gates = probabilities.gather(1, chosen)  # [tokens, top_k]
        if self.normalizes:
            gates = gates / gates.sum(-1, keepdim=True)
        chosen = chosen.flatten()
        order = chosen.argsort(stable=True)  # [tokens * top_k]
        counts = chosen.new_zeros(probabilities.size(1))  # [experts]
        counts.index_add_(0, chosen, torch.ones_like(chosen))
        return gates, order, counts

    @torch.compiler.disable
    def mix(self, x: Tensor, gates: Tensor, order: Tensor, counts: Tensor) -> Tensor:
        """Runs each token through its experts, and sums their outputs weighted by `gates`."""
        inverse = order.argsort()
        # [tokens * top_k, width], sorted by expert
        outputs = self.experts(_Gather.apply(x, order // gates.size(1), inverse), counts)
        # [tokens, top_k, width]
        by_token = _Gather.apply(outputs, inverse, order).view(*gates.shape, x.size(1))
        return (by_token.to(x.dtype) * gates[..., None].to(x.dtype)).sum(1)


class _Gather(torch.autograd.Function):
    """An `index_select` that takes every row equally often. `inverse` lists where each row went.

    The backward pass is then a gather too, whereas `index_add` is not deterministic on a GPU.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse, ctx.copies = inverse, len(index) // len(rows)
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.index_select(0, ctx.inverse)
        return grad.unflatten(0, (-1, ctx.copies)).sum(1) if ctx.copies > 1 else grad, None, None


class _BalancingLoss(torch.autograd.Function):
    """In the backward pass, adds the balancing loss's gradient and counts the router's choices.

    Counting there is exact, since activation checkpointing repeats the forward pass only.
    """

    @staticmethod
    def forward(
        ctx: Any, probabilities: Tensor, chosen: Tensor, weights: Tensor, layer: MixtureOfExperts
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
        self, model: CausalLM, settings: ModelSettings, weight: float, share: float = 1
    ) -> None:
        """`weight` is the loss's coefficient. Ranks' metrics are summed, so each logs a `share`."""
        self.coefficient, self.share, self.experts = weight, share, settings.experts or 0
        self.layer_count = settings.layers
        modules = model.named_modules()
        self.layers = {name: m for name, m in modules if isinstance(m, MixtureOfExperts)}
        # [(load, choices, probabilities), layers, experts]. Each layer holds views of it.
        self.statistics = torch.zeros(3, len(self.layers), self.experts, device=model.device)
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
