"""Hooks on the forward pass: activation sizes, attention logits, MoE routing, the first NaN."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode

from stoker.dtensor import (
    all_gather_objects,
    all_gather_stages,
    all_reduce_in_stage,
    local,
    merge_across_stages,
    rank_and_size,
    stage_group,
    stage_rank_and_size,
)
from stoker.monitor.selection import layer_of

QUERY_CHUNK_SIZE = 256


def main_tensor(output: Any) -> Tensor | None:
    """A module's floating-point output, or the first item of an output tuple or mapping."""
    while isinstance(output, tuple | list | Mapping) and output:
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    is_float = isinstance(output, Tensor) and output.is_floating_point()
    return local(output.detach()) if is_float else None


def is_training_pass() -> bool:
    """Whether a hook should record. Never under torch.compile, which would trace the hook."""
    return not torch.compiler.is_compiling() and torch.is_grad_enabled()


class ActivationScales:
    """Measures the RMS of each layer's output, until `hooks` is closed."""

    def __init__(
        self, layers: Mapping[str, nn.Module], device: torch.device, hooks: contextlib.ExitStack
    ) -> None:
        self._names = list(layers)
        self._sums = torch.zeros(len(layers), 2, device=device)  # (sum of squares, count)
        for index, layer in enumerate(layers.values()):
            hooks.enter_context(layer.register_forward_hook(functools.partial(self._add, index)))

    def _add(self, index: int, module: nn.Module, inputs: object, output: object) -> None:
        if is_training_pass() and (values := main_tensor(output)) is not None:
            square = torch.linalg.vector_norm(values, dtype=torch.float32).square()
            self._sums[index, 0] += square.to(self._sums.device)
            self._sums[index, 1] += values.numel()

    def read(self) -> dict[str, float]:
        """Returns the RMS over all micro-batches and ranks."""
        sums = zip(self._names, all_reduce_in_stage(self._sums).tolist(), strict=True)
        return merge_across_stages(
            {f"activation_rms/{name}": (square / n) ** 0.5 for name, (square, n) in sums if n}
        )


