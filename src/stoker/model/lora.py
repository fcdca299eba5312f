"""LoRA: a frozen matrix, plus a trainable low-rank product; and the rows of new tokens."""

import functools
import itertools
import typing
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from stoker.config.settings import LoraSettings, ModelSettings, Projection
from stoker.device import on_device
from stoker.errors import StokerError
from stoker.model.decoder import Decoder, base_parameters
from stoker.model.experts import GroupedLinear
from stoker.model.linear import Head, Linear

OF_THE_MLP = ("up", "down", "gate")


class AdaptedLinear(Linear):
    """Keeps the names `weight` and `bias`, so that the frozen model loads as it would without."""

    lora_a: Linear
    lora_b: Linear
    lora_dropout: nn.Dropout
    lora_scale: float

    def forward(self, x: Tensor) -> Tensor:
        change = self.lora_b(self.lora_a(self.lora_dropout(x)) * self.lora_scale)
        return super().forward(x) + change


class AdaptedExperts(GroupedLinear):
    """Each expert's matrix has an adapter of its own."""

    lora_a: GroupedLinear
    lora_b: GroupedLinear
    lora_dropout: nn.Dropout
    lora_scale: float

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        narrow = self.lora_a(self.lora_dropout(rows), counts) * self.lora_scale
        return super().forward(rows, counts) + self.lora_b(narrow, counts)


class AdaptedEmbedding(nn.Embedding):
    """The rows of `token_ids` train, as changes to the frozen ones."""

    token_ids: list[int]
    lora_rows: nn.Parameter
    lora_scale = 1.0

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens) + row_changes(self, tokens)

    def matrix(self) -> Tensor:
        return _with_rows(self.weight, self.token_ids, self.lora_rows * self.lora_scale)


class AdaptedHead(Head):
    token_ids: list[int]
    lora_rows: nn.Parameter
    lora_scale = 1.0
    # In a tuple, so that the embedding is not registered as a child of the head.
    tied_to: tuple[AdaptedEmbedding, ...] = ()

    def matrix(self) -> Tensor:
        if self.tied_to:
            return self.tied_to[0].matrix()
        return _with_rows(self.weight, self.token_ids, self.lora_rows * self.lora_scale)


def row_changes(embedding: Any, tokens: Tensor) -> Tensor:
    """What an adapted embedding adds to each token's frozen row."""
    one_hot = tokens[..., None] == on_device(embedding.token_ids, tokens.device)
    return one_hot.to(embedding.lora_rows.dtype) @ embedding.lora_rows * embedding.lora_scale


def _with_rows(weight: Tensor, ids: list[int], changes: Tensor) -> Tensor:
    return weight.index_add(0, on_device(ids, weight.device), changes.to(weight.dtype))


def freeze(model: Decoder, dtype: torch.dtype) -> Decoder:
    """For a model on the meta device. Matrices that never change need no fp32 master."""
    model.requires_grad_(False)
    for module in model.modules():
        if isinstance(weight := getattr(module, "weight", None), Tensor) and weight.ndim >= 2:
            module.weight = nn.Parameter(weight.to(dtype), requires_grad=False)
    model.tie()
    return model


def add_adapters(
    model: Decoder, lora: LoraSettings, frozen_dtype: torch.dtype = torch.float32
) -> Decoder:
    """Adds adapters to a model on the meta device. Does nothing at rank 0."""
    if not lora.rank:
        return model
    freeze(model, frozen_dtype)
    if lora.quantize == "nf4":
        for module in model.modules():
            if isinstance(module, Linear):
                module.make_quantized()
    targets = lora.targets or typing.get_args(Projection)
    chosen = [m for name, m in model.named_modules() if name.rpartition(".")[2] in targets]
    if not chosen:
        raise StokerError(f"The model has no matrix among lora.targets ({', '.join(targets)}).")
    for linear in chosen:
        # In place, since tensor parallelism has already put its hooks on the module.
        thin: Callable[[int, int], nn.Module] = functools.partial(Linear, bias=False)
        if isinstance(linear, GroupedLinear):
            thin = functools.partial(GroupedLinear, linear.experts)
        linear.__class__ = AdaptedLinear if isinstance(linear, Linear) else AdaptedExperts
        with torch.device("meta"):
            linear.lora_a = thin(linear.in_features, lora.rank)
            linear.lora_b = thin(lora.rank, linear.out_features)
        linear.lora_dropout, linear.lora_scale = nn.Dropout(lora.dropout), lora.scale
    if lora.token_ids:
        _adapt_rows(model, lora.token_ids)
    return model


