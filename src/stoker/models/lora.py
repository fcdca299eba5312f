"""LoRA: each frozen matrix W computes W + scale * B @ A, and only A and B train.

A is [rank, in] and B is [out, rank]. Single rows of the embedding and LM head can train too, such
as those of new tokens.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from stoker.config.settings import LoraSettings
from stoker.device import on_device
from stoker.errors import StokerError
from stoker.models.layers import Head, Linear
from stoker.models.native.decoder import Decoder, base_parameters
from stoker.models.native.experts import GroupedLinear


class LoraLinear(Linear):
    """Keeps the names `weight` and `bias`, so that the base model's weights load unchanged."""

    lora_a: Linear
    lora_b: Linear
    lora_dropout: nn.Dropout
    lora_scale: float

    def forward(self, x: Tensor) -> Tensor:
        delta = self.lora_b(self.lora_a(self.lora_dropout(x)) * self.lora_scale)
        return super().forward(x) + delta


class LoraExperts(GroupedLinear):
    """Each expert's matrix has an adapter of its own."""

    lora_a: GroupedLinear
    lora_b: GroupedLinear
    lora_dropout: nn.Dropout
    lora_scale: float

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        low_rank = self.lora_a(self.lora_dropout(rows), counts) * self.lora_scale
        return super().forward(rows, counts) + self.lora_b(low_rank, counts)


class LoraEmbedding(nn.Embedding):
    """Only the rows of `token_ids` train. `lora_rows` is added to the frozen rows."""

    token_ids: list[int]
    lora_rows: nn.Parameter
    lora_scale = 1.0

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens) + row_deltas(self, tokens)

    def matrix(self) -> Tensor:
        return _add_to_rows(self.weight, self.token_ids, self.lora_rows * self.lora_scale)


class LoraHead(Head):
    token_ids: list[int]
    lora_rows: nn.Parameter
    lora_scale = 1.0
    # It is in a tuple, so that the embedding is not registered as a child of the head.
    tied_to: tuple[LoraEmbedding, ...] = ()

    def matrix(self) -> Tensor:
        if self.tied_to:
            return self.tied_to[0].matrix()
        return _add_to_rows(self.weight, self.token_ids, self.lora_rows * self.lora_scale)


def row_deltas(embedding: Any, tokens: Tensor) -> Tensor:
    """Returns what a `LoraEmbedding` adds to each token's frozen row: [batch, time, width]."""
    one_hot = tokens[..., None] == on_device(embedding.token_ids, tokens.device)
    return one_hot.to(embedding.lora_rows.dtype) @ embedding.lora_rows * embedding.lora_scale


def _add_to_rows(weight: Tensor, ids: list[int], deltas: Tensor) -> Tensor:
    return weight.index_add(0, on_device(ids, weight.device), deltas.to(weight.dtype))


def freeze(model: Decoder, dtype: torch.dtype) -> Decoder:
    """Freezes a model on the meta device, and gives its matrices `dtype` in place of fp32."""
    model.requires_grad_(False)
    for module in model.modules():
        if isinstance(weight := getattr(module, "weight", None), Tensor) and weight.ndim >= 2:
            module.weight = nn.Parameter(weight.to(dtype), requires_grad=False)
    model.tie_weights()
    return model


def add_adapters(
    model: Decoder, lora: LoraSettings, frozen_dtype: torch.dtype = torch.float32
) -> Decoder:
    """Adds adapters to a model on the meta device. It does nothing if `lora.rank` is 0."""
    if not lora.rank:
        return model
    freeze(model, frozen_dtype)
    if lora.quantize == "nf4":
        for module in model.modules():
            if isinstance(module, Linear):
                module.make_quantized()
    targets = lora.targets or ("query", "key", "value", "output", "gate", "up", "down")
    layers = [m for name, m in model.named_modules() if name.rpartition(".")[2] in targets]
    if not layers:
        raise StokerError(
            "The model has no matrix among lora.targets ({targets}).", targets=", ".join(targets)
        )
    for linear in layers:
        # The module is changed in place, since tensor parallelism has already hooked it.
        make_linear: Callable[[int, int], nn.Module] = functools.partial(Linear, bias=False)
        if isinstance(linear, GroupedLinear):
            make_linear = functools.partial(GroupedLinear, linear.experts)
        linear.__class__ = LoraLinear if isinstance(linear, Linear) else LoraExperts
        with torch.device("meta"):
            linear.lora_a = make_linear(linear.in_features, lora.rank)
            linear.lora_b = make_linear(lora.rank, linear.out_features)
        linear.lora_dropout, linear.lora_scale = nn.Dropout(lora.dropout), lora.scale
    if lora.token_ids:
        _adapt_rows(model, lora.token_ids)
    return model


def _adapt_rows(model: Decoder, ids: list[int]) -> None:
    embedding: Any = model.embedding
    head: Any = model.head
    for module, lora_class in (embedding, LoraEmbedding), (head, LoraHead):
        if not isinstance(module.weight, nn.Parameter):  # It is on another stage of a pipeline.
            continue
        module.__class__, module.token_ids = lora_class, ids
        if module is head and model.settings.tied:
            head.tied_to = (embedding,)
        else:
            rows = torch.empty(len(ids), model.settings.width, device="meta")
            module.lora_rows = nn.Parameter(rows)


def lora_embeddings(model: Decoder) -> dict[str, LoraEmbedding | LoraHead]:
    """Returns the embedding and an untied LM head, if they have rows that train."""
    modules: Iterator[tuple[str, Any]] = model.named_children()
    return {name: module for name, module in modules if hasattr(module, "lora_rows")}


def adapted(model: Decoder) -> Iterator[tuple[str, LoraLinear | LoraExperts]]:
    modules = model.named_modules()
    return ((name, m) for name, m in modules if isinstance(m, LoraLinear | LoraExperts))


@torch.no_grad()
def merged_weights(
    model: Decoder, loaded: Callable[[str], AbstractContextManager[object]] = nullcontext
) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights with the adapters merged into them.

    Each module is read within `loaded(its name)`, so a caller can hold one in memory at a time.
    """
    names = [name for name in base_parameters(model) if not name.endswith(".scales")]
    for module_name, parameter_names in itertools.groupby(names, lambda n: n.rpartition(".")[0]):
        module: Any = model.get_submodule(module_name)
        with loaded(module_name):
            for name in parameter_names:
                is_weight = name.endswith(".weight")
                yield name, _merged_weight(module) if is_weight else model.get_parameter(name)


def _merged_weight(module: Any) -> Tensor:
    weight = module.matrix() if hasattr(module, "matrix") else module.weight
    if isinstance(module, LoraLinear | LoraExperts):
        return weight.add(module.lora_b.weight @ module.lora_a.weight, alpha=module.lora_scale)
    return weight
