"""The sampling options, with their defaults and bounds. The CLI needs them without torch."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from stoker import console
from stoker.config.parsing import parse_argument
from stoker.errors import StokerError
from stoker.i18n import Message, tr


class Option(NamedTuple):
    kind: type
    bounds: dict[str, float]
    default: Any
    help: Message


OPTIONS = {
    "max_new_tokens": Option(
        int, {"at_least": 0}, 128, Message("The maximum number of tokens to generate.")
    ),
    "temperature": Option(
        float,
        {"at_least": 0},
        0.8,
        Message("Higher values give more random text; 0 always takes the likeliest token."),
    ),
    "top_k": Option(
        int, {"at_least": 0}, 0, Message("Sample from this many likeliest tokens; 0 means all.")
    ),
    "top_p": Option(
        float,
        {"above": 0, "at_most": 1},
        0.95,
        Message("Sample from the likeliest tokens whose probabilities add up to this."),
    ),
    "repetition_penalty": Option(
        float,
        {"above": 0},
        1.0,
        Message("Values above 1 make tokens that are already in the text less likely."),
    ),
    "seed": Option(
        int,
        {"at_least": 0, "below": 2**63},
        None,
        Message("The random seed. The same seed gives the same text."),
    ),
}


def checked_option(name: str, value: object) -> Any:
    kind, bounds, default, _ = OPTIONS[name]
    return default if value is None else parse_argument(name, value, kind, **bounds)


def checked_stop(stop: str | Iterable[str] | None) -> list[str]:
    if stop is None:
        return []
    strings = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    for string in strings:
        if not (isinstance(string, str) and string):
            raise StokerError(
                "stop: expected a text of one character or more, not {string!r}.", string=string
            )
    return strings


def model_prefers_greedy(generation_config: Mapping[str, Any]) -> bool:
    """As in Transformers, a temperature or the like does nothing unless `do_sample` is true."""
    names = ("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p")
    sets_sampling = any(generation_config.get(name) is not None for name in names)
    return sets_sampling and not generation_config.get("do_sample")


def model_sampling_options(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the valid options that the model's `generation_config.json` sets."""
    options = {}
    for name in OPTIONS:
        if generation_config.get(name) is not None:
            try:
                options[name] = checked_option(name, generation_config[name])
            except StokerError as error:
                console.note(
                    tr("One of the model's sampling defaults is not used. {error}", error=error)
                )
    return options
