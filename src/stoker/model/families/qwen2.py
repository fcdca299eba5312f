"""Qwen2: Llama with biases on query, key and value, and on nothing else."""

from dataclasses import replace

from stoker.model.families.llama import LLAMA
from stoker.model.families.windows import WINDOW_FIELDS, WINDOW_KEYS, read_windows, write_windows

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
