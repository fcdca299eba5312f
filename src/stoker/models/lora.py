"""LoRA: each frozen matrix W computes W + scale * B @ A, and only A and B train.

A is [rank, in] and B is [out, rank]. Single rows of the embedding and LM head can train too, such
as those of new tokens. DoRA (Liu et al., 2024) also rescales each row of the sum.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from stoker import console
from stoker.config.settings import LoraSettings
from stoker.device import on_device
from stoker.dtensor import local
from stoker.errors import StokerError
from stoker.i18n import Message
from stoker.models.causal_lm import CausalLM
from stoker.models.layers import AutocastLinear, GroupedLinear, Head, Linear
from stoker.models.weights import Model, Weights, seeded_normal_
from stoker.runs.checkpoints import named_weights

# Our name for each projection, and the one that most of Transformers' classes use.
PROJECTION_NAMES = {
    **{"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "o_proj"},
    **{"gate": "gate_proj", "up": "up_proj", "down": "down_proj"},
}


class LoraLinear(nn.Module):
    """A mixin for any linear layer, which keeps the names of its weights and so loads unchanged."""

    lora_a: Linear
    lora_b: Linear
    lora_dropout: nn.Dropout
    lora_scale: float
    # DoRA trains the length of each row. This is its change, so that it starts at zero like B.
    lora_magnitude: nn.Parameter | None

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        if not self.lora_scale:
            return y
        dropped = self.lora_dropout(x)
        delta = self.lora_b(self.lora_a(dropped) * self.lora_scale)
        if self.lora_magnitude is None:
            return y + delta
        frozen = y if dropped is x else super().forward(dropped)
        if (bias := getattr(self, "bias", None)) is not None:
            frozen = frozen - bias.to(y.dtype)
        factors = self.row_factors(frozen_matrix(self))
        return y + ((factors - 1) * frozen + factors * delta).to(y.dtype)

    def row_factors(self, matrix: Tensor) -> Tensor:
        """DoRA's factor for each row of W + scale * B @ A. The norm gets no gradient."""
        with torch.no_grad():
            update = self.lora_b.weight @ self.lora_a.weight
            norms = (matrix + self.lora_scale * update.float()).norm(dim=1)
            lengths = torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32)
        return (lengths + self.lora_magnitude) / norms.clamp(min=1e-12)


@functools.cache
def _with_lora(base: type) -> type:
    return type(f"Lora{base.__name__}", (LoraLinear, base), {})


def is_transposed(layer: nn.Module) -> bool:
    """Transformers' `Conv1D` stores its matrix as [in, out]."""
    return not isinstance(layer, nn.Linear | GroupedLinear)


def frozen_matrix(layer: Any) -> Tensor:
    """Returns W, [out, in], dequantised if need be."""
    if isinstance(layer, Linear):
        return layer.matrix()
    return layer.weight.T if is_transposed(layer) else layer.weight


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
        return _merged_weight(self)


class LoraHead(Head):
    token_ids: list[int]
    lora_rows: nn.Parameter
    lora_scale = 1.0
    # It is in a tuple, so that the embedding is not registered as a child of the head.
    tied_to: tuple[LoraEmbedding, ...] = ()

    def matrix(self) -> Tensor:
        if self.tied_to:
            return self.tied_to[0].matrix()
        return _merged_weight(self)


def row_deltas(embedding: Any, tokens: Tensor) -> Tensor:
    """Returns what a `LoraEmbedding` adds to each token's frozen row: [batch, time, width]."""
    one_hot = tokens[..., None] == on_device(embedding.token_ids, tokens.device)
    return one_hot.to(embedding.lora_rows.dtype) @ embedding.lora_rows * embedding.lora_scale


def _add_to_rows(weight: Tensor, ids: list[int], deltas: Tensor) -> Tensor:
    return weight.index_add(0, on_device(ids, weight.device), deltas.to(weight.dtype))


@contextlib.contextmanager
def with_trained_rows(embedding: Any, head: Any) -> Iterator[None]:
    """For Transformers' classes: within the block, each `weight` includes its trained rows."""
    is_tied, replaced = head.weight is embedding.weight, {}
    for table in filter(lambda table: hasattr(table, "lora_rows"), (embedding, head)):
        replaced[table] = _merged_weight(table)
    if is_tied and replaced:
        replaced[head] = replaced[embedding]
    for table, weight in replaced.items():
        vars(table)["weight"] = weight  # Python finds this before `nn.Module` finds the parameter.
    try:
        yield
    finally:
        for table in replaced:
            del vars(table)["weight"]


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def base_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Returns the weights that a pretrained model has, without LoRA's adapters."""
    return {name: p for name, p in named_weights(model).items() if not is_adapter(name)}


def freeze(model: Model, dtype: torch.dtype) -> Model:
    """Freezes a model on the meta device, and gives its matrices `dtype` in place of fp32."""
    model.requires_grad_(False)
    for name, parameter in list(model.named_parameters()):
        if parameter.ndim >= 2:
            module_name, _, kind = name.rpartition(".")
            cast = nn.Parameter(parameter.to(model.storage_dtype(name, dtype)), requires_grad=False)
            setattr(model.get_submodule(module_name), kind, cast)
    model.tie_weights()
    return model


def add_adapters(
    model: Model, lora: LoraSettings, frozen_dtype: torch.dtype = torch.float32
) -> Model:
    """Adds adapters to a model on the meta device. It does nothing if `lora.rank` is 0."""
    if not lora.rank:
        return model
    freeze(model, frozen_dtype)
    candidates = model.lora_layers()
    for layer in _targeted(candidates, target_names(lora)):
        _adapt(layer, lora)
    if lora.quantize == "nf4":
        for layer in candidates:
            if isinstance(layer, Linear):
                layer.make_quantized()
    if lora.token_ids:
        _adapt_rows(model, lora.token_ids)
    return model


