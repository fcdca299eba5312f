"""Llama (RMSNorm, RoPE, SwiGLU, GQA), and SmolLM3, which has no RoPE in every fourth block."""

from dataclasses import replace
from typing import Any

from stoker.config.settings import is_selected_layer
from stoker.models.native.families.family import (
    WINDOW_FIELDS,
    WINDOW_KEYS,
    Family,
    period_or_list,
    read_windows,
    write_windows,
)

LLAMA = Family(
    model_type="llama",
    class_name="LlamaForCausalLM",
    settings={
        "norm": "rms",
        "norm_eps": 1e-6,
        "activation": "swiglu",
        "positions": "rope",
        "qkv_bias": False,
        "output_bias": False,
        "mlp_bias": False,
        "qk_norm": False,
        "tied": False,
        "query_layer": False,
    },
    config_keys={
        "vocab_size": "vocab_size",
        "tied": "tie_word_embeddings",
        "layers": "num_hidden_layers",
        "width": "hidden_size",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "head_size": "head_dim",
        "ffn_width": "intermediate_size",
        "context": "max_position_embeddings",
        "norm_eps": "rms_norm_eps",
        "attention_dropout": "attention_dropout",
        "activation": "hidden_act",
        "rope_base": "rope_theta",
        "qkv_bias": "attention_bias",
        "output_bias": "attention_bias",
        "mlp_bias": "mlp_bias",
    },
    activations={"silu": "swiglu", "swish": "swiglu"},
    weight_names={"embedding": "model.embed_tokens", "final_norm": "model.norm", "head": "lm_head"},
    block_prefix="model.layers",
    block_weight_names={
        "attention_norm": "input_layernorm",
        "attention.query": "self_attn.q_proj",
        "attention.key": "self_attn.k_proj",
        "attention.value": "self_attn.v_proj",
        "attention.output": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.gate": "mlp.gate_proj",
        "mlp.up": "mlp.up_proj",
        "mlp.down": "mlp.down_proj",
    },
    heads_divide_width=True,
)


def _read_smollm3_config(config: dict[str, Any]) -> dict[str, Any]:
    has_rope = config["no_rope_layers"][: config["num_hidden_layers"]]
    every, layers = period_or_list([not flag for flag in has_rope])
    return read_windows(config) | {"no_rope_layer_interval": every, "no_rope_layers": layers}


def _write_smollm3_config(config: dict[str, Any]) -> dict[str, Any]:
    layers, listed = config["num_hidden_layers"], config["no_rope_layers"]
    every = config["no_rope_layer_interval"] or layers + 1
    has_rope = [int(not is_selected_layer(n, every, listed)) for n in range(layers)]
    return write_windows(config) | {"no_rope_layer_interval": every, "no_rope_layers": has_rope}


SMOLLM3 = replace(
    LLAMA,
    model_type="smollm3",
    class_name="SmolLM3ForCausalLM",
    settings=LLAMA.settings | {"no_rope_every": 4, "tied": True},
    config_keys=LLAMA.config_keys
    | WINDOW_KEYS
    | {"no_rope_every": "no_rope_layer_interval", "no_rope_layers": "no_rope_layers"},
    read_config=_read_smollm3_config,
    write_config=_write_smollm3_config,
    other_fields=WINDOW_FIELDS,
)
