"""Reading another tool's keys. Each is translated, listed as having no effect, or refused."""

import fnmatch
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from stoker.config.parsing import parse_settings, parse_value, surely_meant
from stoker.errors import StokerError
from stoker.i18n import Message, message_of

LACKING = Message("Stoker lacks this, and the result would differ without it")
_OFF = ("false", "no", "off", "none", "0", "0.0", "", "[]", "{}")


@dataclass(frozen=True)
class Table:
    """The keys of one tool, or of one part of its config. The two texts are lists of patterns."""

    # The keys that are translated, and the tool's value for each one that is absent.
    defaults: Mapping[str, Any]
    no_effect: str = ""
    lacking: str = ""  # These are refused unless they are off.
    fixed: Mapping[str, Any] = field(default_factory=dict)  # Any other value is refused.
    aliases: Mapping[str, str] = field(default_factory=dict)  # the tool's name -> one in `defaults`

    def extended(self, other: "Table") -> "Table":
        return Table(
            {**self.defaults, **other.defaults},
            f"{self.no_effect} {other.no_effect}",
            f"{self.lacking} {other.lacking}",
            {**self.fixed, **other.fixed},
            {**self.aliases, **other.aliases},
        )

    def has(self, key: str) -> bool:
        is_named = key in self.defaults or key in self.fixed or key in self.aliases
        return is_named or _matches(key, f"{self.no_effect} {self.lacking}")


def _matches(key: str, patterns: str) -> bool:
    return any(
        fnmatch.fnmatchcase(key, pattern) if "*" in pattern else key == pattern
        for pattern in patterns.split()
    )


@dataclass
class Translation:
    verb: str
    ranks: int
    overridden: Mapping[str, Any]  # the settings that the user gave in our own spelling too
    takes_defaults: bool = True
    tool: str = ""
    out: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    no_effect: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)

    def setting(self, name: str, default: Any = None) -> Any:
        """Returns the value that one of our settings will have, as far as is known yet."""
        return self.overridden.get(name, self.settings.get(name, default))

    def notes(self) -> Iterator[str]:
        if self.no_effect:
            names = ", ".join(dict.fromkeys(self.no_effect))
            yield Message(
                "These keys of {tool} have no effect here: {names}.", tool=self.tool, names=names
            )
        yield from dict.fromkeys(self.differences)


