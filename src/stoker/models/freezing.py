"""Freezing a model, except for the parameters that `train.unfrozen` names."""

import re
from collections.abc import Collection

import torch
from torch import nn

from stoker import console
from stoker.errors import StokerError
from stoker.i18n import Message
from stoker.models.causal_lm import CausalLM
from stoker.models.names import compile_pattern, parameter_aliases, split_names
from stoker.models.weights import Model

WHOLE_PARTS = r"(?:^|\.)(?:{})(?:\.|$)"  # so that `layers.1` does not choose `layers.10`


def freeze(model: Model, dtype: torch.dtype, unfrozen: Collection[str] = ()) -> Model:
    """Freezes a model on the meta device, and gives its matrices `dtype` in place of fp32."""
    for name, parameter in list(model.named_parameters()):
        if name in unfrozen:
            continue
        parameter.requires_grad_(False)
        if parameter.ndim >= 2:
            module_name, _, kind = name.rpartition(".")
            cast = nn.Parameter(parameter.to(model.storage_dtype(name, dtype)), requires_grad=False)
            setattr(model.get_submodule(module_name), kind, cast)
    model.tie_weights()
    return model


def unfrozen_names(model: CausalLM, patterns: list[str] | None) -> set[str]:
    """The names of the parameters that the patterns of `train.unfrozen` choose."""
    if not patterns:
        return set()
    aliases, chosen, missed = parameter_aliases(model), set[str](), []
    for pattern in split_names(patterns):
        search = compile_pattern(pattern, "train.unfrozen", WHOLE_PARTS).search
        matches = {name for name, names in aliases.items() if any(map(search, names))}
        chosen |= matches
        if not matches:
            missed.append(pattern)
    modules = (re.sub(r"\.(weight|bias)$", "", re.sub(r"\.\d+\.", ".N.", name)) for name in aliases)
    problem = Message(
        "The model has no parameter among train.unfrozen ({patterns}). It has {known}.",
        patterns=", ".join(missed),
        known=", ".join(dict.fromkeys(modules)),
    )
    if not chosen:
        raise StokerError(problem)
    if missed:  # One list often serves several models.
        console.note_once(problem)
    return chosen
