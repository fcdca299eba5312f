"""Parameter counts. Our decoder's follow from formulas, and any other model is built to count."""

import functools
from typing import Any, NamedTuple

from stoker.config.settings import LoraSettings, ModelSettings
from stoker.models.building import meta_model
from stoker.models.lora import add_adapters, is_adapter
from stoker.models.native import size as native
from stoker.models.transformers.model import TransformersLM


class _Counts(NamedTuple):
    total: int
    embeddings_and_head: int
    block: int  # the mean, where blocks differ
    experts: int  # in such a block


def _counts(model: ModelSettings) -> _Counts:
    if not model.is_native:
        return _count_modules(_Key(model))
    return _Counts(
        native.parameter_count(model),
        native.embedding_and_head_parameter_count(model),
        native.block_parameter_count(model),
        native.expert_parameter_count(model),
    )


def parameter_count(model: ModelSettings) -> int:
    return _counts(model).total


def embedding_and_head_parameter_count(model: ModelSettings) -> int:
    """Counts the token and position embeddings, and the LM head."""
    return _counts(model).embeddings_and_head


def block_parameter_count(model: ModelSettings) -> int:
    return _counts(model).block


def expert_parameter_count(model: ModelSettings) -> int:
    """Counts the parameters of all the experts in one block."""
    return _counts(model).experts


def active_parameter_count(model: ModelSettings) -> int:
    """Counts the parameters that one token uses, leaving out an MoE's inactive experts."""
    experts, counts = model.experts or 1, _counts(model)
    inactive = experts - (model.active_experts or 1)
    return counts.total - model.layers * counts.experts * inactive // experts


def adapter_parameter_count(model: ModelSettings, lora: LoraSettings) -> int:
    """Counts what LoRA trains: the adapters, and the rows of `lora.token_ids`."""
    return _count_adapters(_Key(model), _Key(lora)) if lora.rank else 0


class _Key(str):
    """Settings as the key of a cache. They hold lists, and so have no hash of their own."""

    settings: Any

    def __new__(cls, settings: object) -> "_Key":
        key = super().__new__(cls, repr(settings))
        key.settings = settings
        return key


@functools.lru_cache(maxsize=16)  # The planner asks hundreds of times.
def _count_adapters(model: _Key, lora: _Key) -> int:
    adapted = add_adapters(meta_model(model.settings), lora.settings)
    return sum(p.numel() for name, p in adapted.named_parameters() if is_adapter(name))


@functools.lru_cache(maxsize=16)
def _count_modules(key: _Key) -> _Counts:
    model = TransformersLM(key.settings)
    blocks, layers = model.all_blocks(), key.settings.layers
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    tables = [
        p for name, p in trained.items() if model.parameter_role(name) in ("embedding", "head")
    ]
    in_blocks = {p for block in blocks for p in block.parameters()} - set(tables)
    return _Counts(
        sum(p.numel() for p in model.parameters()),
        sum(p.numel() for p in tables),
        sum(p.numel() for p in in_blocks) // layers,
        sum(p.numel() for block in blocks for p in model.expert_stacks(block)) // layers,
    )
