"""Writing rows from Python as JSON lines. From there on they are read and checked like any file."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from stoker.data import legacy
from stoker.data.readers.arrow import Verbatim, without_padding
from stoker.data.readers.python_values import to_json
from stoker.errors import StokerError

_ENCODER = json.JSONEncoder(default=to_json, allow_nan=False)


def is_rows(value: object) -> bool:
    """Anything iterable counts as rows, except a path or a list of paths."""
    if isinstance(value, list | tuple):
        return not (value and all(isinstance(item, str | os.PathLike) for item in value))
    return isinstance(value, Iterable) and not isinstance(value, str | os.PathLike)


def require_no_texts(value: object, setting: str) -> None:
    """A list of strings is read as paths, so one that holds prose is refused with a hint."""
    for item in value if isinstance(value, list | tuple) else ():
        looks_like_prose = isinstance(item, str) and re.search(r"[\n。]|[^/]{256}|\w[.!]$", item)
        if looks_like_prose and not os.path.exists(item):  # noqa: PTH110
            raise StokerError(
                "{setting}: there is no file {name!r}. A list of strings names files. Give texts "
                'as rows: [{{"text": text}} for text in texts].',
                setting=setting,
                name=item[:40],
            )


def is_data_frame(rows: Any) -> bool:
    return hasattr(rows, "iloc") and hasattr(rows, "columns")


def json_lines(
    rows: Any, setting: str, reader_version: int = legacy.CURRENT_VERSION
) -> Iterator[str]:
    """Serialises a pandas DataFrame, or any iterable of dicts such as a `datasets.Dataset`."""
    if isinstance(rows, Mapping):
        raise StokerError(
            "{setting} is a {type} with the keys {keys}. Give a list of dicts, one for each row; "
            'or of a DatasetDict one split, such as dataset["train"].',
            setting=setting,
            type=type(rows).__name__,
            keys=list(rows)[:10],
        )
    writer = legacy.class_for(RowWriter, reader_version)(rows, setting)
    number = 0
    for number, row in enumerate(writer.rows(), 1):
        if not isinstance(row, Mapping):
            raise StokerError(
                "{setting}: row {number:,} is of type {type}. Each row is a dict, such as "
                '{{"text": ...}}.',
                setting=setting,
                number=number,
                type=type(row).__name__,
            )
        try:
            yield writer.line(dict(row)) + "\n"
        except (TypeError, ValueError, RecursionError) as error:
            raise StokerError(
                "{setting}: row {number:,} cannot be stored: {error}.",
                setting=setting,
                number=number,
                error=error,
            ) from None
    if not number:
        raise StokerError("{setting} holds no rows.", setting=setting)


class RowWriter:
    """Writes rows as JSON lines that read like the DataFrame's or Dataset's own saved files."""

    def __init__(self, source: Any, setting: str) -> None:
        self.source, self.setting = source, setting
        self._is_dataset = hasattr(source, "features") and hasattr(source, "with_format")
        self._features = getattr(source, "features", None)

    def rows(self) -> Iterable[Any]:
        source = self.source
        if is_data_frame(source):  # Iterating it would give its column names.
            return _data_frame_rows(source, self.setting)
        if self._is_dataset and getattr(source, "format", {}).get("type") not in (None, "custom"):
            # A "torch" or "numpy" format would round the numbers.
            return source.with_format(None, source.format["columns"])
        return source

    def line(self, row: dict[str, Any]) -> str:
        if self._is_dataset:
            row = without_padding(_with_features(row, self._features))
        try:
            return _ENCODER.encode(row)
        except (TypeError, ValueError):  # JSON's own encoder is fast, but knows no NaN or odd key.
            return json.dumps(to_json(row))


def _data_frame_rows(frame: Any, setting: str) -> Iterator[dict[str, Any]]:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()  # A named index is a column, as in the frame's files.
    names = list(map(str, frame.columns))
    if duplicate := next((name for name in names if names.count(name) > 1), None):
        raise StokerError(
            "{setting}: two columns are named {duplicate!r}. Rename one.",
            setting=setting,
            duplicate=duplicate,
        )
    # A column's array keeps each value's own type, where iterating the frame would widen it.
    columns = (column.array for _, column in frame.items())
    return (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))


def _with_features(value: Any, feature: Any) -> Any:
    """Decodes a value of a `Dataset` as the reader of its Arrow files would."""
    if value is None:
        return None
    if type(feature).__name__ == "Json":
        return Verbatim(value)
    if isinstance(value, dict) and isinstance(feature, Mapping):
        return {name: _with_features(item, feature.get(name)) for name, item in value.items()}
    if isinstance(value, list):
        inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)
        return [_with_features(item, inner) for item in value]
    if isinstance(value, float) and getattr(feature, "dtype", None) == "float32":
        return to_json(np.float32(value))
    return value
