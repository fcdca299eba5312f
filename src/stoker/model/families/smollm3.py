"""SmolLM3: Llama in which every fourth block has no positions (NoPE)."""

from dataclasses import replace
from typing import Any

from stoker.model.families.family import is_marked, pattern_of
from stoker.model.families.llama import LLAMA
from stoker.model.families.windows import WINDOW_FIELDS, WINDOW_KEYS, read_windows, write_windows


def _read_config(config: dict[str, Any]) -> dict[str, Any]:
    has_rope = config["no_rope_layers"][: config["num_hidden_layers"]]
    every, layers = pattern_of([not flag for flag in has_rope])
    return read_windows(config) | {"no_rope_layer_interval": every, "no_rope_layers": layers}


def _write_config(config: dict[str, Any]) -> dict[str, Any]:
    layers = config["num_hidden_layers"]
    every = config["no_rope_layer_interval"] or layers + 1
    has_rope = [int(not is_marked(n, every, config["no_rope_layers"])) for n in range(layers)]
    return write_windows(config) | {"no_rope_layer_interval": every, "no_rope_layers": has_rope}


SMOLLM3 = replace(
    LLAMA,
    model_type="smollm3",
    class_name="SmolLM3ForCausalLM",
    settings=LLAMA.settings | {"no_rope_every": 4, "tied": True},
    config_keys=LLAMA.config_keys
    | WINDOW_KEYS
    | {"no_rope_every": "no_rope_layer_interval", "no_rope_layers": "no_rope_layers"},
    read_config=_read_config,
    write_config=_write_config,
    other_fields=WINDOW_FIELDS,
)
