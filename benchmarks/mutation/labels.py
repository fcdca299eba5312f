"""The labels' folder: for each script its baseline, its mutants' sources, and a row for each."""

import json
import math
import statistics
from dataclasses import dataclass
from pathlib import Path

LABELS = ("harmful", "harmless", "equivalent", "crashes")
DEVIATIONS = 4


@dataclass(frozen=True)
class Baseline:
    """The original script, trained with seeds 0, 1, and so on. Mutants have seed 0."""

    losses: list[float]
    fingerprint: str
    seconds: float
    inputs: str  # A hash of the mutants and the data, which tells when the labels are stale.

    @property
    def mean(self) -> float:
        return statistics.mean(self.losses)

    @property
    def deviation(self) -> float:
        return statistics.stdev(self.losses)

    def judge(self, loss: float | None, fingerprint: str) -> str:
        if loss is None:
            return "crashes"
        if math.isnan(loss) or loss > self.mean + DEVIATIONS * self.deviation:
            return "harmful"
        return "equivalent" if fingerprint == self.fingerprint else "harmless"


@dataclass(frozen=True)
class Row:
    script: str
    number: int
    label: str
    gap: float | None  # The yardstick's loss, less the original's mean.
    error: str
    kind: str
    part: str
    function: str
    line: int
    first_line: int
    last_line: int
    change: str


def source_path(out: Path, script: str, number: int | None = None) -> Path:
    return out / script / ("original.py" if number is None else f"{number:04}.py")


def rows_path(out: Path, script: str) -> Path:
    return out / script / "labels.jsonl"


def read_rows(out: Path, script: str) -> list[Row]:
    path = rows_path(out, script)
    lines = path.read_text().splitlines() if path.exists() else []
    return [Row(**json.loads(line)) for line in lines]
