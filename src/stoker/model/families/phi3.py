"""Phi-3 and Phi-4: Mistral with its matrices stored fused, LongRoPE, and RoPE on part of a head."""

from dataclasses import replace
from typing import Any

from stoker.model.families.mistral import UNIFORM_MISTRAL


def _read_config(config: dict[str, Any]) -> dict[str, Any]:
    fraction = config["rope_parameters"].pop("partial_rotary_factor", 1.0)
    return config | {"partial_rotary_factor": None if fraction == 1 else fraction}


def _write_config(config: dict[str, Any]) -> dict[str, Any]:
    config["partial_rotary_factor"] = config["partial_rotary_factor"] or 1.0
    config["original_max_position_embeddings"] = config["max_position_embeddings"]
    if scaling := config.get("rope_scaling"):
        # Transformers 4 takes these three keys and no others. The factor follows from the contexts.
        config["original_max_position_embeddings"] = scaling["original_max_position_embeddings"]
        factors = {key: scaling[key] for key in ("short_factor", "long_factor")}
        config["rope_scaling"] = {"type": "longrope", **factors}
        original = scaling["original_max_position_embeddings"]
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
    read_config=_read_config,
    write_config=_write_config,
    other_fields=("original_max_position_embeddings", "embd_pdrop"),
)
