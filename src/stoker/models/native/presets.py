"""Named model sizes, and filling in the model settings that the user left out."""

import json
from dataclasses import replace
from typing import Any

from stoker.config.settings import ModelSettings, fill
from stoker.errors import StokerError
from stoker.models.native.families import FAMILIES
from stoker.models.native.size import parameter_count

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {"layers": 4, "width": 128, "vocab_size": 8192, "context": 256},
    "small": {"layers": 8, "width": 384, "vocab_size": 16384, "context": 512},
    "base": {"layers": 12, "width": 768, "vocab_size": 32768, "context": 1024},
    "gpt2-124m": {"arch": "gpt2", "layers": 12, "width": 768, "vocab_size": 50257, "context": 1024},
    "gqa-0.7b": {
        "arch": "llama",
        "layers": 27,
        "width": 1152,
        "heads": 8,
        "kv_heads": 2,
        "ffn_width": 4608,
        "vocab_size": 150_000,
        "context": 2048,
        "tied": True,
        "qkv_bias": True,
        "output_bias": True,
        "mlp_bias": True,
    },
    "gpt3-1.3b": {
        "arch": "gpt2",
        "layers": 24,
        "width": 2048,
        "heads": 32,
        "vocab_size": 51_200,
        "context": 2048,
    },
    "pangu-2.6b": {
        "arch": "pangu",
        "layers": 31,
        "width": 2560,
        "heads": 32,
        "vocab_size": 40_000,
        "context": 1024,
    },
}
MAX_PARAMETERS = 2 * 10**12


def preset_of(model: ModelSettings) -> dict[str, Any]:
    name = (model.preset or "tiny").lower()
    if name not in PRESETS:
        raise StokerError(
            "There is no preset {name!r}. The presets are {presets}.",
            name=name,
            presets=", ".join(PRESETS),
        )
    return PRESETS[name]


def complete_model(model: ModelSettings) -> ModelSettings:
    """Fills what is unset from the preset, then the family, then the width; and checks it all."""
    if model.transformers_config:  # Transformers' class has defaults and checks of its own.
        config = json.loads(model.transformers_config)
        vocab_size = (config.get("text_config") or config).get("vocab_size")
        return fill(model, attention_dropout=model.dropout, vocab_size=vocab_size)
    model = fill(model, backend="native", preset="tiny", **preset_of(model))
    model = fill(model, arch="qwen3")
    if model.arch not in FAMILIES:
        raise StokerError(
            "model.arch: expected one of {families}, not {arch!r}.",
            families=", ".join(FAMILIES),
            arch=model.arch,
        )
    model = fill(model, **FAMILIES[model.arch].settings)
    model = fill(model, heads=_default_heads(model), attention_dropout=model.dropout)
    model = replace(model, vocab_size=model.vocab_size + -model.vocab_size % model.vocab_multiple)
    if model.head_size is None and model.width % model.heads:
        divisors = [str(n) for n in range(1, min(model.width, 64) + 1) if model.width % n == 0]
        raise StokerError(
            "model.heads ({heads}) does not divide model.width ({width}). These do: {divisors}.",
            heads=model.heads,
            width=model.width,
            divisors=", ".join(divisors),
        )
    model = _complete_experts(model)
    # A gated MLP has three matrices; at 8/3 of the width it costs what a plain one does at 4.
    gated_width = -(-model.width // 24) * 64  # 8/3 of the width, rounded up to a multiple of 64
    # In a MoE, a token's experts divide that width among them, each taking a multiple of 16.
    gated_width = -(-gated_width // (16 * (model.active_experts or 1))) * 16
    model = fill(
        model,
        kv_heads=model.heads,
        head_size=model.width // model.heads,
        ffn_width=gated_width if model.is_gated else 4 * model.width,
    )
    if model.heads % model.kv_heads:
        raise StokerError(
            "model.kv_heads ({kv_heads}) does not divide model.heads ({heads}): each key/value "
            "head serves an equal group of query heads.",
            kv_heads=model.kv_heads,
            heads=model.heads,
        )
    if model.positions == "rope" and model.rope_size % 2:
        raise StokerError(
            "RoPE rotates pairs of values, so the head size must be even, and it is {size}. "
            "Change model.heads or model.width.",
            size=model.rope_size,
        )
    if model.rope_scaling != "none":
        model = _complete_rope_scaling(model)
    if parameter_count(model) > MAX_PARAMETERS:
        raise StokerError(
            "This model has {count:,} parameters; at most {limit:,} are supported.",
            count=parameter_count(model),
            limit=MAX_PARAMETERS,
        )
    return model


def _complete_experts(model: ModelSettings) -> ModelSettings:
    if not model.experts:
        if model.active_experts:
            raise StokerError(
                "model.active_experts needs model.experts, the number to choose from."
            )
        return model
    active = model.active_experts or min(2, model.experts)
    if active > model.experts:
        raise StokerError(
            "model.active_experts ({active}) is more than model.experts ({experts}).",
            active=active,
            experts=model.experts,
        )
    if not model.is_gated or model.mlp_bias:
        raise StokerError(
            "Experts are gated MLPs with no biases. Use --model.arch qwen3 or mixtral, or set "
            "--model.activation swiglu --model.mlp_bias false."
        )
    # A single normalised gate is always 1, so the router would get no gradient from it.
    return fill(model, active_experts=active, normalize_routing=active > 1)


def _complete_rope_scaling(model: ModelSettings) -> ModelSettings:
    context_is_extended = model.rope_scaling in ("llama3", "yarn", "longrope")
    factors = model.rope_short_factors, model.rope_long_factors
    pairs = model.rope_size // 2
    if model.rope_scaling == "longrope" and any(len(values or ()) != pairs for values in factors):
        raise StokerError(
            "longrope needs {pairs} values in each of model.rope_short_factors and "
            "model.rope_long_factors.",
            pairs=pairs,
        )
    original_context = (
        round(model.context / model.rope_factor) if context_is_extended else model.context
    )
    fast_turns = model.rope_fast_turns or (32.0 if model.rope_scaling == "yarn" else 4.0)
    if fast_turns <= model.rope_slow_turns:
        raise StokerError("model.rope_fast_turns must be above model.rope_slow_turns.")
    return fill(model, rope_context=original_context, rope_fast_turns=fast_turns)


def _default_heads(model: ModelSettings) -> int:
    """Chooses a head size of 64 where the width allows it, and at least four heads."""
    min_heads = max(4, model.width // (model.head_size or 64))
    divisors = (
        heads
        for heads in (*range(min_heads, model.width), *range(min_heads - 1, 0, -1))
        if model.width % (2 * heads) == 0 and heads % (model.kv_heads or 1) == 0
    )
    return next(divisors, model.kv_heads or 1)
