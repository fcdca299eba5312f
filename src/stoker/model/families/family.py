from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

# Settings that only some families have. Where a family says nothing of one, it must be off.
OPTIONAL_SETTINGS = (
    *("sliding_window", "full_attention_every", "window_rope_base", "no_rope_every"),
    *("full_attention_layers", "no_rope_layers"),
    *("rope_fraction", "query_scale_size", "post_norms", "scale_embedding"),
    *("experts", "normalize_routing"),
)
ROPE_SCALINGS = ("none", "linear", "dynamic", "llama3", "yarn")


class Unsupported(Exception):
    """Its argument is the key of config.json that we cannot reproduce."""


def is_marked(layer: int, every: int | None, layers: list[int] | None = None) -> bool:
    """Whether it is an nth layer, or one of `layers`. They count from 0."""
    return bool(every and (layer + 1) % every == 0) or layer in (layers or ())


def pattern_of(marked: list[bool]) -> tuple[int, list[int] | None]:
    """The arguments of `is_marked`: a period where there is one, and otherwise a list."""
    every = marked.index(True) + 1 if any(marked) else 0
    if marked == [is_marked(layer, every) for layer in range(len(marked))]:
        return every, None
    return 0, [layer for layer, mark in enumerate(marked) if mark]


@dataclass(frozen=True)
class Family:
    """A kind of model: its settings of our decoder, and what Hugging Face calls its parts."""

    model_type: str  # in config.json
    class_name: str
    settings: dict[str, Any]  # Any that config.json has no key for cannot vary in that class.
    config_keys: dict[str, str]  # our setting -> its key in config.json
    activations: dict[str, str]  # their name -> ours
    weight_names: dict[str, str]  # our module -> theirs
    block_prefix: str
    block_weight_names: dict[str, str]  # the same in a block; `{}` is an expert's number
    repeated_keys: dict[str, str] = field(default_factory=dict)  # also written: key -> our setting
    heads_divide_width: bool = False
    transposed: bool = False  # The blocks store their matrices as [input, output].
    gain_offset: float = 0.0  # A norm's gain is what it stores, plus this.
    rope_scalings: tuple[str, ...] = ROPE_SCALINGS
    # For what is more than a key for a setting: config.json as those keys would have it, and back.
    read_config: Callable[[dict[str, Any]], dict[str, Any]] = lambda config: config
    write_config: Callable[[dict[str, Any]], dict[str, Any]] = lambda config: config
    # Fields besides `config_keys` that `read_config` understands, or that change no logit.
    other_fields: tuple[str, ...] = ()

    def module_name(self, ours: str) -> str:
        if not ours.startswith("blocks."):
            return self.weight_names[ours]
        _, number, module = ours.split(".", 2)
        return f"{self.block_prefix}.{number}.{self.block_weight_names[module]}"
