"""Mistral: Llama with no biases, and perhaps a sliding window; in Ministral, in some blocks."""

from dataclasses import replace
from typing import Any

from stoker.model.families.llama import LLAMA
from stoker.model.families.windows import WINDOW_KEYS, read_windows, take_layer_types


def _read_config(config: dict[str, Any]) -> dict[str, Any]:
    if config["model_type"] == "ministral":
        return read_windows(config)
    return config | {"sliding_window_pattern": None, "full_attention_layers": None}


def _write_config(config: dict[str, Any]) -> dict[str, Any]:
    kinds = take_layer_types(config)
    if len(set(kinds)) == 1:
        return config | ({"sliding_window": None} if "full_attention" in kinds else {})
    names = {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}
    return config | names | {"layer_types": kinds}


# What Mixtral and Phi-3 build on: any window is in every block.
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
    read_config=_read_config,
    write_config=_write_config,
    other_fields=("layer_types",),
)
