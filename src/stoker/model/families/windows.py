"""Which blocks have a sliding window, as config.json's `layer_types` says it."""

from typing import Any

from stoker.model.families.family import is_marked, pattern_of

WINDOW_KEYS = {
    "sliding_window": "sliding_window",
    "full_attention_every": "sliding_window_pattern",
    "full_attention_layers": "full_attention_layers",
}
# Transformers works out `layer_types` from the others.
WINDOW_FIELDS = ("layer_types", "use_sliding_window", "max_window_layers")


def read_layer_types(config: dict[str, Any]) -> dict[str, Any]:
    is_full = [kind != "sliding_attention" for kind in config["layer_types"]]
    every, layers = pattern_of(is_full if config["sliding_window"] else [True] * len(is_full))
    return config | {"sliding_window_pattern": every, "full_attention_layers": layers}


def read_windows(config: dict[str, Any]) -> dict[str, Any]:
    """For a family that usually has none. A window that no block uses is no window."""
    config = read_layer_types(config)
    if config["sliding_window_pattern"] == 1:
        return config | dict.fromkeys(WINDOW_KEYS.values())
    return config | {"sliding_window_pattern": config["sliding_window_pattern"] or None}


def take_layer_types(config: dict[str, Any]) -> list[str]:
    """Removes from `config` the two keys that it is worked out from."""
    every, layers = config.pop("sliding_window_pattern"), config.pop("full_attention_layers")
    return [
        "sliding_attention"
        if config["sliding_window"] and not is_marked(layer, every, layers)
        else "full_attention"
        for layer in range(config["num_hidden_layers"])
    ]


def write_windows(config: dict[str, Any]) -> dict[str, Any]:
    """For the classes that have the switch `use_sliding_window`."""
    kinds = take_layer_types(config)
    if "sliding_attention" not in kinds:
        del config["sliding_window"]
        return config
    return config | {"use_sliding_window": True, "layer_types": kinds}
