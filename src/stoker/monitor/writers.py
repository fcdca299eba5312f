"""Rows of numbers and events, to JSONL files, TensorBoard and the trackers."""

import json
import math
import mmap
import re
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.distributed.dtensor import rank_and_size
from stoker.errors import writing_to
from stoker.extras import is_usable
from stoker.trackers.trackers import Trackers

if TYPE_CHECKING:
    from stoker.monitor.event_file import EventFile

_WHOLE_ROW = re.compile(rb'\{"step": (\d+)\b.*\}\n')


class RunLog:
    """`metrics.jsonl`, `events.jsonl` and `tensorboard/` in a folder.

    Rank 0 writes them. Another rank writes only what is local to it, in `ranks/N/`.
    """

    def __init__(
        self, folder: Path, step: int | None = None, trackers: Trackers | None = None
    ) -> None:
        """Continues after `step`, or after the last step in the folder."""
        self.rank, _ = rank_and_size()
        self._trackers = trackers
        self._folder = folder / "ranks" / str(self.rank) if self.rank else folder
        self._has_tensorboard = is_usable("tensorboard")
        self._tensorboard: EventFile | None = None
        if self.rank == 0:
            folder.mkdir(parents=True, exist_ok=True)
            _keep_rows_through(folder / "events.jsonl", math.inf)
        self.last_step = _keep_rows_through(self._metrics, math.inf if step is None else step)
        self._purge_from = (self.last_step if step is None else step) + 1

    @property
    def _metrics(self) -> Path:
        return self._folder / "metrics.jsonl"

    def rewind(self, step: int) -> None:
        """Forget the steps after `step`, which will be taken again. Events stay."""
        self.close()
        self.last_step, self._purge_from = _keep_rows_through(self._metrics, step), step + 1

    def metrics(
        self,
        step: int,
        values: Mapping[str, float | None],
        plotted: Collection[str] | None = None,
        is_local: bool = False,
    ) -> None:
        """`plotted` names the tags for TensorBoard, by default all."""
        if not values or (self.rank and not is_local):
            return
        tensorboard = self._tensorboard or self._open_tensorboard()
        _append(self._metrics, {"step": step, **values})
        if self._trackers:
            self._trackers.metrics(step, values)
        if tensorboard:
            tags = values if plotted is None else plotted
            tensorboard.add_scalars(step, {tag: values.get(tag) for tag in tags})

    def event(self, step: int, event: str, **details: Any) -> None:
        if self.rank == 0:
            row = {"step": step, "event": event, "time": round(time.time(), 3), **details}
            _append(self._folder / "events.jsonl", row)
            if self._trackers:
                self._trackers.event(step, event, details)

    def _open_tensorboard(self) -> "EventFile | None":
        # Made even if it stays empty, since the doctor knows our logs by it.
        (folder := self._folder / "tensorboard").mkdir(parents=True, exist_ok=True)
        if self._has_tensorboard:
            from stoker.monitor.event_file import EventFile

            self._tensorboard = EventFile(folder, self._purge_from)
        return self._tensorboard

    def close(self) -> None:
        if self._tensorboard is not None:
            self._tensorboard.close()
            self._tensorboard = None


def _append(path: Path, row: Mapping[str, Any]) -> None:
    # JSON has no NaN or infinity, and each fp16 overflow gives one.
    row = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
    with writing_to(path), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row, ensure_ascii=False) + "\n")


def _keep_rows_through(path: Path, step: float) -> int:
    """Cut off later steps, and a row that a crash left unfinished. Returns the last step kept."""
    if not path.exists() or not path.stat().st_size:
        return 0
    with path.open("r+b") as file:
        # From the end, so that resuming takes no longer late in a run.
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            kept = end = text.rfind(b"\n") + 1
            last = 0
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                if row := _WHOLE_ROW.match(text[start:end]):
                    if int(row[1]) <= step:
                        last = int(row[1])
                        break
                    kept = start
                end = start
        file.truncate(kept)
    return last
