"""Settings from text and YAML files, with errors that name the setting."""

import argparse
import contextlib
import difflib
import itertools
import json
import math
import numbers
import operator
import os
import re
import typing
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import Field, asdict
from pathlib import Path
from typing import Any, Literal

import yaml

from stoker.config.foreign_names import FOREIGN_SETTINGS, FOREIGN_VALUES
from stoker.config.migrations import CONFIG_VERSION, migrate, pop_version
from stoker.config.settings import RUN_LENGTHS, Settings, all_settings, by_section
from stoker.errors import StokerError
from stoker.i18n import Message, message_of, tr, translated

MAX_CONFIG_BYTES = 10_000_000
MIN_LIKENESS = 0.8  # one wrong letter in five
SETTINGS = dict(all_settings())
_BOUNDS = {
    "at_least": (operator.ge, Message("must be at least {limit}, not {text}")),
    "above": (operator.gt, Message("must be above {limit}, not {text}")),
    "at_most": (operator.le, Message("must be at most {limit}, not {text}")),
    "below": (operator.lt, Message("must be below {limit}, not {text}")),
}
# A tab, no-break space, or full-width space or colon, where YAML wants a plain space or colon.
_LOOKALIKE = re.compile(r"(?: *| *[A-Za-z0-9_.]+:?)([\t\xa0\u3000\uff1a])")


def read_config(path: Path) -> dict[str, Any]:
    """Returns the checked settings in a YAML file of ours, by names such as `optim.lr`."""
    with reading_config(path):
        return settings_in(read_yaml(path), path)


@contextlib.contextmanager
def reading_config(path: Path) -> Iterator[None]:
    """Refuses a huge file, and adds to any error the characters that only look like YAML's."""
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise StokerError(
            "{path} is over {limit:,} bytes, too large for a config.",
            path=path,
            limit=MAX_CONFIG_BYTES,
        )
    try:
        yield
    except StokerError as error:
        for number, line in enumerate(path.read_text("utf-8-sig", "replace").split("\n"), 1):
            if match := _LOOKALIKE.match(line):
                raise StokerError(
                    "{error}\n"
                    "Line {number} has a character that YAML does not take for a plain space or "
                    "colon: {name}.",
                    error=error,
                    number=number,
                    name=unicodedata.name(match[1], "tab").lower(),
                ) from None
        raise


