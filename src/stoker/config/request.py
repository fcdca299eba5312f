"""What the user asks for: a config file in our spelling or another tool's, and its overrides."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from stoker import console
from stoker.config import foreign
from stoker.config.parsing import (
    SETTINGS,
    apply_overrides,
    read_yaml,
    reading_config,
    settings_in,
)
from stoker.config.settings import by_section
from stoker.environment import launched_rank, launched_ranks
from stoker.i18n import translated

SECTIONS = list(by_section(SETTINGS))


class Request(NamedTuple):
    settings: dict[str, Any]  # only those that were given, by names such as `optim.lr`
    out: Path | None = None  # another tool's `output_dir`


def read_request(
    config: Path | None,
    overrides: Mapping[str, Any],
    foreign_overrides: Mapping[str, Any],
    verb: str,
    ranks: int | None = None,
) -> Request:
    """Merges a file with checked settings and other tools' keys, and notes what has no effect.

    Flags override the file. In either place, our own names override another tool's.
    """
    from_file, foreign_keys = _read_file(config) if config else ({}, {})
    if not (foreign_keys or foreign_overrides):
        return Request(apply_overrides(from_file, overrides))
    translation = foreign.translate(
        foreign_keys, foreign_overrides, {**from_file, **overrides}, verb, ranks or launched_ranks()
    )
    if launched_rank() == 0:
        for note in translation.notes():
            console.note(translated(note))
    if foreign_keys:
        settings = apply_overrides(translation.settings, from_file)
    else:
        settings = apply_overrides(from_file, translation.settings)
    out = Path(translation.out).expanduser() if translation.out else None
    return Request(apply_overrides(settings, overrides), out)


def is_foreign(key: str, value: Any) -> bool:
    """`optim` is both a section of ours and a key of the Trainer's."""
    is_section = key in SECTIONS and (value is None or isinstance(value, Mapping))
    return not is_section and foreign.is_foreign(key)


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the file's settings of ours, checked, and its other keys."""
    with reading_config(path):
        if _describes_model(path):
            return {"model.config": str(path)}, {}
        tree, theirs = read_yaml(path), {}
        if any(is_foreign(key, value) for key, value in tree.items()):
            theirs = {key: value for key, value in tree.items() if not _is_ours(key, value)}
        ours = {key: value for key, value in tree.items() if key not in theirs}
        return settings_in(ours, path), theirs


def _is_ours(key: str, value: Any) -> bool:
    return key.split(".")[0] in (*SECTIONS, "version") and not is_foreign(key, value)


def _describes_model(path: Path) -> bool:
    """Axolotl has a `model_type` too, beside its `base_model`."""
    with contextlib.suppress(ValueError, RecursionError):
        config = json.loads(path.read_bytes())
        return isinstance(config, dict) and "model_type" in config and "base_model" not in config
    return False