def target_names(lora: LoraSettings) -> list[str]:
    """`lora.targets`, however they were typed. No names mean all layers."""
    names = ",".join(lora.targets or ()).lower().replace(",", " ").split()
    return [] if {"all", "all-linear"} & set(names) else names


def _targeted(candidates: dict[nn.Module, set[str]], targets: Collection[str]) -> list[nn.Module]:
    """As in PEFT, a target is the end of a layer's name."""
    matches = {
        target: {
            layer
            for layer, names in candidates.items()
            if any(f".{name}".lower().endswith(f".{target}") for name in names)
        }
        for target in targets
    }
    chosen = set().union(*matches.values()) if targets else set(candidates)
    missed = ", ".join(name for name in targets if not matches[name])
    known = sorted({name.rpartition(".")[2] for names in candidates.values() for name in names})
    problem = Message(
        "The model has no matrix among lora.targets ({targets}). It has {known}.",
        targets=missed,
        known=", ".join(known),
    )
    if not chosen:
        raise StokerError(problem)
    if missed:  # One list often serves several models.
        console.note_once(problem)
    return [layer for layer in candidates if layer in chosen]


def _adapt(layer: Any, lora: LoraSettings) -> None:
    """Changes the layer in place, since tensor parallelism has already hooked it."""
    outputs, inputs = frozen_matrix(layer).shape[-2:]
    make_linear: Callable[[int, int], nn.Module]
    if isinstance(layer, GroupedLinear):
        if lora.dora:
            raise StokerError(
                "lora.dora does not work on experts. Add --lora.targets query key value output."
            )
        make_linear = functools.partial(GroupedLinear, layer.experts)
        layer.__class__ = LoraExperts
    else:
        make_linear = functools.partial(
            Linear if type(layer) is Linear else AutocastLinear, bias=False
        )
        layer.__class__ = _with_lora(layer.__class__)
    with torch.device("meta"):
        layer.lora_a, layer.lora_b = make_linear(inputs, lora.rank), make_linear(lora.rank, outputs)
        layer.lora_magnitude = nn.Parameter(torch.empty(outputs)) if lora.dora else None
    layer.lora_dropout, layer.lora_scale = nn.Dropout(lora.dropout), lora.scale


def _adapt_rows(model: Any, ids: list[int]) -> None:
    embedding, head = model.embedding_layer, model.head_layer
    for table, lora_class in (embedding, LoraEmbedding), (head, LoraHead):
        if not isinstance(table.weight, nn.Parameter):  # It is on another stage of a pipeline.
            continue
        if model.settings.is_native:  # Transformers' classes use `with_trained_rows`.
            table.__class__ = lora_class
        table.token_ids, table.lora_scale = ids, 1.0
        if table is head and model.settings.tied:
            head.tied_to = (embedding,)
        else:
            rows = torch.empty(len(ids), table.weight.size(1), device="meta")
            table.lora_rows = nn.Parameter(rows)


@torch.no_grad()
def init_adapters(model: nn.Module, seed: int) -> None:
    for name, parameter in model.named_parameters():
        if name.endswith(".lora_a.weight"):  # A has the variance of PEFT's Kaiming uniform.
            std = 1 / math.sqrt(3 * parameter.size(-1))
            seeded_normal_(parameter, std, seed, name.removesuffix(".lora_a.weight"))
        elif is_adapter(name):  # B is zero, so that the adapters start as a no-op.
            local(parameter).zero_()


def trained_tables(model: nn.Module) -> Weights:
    """Yields the embedding and an untied LM head, merged, if they have rows that train."""
    modules = model.named_modules()
    return ((name, _merged_weight(m).detach()) for name, m in modules if hasattr(m, "lora_rows"))


def adapted(model: nn.Module) -> Iterator[tuple[str, LoraLinear | LoraExperts]]:
    modules = model.named_modules()
    return ((name, m) for name, m in modules if isinstance(m, LoraLinear | LoraExperts))


@torch.no_grad()
def merged_weights(
    model: CausalLM, loaded: Callable[[str], AbstractContextManager[object]] = nullcontext
) -> Weights:
    """Yields the weights with the adapters merged into them.

    Each module is read within `loaded(its name)`, so a caller can hold one in memory at a time.
    """
    names = list(base_parameters(model))
    for module_name, weight_names in itertools.groupby(names, lambda n: n.rpartition(".")[0]):
        module: Any = model.get_submodule(module_name)
        with loaded(module_name):
            for name in weight_names:
                if (kind := name.rpartition(".")[2]) == "weight":
                    yield name, _merged_weight(module)
                elif not (kind == "scales" and isinstance(module, Linear)):
                    yield name, getattr(module, kind)


def _merged_weight(module: Any) -> Tensor:
    if hasattr(module, "lora_rows"):
        return _add_to_rows(module.weight, module.token_ids, module.lora_rows * module.lora_scale)
    if not isinstance(module, LoraLinear | LoraExperts):
        return module.matrix() if isinstance(module, Linear) else module.weight
    matrix = frozen_matrix(module)
    merged = matrix.add(module.lora_b.weight @ module.lora_a.weight, alpha=module.lora_scale)
    if isinstance(module, LoraLinear) and module.lora_magnitude is not None:
        merged = merged * module.row_factors(matrix)[:, None]
    return merged.T if is_transposed(module) else merged
