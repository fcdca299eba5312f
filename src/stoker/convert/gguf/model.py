"""Mapping our decoder to one of llama.cpp's architectures: its settings and its tensors."""

import math
from dataclasses import dataclass, replace

import gguf
import torch
from torch import Tensor

from stoker import console
from stoker.config.settings import ModelSettings
from stoker.errors import StokerError
from stoker.i18n import Message, tr
from stoker.models.native.decoder import Decoder
from stoker.models.native.families import FAMILIES
from stoker.models.native.families.family import OPTIONAL_SETTINGS
from stoker.models.native.hf_weights import stored_tensors
from stoker.models.native.rope import rotation
from stoker.models.weights import Weights


@dataclass(frozen=True)
class Architecture:
    """llama.cpp's version of our family of the same name. Only the `free` settings may vary."""

    name: str
    free: tuple[str, ...]
    rope_scalings: tuple[str, ...] = ("linear", "yarn")
    heads_fill_width: bool = False  # It requires heads * head_size == width.
    adjacent_pairs: bool = False  # RoPE pairs value 2i with 2i + 1.


ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        Architecture(
            "llama",
            ("qkv_bias", "output_bias", "mlp_bias"),
            ("linear", "yarn", "llama3"),
            adjacent_pairs=True,
        ),
        Architecture("qwen2", (), heads_fill_width=True),
        Architecture("qwen3", ("qkv_bias",)),
        Architecture("smollm3", ("qkv_bias",), adjacent_pairs=True),
        Architecture("phi3", ("rope_fraction",), ("longrope",), heads_fill_width=True),
        Architecture("gemma3", ("qkv_bias", "window_rope_base", "query_scale_size"), ("linear",)),
        Architecture("gpt2", (), (), heads_fill_width=True),
    )
}
_NEAREST_ARCHITECTURE = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_moe": "qwen3",
    "pangu": "gpt2",
}
# Where llama.cpp has no sliding window, the context ends before the window would matter.
_ALWAYS_FREE = ("norm_eps", "tied", "sliding_window", "full_attention_every")
_YARN_TURNS = {"rope_slow_turns": 1, "rope_fast_turns": 32}
_GEMMA_PERIOD, _GEMMA_27B_LAYERS = 6, 62


def architecture_of(model: ModelSettings) -> Architecture:
    """The architecture of the model's family, or else another that computes the same."""
    if model.experts:
        raise StokerError(
            "Stoker does not write a MoE model as GGUF. Export it to a folder, and give "
            "that to llama.cpp's convert_hf_to_gguf.py."
        )
    nearest_name = _NEAREST_ARCHITECTURE.get(model.arch, model.arch)
    nearest = ARCHITECTURES.get(nearest_name, ARCHITECTURES["llama"])
    for architecture in (nearest, *ARCHITECTURES.values()):
        if not _unsupported(model, architecture):
            return architecture
    names = _unsupported(model, nearest)
    settings = Message(" or ").join(
        f"model.{name} {str(getattr(model, name)).lower()}" for name in names
    )
    raise StokerError(
        "GGUF cannot hold this model: llama.cpp's {name} cannot have {settings}. Export it to a "
        "folder instead, or train with other settings.",
        name=nearest.name,
        settings=settings,
    )


def _unsupported(model: ModelSettings, architecture: Architecture) -> list[str]:
    fixed = dict.fromkeys(OPTIONAL_SETTINGS) | FAMILIES[architecture.name].settings
    if model.rope_scaling == "yarn":
        fixed |= _YARN_TURNS
    if architecture.name != "gemma3":  # `context_length` then ends before any window matters.
        del fixed["full_attention_layers"]
    names = [
        name
        for name, value in fixed.items()
        if name not in (*_ALWAYS_FREE, *architecture.free)
        and (getattr(model, name) or None) != (value or None)
    ]
    scalings = architecture.rope_scalings
    if architecture.name == "gemma3" and model.sliding_window and not model.window_rope_base:
        scalings = ()  # We would scale RoPE in sliding-window layers too; llama.cpp never does.
    # Within the context that `context_length` gives, dynamic scaling does nothing.
    if model.rope_scaling not in ("none", "dynamic", *scalings):
        names.append("rope_scaling")
    if architecture.heads_fill_width and model.heads * model.head_size != model.width:
        names.append("head_size")
    return names


def context_length(model: ModelSettings, architecture: Architecture) -> int:
    """The longest sequence on which llama.cpp computes what we do."""
    limits = [model.context]
    if architecture.name != "gemma3":
        limits += filter(None, map(model.window_of, range(model.layers)))
    if model.rope_scaling == "dynamic":
        limits.append(model.rope_context or model.context)
    return min(limits)


