"""Shared by the subcommands: flags for settings, their help, and their types."""

import argparse
import re
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from stoker.config.parsing import (
    SETTINGS,
    checked,
    kind_of,
    no_such_settings,
    overridden,
    read_config,
)
from stoker.config.settings import by_section
from stoker.errors import StokerError

SECTIONS = list(by_section(SETTINGS))
READING = (
    *("data.path", "data.text", "data.encoding", "data.file_format", "data.skip_broken"),
    *("data.parse_special_tokens", "data.reader_version"),
)
FRAMING = ("data.format", "data.separator", "data.chat_template", "data.chat_template_kwargs")
RUN_ESSENTIALS = (
    *("data.path", "data.eval_path", "model.init_from", "optim.lr", "parallel.shard"),
    *("train.steps", "train.epochs", "train.seq_len", "train.batch_size"),
)


class Parser(argparse.ArgumentParser):
    """The flags of one verb."""

    def __init__(self, prog: str, description: str | None = None) -> None:
        super().__init__(
            prog, f"{prog} [options]", description, allow_abbrev=False, conflict_handler="resolve"
        )
        self._groups: dict[str, Any] = {}
        self._setting_flags: dict[str, argparse.Action] = {}
        self._essentials: Sequence[str] = ()

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized") and (unknown := re.findall(r" (--[^\s=]+)", message)):
            message = no_such_settings(unknown, self._option_string_actions)
        raise StokerError(message.removeprefix("argument "))

    def add_lang(self, meaning: str = "Language of the progress lines and notes.") -> None:
        self.add_argument("--lang", choices=["en", "zh"], default="en", help=meaning)

    def add_run_folder(self) -> None:
        self.add_argument("--out", type=path, metavar="RUN", help="The run's folder.")
        self.add_lang()

    def add_model(self) -> None:
        self.add_argument(
            "model", help="A run, one checkpoint, a Hugging Face folder or a hub name."
        )
        self.add_argument(
            "--checkpoint", choices=["latest", "best"], default="latest", help="Which of a run's."
        )

    def add_all_settings(self, essentials: Sequence[str]) -> None:
        """`--help` shows only the `essentials`, and the others on request."""
        self._essentials = essentials
        self.add_argument(
            "-h",
            "--help",
            action=_Help,
            nargs="?",
            choices=["all", *SECTIONS],
            metavar="SECTION",
            help="Show the main settings, one section's, or with `all` every one.",
        )
        self.add_settings()

    def print_topic(self, topic: str | None) -> None:
        for name, flag in self._setting_flags.items():
            is_shown = topic in ("all", name.split(".")[0]) if topic else name in self._essentials
            flag.help = flag.help if is_shown else argparse.SUPPRESS
        if not topic:
            self.epilog = f"For more: --help all, or --help with one of {', '.join(SECTIONS)}."
        self.print_help()

    def add_settings(self, *prefixes: str, from_file: bool = True) -> None:
        """Add a flag for each setting that starts with one of `prefixes`, or for every setting."""
        if from_file:
            self.add_argument("--config", metavar="FILE", help="A YAML file; flags override it.")
        for name, definition in SETTINGS.items():
            if not name.startswith(prefixes or ""):
                continue
            kind, many = kind_of(definition)
            # With no value, a list of choices is empty. Of paths, an unset variable is likelier.
            count = "*" if typing.get_args(kind) else "+"
            shape: dict[str, Any] = {"nargs": count, "action": "extend"} if many else {}
            if kind is bool:
                shape = {"nargs": "?", "const": "true"}
            meaning = definition.metadata["help"]
            if definition.default not in (None, ""):
                meaning += f" Default: {definition.default}."
            metavar = "|".join(typing.get_args(kind)) or kind.__name__.upper()
            section = name.split(".")[0]
            group = self._groups[section] = self._groups.get(section) or self.add_argument_group(
                section
            )
            self._setting_flags[name] = group.add_argument(
                f"--{name}", metavar=metavar, help=meaning, **shape
            )


class _Help(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, topic: Any, flag: str | None = None) -> None:
        parser.print_topic(topic)
        parser.exit()


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Only what the user spelled out, so that a resumed run can supply the rest."""
    config = getattr(arguments, "config", None)
    given = read_config(Path(config).expanduser()) if config else {}
    flags = {k: v for k, v in vars(arguments).items() if k in SETTINGS and v is not None}
    # A verb takes from the file only what it has flags for, so that one file serves them all.
    given = {name: value for name, value in given.items() if name in arguments}
    return overridden(given, checked(flags, "--"))


def path(text: str) -> Path:
    return Path(text).expanduser()
