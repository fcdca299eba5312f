"""Qwen3, the default: Llama with QK-norm, and never a bias in the MLP."""

from dataclasses import replace

from stoker.model.families.llama import LLAMA
from stoker.model.families.windows import WINDOW_FIELDS, WINDOW_KEYS, read_windows, write_windows

QWEN3 = replace(
    LLAMA,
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
    heads_divide_width=False,
    read_config=read_windows,
    write_config=write_windows,
    other_fields=WINDOW_FIELDS,
)