def add_settings(writer: gguf.GGUFWriter, model: ModelSettings, architecture: Architecture) -> None:
    context = context_length(model, architecture)
    if context < model.context:
        is_window = context == model.sliding_window
        feature = Message("sliding window") if is_window else Message("dynamic RoPE scaling")
        console.note(
            tr(
                "llama.cpp's {name} has no {feature}, so the file gives a context of {context:,} "
                "tokens, not {model_context:,}.",
                name=architecture.name,
                feature=feature,
                context=context,
                model_context=model.context,
            )
        )
    writer.add_context_length(context)
    writer.add_block_count(model.layers)
    writer.add_embedding_length(model.width)
    writer.add_feed_forward_length(model.ffn_width)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_key_length(model.head_size)
    writer.add_value_length(model.head_size)
    writer.add_vocab_size(model.vocab_size)
    if model.norm == "rms":
        writer.add_layer_norm_rms_eps(model.norm_eps)
    else:
        writer.add_layer_norm_eps(model.norm_eps)
    if model.positions == "rope":
        _add_rope(writer, model)
    if architecture.name == "phi3":
        writer.add_sliding_window(0)  # Older builds require the key.
    if architecture.name == "gemma3" and model.sliding_window:
        writer.add_sliding_window(model.sliding_window)
        writer.add_rope_freq_base_swa(model.window_rope_base or model.rope_base)
        if model.full_attention_every != _GEMMA_PERIOD:
            writer.add_sliding_window_pattern(model.full_attention_every or model.layers + 1)


def _add_rope(writer: gguf.GGUFWriter, model: ModelSettings) -> None:
    original = model.rope_context or model.context
    writer.add_rope_freq_base(model.rope_base)
    writer.add_rope_dimension_count(model.rope_size)
    if model.rope_scaling in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(model.rope_scaling))
        writer.add_rope_scaling_factor(model.rope_factor)
    if model.rope_scaling in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(original)
    if model.rope_scaling == "longrope":
        writer.add_rope_scaling_attn_factors(_unit_rotation(model).abs()[0].item())
        console.note(
            tr(
                "Given a context above {original:,} tokens, llama.cpp uses LongRoPE's long "
                "factors for short texts too. Run it with -c {original} for those.",
                original=original,
            )
        )


def gguf_tensors(model: Decoder, architecture: Architecture) -> Weights:
    """Yields the tensors one at a time, under llama.cpp's names."""
    settings = model.settings
    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
    names = gguf.get_tensor_name_map(kind, settings.layers)
    yield from _rope_factors(settings)
    for stored in stored_tensors(model, FAMILIES[architecture.name]):
        parts = [_to_llama_cpp(*part, settings, architecture) for part in stored.parts.items()]
        name = names.get_name(stored.name, try_suffixes=(".weight", ".bias"))
        assert name, stored.name
        yield name, torch.cat(parts) if len(parts) > 1 else parts[0]


def _to_llama_cpp(
    name: str, values: Tensor, model: ModelSettings, architecture: Architecture
) -> Tensor:
    module = name.split(".")[-2]
    if architecture.adjacent_pairs and module in ("query", "key"):
        # (heads, 2, head_size / 2, ...) -> (heads, head_size / 2, 2, ...)
        return values.unflatten(0, (-1, 2, model.head_size // 2)).transpose(1, 2).flatten(0, 2)
    if architecture.name == "gemma3" and module == "query_norm":
        # llama.cpp infers the scale of the queries from the shape. The norm weight corrects it.
        is_27b = model.layers == _GEMMA_27B_LAYERS
        inferred = model.width // model.heads if is_27b else model.head_size
        return values.float() * math.sqrt(inferred / (model.query_scale_size or model.head_size))
    return values


def _rope_factors(model: ModelSettings) -> Weights:
    """The tensors by which llama.cpp divides RoPE's frequencies."""
    if model.rope_scaling == "llama3":
        unscaled = replace(model, rope_scaling="none")
        yield "rope_freqs.weight", _unit_rotation(unscaled).angle() / _unit_rotation(model).angle()
    if model.rope_scaling == "longrope":
        yield "rope_factors_long.weight", torch.tensor(model.rope_long_factors)
        yield "rope_factors_short.weight", torch.tensor(model.rope_short_factors)


def _unit_rotation(model: ModelSettings) -> Tensor:
    """RoPE at position 1: each pair's angle is its frequency, and its length scales attention."""
    cos, signed_sin = rotation(torch.ones(1), model, torch.float32)
    return torch.complex(cos, signed_sin).flatten().chunk(2)[1]
