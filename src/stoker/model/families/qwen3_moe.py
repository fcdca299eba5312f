"""Qwen3-MoE: Qwen3 with a mixture of experts in every block."""

from dataclasses import replace
from typing import Any

from stoker.model.families.qwen3 import QWEN3


def _read_config(config: dict[str, Any]) -> dict[str, Any]:
    return {"num_experts": config.get("num_local_experts")} | config


def _write_config(config: dict[str, Any]) -> dict[str, Any]:
    return config | {"use_sliding_window": bool(config["sliding_window"])}


QWEN3_MOE = replace(
    QWEN3,
    model_type="qwen3_moe",
    class_name="Qwen3MoeForCausalLM",
    settings=QWEN3.settings | {"experts": 8},
    config_keys={ours: key for ours, key in QWEN3.config_keys.items() if "full_" not in ours}
    | {
        "ffn_width": "moe_intermediate_size",
        "experts": "num_experts",
        "active_experts": "num_experts_per_tok",
        "normalize_routing": "norm_topk_prob",
    },
    repeated_keys={"intermediate_size": "ffn_width"},
    block_weight_names=QWEN3.block_weight_names
    | {
        "mlp.router": "mlp.gate",
        **{
            f"mlp.experts.{name}": f"mlp.experts.{{}}.{name}_proj"
            for name in ("gate", "up", "down")
        },
    },
    read_config=_read_config,
    write_config=_write_config,
    other_fields=("use_sliding_window", "num_local_experts"),
)
