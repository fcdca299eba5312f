"""Gemma 3's text model: Qwen3 with GeGLU, post-norms, and a sliding window in most blocks."""

from dataclasses import replace
from typing import Any

from stoker.models.native.families.family import Unsupported, pop_layer_types, read_layer_types
from stoker.models.native.families.qwen import QWEN3


def _read_config(config: dict[str, Any]) -> dict[str, Any]:
    ropes = config["rope_parameters"]
    if ropes["sliding_attention"]["rope_type"] != "default":
        raise Unsupported("rope_parameters")
    return read_layer_types(config) | {
        "rope_parameters": ropes["full_attention"],
        "rope_local_base_freq": float(ropes["sliding_attention"]["rope_theta"]),
    }


def _write_config(config: dict[str, Any]) -> dict[str, Any]:
    period = {}
    if not config["full_attention_layers"]:  # Older readers know only the period.
        every = config["sliding_window_pattern"] or config["num_hidden_layers"] + 1
        period = {"sliding_window_pattern": every if config["sliding_window"] else 1}
    layer_types = pop_layer_types(config)
    return config | {
        **period,
        "layer_types": layer_types,
        "sliding_window": config["sliding_window"] or config["max_position_embeddings"],
        "rope_local_base_freq": config["rope_local_base_freq"] or config["rope_theta"],
        "query_pre_attn_scalar": config["query_pre_attn_scalar"] or config["head_dim"],
    }


GEMMA3 = replace(
    QWEN3,
    model_type="gemma3_text",
    class_name="Gemma3ForCausalLM",
    settings=QWEN3.settings
    | {
        "activation": "geglu",
        "tied": True,
        "post_norms": True,
        "scale_embedding": True,
        "sliding_window": 512,
        "full_attention_every": 6,
        "window_rope_base": 10_000.0,
    },
    config_keys=QWEN3.config_keys
    | {
        "activation": "hidden_activation",
        "window_rope_base": "rope_local_base_freq",
        "query_scale_size": "query_pre_attn_scalar",
    },
    activations={"gelu_pytorch_tanh": "geglu"},
    block_weight_names=QWEN3.block_weight_names
    | {
        "post_attention_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "post_mlp_norm": "post_feedforward_layernorm",
    },
    heads_divide_width=True,
    norm_weight_offset=1.0,
    read_config=_read_config,
    write_config=_write_config,
)
