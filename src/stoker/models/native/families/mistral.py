"""Mistral, its MoE Mixtral, and Phi-3 and Phi-4, which add fused matrices and LongRoPE."""

from dataclasses import replace
from typing import Any

from stoker.models.native.families.family import WINDOW_KEYS, pop_layer_types, read_windows
from stoker.models.native.families.llama import LLAMA


def _read_mistral_config(config: dict[str, Any]) -> dict[str, Any]:
    if config["model_type"] == "ministral":
        return read_windows(config)
    return config | {"sliding_window_pattern": None, "full_attention_layers": None}


def _write_mistral_config(config: dict[str, Any]) -> dict[str, Any]:
    layer_types = pop_layer_types(config)
    if len(set(layer_types)) == 1:
        return config | ({"sliding_window": None} if "full_attention" in layer_types else {})
    names = {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}
    return config | names | {"layer_types": layer_types}


# Mixtral and Phi-3 build on this variant, in which all blocks have the same sliding window.
UNIFORM_MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    class_name="MistralForCausalLM",
    config_keys={
        **{ours: key for ours, key in LLAMA.config_keys.items() if "bias" not in ours},
        "sliding_window": "sliding_window",
    },
    heads_divide_width=False,
)
MISTRAL = replace(
    UNIFORM_MISTRAL,
    config_keys=UNIFORM_MISTRAL.config_keys | WINDOW_KEYS,
    read_config=_read_mistral_config,
    write_config=_write_mistral_config,
    other_fields=("layer_types",),
)

MIXTRAL = replace(
    UNIFORM_MISTRAL,
    model_type="mixtral",
    class_name="MixtralForCausalLM",
    settings=UNIFORM_MISTRAL.settings | {"experts": 8, "normalize_routing": True},
    config_keys=UNIFORM_MISTRAL.config_keys
    | {"experts": "num_local_experts", "active_experts": "num_experts_per_tok"},
    block_weight_names=UNIFORM_MISTRAL.block_weight_names
    | {
        "mlp.router": "block_sparse_moe.gate",
        "mlp.experts.gate": "block_sparse_moe.experts.{}.w1",
        "mlp.experts.down": "block_sparse_moe.experts.{}.w2",
        "mlp.experts.up": "block_sparse_moe.experts.{}.w3",
    },
)


def _read_phi3_config(config: dict[str, Any]) -> dict[str, Any]:
    fraction = config["rope_parameters"].pop("partial_rotary_factor", 1.0)
    return config | {"partial_rotary_factor": None if fraction == 1 else fraction}


def _write_phi3_config(config: dict[str, Any]) -> dict[str, Any]:
    config["partial_rotary_factor"] = config["partial_rotary_factor"] or 1.0
    config["original_max_position_embeddings"] = config["max_position_embeddings"]
    if scaling := config.get("rope_scaling"):
        # Transformers 4 takes these three keys and no others. The factor follows from the contexts.
        original = scaling["original_max_position_embeddings"]
        config["original_max_position_embeddings"] = original
        factors = {key: scaling[key] for key in ("short_factor", "long_factor")}
        config["rope_scaling"] = {"type": "longrope", **factors}
        if scaling["factor"] != max(config["max_position_embeddings"] / original, 1):
            config["rope_scaling"]["factor"] = scaling["factor"]
    return config


PHI3 = replace(
    UNIFORM_MISTRAL,
    model_type="phi3",
    class_name="Phi3ForCausalLM",
    settings=UNIFORM_MISTRAL.settings | {"norm_eps": 1e-5},
    config_keys={
        **{ours: key for ours, key in UNIFORM_MISTRAL.config_keys.items() if ours != "head_size"},
        "rope_fraction": "partial_rotary_factor",
        "dropout": "resid_pdrop",
    },
    block_weight_names={
        **UNIFORM_MISTRAL.block_weight_names,
        **{f"attention.{name}": "self_attn.qkv_proj" for name in ("query", "key", "value")},
        **{f"mlp.{name}": "mlp.gate_up_proj" for name in ("gate", "up")},
    },
    rope_scalings=("none", "longrope"),
    read_config=_read_phi3_config,
    write_config=_write_phi3_config,
    other_fields=("original_max_position_embeddings", "embd_pdrop"),
)
