"""Finding the log in another trainer's output folder."""

import re
from pathlib import Path

from stoker.errors import StokerError

DEPTH = 4
EVENT_FILES = "*tfevents*"


def logs_in(folder: Path) -> list[Path]:
    """One file, or the event files of one run with the oldest first, or nothing."""
    if found := files_named(folder, "metrics.jsonl"):
        return found[:1]
    for pattern in ("trainer_state.json", "metrics.csv", EVENT_FILES):
        for depth in range(DEPTH):
            if found := files_named(folder, "*/" * depth + pattern):
                found.sort(key=_in_natural_order)
                _require_one_run(found, folder)
                newest = [path for path in found if path.parent == found[-1].parent]
                return newest if pattern == EVENT_FILES else found[-1:]
    return []


def files_named(folder: Path, pattern: str) -> list[Path]:
    """In upper or lower case."""
    either = re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", pattern)
    return sorted(path for path in folder.glob(either) if path.is_file())


def _in_natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]


def _require_one_run(found: list[Path], folder: Path) -> None:
    """Numbered checkpoints and versions are one run's. Other folders are for the user to choose."""
    places = sorted({str(path.parent.relative_to(folder)) for path in found})
    if len({re.sub(r"(checkpoint|version)[-_]\d+", "", place) for place in places}) > 1:
        raise StokerError(f"{folder} holds several runs. Name one: {', '.join(places[:8])}.")