def _adapt_rows(model: Decoder, ids: list[int]) -> None:
    embedding: Any = model.embedding
    head: Any = model.head
    for table, kind in (embedding, AdaptedEmbedding), (head, AdaptedHead):
        if not isinstance(table.weight, nn.Parameter):  # It is on another stage of a pipeline.
            continue
        table.__class__, table.token_ids = kind, ids
        if table is head and model.settings.tied:
            head.tied_to = (embedding,)
        else:
            rows = torch.empty(len(ids), model.settings.width, device="meta")
            table.lora_rows = nn.Parameter(rows)


def adapted_tables(model: Decoder) -> dict[str, AdaptedEmbedding | AdaptedHead]:
    """The embedding and an untied head, where they have rows that train."""
    modules: Iterator[tuple[str, Any]] = model.named_children()
    return {name: module for name, module in modules if hasattr(module, "lora_rows")}


def adapted(model: Decoder) -> Iterator[tuple[str, AdaptedLinear | AdaptedExperts]]:
    modules = model.named_modules()
    return ((name, m) for name, m in modules if isinstance(m, AdaptedLinear | AdaptedExperts))


@contextmanager
def adapters_off(model: Decoder) -> Iterator[Decoder]:
    """The model as it was before tuning, with no second copy of it."""
    modules: Iterator[Any] = model.modules()
    scales = {module: module.lora_scale for module in modules if hasattr(module, "lora_scale")}
    for module in scales:
        module.lora_scale = 0.0
    try:
        yield model
    finally:
        for module, scale in scales.items():
            module.lora_scale = scale


def adapter_parameter_count(model: ModelSettings, lora: LoraSettings) -> int:
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    other_sides = {"query": queries, "key": keys, "value": keys, "output": queries}
    other_sides |= dict.fromkeys(OF_THE_MLP[: 2 + model.is_gated], model.ffn_width)
    in_block = sum(
        lora.rank * (model.width + side) * ((model.experts or 1) if name in OF_THE_MLP else 1)
        for name, side in other_sides.items()
        if name in (lora.targets or other_sides)
    )
    rows = len(lora.token_ids or ()) * (1 if model.tied else 2)
    return (model.layers + model.query_layer) * in_block + rows * model.width


@torch.no_grad()
def merged_weights(
    model: Decoder, holding: Callable[[str], AbstractContextManager[object]] = nullcontext
) -> Iterator[tuple[str, Tensor]]:
    """The parameters of the plain model that computes what this one does.

    Each module is read within `holding(its name)`, which may give it its values for that long.
    """
    names = [name for name in base_parameters(model) if not name.endswith(".scales")]
    for owner, own_names in itertools.groupby(names, lambda name: name.rpartition(".")[0]):
        module: Any = model.get_submodule(owner)
        with holding(owner):
            for name in own_names:
                is_weight = name.endswith(".weight")
                yield name, _merged_weight(module) if is_weight else model.get_parameter(name)


def _merged_weight(module: Any) -> Tensor:
    weight = module.matrix() if hasattr(module, "matrix") else module.weight
    if isinstance(module, AdaptedLinear | AdaptedExperts):
        return weight.add(module.lora_b.weight @ module.lora_a.weight, alpha=module.lora_scale)
    return weight
