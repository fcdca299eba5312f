"""Reading what a trainer has logged."""

import contextlib
from pathlib import Path

from stoker.doctor.logs import folders, formats, run_folder
from stoker.doctor.logs.curves import Curves
from stoker.errors import StokerError


def read_log(path: Path, encoding: str = "utf-8") -> Curves:
    """The log may still be growing. Stoker's own files are UTF-8 whatever `encoding` says."""
    try:
        if not path.exists():
            raise StokerError(f"{path} does not exist.")
        if path.is_dir():
            return _read_folder(path, encoding)
        if not path.is_file():
            raise StokerError(f"{path} is not a regular file. Save the log to one first.")
        if path.name == run_folder.METRICS and run_folder.recognises(path.parent):
            return _read_folder(path.parent, encoding)
        return formats.read([path], encoding)
    except OSError as error:
        raise StokerError(f"{path} cannot be read: {error.strerror or error}.") from None


def holds_log(folder: Path) -> bool:
    return run_folder.recognises(folder) or bool(folders.logs_in(folder))


def _read_folder(folder: Path, encoding: str) -> Curves:
    if run_folder.recognises(folder):
        curves, metrics = run_folder.read(folder), folder / run_folder.METRICS
        if "loss" not in curves.series and not curves.events and metrics.is_file():
            with contextlib.suppress(StokerError):  # Other trainers use these names too.
                return formats.read([metrics], encoding)
        return curves
    if not (logs := folders.logs_in(folder)):
        raise StokerError(
            f"{folder} holds no {run_folder.METRICS}, trainer_state.json, metrics.csv or "
            "TensorBoard file. Give a run's folder, or the log itself."
        )
    curves = formats.read(logs, encoding)
    curves.name = str(folder.resolve().name / logs[0].parent.relative_to(folder))
    return curves
