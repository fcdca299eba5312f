"""The names by which a user can choose parts of a model, whichever kind of model it is."""

import re
from collections.abc import Iterable
from typing import Any

from stoker.config.settings import ModelSettings
from stoker.errors import StokerError
from stoker.models.native.families import FAMILIES

# What Transformers 5 calls a MoE's parts in memory. The families have the names in its files.
_MOE_NAMES = {
    "mlp.router": "mlp.gate",
    "mlp.experts.gate": "mlp.experts.gate_up_proj",
    "mlp.experts.up": "mlp.experts.gate_up_proj",
    "mlp.experts.down": "mlp.experts.down_proj",
}


def split_names(typed: Iterable[str] | None) -> list[str]:
    """Commas and spaces separate names, except within a regular expression's `{1,2}`."""
    return list(filter(None, re.split(r"\s|,(?![^{]*})", ",".join(typed or ()))))


def compile_pattern(pattern: str, setting: str, template: str = "{}") -> re.Pattern[str]:
    """`template` surrounds the user's pattern, which must be valid by itself too."""
    try:
        re.compile(pattern)
        return re.compile(template.format(pattern))
    except re.error as error:
        raise StokerError(
            "{setting}: {pattern} is not a regular expression ({error}).",
            setting=setting,
            pattern=pattern,
            error=error.msg,
        ) from None


def name_beside_tower(name: str) -> str:
    """Beside a vision tower, Transformers keeps all but the head one level further down."""
    return name.replace("model.", "model.language_model.", 1) if name.startswith("model.") else name


def transformers_names(settings: ModelSettings, module: str) -> set[str]:
    """Transformers' names for one of our decoder's modules."""
    family = FAMILIES[settings.arch]
    try:
        names = {family.module_name(module).replace(".{}", "")}
    except KeyError:  # Transformers' class has no such module.
        return set()
    if (block := re.fullmatch(r"blocks\.(\d+)\.(.+)", module)) and block[2] in _MOE_NAMES:
        names.add(f"{family.block_prefix}.{block[1]}.{_MOE_NAMES[block[2]]}")
    if settings.arch == "gemma3":  # No other family comes with a vision tower.
        names |= set(map(name_beside_tower, names))
    return names


def parameter_aliases(model: Any) -> dict[str, set[str]]:
    """Every name of each trainable parameter. A tied one has the names of all its uses.

    A block's parameters are also under `blocks.N`, with N counted from either end.
    """
    module_names = {module: name for name, module in model.named_modules()}
    prefixes = [module_names[block] for block in model.all_blocks()]
    numbers = {prefix: (n, n - len(prefixes)) for n, prefix in enumerate(prefixes)}
    by_parameter: dict[Any, set[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        module, _, kind = name.rpartition(".")
        names = {name}
        if model.settings.is_native:
            names |= {f"{theirs}.{kind}" for theirs in transformers_names(model.settings, module)}
        if prefix := next((prefix for prefix in prefixes if name.startswith(f"{prefix}.")), None):
            number = f".{prefix.rpartition('.')[2]}."
            inner = {alias.partition(number)[2] for alias in names}
            names |= {f"blocks.{n}.{rest}" for n in numbers[prefix] for rest in inner}
        by_parameter.setdefault(parameter, set()).update(names)
    return {name: by_parameter[p] for name, p in model.named_parameters() if p.requires_grad}
