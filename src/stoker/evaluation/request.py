"""What `stoker eval` is asked for, where that goes, and how it prints a figure."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from stoker import console
from stoker.data.sources import PREDICTIONS
from stoker.errors import StokerError
from stoker.output_marks import TextOutput
from stoker.outputs import Inputs, is_stream, require_writable

SCORES_FILE = TextOutput("the scores of an earlier eval")
PREDICTIONS_FILE = TextOutput("the predictions of an earlier eval")


class Request(NamedTuple):
    """What `stoker eval` takes besides settings."""

    json: Path | None = None
    predictions: Path | None = None
    max_new_tokens: int | None = None
    tasks: Sequence[str] = ()
    include_path: Path | None = None
    limit: int | None = None
    choices: Literal["text", "letters"] | None = None


def require_writable_files(request: Request, inputs: Inputs) -> None:
    scores, predictions = request.json, request.predictions
    if scores:
        require_writable(scores, SCORES_FILE.kind, inputs, "--json")
    if predictions:
        _require_writable_predictions(predictions, inputs)
    if (
        scores
        and predictions
        and not is_stream(scores)
        and scores.resolve() == predictions.resolve()
    ):
        raise StokerError(f"--json and --predictions both name {scores}. Give each its own file.")


def predictions_file(request: Request, folder: Path, data_file: Path) -> Path:
    """Unless it is named: beside the scores or in `folder`, under a name that is free."""
    if request.predictions:
        return request.predictions
    stem = data_file.stem
    if request.json and not is_stream(request.json):
        folder, stem = request.json.parent, request.json.stem
    numbers = ("" if number == 1 else f".{number}" for number in itertools.count(1))
    paths = (folder / f"{stem}{number}{PREDICTIONS}" for number in numbers)
    out = next(path for path in paths if not (path.exists() and PREDICTIONS_FILE.objection(path)))
    _require_writable_predictions(out, {"data.path": [data_file]})
    return out


def _require_writable_predictions(out: Path, inputs: Inputs) -> None:
    kind = PREDICTIONS_FILE.kind._replace(is_passed_over=out.name.endswith(PREDICTIONS))
    require_writable(out, kind, inputs, "--predictions")


def show_figure(label: str, figure: str) -> None:
    console.say(f"{label:15}{figure}")
