"""Parameter counts. Our decoder's follow from formulas, and any other model is built to count."""

import functools
from typing import Any, NamedTuple

from stoker.config.settings import ModelSettings, Settings, TrainSettings
from stoker.models.building import meta_model
from stoker.models.layers import Linear
from stoker.models.lora import is_adapter
from stoker.models.lora_stacks import LoraStacks
from stoker.models.native import size as native
from stoker.models.transformers.model import TransformersLM
from stoker.models.tuning import choose_trained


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


class TuningCounts(NamedTuple):
    trained: int  # with LoRA's adapters, and the rows of `lora.token_ids`
    trained_tables: int  # of those, in embeddings and an LM head that train fully
    frozen: int = 0
    quantized: int = 0  # of the frozen ones
    adapted_stacks: int = 0  # in the stacks of experts that have adapters, in one block


def tuning_counts(settings: Settings) -> TuningCounts:
    if settings.trains_all_weights:
        counts = _counts(settings.model)
        return TuningCounts(counts.total, counts.embeddings_and_head)
    train = TrainSettings(unfrozen=settings.train.unfrozen)
    return _count_tuned(_Key(Settings(model=settings.model, lora=settings.lora, train=train)))


class _Key(str):
    """Settings as the key of a cache. They hold lists, and so have no hash of their own."""

    settings: Any

    def __new__(cls, settings: object) -> "_Key":
        key = super().__new__(cls, repr(settings))
        key.settings = settings
        return key


@functools.lru_cache(maxsize=16)  # The planner asks hundreds of times.
def _count_tuned(key: _Key) -> TuningCounts:
    model = choose_trained(meta_model(key.settings.model), key.settings)
    trained = {name: p.numel() for name, p in model.named_parameters() if p.requires_grad}
    unfrozen = {name: count for name, count in trained.items() if not is_adapter(name)}
    tables = [name for name in unfrozen if model.parameter_role(name) in ("embedding", "head")]
    quantized = [m for m in model.modules() if isinstance(m, Linear) and m.is_quantized]
    experts = [m for m in model.modules() if isinstance(m, LoraStacks)]
    stacks = [sum(getattr(m, name).numel() for name in m.lora_stacks) for m in experts]
    return TuningCounts(
        sum(trained.values()),
        sum(unfrozen[name] for name in tables),
        parameter_count(key.settings.model) - sum(unfrozen.values()),
        sum(layer.in_features * layer.out_features for layer in quantized),
        max(stacks, default=0),
    )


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
