"""Reading the folder of a Stoker run, or of a `stoker.Monitor`."""

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import require_version
from stoker.i18n import Message
from stoker.runs import EVENTS_FILE, LOG_VERSION, METRICS_FILE
from stoker.runs.logs.curves import (
    MAX_FINITE,
    STEP_LIMIT,
    SUPERSEDED,
    Curves,
    Event,
    Omissions,
    Sample,
    Series,
)
from stoker.runs.logs.text import MAX_LINE_LENGTH, line_too_long, parse_json

BASELINES = ("uniform_loss", "unigram_entropy")
CHUNK_BYTES = 1 << 18
_NOT_NUMBERS = Message("values in metrics.jsonl that are not numbers")
_OTHER_RANKS = Message("other ranks' local metrics; report ranks/N in the run to draw them")

Row = dict[str, Any]


def recognises(path: Path) -> bool:
    """Whether Stoker wrote this folder. A metrics.jsonl alone may be any trainer's."""
    has_tensorboard = (path / "tensorboard").is_dir()
    return (path / EVENTS_FILE).is_file() or ((path / METRICS_FILE).is_file() and has_tensorboard)


def read(folder: Path) -> Curves:
    omissions = Omissions()
    curves = Curves(folder.resolve().name, _series(folder / METRICS_FILE, omissions))
    for event in _events(folder / EVENTS_FILE, omissions):
        if event.kind == "sample":
            text = str(event.details.get("text", ""))
            curves.samples.append(Sample(event.step, text, event.abandoned))
        else:
            curves.events.append(event)
        curves.baselines |= _baselines(event)
    omissions.add(_OTHER_RANKS, len(list(folder.glob(f"ranks/*/{METRICS_FILE}"))))
    curves.notes = omissions.notes()
    return curves


def _baselines(event: Event) -> dict[str, float]:
    values: dict[str, Any] = {}
    if event.kind == "start":
        values = {name: event.details.get(name) for name in BASELINES}
    elif event.kind == "baseline":
        values = {"val_loss_before_tuning": event.details.get("val_loss")}
    return {name: float(value) for name, value in values.items() if _is_finite(value) and value > 0}


def read_events(folder: Path) -> list[Event]:
    return _events(folder / EVENTS_FILE, Omissions())


def _series(path: Path, omissions: Omissions) -> dict[str, Series]:
    # Rows with the same keys are converted together, which is far faster than value by value.
    tables: dict[tuple[str, ...], list[NDArray[np.float64]]] = defaultdict(list)
    for rows in _chunks(path, omissions):
        rows_by_tags = defaultdict(list)
        for row in rows:
            rows_by_tags[tuple(row)].append(tuple(row.values()))
        for tags, values in rows_by_tags.items():
            tables[tags].append(_numbers(values, omissions))
    pieces = defaultdict(list)
    for tags, parts in tables.items():
        columns = dict(zip(tags, np.concatenate(parts).T, strict=True))
        steps = columns.pop("step")
        for tag, column in columns.items():
            pieces[tag].append((steps, column))
    series = {}
    for tag, piece in pieces.items():
        steps, column = map(np.concatenate, zip(*piece, strict=True))
        series[tag] = Series.of(steps, column)
        if tag == "loss":
            omissions.add(SUPERSEDED, len(steps) - len(series[tag]))
    return series


def _numbers(rows: list[tuple[Any, ...]], omissions: Omissions) -> NDArray[np.float64]:
    try:
        if (table := np.array(rows, dtype=np.float64)).ndim == 2:
            return table
    except (TypeError, ValueError, OverflowError):
        pass
    invalid = sum(not (value is None or _is_finite(value)) for row in rows for value in row)
    omissions.add(_NOT_NUMBERS, invalid)
    return np.array([[v if _is_finite(v) else math.nan for v in row] for row in rows], np.float64)


def _events(path: Path, omissions: Omissions) -> list[Event]:
    """Reads the events, and marks those whose step a later rollback or resume undid."""
    events, rolled_back_to = [], math.inf
    for row in reversed([row for rows in _chunks(path, omissions) for row in rows]):
        step, kind = row.pop("step"), str(row.pop("event", "unnamed"))
        events.append(Event(step, kind, row, kind != "rollback" and step > rolled_back_to))
        if kind == "start":
            require_version(row.pop("version", 1), LOG_VERSION, path)
            rolled_back_to = min(rolled_back_to, step)
        elif kind == "rollback" and _is_finite(row.get("to_step")):
            rolled_back_to = min(rolled_back_to, row["to_step"])
    return events[::-1]


def _chunks(path: Path, omissions: Omissions) -> Iterator[list[Row]]:
    """Yields the rows that have a step, a few thousand at a time."""
    if not path.is_file():
        return
    damaged = Message("unfinished or damaged lines of {name}", name=path.name)
    lines_read = 0
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            lines = (chunk + file.readline(MAX_LINE_LENGTH)).removesuffix(b"\n").split(b"\n")
            if len(lines[-1]) > MAX_LINE_LENGTH:
                raise line_too_long(path, lines_read + len(lines))
            if (rows := _flat_rows(lines)) is None:
                rows = []
                for number, line in enumerate(lines, lines_read + 1):
                    if _has_step(row := parse_json(line, path, number)):
                        rows.append(row)
                    elif line.strip():
                        omissions.add(damaged, line=number)
            lines_read += len(lines)
            yield rows


def _flat_rows(lines: list[bytes]) -> list[Row] | None:
    """Parses all lines in one call, which is faster. None unless each is a valid, flat row."""
    joined = b",".join(lines)
    if b"[" not in joined and joined.count(b"{") == len(lines):
        with contextlib.suppress(ValueError, RecursionError):
            rows = json.loads(b"[%b]" % joined)
            if len(rows) == len(lines) and all(map(_has_step, rows)):
                return rows
    return None


def _has_step(row: Any) -> bool:
    return type(row) is dict and type(row.get("step")) is int and 0 <= row["step"] < STEP_LIMIT


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < MAX_FINITE