class AttentionLogits(TorchFunctionMode):
    """Finds each head's largest logit, by intercepting `scaled_dot_product_attention`."""

    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        head_shard: tuple[int, int],
        hooks: contextlib.ExitStack,
    ) -> None:
        """`head_shard` is (tensor-parallel rank, tensor-parallel size)."""
        super().__init__()
        self._head_shard = head_shard
        self._largest: dict[str, Tensor] = {}
        self._open_layers: list[str] = []
        for name, layer in layers.items():
            enter = functools.partial(self._enter, name)
            leave = functools.partial(self._leave, name)
            hooks.enter_context(layer.register_forward_pre_hook(enter))
            hooks.enter_context(layer.register_forward_hook(leave, always_call=True))

    def _enter(self, name: str, *_: object) -> None:
        if is_training_pass():
            self._open_layers.append(name)
            self.__enter__()

    def _leave(self, name: str, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._open_layers[-1:] == [name]:
            self._open_layers.pop()
            self.__exit__(None, None, None)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.scaled_dot_product_attention and self._open_layers:
            layer = self._open_layers[-1]
            largest = largest_logits(*args, **kwargs or {})
            # A layer may attend twice, with different numbers of heads.
            both = [largest, self._largest.get(layer, largest)]
            self._largest[layer] = pad_sequence(both, padding_value=-torch.inf).amax(1)
        return function(*args, **kwargs or {})

    def read(self) -> dict[str, float]:
        shard, shards = self._head_shard
        values, every_head = {}, []
        for name, local_maxima in self._largest.items():
            heads = local_maxima.new_full((shards, len(local_maxima)), -torch.inf)
            heads[shard] = local_maxima
            largest = all_reduce_in_stage(heads, dist.ReduceOp.MAX).flatten().tolist()
            values[name] = max(largest)
            values |= {f"{name}/head_{index}": value for index, value in enumerate(largest)}
            every_head += largest
        values = merge_across_stages(values)
        every_head = [value for stage in all_gather_stages(every_head) for value in stage]
        if every_head:
            values |= {"mean": sum(every_head) / len(every_head), "max": max(every_head)}
        return {f"max_attention_logit/{name}": value for name, value in values.items()}


@torch.no_grad()
def largest_logits(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Each head's largest unmasked logit. It takes `scaled_dot_product_attention`'s arguments."""
    if attn_mask is not None:
        attn_mask = attn_mask.expand(*query.shape[:-1], key.size(-2))
    if query.ndim < 4:  # a single head, with no axis of its own
        query, key = query.unsqueeze(-3), key.unsqueeze(-3)
        attn_mask = None if attn_mask is None else attn_mask.unsqueeze(-3)
    key = key.float().repeat_interleave(query.size(-3) // key.size(-3), dim=-3)
    largest = []  # One tensor of shape (heads,) for each chunk of queries.
    for start in range(0, query.size(-2), QUERY_CHUNK_SIZE):
        chunk = slice(start, start + QUERY_CHUNK_SIZE)
        with torch.autocast(query.device.type, enabled=False):
            scores = query[..., chunk, :].float() @ key.mT * (scale or query.size(-1) ** -0.5)
        if is_causal:
            scores += scores.new_full(scores.shape[-2:], -torch.inf).triu(start + 1)
        if attn_mask is not None:
            mask = attn_mask[..., chunk, :]
            scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        largest.append(scores.movedim(-3, 0).flatten(1).amax(1))
    return torch.stack(largest).amax(0)


@torch.no_grad()
def first_non_finite(model: nn.Module, replay: Callable[[], None] | None = None) -> dict[str, str]:
    """Finds the first NaN or infinity. Every rank must call it, and all get the same result.

    Returns the `module`, and `where` in it (weights, output or gradient), or {} if all is finite.
    `replay` repeats the step's forward passes. Without it only weights and gradients are checked.
    """
    named = list(model.named_parameters())
    bad_weights = [i for i, (_, p) in enumerate(named) if not local(p).isfinite().all()]
    bad_gradients = [
        i
        for i, (_, p) in enumerate(named)
        if p.grad is not None and not local(p.grad).isfinite().all()
    ]
    # Each suspect is (priority, pipeline stage, order, module, where), and the smallest is the
    # cause. Gradients are computed from the last module to the first, so their order is negated.
    stage = rank_and_size()[0] // stage_rank_and_size()[1]
    modules = [name.rpartition(".")[0] for name, _ in named]
    suspects = [(0, stage, i, modules[i], "weights") for i in bad_weights[:1]]
    suspects += [(2, -stage, -i, modules[i], "gradient") for i in bad_gradients[-1:]]
    if replay is not None:
        suspects += [(1, stage, i, name, "output") for i, name in _bad_outputs(model, replay)[:1]]
    first = min(itertools.chain(*all_gather_objects(suspects)), default=None)
    return {} if first is None else {"module": first[3], "where": first[4]}


def _bad_outputs(model: nn.Module, replay: Callable[[], None]) -> list[tuple[int, str]]:
    calls = []

    def check(name: str, module: nn.Module, inputs: object, output: object) -> None:
        values = main_tensor(output)
        if name or stage_group() is None:  # The root's output may come from another stage.
            calls.append((name, values is None or bool(values.isfinite().all())))

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(functools.partial(check, name)))
        replay()
    return [(order, name) for order, (name, finite) in enumerate(calls) if not finite]


class Router(NamedTuple):
    module: nn.Module
    experts: int
    top_k: int


def routers_of(model: nn.Module) -> dict[str, Router]:
    """Finds each MoE layer's router: a module named `router` or `gate` beside `experts`."""
    routers = {}
    for name, parent in model.named_modules():
        children: dict[str, Any] = dict(parent.named_children())
        router: Any = children.get("router", children.get("gate"))
        if "experts" in children and isinstance(getattr(router, "weight", None), Tensor):
            top_k = getattr(router, "top_k", None) or getattr(parent, "top_k", 1)
            routers[layer_of(f"{name}.router")] = Router(router, len(router.weight), top_k)
    return routers


class ExpertLoads:
    """Measures how evenly each router loads its experts, until `hooks` is closed."""

    def __init__(self, routers: Mapping[str, Router], hooks: contextlib.ExitStack) -> None:
        # Each layer's tensor is [*tokens routed to each expert, summed router entropy, tokens].
        self._sums = {
            layer: torch.zeros(router.experts + 2, device=next(router.module.parameters()).device)
            for layer, router in routers.items()
        }
        for layer, router in routers.items():
            add = functools.partial(self._add, self._sums[layer], router)
            hooks.enter_context(router.module.register_forward_hook(add))

    def _add(
        self, sums: Tensor, router: Router, module: nn.Module, inputs: object, output: object
    ) -> None:
        scores = main_tensor(output) if is_training_pass() else None
        if scores is None or scores.size(-1) != router.experts:
            return
        scores = scores.float().flatten(0, -2)
        # A router may return logits or probabilities. In 16 bits, those sum to 1 only roughly.
        are_probabilities = (scores >= 0).all() & ((scores.sum(-1) - 1).abs() < 0.02).all()
        probabilities = torch.where(are_probabilities, scores, scores.softmax(-1))
        chosen = probabilities.topk(router.top_k).indices.flatten()
        sums.index_add_(0, chosen, sums.new_ones(len(chosen)))
        sums[-2] += torch.special.entr(probabilities).sum()
        sums[-1] += len(scores)

    def read(self) -> dict[str, float]:
        """A load of 1 is an even share. The entropy is in nats per token."""
        values = {}
        for layer, sums in self._sums.items():
            *choices, entropy, tokens = all_reduce_in_stage(sums).tolist()
            if tokens:
                even = sum(choices) / len(choices)
                values[f"expert_load_max/{layer}"] = max(choices) / even
                values[f"expert_load_min/{layer}"] = min(choices) / even
                values[f"idle_experts/{layer}"] = choices.count(0)
                values[f"router_entropy/{layer}"] = entropy / tokens
        return merge_across_stages(values)
