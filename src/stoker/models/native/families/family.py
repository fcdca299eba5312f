"""What a model family defines, and the sliding-window patterns that several of them share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stoker.config.settings import is_selected_layer

# Only some families have these settings. A family that does not mention one needs it to be off.
OPTIONAL_SETTINGS = (
    *("sliding_window", "full_attention_every", "window_rope_base", "no_rope_every"),
    *("full_attention_layers", "no_rope_layers"),
    *("rope_fraction", "query_scale_size", "post_norms", "scale_embedding"),
    *("experts", "normalize_routing"),
)
ROPE_SCALINGS = ("none", "linear", "dynamic", "llama3", "yarn")

WINDOW_KEYS = {
    "sliding_window": "sliding_window",
    "full_attention_every": "sliding_window_pattern",
    "full_attention_layers": "full_attention_layers",
}
# Further keys of config.json. Transformers works out `layer_types` from the other two.
WINDOW_FIELDS = ("layer_types", "use_sliding_window", "max_window_layers")


class Unsupported(Exception):
    """Raised by `read_config`, with the key of config.json that the decoder cannot reproduce."""


def period_or_list(marked: list[bool]) -> tuple[int, list[int] | None]:
    """Inverts `is_selected_layer`: [F, T, F, T] gives (2, None), and [T, F, F] gives (0, [0])."""
    every = marked.index(True) + 1 if any(marked) else 0
    if marked == [is_selected_layer(layer, every) for layer in range(len(marked))]:
        return every, None
    return 0, [layer for layer, mark in enumerate(marked) if mark]


@dataclass(frozen=True)
class Family:
    """A kind of model: its settings of our decoder, and what Hugging Face calls its parts."""

    model_type: str  # as in config.json
    class_name: str  # of the Transformers class
    # The family's defaults for `ModelSettings`. One that is not in `config_keys` cannot vary.
    settings: dict[str, Any]
    config_keys: dict[str, str]  # our setting -> its key in config.json
    activations: dict[str, str]  # Transformers' name -> ours
    weight_names: dict[str, str]  # our module -> Transformers' module
    block_prefix: str  # what precedes a block's number in Transformers' names
    block_weight_names: dict[str, str]  # `weight_names` within a block; `{}` is an expert's number
    # Further keys of config.json that repeat a setting: key -> our setting.
    repeated_keys: dict[str, str] = field(default_factory=dict)
    heads_divide_width: bool = False  # The Transformers class requires it.
    transposed: bool = False  # The blocks store their matrices as [input, output].
    norm_weight_offset: float = 0.0  # Our norm weight is the stored one plus this.
    rope_scalings: tuple[str, ...] = ROPE_SCALINGS
    # Where `config_keys` is not enough, these rewrite config.json after reading and before writing.
    read_config: Callable[[dict[str, Any]], dict[str, Any]] = lambda config: config
    write_config: Callable[[dict[str, Any]], dict[str, Any]] = lambda config: config
    # Other keys that `read_config` handles, or that change no logit. Any further key is refused.
    other_fields: tuple[str, ...] = ()

    def module_name(self, ours: str) -> str:
        """Returns Transformers' name for one of our modules."""
        if not ours.startswith("blocks."):
            return self.weight_names[ours]
        _, number, module = ours.split(".", 2)
        return f"{self.block_prefix}.{number}.{self.block_weight_names[module]}"


def read_layer_types(config: dict[str, Any]) -> dict[str, Any]:
    """Turns Transformers' `layer_types` into the two keys that say which layers have no window."""
    is_full = [layer_type != "sliding_attention" for layer_type in config["layer_types"]]
    every, layers = period_or_list(is_full if config["sliding_window"] else [True] * len(is_full))
    return config | {"sliding_window_pattern": every, "full_attention_layers": layers}


def read_windows(config: dict[str, Any]) -> dict[str, Any]:
    """The `read_config` of a family whose window is optional. An unused window is dropped."""
    config = read_layer_types(config)
    if config["sliding_window_pattern"] == 1:
        return config | dict.fromkeys(WINDOW_KEYS.values())
    return config | {"sliding_window_pattern": config["sliding_window_pattern"] or None}


def pop_layer_types(config: dict[str, Any]) -> list[str]:
    """Inverts `read_layer_types`, and removes its two keys from `config`."""
    every, layers = config.pop("sliding_window_pattern"), config.pop("full_attention_layers")
    return [
        "sliding_attention"
        if config["sliding_window"] and not is_selected_layer(layer, every, layers)
        else "full_attention"
        for layer in range(config["num_hidden_layers"])
    ]


def write_windows(config: dict[str, Any]) -> dict[str, Any]:
    """The `write_config` of the classes that have a `use_sliding_window` switch."""
    layer_types = pop_layer_types(config)
    if "sliding_attention" not in layer_types:
        del config["sliding_window"]
        return config
    return config | {"use_sliding_window": True, "layer_types": layer_types}
