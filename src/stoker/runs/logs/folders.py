"""Finding the log in another trainer's output folder."""

import re
from pathlib import Path

from stoker.errors import StokerError
from stoker.runs.logs.tensorboard import EVENT_FILES

MAX_DEPTH = 4


def logs_in(folder: Path) -> list[Path]:
    """Returns one log file, or the event files of one run with the oldest first, or nothing."""
    if paths := glob_ignoring_case(folder, "metrics.jsonl"):
        return paths[:1]
    for pattern in ("trainer_state.json", "metrics.csv", EVENT_FILES):
        for depth in range(MAX_DEPTH):
            if paths := glob_ignoring_case(folder, "*/" * depth + pattern):
                paths.sort(key=_in_natural_order)
                _require_one_run(paths, folder)
                newest = [path for path in paths if path.parent == paths[-1].parent]
                return newest if pattern == EVENT_FILES else paths[-1:]
    return []


def glob_ignoring_case(folder: Path, pattern: str) -> list[Path]:
    """Like `folder.glob`, but it ignores case and returns only files."""
    any_case = re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", pattern)
    return sorted(path for path in folder.glob(any_case) if path.is_file())


def _in_natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]


def _require_one_run(paths: list[Path], folder: Path) -> None:
    """Numbered checkpoint and version folders belong to one run. Any others are separate runs."""
    places = sorted({str(path.parent.relative_to(folder)) for path in paths})
    if len({re.sub(r"(checkpoint|version)[-_]\d+", "", place) for place in places}) > 1:
        raise StokerError(
            "{folder} holds several runs. Name one: {runs}.",
            folder=folder,
            runs=", ".join(places[:8]),
        )
