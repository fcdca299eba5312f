"""The options of generation, for the command line and for Python. Nothing here imports torch."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from stoker import console
from stoker.config.parsing import checked_value
from stoker.errors import StokerError


class Option(NamedTuple):
    kind: type
    bounds: dict[str, float]
    default: Any
    meaning: str


OPTIONS = {
    "max_new_tokens": Option(int, {"at_least": 0}, 128, "Most tokens to add."),
    "temperature": Option(float, {"at_least": 0}, 0.8, "0 always takes the likeliest token."),
    "top_k": Option(int, {"at_least": 0}, 0, "Sample among this many tokens; 0 for all."),
    "top_p": Option(float, {"above": 0, "at_most": 1}, 0.95, "Sample within this probability."),
    "repetition_penalty": Option(
        float, {"above": 0}, 1.0, "Above 1, tokens that the text already has get less likely."
    ),
    "seed": Option(int, {"at_least": 0, "below": 2**63}, None, "Repeats a sample."),
}


def checked_option(name: str, value: object) -> Any:
    kind, bounds, default, _ = OPTIONS[name]
    return default if value is None else checked_value(name, value, kind, **bounds)


def checked_stop(stop: str | Iterable[str] | None) -> list[str]:
    if stop is None:
        return []
    strings = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    for string in strings:
        if not (isinstance(string, str) and string):
            raise StokerError(f"stop: expected a text of one character or more, not {string!r}.")
    return strings


def advises_greedy(generation_config: Mapping[str, Any]) -> bool:
    """As in Transformers, a temperature or the like does nothing unless `do_sample` is true."""
    names = ("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p")
    has_advice = any(generation_config.get(name) is not None for name in names)
    return has_advice and not generation_config.get("do_sample")


def advised_options(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a model's maker has set."""
    advised = {}
    for name in OPTIONS:
        if generation_config.get(name) is not None:
            try:
                advised[name] = checked_option(name, generation_config[name])
            except StokerError as error:
                console.note(f"One of the model's sampling defaults is not used. {error}")
    return advised
