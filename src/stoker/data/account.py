"""Tells the user, before step 1, which files and columns were read and which were not."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rich.cells import set_cell_size

from stoker import console
from stoker.data.tokenizer.base import Tokenizer
from stoker.i18n import tr

NAMES_SHOWN = 3
MAX_COLUMNS = 200
_ABOUT_LOSS = re.compile(
    r"(.*_)?loss(_.*)?|weights?|mask(ed)?|train(ing|able)?(_(detail|mask|weight|on.*))?"
)


def concerns_loss(field_name: str) -> bool:
    """Tells by its name whether a message's field says what to train on, as `weight` does."""
    return bool(_ABOUT_LOSS.fullmatch(field_name))


@dataclass
class Account:
    """What reading the rows found. It is stored with the tokens, so later runs show it too."""

    used: list[str] = field(default_factory=list)  # column names
    unused: list[str] = field(default_factory=list)
    # How often the text spells a special token, such as `</s>`, that is read as plain characters.
    spellings: dict[str, int] = field(default_factory=dict)
    templated: int = 0  # documents that are in the model's chat template already
    unselected: int = 0  # rows that `data.max_samples` or a layout leaves out
    repeated: int = 0  # extra copies of rows, where a layout draws more than there are

    def add_columns(self, used: Iterable[str], unused: Iterable[str]) -> None:
        for kept, names in (self.used, used), (self.unused, unused):
            for name in names:
                if len(kept) < MAX_COLUMNS and name not in kept:
                    kept.append(name)

    def add_text(self, text: str, tokenizer: Tokenizer) -> None:
        for spelling in tokenizer.spelled_as_text.findall(text):
            self.spellings[spelling] = self.spellings.get(spelling, 0) + 1

    def show(self, has_rewards: bool = False) -> None:
        """In a run with rewards, the columns that the model does not see go to the rewards."""
        about_loss = [name for name in self.unused if self._is_loss_field(name)]
        unused = [name for name in self.unused if name not in about_loss]
        if self.used:
            line, others = _names(self.used, MAX_COLUMNS), _names(unused, MAX_COLUMNS)
            if unused and has_rewards:
                line = tr("{used}; only for reward functions: {unused}", used=line, unused=others)
            elif unused:
                line = tr("{used}; NOT used: {unused}", used=line, unused=others)
            show_line(tr("Fields"), line)
        if about_loss:
            console.note(
                tr(
                    "{about_loss} cannot be followed on some turns. The loss falls only on the "
                    "assistant's turns, and on all of each one that is trained.",
                    about_loss=_names(about_loss),
                )
            )
        if self.unselected:
            line = tr(
                "{count:,} left out by data.max_samples or data.layouts", count=self.unselected
            )
            show_line(tr("Rows"), line)
        if self.repeated:
            show_line(tr("Rows"), tr("{count:,} repeated by data.layouts", count=self.repeated))
        if self.templated:
            show_line(
                tr("Chats"),
                tr(
                    "{templated:,} document(s) are in the model's chat template already, and "
                    "their special tokens are read as tokens",
                    templated=self.templated,
                ),
            )
        if self.spellings:
            by_frequency = sorted(self.spellings.items(), key=lambda pair: -pair[1])
            listed = _names([f"{spelling} x {count:,}" for spelling, count in by_frequency])
            console.note(
                tr(
                    "The text spells special tokens ({listed}), which are read as plain "
                    "characters. If they are meant as tokens, add --data.parse_special_tokens "
                    "true.",
                    listed=listed,
                )
            )

    def _is_loss_field(self, name: str) -> bool:
        column, _, field_name = name.rpartition(".")
        return column in self.used and concerns_loss(field_name)


def show_line(label: str, line: str) -> None:
    console.say(set_cell_size(label, 7) + line)


def describe_files(files: Sequence[Path]) -> str:
    size = console.size(sum(file.stat().st_size for file in files if file.is_file()))
    root = os.path.commonpath([file.absolute().parent for file in files])
    names = _names([os.path.relpath(file, root) + ("/" if file.is_dir() else "") for file in files])
    return names if any(file.is_dir() for file in files) else f"{names} ({size})"


def _names(names: Sequence[str], limit: int = NAMES_SHOWN) -> str:
    more = len(names) - limit
    rest = tr(" and {more:,} more", more=more) if more > 0 else ""
    return ", ".join(name[:80] for name in names[:limit]) + rest
