"""What the benchmark must know about a healthy script."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

PARTS = ("initialisation", "optimizer", "loss", "data", "model", "evaluation")

# Takes the trained model and the original script, imported but not run. Lower is better.
Yardstick = Callable[[Any, ModuleType], float]


@dataclass(frozen=True)
class Case:
    path: Path
    model_class: str
    yardstick: Yardstick
    # Part -> names, separated by spaces. A name is a function, a class, `Class.method` or a
    # global. `scope:variable` is the assignment to a variable in a scope that mixes parts.
    parts: Mapping[str, str]

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def source(self) -> str:
        return self.path.read_text(encoding="utf-8")

    @property
    def part_of(self) -> dict[str, str]:
        return {name: part for part, names in self.parts.items() for name in names.split()}
