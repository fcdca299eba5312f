"""Choosing parameters by name, and grouping them into layers."""

import re
from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from stoker.errors import StokerError
from stoker.i18n import Message

_NUMBERED = re.compile(r"(?:[^.]+\.)*?\d+(?=\.)")  # `blocks.3` in `blocks.3.mlp.up.weight`


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def select(names: Iterable[str], patterns: Sequence[str] | None, invert: bool = False) -> list[str]:
    """The names that match any pattern. As in `re.search`, `blocks.1` matches `blocks.10` too."""
    names, matched = list(names), set()
    hint = Message(
        "The names are like {names}; print_struct lists them.", names=", ".join(names[:4])
    )
    for pattern in patterns or [".*"]:
        try:
            matches = set(filter(re.compile(pattern).search, names))
        except re.error as error:
            raise StokerError(
                "The target {pattern!r} is not a regular expression: {error}.",
                pattern=pattern,
                error=error,
            ) from None
        if not matches:
            raise StokerError(
                "The monitor's target {pattern!r} matches no parameter. {hint}",
                pattern=pattern,
                hint=hint,
            )
        matched |= matches
    if not (chosen := [name for name in names if (name in matched) != invert]):
        raise StokerError(
            "With invert, the monitor's target leaves no parameter. {hint}", hint=hint
        )
    return chosen


def layer_of(parameter_name: str) -> str:
    """The numbered block that holds the parameter, or else its own module."""
    block = _NUMBERED.match(parameter_name)
    return block[0] if block else parameter_name.rpartition(".")[0] or parameter_name


def layer_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The numbered blocks, or in a model with none, every module that has parameters."""
    names = [name for name, _ in model.named_parameters() if "." in name]
    layers = dict.fromkeys(
        map(layer_of, [name for name in names if _NUMBERED.match(name)] or names)
    )
    return {layer: model.get_submodule(layer) for layer in layers}


def embedding_name(model: nn.Module, parameters: dict[str, Tensor]) -> str:
    """The largest embedding; in a model with none, the first of the largest parameters."""
    tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    return max(parameters, key=lambda n: (id(parameters[n]) in tables, parameters[n].numel()))