class Keys:
    """One mapping of a config: its top level, or a part such as one data set."""

    def __init__(
        self, table: Table, translation: Translation, *sources: Mapping[str, Any], prefix: str = ""
    ) -> None:
        """Later `sources` override earlier ones. `prefix` goes before each key in messages."""
        self.table, self.translation, self._prefix = table, translation, prefix
        self._values: dict[str, Any] = {}
        self._spellings: dict[str, str] = {}
        self._read: set[str] = set()
        for source in sources:
            for spelling, value in source.items():
                key = table.aliases.get(spelling, spelling)
                self._values[key], self._spellings[key] = value, spelling

    def part(self, table: Table, values: Any, name: str) -> "Keys":
        """Returns the keys of a nested mapping. The caller must `account_for_the_rest` of them."""
        prefix = f"{self._prefix}{name}."
        return Keys(table, self.translation, self._as_mapping(name, values), prefix=prefix)

    def is_given(self, key: str) -> bool:
        return self._values.get(key) is not None

    def imply(self, key: str, value: Any) -> None:
        """Gives a key the value that other keys imply."""
        self._values[key] = value

    def is_null(self, key: str) -> bool:
        return key in self._values and self._values[key] is None

    def raw(self, key: str) -> Any:
        self._read.add(key)
        return self._values[key] if self.is_given(key) else self.table.defaults[key]

    def value(self, key: str, kind: Any, **bounds: float) -> Any:
        """Returns the checked value. A bad one is refused, and gives the default meanwhile."""
        raw = self.raw(key)
        try:
            return None if raw is None else parse_value(raw, kind, bounds)
        except ValueError as error:
            self.refuse(key, message_of(error))
            return self.table.defaults[key]

    def text(self, key: str) -> Any:
        return self.value(key, str)

    def is_on(self, key: str) -> bool:
        return not _is_off(self.raw(key))

    def items(self, key: str) -> list[Any]:
        raw = self.raw(key)
        return [] if raw is None else list(raw) if isinstance(raw, list | tuple) else [raw]

    def words(self, key: str) -> list[str]:
        """Reads a list, or words with commas between them."""
        words = (word.strip() for item in self.items(key) for word in str(item).split(","))
        return list(filter(None, words))

    def mapping(self, key: str) -> Mapping[str, Any]:
        return self._as_mapping(key, self.raw(key))

    def _as_mapping(self, key: str, value: Any) -> Mapping[str, Any]:
        try:
            value = json.loads(value) if isinstance(value, str) else value  # as a flag gives it
        except ValueError:
            value = ""
        if value is not None and not isinstance(value, Mapping):
            self.refuse(key, Message("expected keys and their values"))
            return {}
        return value or {}

    def choice(self, key: str, meanings: Mapping[str, Any]) -> Any:
        """Returns what the key's value means. Any other value is refused, and gives None."""
        word = self.text(key)
        if word is not None and word.lower() not in meanings:
            choices = ", ".join(meanings)
            self.refuse(key, Message("Stoker can follow only {choices}", choices=choices))
        return None if word is None else meanings.get(word.lower())

    def set(self, setting: str, value: Any, *keys: str) -> None:
        """Sets one of our settings to what follows from `keys`. None leaves it to us."""
        is_wanted = self.translation.takes_defaults or any(map(self.is_given, keys))
        if value is None or not is_wanted:
            return
        try:
            self.translation.settings |= parse_settings({setting: value}, "")
        except StokerError as error:
            self.translation.refusals.append(Message().join([self._label(keys[0]), error.message]))

    def copy(self, key: str, setting: str) -> None:
        self.set(setting, self.raw(key), key)

    def refuse(self, key: str, reason: str = LACKING) -> None:
        self._read.add(key)
        self.translation.refusals.append(self._label(key) + Message("{problem}.", problem=reason))

    def differs(self, key: str, how: str) -> None:
        """Tells the user that Stoker follows the key with something close to it."""
        if self.translation.takes_defaults or self.is_given(key):
            self.translation.differences.append(
                self._label(key) + Message("{problem}.", problem=how)
            )

    def has_no_effect(self, key: str) -> None:
        self._read.discard(key)

    def account_for_the_rest(self) -> None:
        """Lists or refuses each key that was given and not read."""
        table = self.table
        for key, value in self._values.items():
            if key in self._read or value is None:
                continue
            if key in table.fixed and not _is_same(value, table.fixed[key]):
                self.refuse(
                    key, Message("Stoker can follow only {choices}", choices=table.fixed[key])
                )
            elif not table.has(key):
                self.refuse(key, self._unknown(key))
            elif key not in table.defaults and _matches(key, table.lacking) and not _is_off(value):
                self.refuse(key)
            else:
                self.translation.no_effect.append(self._name(key))

    def _unknown(self, key: str) -> str:
        table = self.table
        known = dict.fromkeys([*table.defaults, *table.aliases, *table.no_effect.split()])
        if meant := surely_meant(key, [name for name in known if "*" not in name]):
            return Message("Stoker does not know this key; it may be {name} misspelled", name=meant)
        return Message("Stoker does not know this key")

    def _name(self, key: str) -> str:
        return self._prefix + self._spellings.get(key, key)

    def _label(self, key: str) -> str:
        value = self._values.get(key)
        is_short = isinstance(value, str | int | float) and len(str(value)) <= 40
        # An unknown key may hold a secret.
        shown = f" ({value})" if is_short and self.table.has(key) else ""
        return f"{self._name(key)}{shown}: "


def _is_off(value: Any) -> bool:
    return value is None or str(value).strip().lower() in _OFF


def _is_same(value: Any, fixed: Any) -> bool:
    try:
        return str(parse_value(value, type(fixed), {})).lower() == str(fixed).lower()
    except ValueError:
        return False
