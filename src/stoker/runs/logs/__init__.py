"""Reading the log of a Stoker run or of another trainer, as `Curves`. Nothing here imports torch.

A file's format is recognised by its content. To add a text format, write a function that takes a
`LogText` and fills a `Collector`, and list it in `_TEXT_FORMATS`.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from stoker.errors import StokerError
from stoker.i18n import Message
from stoker.runs import METRICS_FILE
from stoker.runs.logs import (
    folders,
    printed,
    stoker_run,
    tables,
    tensorboard,
    transformers,
    workbook,
)
from stoker.runs.logs.curves import DAMAGED_LINES, LOSSES, Collector, Curves, tags_of
from stoker.runs.logs.text import LogText

MAX_NAMES_SHOWN = 40
# They are tried in order, strictest first, and the first that finds a loss is used.
_TEXT_FORMATS: list[tuple[str, Callable[[LogText, Collector], None]]] = [
    ("Transformers Trainer", transformers.read_state),
    ("JSON", tables.read_json),
    ("table", tables.read_delimited),
    ("JSON lines", tables.read_json_lines),
    ("Transformers Trainer", transformers.read_console),
    ("printed output", printed.read),
]


def read_log(path: Path, encoding: str = "utf-8") -> Curves:
    """The log may still be growing. Stoker's own files are UTF-8 whatever `encoding` says."""
    try:
        if not path.exists():
            raise StokerError("{path} does not exist.", path=path)
        if path.is_dir():
            return _read_folder(path, encoding)
        if not path.is_file():
            raise StokerError("{path} is not a regular file. Save the log to one first.", path=path)
        if path.name == METRICS_FILE and stoker_run.recognises(path.parent):
            return _read_folder(path.parent, encoding)
        return _read_files([path], encoding)
    except OSError as error:
        raise StokerError(
            "{path} cannot be read: {reason}.", path=path, reason=error.strerror or error
        ) from None


def holds_log(folder: Path) -> bool:
    return stoker_run.recognises(folder) or bool(folders.logs_in(folder))


def _read_folder(folder: Path, encoding: str) -> Curves:
    if stoker_run.recognises(folder):
        curves, metrics = stoker_run.read(folder), folder / METRICS_FILE
        if "loss" not in curves.series and not curves.events and metrics.is_file():
            with contextlib.suppress(StokerError):  # Other trainers use these names too.
                return _read_files([metrics], encoding)
        return curves
    if not (logs := folders.logs_in(folder)):
        raise StokerError(
            "{folder} holds no metrics.jsonl, trainer_state.json, metrics.csv or TensorBoard file. "
            "Give a run's folder, or the log itself.",
            folder=folder,
        )
    curves = _read_files(logs, encoding)
    curves.name = str(folder.resolve().name / logs[0].parent.relative_to(folder))
    return curves


def _read_files(paths: Sequence[Path], encoding: str) -> Curves:
    """`paths` is one file, or the event files of one run with the oldest first."""
    path = paths[0]
    if len(paths) > 1 or tensorboard.recognises(path):
        collector = Collector(path.name, "TensorBoard")
        tensorboard.read(paths, collector)
        if (curves := collector.finish()).series:
            return curves
        raise _no_loss_error(path, [])
    columns: list[str] = []
    for collector in _read_in_each_format(path, encoding):
        if collector.has_loss:
            return collector.finish()
        columns = columns or collector.columns
    raise _no_loss_error(path, columns)


def _read_in_each_format(path: Path, encoding: str) -> Iterator[Collector]:
    if workbook.recognises(path):
        collector = Collector(path.name, "table")
        workbook.read(path, collector)
        yield collector
        return
    log = LogText(path, encoding)
    for source, reader in _TEXT_FORMATS:
        collector = Collector(path.name, source)
        reader(log, collector)
        collector.omissions.add(DAMAGED_LINES, log.ends_mid_character)
        yield collector


def _no_loss_error(path: Path, columns: list[str]) -> StokerError:
    if not columns:
        return StokerError(
            "{path} holds no loss that Stoker can read. It reads TensorBoard files, the logs of "
            "the Transformers Trainer, Lightning, Megatron, MindFormers, nanoGPT and llm.c, and "
            "tables with a `step` and a `loss` column.",
            path=path,
        )
    names: str = ", ".join(name[:60] for name in columns[:MAX_NAMES_SHOWN])
    if (more := len(columns) - MAX_NAMES_SHOWN) > 0:
        names = Message("{names} and {more:,} more", names=names, more=more)
    tags = tags_of(columns).keys()
    missing = [] if "step" in tags else ["`step`"]
    if not tags & LOSSES:
        missing.append("`loss`")
    if not missing:
        return StokerError(
            "{path} holds no loss by step: no row has both numbers. Its columns are: {names}.",
            path=path,
            names=names,
        )
    return StokerError(
        "{path} holds no loss by step: it has no {missing} column. Its columns are: {names}. "
        "Rename the right one.",
        path=path,
        missing=Message(" or ").join(missing),
        names=names,
    )
