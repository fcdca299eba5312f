"""Settings from text and YAML files, with errors that name the setting."""

import argparse
import contextlib
import difflib
import json
import math
import numbers
import operator
import os
import re
import typing
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import Field, asdict
from pathlib import Path
from typing import Any, Literal

import yaml

from stoker.config.foreign_names import FOREIGN_SETTINGS, FOREIGN_VALUES
from stoker.config.settings import RUN_LENGTHS, Settings, all_settings
from stoker.errors import StokerError, require_version

CONFIG_VERSION = 2
# By file version: defaults that have since changed, for settings that the file omits.
FORMER_DEFAULTS = {
    "1": {"train.cpu_bf16": "false", "data.reader_version": "1", "schedule.warmup_unit": "steps"}
}
MAX_CONFIG_BYTES = 10_000_000
SETTINGS = dict(all_settings())
_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
# What Chinese input methods, web pages and editors put where YAML wants a space or a colon.
_LOOKALIKE = re.compile(r"(?: *| *[A-Za-z0-9_.]+:?)([\t\xa0\u3000\uff1a])")


def read_config(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise StokerError(f"{path} is over {MAX_CONFIG_BYTES:,} bytes, too large for a config.")
    try:
        return _settings_in(path)
    except StokerError as error:
        for number, line in enumerate(path.read_text("utf-8-sig", "replace").split("\n"), 1):
            if found := _LOOKALIKE.match(line):
                name = unicodedata.name(found[1], "tab").lower()
                raise StokerError(
                    f"{error}\nLine {number} has a character that YAML does not take for a plain "
                    f"space or colon: {name}."
                ) from None
        raise


def _settings_in(path: Path) -> dict[str, Any]:
    try:
        tree = yaml.load(path.read_bytes(), _TextLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise StokerError(f"{path} is not valid UTF-8 YAML: {error}") from None
    if not isinstance(tree, dict):
        raise StokerError(f"{path} should hold sections of settings, such as `train:`.")
    version = str(tree.pop("version", CONFIG_VERSION))
    require_version(int(version) if version.isdecimal() else version, CONFIG_VERSION, path)
    flat = flattened(tree, f"{path}: ")
    return checked(FORMER_DEFAULTS.get(version, {}) | flat, f"{path}: ")


def flattened(tree: Mapping[str, Any], origin: str = "") -> dict[str, Any]:
    """`{"optim": {"lr": 0.1}}` as `{"optim.lr": 0.1}`."""
    flat: dict[str, Any] = {}
    for section, values in tree.items():
        if isinstance(values, Mapping):
            named = {f"{section}.{key}": value for key, value in values.items()}
        else:
            named = {} if values is None else {section: values}
        if twice := named.keys() & flat.keys():
            raise StokerError(f"{origin}{min(twice)} is given twice.")
        flat |= named
    return flat


def overridden(from_file: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Any of steps, tokens or epochs that is given overrides all three in the file."""
    replaced = () if given.keys().isdisjoint(RUN_LENGTHS) else RUN_LENGTHS
    return {name: value for name, value in from_file.items() if name not in replaced} | dict(given)


def config_text(settings: Settings) -> str:
    sections = {k: v for k, v in asdict(settings).items() if k not in settings.idle_sections}
    tree = {"version": CONFIG_VERSION, **sections}
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


class _TextLoader(yaml.BaseLoader):
    """Leaves values as text for each setting's own type to read: YAML misreads `1e-4` and `no`."""

    def construct_scalar(self, node: Any) -> Any:
        is_null = not node.style and node.value.lower() in ("", "~", "null")
        return None if is_null else super().construct_scalar(node)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        mapping = {}
        for key_node, value_node in node.value:
            key = str(self.construct_scalar(key_node)).strip().lower()
            if key in mapping:
                raise yaml.MarkedYAMLError(
                    None, None, f"`{key}` is given twice", key_node.start_mark
                )
            mapping[key] = self.construct_object(value_node, deep)
        return mapping


def checked(values: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Text or Python values, turned into each setting's type and held to its bounds."""
    if unknown := [name for name in values if name not in SETTINGS]:
        raise StokerError(origin + no_such_settings(unknown, SETTINGS))
    result = {}
    for name, value in values.items():
        if value is None:
            continue
        if name == "data.chat_template_kwargs" and isinstance(value, Mapping):
            value = json.dumps({key: _typed(item) for key, item in value.items()}, default=str)
        kind, many = kind_of(SETTINGS[name])
        items = _items(value, kind) if many else [value]
        try:
            parsed = [parse_value(item, kind, SETTINGS[name].metadata["bounds"]) for item in items]
            if name == "data.encoding":
                _require_text_encoding(parsed[0])
        except ValueError as error:
            raise StokerError(f"{origin}{name}: {error}.") from None
        result[name] = parsed if many else parsed[0]
    return result


def _typed(value: object) -> object:
    """A YAML file's values arrive as text, and a template would take `"false"` for true."""
    with contextlib.suppress(ValueError):
        if isinstance(value, str):
            return json.loads(value.lower() if value.lower() in ("true", "false") else value)
    return value


def checked_value(name: str, value: object, kind: Any, **bounds: float) -> Any:
    """Converts and validates an argument that is not a setting."""
    try:
        return parse_value(value, kind, bounds)
    except ValueError as error:
        raise StokerError(f"{name}: {error}.") from None


def _items(value: object, kind: Any) -> list[Any]:
    """A list's values, also from one word such as `949,50,1`, `["a", "b"]` or `[]`."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if len(items) != 1 or not isinstance(word := items[0], str):
        return items
    is_choice = "none" in typing.get_args(kind)
    if word.strip() == "[]" or (kind is not str and not is_choice and word.lower() in ("", "none")):
        return []
    if kind is not str:
        return [part.strip(" '\"") for part in word.strip("[]").split(",")]
    with contextlib.suppress(ValueError):
        return json.loads(word) if word.startswith('["') else items
    return items


def _require_text_encoding(name: str) -> None:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not a text encoding, such as utf-8 or gb18030") from None


def kind_of(definition: Field[Any]) -> tuple[Any, bool]:
    """The type of one value, and whether the setting takes several."""
    kind: Any = definition.type
    if type(None) in typing.get_args(kind):
        kind = typing.get_args(kind)[0]
    many = typing.get_origin(kind) is list
    return (typing.get_args(kind)[0] if many else kind), many


def parse_value(given: object, kind: Any, bounds: Mapping[str, float]) -> Any:
    if not isinstance(given, str | numbers.Number | os.PathLike):
        raise ValueError("expected a single value")
    text = os.fsdecode(given) if isinstance(given, os.PathLike) else str(given)
    if kind is str:
        return text
    if kind is bool:
        return _choice(text, ("true", "false", "yes", "no", "on", "off")) in ("true", "yes", "on")
    if typing.get_origin(kind) is Literal:
        return _choice(text, typing.get_args(kind))
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or (kind is int and not value.is_integer()):
        raise ValueError(f"expected a {'whole ' if kind is int else ''}number, not {text!r}")
    for bound, limit in bounds.items():
        if not _BOUNDS[bound](value, limit):
            raise ValueError(f"must be {bound.replace('_', ' ')} {limit}, not {text}")
    return int(text) if kind is int and text.isdecimal() else kind(value)


def _choice(text: str, choices: Collection[str]) -> str:
    if (word := text.strip().lower()) not in choices:
        ours = FOREIGN_VALUES.get(word, "?")
        hint = f". Stoker calls it {ours}" if ours.split()[0] in choices else ""
        raise ValueError(f"expected one of {', '.join(choices)}, not {text!r}{hint}")
    return word


def no_such_settings(names: Sequence[str], known: Collection[str]) -> str:
    """Reports all unknown names at once, since a script from another trainer has many."""
    return "\n".join(_no_such_setting(name, known) for name in names)


def _no_such_setting(name: str, known: Collection[str]) -> str:
    if keys := [other.split(".")[1] for other in known if other.startswith(f"{name}.")]:
        return f"{name} is a section. Its settings are {', '.join(keys)}."
    if advice := FOREIGN_SETTINGS.get(name.lstrip("-").split(".")[-1].replace("-", "_")):
        return f"There is no setting {name}. {advice}"
    same_key = [other for other in known if other.endswith("." + name.lstrip("-").split(".")[-1])]
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.85) or same_key
    close = close or difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {' or '.join(close)}?" if close else "`--help all` lists them."
    return f"There is no setting {name}. {hint}"


def number(kind: type, **bounds: float) -> Callable[[Any], Any]:
    """The type of a flag that is no setting, read and checked as settings are."""

    def parse(text: str) -> Any:
        try:
            return parse_value(text, kind, bounds)
        except ValueError as error:
            raise argparse.ArgumentTypeError(error) from None

    return parse