def read_yaml(path: Path) -> dict[str, Any]:
    """Returns the file's tree, with every value as text or None."""
    try:
        tree = yaml.load(path.read_bytes(), _TextLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise StokerError(
            "{path} is not valid UTF-8 YAML: {error}", path=path, error=error
        ) from None
    if not isinstance(tree, dict):
        raise StokerError("{path} should hold sections of settings, such as `train:`.", path=path)
    return tree


def settings_in(tree: dict[str, Any], path: Path) -> dict[str, Any]:
    version = pop_version(tree, path)
    values = migrate(flatten_sections(tree, f"{path}: "), version)
    return parse_settings(values, f"{path}: ")


def flatten_sections(tree: Mapping[str, Any], origin: str = "") -> dict[str, Any]:
    """Turns `{"optim": {"lr": 0.1}}` into `{"optim.lr": 0.1}`. `origin` begins any error."""
    flat: dict[str, Any] = {}
    for section, values in tree.items():
        if isinstance(values, Mapping):
            named = {f"{section}.{key}": value for key, value in values.items()}
        else:
            named = {} if values is None else {section: values}
        if twice := named.keys() & flat.keys():
            raise StokerError("{origin}{name} is given twice.", origin=origin, name=min(twice))
        flat |= named
    return flat


def apply_overrides(from_file: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Applies `overrides`. Any run length among them replaces every run length in the file."""
    replaced = () if overrides.keys().isdisjoint(RUN_LENGTHS) else RUN_LENGTHS
    kept = {name: value for name, value in from_file.items() if name not in replaced}
    return {**kept, **overrides}


def config_text(settings: Settings) -> str:
    unused = settings.unused_sections
    sections = {name: values for name, values in asdict(settings).items() if name not in unused}
    tree = {"version": CONFIG_VERSION, **sections}
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def given_config_text(values: Mapping[str, Any], allow_unicode: bool) -> str:
    """Writes only these settings, as a file for `--config`."""
    in_order = {name: values[name] for name in SETTINGS if name in values}
    tree = {"version": CONFIG_VERSION, **by_section(in_order)}
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=allow_unicode)


class _TextLoader(yaml.BaseLoader):
    """Leaves values as text for each setting's own type to read: YAML misreads `1e-4` and `no`."""

    def construct_scalar(self, node: Any) -> Any:
        is_null = not node.style and node.value.lower() in ("", "~", "null")
        return None if is_null else super().construct_scalar(node)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        mapping: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = str(self.construct_scalar(key_node)).strip().lower()
            value = self.construct_object(value_node, deep)
            if mapping.get(key, value) != value:
                problem = tr("`{key}` is given twice", key=key)
                raise yaml.MarkedYAMLError(None, None, problem, key_node.start_mark)
            mapping[key] = value
        return mapping


def parse_settings(values: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Converts each value to its setting's type, and checks its bounds. None is left out.

    `origin` begins any error message, to say where the value came from.
    """
    if unknown := [name for name in values if name not in SETTINGS]:
        raise StokerError(origin + no_such_settings(unknown, SETTINGS))
    result = {}
    for name, value in values.items():
        if value is None:
            continue
        if name == "data.chat_template_kwargs" and isinstance(value, Mapping):
            value = json.dumps({key: _from_json(item) for key, item in value.items()}, default=str)
        kind, is_list = value_type(SETTINGS[name])
        items = _items(value, kind) if is_list else [value]
        if name in ("data.layouts", "data.eval_layouts"):
            items = [_as_json(item) if isinstance(item, Mapping) else item for item in items]
        try:
            parsed = [parse_value(item, kind, SETTINGS[name].metadata["bounds"]) for item in items]
            if name == "data.encoding":
                _require_text_encoding(parsed[0])
        except ValueError as error:
            raise StokerError(
                "{origin}{name}: {error}.", origin=origin, name=name, error=error
            ) from None
        if name == "model.arch":  # `models/` checks that there is such a family.
            parsed = [parsed[0].strip().lower()]
        result[name] = parsed if is_list else parsed[0]
    return result


def _as_json(value: Mapping[str, Any]) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _from_json(value: object) -> object:
    """A YAML file's values arrive as text, and a template would take `"false"` for true."""
    with contextlib.suppress(ValueError):
        if isinstance(value, str):
            return json.loads(value.lower() if value.lower() in ("true", "false") else value)
    return value


def parse_argument(name: str, value: object, kind: Any, **bounds: float) -> Any:
    """Converts and validates an argument that is not a setting."""
    try:
        return parse_value(value, kind, bounds)
    except ValueError as error:
        raise StokerError("{name}: {error}.", name=name, error=error) from None


def _items(value: object, kind: Any) -> list[Any]:
    """Returns a list setting's items, which may come as one word such as `949,50,1` or `[]`."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if len(items) != 1 or not isinstance(word := items[0], str):
        return items
    none_means_empty = kind is not str and "none" not in typing.get_args(kind)
    if word.strip() == "[]" or (none_means_empty and word.lower() in ("", "none")):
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
        raise ValueError(
            Message("{name!r} is not a text encoding, such as utf-8 or gb18030", name=name)
        ) from None


def value_type(definition: Field[Any]) -> tuple[Any, bool]:
    """Returns the type of one value of a setting, and whether the setting is a list of them."""
    kind: Any = definition.type
    if type(None) in typing.get_args(kind):
        kind = typing.get_args(kind)[0]
    is_list = typing.get_origin(kind) is list
    return (typing.get_args(kind)[0] if is_list else kind), is_list


def parse_value(raw: object, kind: Any, bounds: Mapping[str, float]) -> Any:
    if not isinstance(raw, str | numbers.Number | os.PathLike):
        raise ValueError(Message("expected a single value"))
    text = os.fsdecode(raw) if isinstance(raw, os.PathLike) else str(raw)
    if kind is str:
        return text
    if kind is bool:
        return _choice(text, ("true", "false", "yes", "no", "on", "off")) in ("true", "yes", "on")
    if typing.get_origin(kind) is Literal:
        choices = {str(choice): choice for choice in typing.get_args(kind)}
        return choices[_choice(text, choices)]
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or (kind is int and not value.is_integer()):
        if kind is int:
            raise ValueError(Message("expected a whole number, not {text!r}", text=text))
        raise ValueError(Message("expected a number, not {text!r}", text=text))
    for bound, limit in bounds.items():
        holds, complaint = _BOUNDS[bound]
        if not holds(value, limit):
            raise ValueError(Message(complaint.template, limit=limit, text=text))
    return int(text) if kind is int and text.isdecimal() else kind(value)


def _choice(text: str, choices: Collection[str]) -> str:
    word = text.strip().lower()
    if word in choices:
        return word
    problem = Message(
        "expected one of {choices}, not {text!r}", choices=", ".join(choices), text=text
    )
    if (our_name := FOREIGN_VALUES.get(word)) in choices:
        problem = Message("{problem}. Stoker calls it {name}", problem=problem, name=our_name)
    raise ValueError(problem)


def no_such_settings(names: Sequence[str], known: Collection[str]) -> str:
    """Reports all unknown names at once, since a script from another trainer has many."""
    return Message("\n").join(_no_such_setting(name, known) for name in names)


def _no_such_setting(name: str, known: Collection[str]) -> str:
    if keys := [other.split(".")[1] for other in known if other.startswith(f"{name}.")]:
        return Message(
            "{name} is a section. Its settings are {keys}.", name=name, keys=", ".join(keys)
        )
    key = name.lstrip("-").split(".")[-1]
    hint = Message("`--help all` lists them.")
    if meant := surely_meant(name, known):
        hint = Message("Did you mean {names}?", names=meant)
    hint = FOREIGN_SETTINGS.get(key.replace("-", "_"), hint)
    return Message("There is no setting {name}. {hint}", name=name, hint=hint)


def surely_meant(name: str, known: Collection[str]) -> str | None:
    """Returns the one known name that `name` misspells, or gives without its right section."""
    parts = name.lstrip("-").split(".")

    def likeness(other: str) -> float:
        """Each part is compared alone, since a shared section would make any two keys alike."""
        other_parts = other.lstrip("-").split(".")
        pairs = itertools.zip_longest(parts, other_parts, fillvalue="")
        return min(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    scores = {other: likeness(other) for other in known}
    best = max([MIN_LIKENESS, *scores.values()])
    candidates = [other for other in known if scores[other] == best]
    candidates = candidates or [other for other in known if other.endswith(f".{parts[-1]}")]
    return candidates[0] if len(candidates) == 1 else None


def number(kind: type, **bounds: float) -> Callable[[Any], Any]:
    """Returns an argparse `type` that reads and checks a number as settings are checked."""

    def parse(text: str) -> Any:
        try:
            return parse_value(text, kind, bounds)
        except ValueError as error:
            raise argparse.ArgumentTypeError(translated(message_of(error))) from None

    return parse
