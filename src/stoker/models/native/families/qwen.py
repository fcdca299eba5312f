"""Qwen2 (Llama with biases on q, k and v), Qwen3 (Llama with QK-norm) and Qwen3-MoE."""

from dataclasses import replace

from stoker.models.native.families.family import (
    WINDOW_FIELDS,
    WINDOW_KEYS,
    read_windows,
    write_windows,
)
from stoker.models.native.families.llama import LLAMA

QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    class_name="Qwen2ForCausalLM",
    settings=LLAMA.settings | {"qkv_bias": True},
    config_keys={ours: key for ours, key in LLAMA.config_keys.items() if "bias" not in ours}
    | WINDOW_KEYS,
    heads_divide_width=False,
    read_config=read_windows,
    write_config=write_windows,
    other_fields=WINDOW_FIELDS,
)

QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    class_name="Qwen3ForCausalLM",
    settings=LLAMA.settings | {"qk_norm": True},
    config_keys={ours: key for ours, key in LLAMA.config_keys.items() if ours != "mlp_bias"}
    | WINDOW_KEYS,
    block_weight_names={
        **LLAMA.block_weight_names,
        "attention.query_norm": "self_attn.q_norm",
        "attention.key_norm": "self_attn.k_norm",
    },
)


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
        **{f"mlp.experts.{m}": f"mlp.experts.{{}}.{m}_proj" for m in ("gate", "up", "down")},
    },
    read_config=lambda config: {"num_experts": config.get("num_local_experts")} | config,
    write_config=lambda config: config | {"use_sliding_window": bool(config["sliding_window"])},
    other_fields=("use_sliding_window", "num_local_experts"),
)
