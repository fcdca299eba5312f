"""The account of the input: files, columns, and special tokens' spellings, before step 1."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rich.cells import set_cell_size

from stoker import console
from stoker.console import tr
from stoker.data.tokenizer.base import Tokenizer

NAMES_SHOWN, MOST_COLUMNS_KEPT = 3, 200
_ABOUT_LOSS = re.compile(
    r"(.*_)?loss(_.*)?|weights?|mask(ed)?|train(ing|able)?(_(detail|mask|weight|on.*))?"
)


def concerns_loss(field_name: str) -> bool:
    """Whether a turn's field, by its name, says what is to be trained."""
    return bool(_ABOUT_LOSS.fullmatch(field_name))


@dataclass
class Account:
    """What a pass over the rows met. It is stored with the tokens, for later runs to show."""

    used: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    spellings: dict[str, int] = field(default_factory=dict)
    templated: int = 0  # documents that the model's chat template wrote

    def add_columns(self, used: Iterable[str], unused: Iterable[str]) -> None:
        for kept, names in (self.used, used), (self.unused, unused):
            for name in names:
                if len(kept) < MOST_COLUMNS_KEPT and name not in kept:
                    kept.append(name)

    def add_text(self, text: str, tokenizer: Tokenizer) -> None:
        for spelling in tokenizer.spelled_as_text.findall(text):
            self.spellings[spelling] = self.spellings.get(spelling, 0) + 1

    def show(self, has_rewards: bool = False) -> None:
        """With rewards, the columns that the model is not shown are passed to those."""
        about_loss = [name for name in self.unused if self._is_turns_loss_field(name)]
        unused = [name for name in self.unused if name not in about_loss]
        if self.used:
            line = _names(self.used, MOST_COLUMNS_KEPT)
            if unused and has_rewards:
                line += tr("; only for reward functions: ", "；只传给奖励函数：")
            elif unused:
                line += tr("; NOT used: ", "；未使用：")
            show_line(tr("Fields", "字段"), line + _names(unused, MOST_COLUMNS_KEPT))
        if about_loss:
            console.note(
                tr(
                    f"{_names(about_loss)} cannot be followed on some turns. The loss falls only "
                    "on the assistant's turns, and on all of each one that is trained.",
                    f"{_names(about_loss)} 在部分轮次上无法生效：损失只计算助手的轮次，"
                    "且按整轮计算。",
                )
            )
        if self.templated:
            show_line(
                tr("Chats", "对话"),
                tr(
                    f"{self.templated:,} document(s) are in the model's chat template already, "
                    "and their special tokens are read as tokens",
                    f"{self.templated:,} 篇文档已套用对话模板，其中的特殊 token 按 token 读取",
                ),
            )
        if self.spellings:
            often_first = sorted(self.spellings.items(), key=lambda pair: -pair[1])
            listed = _names([f"{spelling} x {count:,}" for spelling, count in often_first])
            console.note(
                tr(
                    f"The text spells special tokens ({listed}), which are read as plain "
                    "characters. If they are meant as tokens, add "
                    "--data.parse_special_tokens true.",
                    f"文本中写有特殊 token（{listed}），现按普通字符处理。"
                    "若要当作 token，请加上 --data.parse_special_tokens true。",
                )
            )

    def _is_turns_loss_field(self, name: str) -> bool:
        column, _, field_name = name.rpartition(".")
        return column in self.used and concerns_loss(field_name)


def show_line(label: str, line: str) -> None:
    console.say(set_cell_size(label, 7) + line)


def describe_files(files: Sequence[Path]) -> str:
    size = console.size(sum(file.stat().st_size for file in files if file.is_file()))
    root = os.path.commonpath([file.absolute().parent for file in files])
    names = _names([os.path.relpath(file, root) + "/" * file.is_dir() for file in files])
    return names if any(file.is_dir() for file in files) else f"{names} ({size})"


def _names(names: Sequence[str], most: int = NAMES_SHOWN) -> str:
    more = len(names) - most
    rest = tr(f" and {more:,} more", f" 及另外 {more:,} 个") if more > 0 else ""
    return ", ".join(name[:80] for name in names[:most]) + rest
