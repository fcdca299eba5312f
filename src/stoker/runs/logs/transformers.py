"""The Transformers Trainer's `trainer_state.json`, and what it prints."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from stoker.i18n import Message
from stoker.runs.logs.curves import DAMAGED_LINES, Collector
from stoker.runs.logs.tables import read_table
from stoker.runs.logs.text import LogText, require_shallow, too_deep

_HISTORY = '"log_history"'
_BAR = re.compile(r"(?<!\d)(\d{1,15})/(\d{1,15}) \[\d")  # tqdm's `10/500 [00:03`
# `{'loss': 6.1, 'epoch': 0.1}`. Group 1 is the closing brace, which a cut-off line lacks.
_ENTRY = re.compile(r"""\{[^{}]*?['"](?:eval_(?:\w+_)?)?loss['"]:[^{}]*(\})?""")
_FIELD = re.compile(r"""['"]([\w/]+)['"]: ['"]?(-?(?:\d[\d.]*(?:e[-+]?\d+)?|(?a:nan|inf)))""", re.I)
_COUNTED = Message("The log shows no step numbers, so its entries are counted instead.")


def read_state(log: LogText, collector: Collector) -> None:
    """Parses entry by entry, so that a half-written file still gives what it has."""
    if not re.search(r'^\s*+\{\s*"|"log_history"', "".join(log.top())):
        return
    if not any(_HISTORY in line for line in log.lines()):
        return
    text = "".join(log.lines())
    collector.curves.nan_shows_as_zero = True
    if planned := re.search(r'"max_steps"\s*:\s*"?(\d{1,15})', text):
        collector.curves.planned_steps = int(planned[1])
    read_table(_history(text, log.path, collector), collector)


def _history(text: str, path: Path, collector: Collector) -> Iterator[dict[str, Any]]:
    decoder, separators = json.JSONDecoder(), re.compile(r"[\s:\[,]*+")
    position = text.index(_HISTORY) + len(_HISTORY)
    while (match := separators.match(text, position)) and not text.startswith("]", match.end()):
        try:
            entry, position = decoder.raw_decode(text, match.end())
        except RecursionError:
            raise too_deep(path) from None
        except ValueError:
            entry = None
        if not isinstance(entry, dict):
            line = text.count("\n", 0, match.end()) + 1
            collector.omissions.add(DAMAGED_LINES, text.rstrip().count("\n", match.end()) + 1, line)
            return
        require_shallow(entry, path)
        if "train_runtime" not in entry:  # Its `train_loss` is the mean of the whole run.
            yield entry


def read_console(log: LogText, collector: Collector) -> None:
    """The printed entries have no step, so it is taken from the progress bar beside each."""
    collector.curves.nan_shows_as_zero = True
    entries: list[tuple[dict[str, float], int]] = []  # each with the number of bars before it
    bars: list[tuple[int, int]] = []
    for number, line in log.printed(collector.omissions):
        match = _ENTRY.search(line)
        drawn = _BAR.findall(line[: match.start()] if match else line)
        bars += [(int(done), int(total)) for done, total in drawn]
        if match and not match[1]:
            collector.omissions.add(DAMAGED_LINES, line=number)
        elif match:
            entry = _fields(match[0])
            is_repeat = entries and entries[-1][0] == entry
            if entry and not is_repeat:
                entries.append((entry, len(bars)))
    training = [entry for entry, _ in entries if "loss" in entry]
    steps: Sequence[float]
    if all("step" in entry for entry in training):
        steps = [entry["step"] for entry in training]
    elif entry_bars := _bars_at([index for entry, index in entries if "loss" in entry], bars):
        steps, collector.curves.planned_steps = [done for done, _ in entry_bars], entry_bars[0][1]
    else:
        steps = _count_steps([entry.get("epoch", 0.0) for entry in training])
        collector.curves.notes.append(_COUNTED)
    step, upcoming = 0.0, iter(steps)
    for entry, bar_index in entries:
        if "loss" in entry:
            step = next(upcoming)
        elif bar_index < len(bars) and bars[bar_index][1] == collector.curves.planned_steps:
            step = bars[bar_index][0]
        elif not training:
            step += 1
        collector.add(step, entry)


def _fields(entry: str) -> dict[str, float]:
    return {name: float(value) for name, value in _FIELD.findall(entry) if value.count(".") < 2}


def _bars_at(indices: list[int], bars: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Each entry's progress bar: the one that tqdm redraws below it, or else the one above it."""
    for offset in (0, -1) if bars else ():
        chosen = [bars[min(max(index + offset, 0), len(bars) - 1)] for index in indices]
        # Buffered output brings many entries beside one bar.
        all_differ = all(before != after for before, after in itertools.pairwise(chosen))
        if all_differ and len({total for _, total in chosen}) == 1:
            return chosen
    return []


def _count_steps(epochs: list[float]) -> list[int]:
    """A decreasing epoch means a restart, so the step count is rolled back with it."""
    steps: list[int] = []
    kept_epochs: list[float] = []
    for epoch in epochs:
        if kept_epochs and epoch < kept_epochs[-1]:
            kept_epochs = [earlier for earlier in kept_epochs if earlier < epoch]
        kept_epochs.append(epoch)
        steps.append(len(kept_epochs))
    return steps
