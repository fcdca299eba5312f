"""Rows from Python, as JSON lines. From there on they are read and checked as any file is."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from stoker.data.readers import version_2
from stoker.data.readers.padding import Verbatim, without_padding
from stoker.data.readers.python_values import to_json
from stoker.errors import StokerError


def is_rows(value: object) -> bool:
    """Anything that can be iterated, but a path or a list of paths."""
    if isinstance(value, list | tuple):
        return not (value and all(isinstance(each, str | os.PathLike) for each in value))
    return isinstance(value, Iterable) and not isinstance(value, str | os.PathLike)


def require_no_texts(value: object, setting: str) -> None:
    """A list of strings is ambiguous, and is read as paths."""
    for each in value if isinstance(value, list | tuple) else ():
        looks_like_prose = isinstance(each, str) and re.search(r"[\n。]|[^/]{256}|\w[.!]$", each)
        if looks_like_prose and not os.path.exists(each):  # noqa: PTH110
            raise StokerError(
                f"{setting}: there is no file {each[:40]!r}. A list of strings names files. "
                'Give texts as rows: [{"text": text} for text in texts].'
            )


def json_lines(rows: Any, setting: str, reader_version: int = 3) -> Iterator[str]:
    """Of dicts in any iterable, such as a `datasets.Dataset`, or of a pandas DataFrame."""
    if isinstance(rows, Mapping):
        raise StokerError(
            f"{setting} is a {type(rows).__name__} with the keys {list(rows)[:10]}. Give a list "
            'of dicts, one for each row; or of a DatasetDict one split, such as dataset["train"].'
        )
    is_current = reader_version >= 3
    is_arrow = is_current and hasattr(rows, "features") and hasattr(rows, "with_format")
    features = getattr(rows, "features", None)
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):  # Iterating it gives its columns.
        rows = _rows_of(rows, setting) if is_current else version_2.rows_of_data_frame(rows)
    elif is_arrow and getattr(rows, "format", {}).get("type") not in (None, "custom"):
        rows = rows.with_format(None, rows.format["columns"])  # Tensors would round its numbers.
    number = 0
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise StokerError(
                f"{setting}: row {number:,} is of type {type(row).__name__}. Each row is "
                'a dict, such as {"text": ...}.'
            )
        try:
            row = without_padding(_with_features(dict(row), features)) if is_arrow else dict(row)
            yield (_as_line(row) if is_current else version_2.as_line(row)) + "\n"
        except (TypeError, ValueError, RecursionError) as error:
            raise StokerError(f"{setting}: row {number:,} cannot be stored: {error}.") from None
    if not number:
        raise StokerError(f"{setting} holds no rows.")


_ENCODER = json.JSONEncoder(default=to_json, allow_nan=False)


def _as_line(row: dict[str, Any]) -> str:
    try:
        return _ENCODER.encode(row)
    except (TypeError, ValueError):  # JSON's own encoder is fast, but knows no NaN or odd key.
        return json.dumps(to_json(row))


def _rows_of(frame: Any, setting: str) -> Iterator[dict[str, Any]]:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()  # A named index is a column, as in the frame's files.
    names = list(map(str, frame.columns))
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise StokerError(f"{setting}: two columns are named {twice!r}. Rename one.")
    # A column's array keeps each value's own type, where iterating the frame would widen it.
    columns = (column.array for _, column in frame.items())
    return (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))


def _with_features(value: Any, feature: Any) -> Any:
    """A value of a `Dataset`, as the reader of its Arrow files would decode it."""
    if value is None:
        return None
    if type(feature).__name__ == "Json":
        return Verbatim(value)
    if isinstance(value, dict) and isinstance(feature, Mapping):
        return {name: _with_features(item, feature.get(name)) for name, item in value.items()}
    if isinstance(value, list):
        of_items = feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)
        return [_with_features(item, of_items) for item in value]
    if isinstance(value, float) and getattr(feature, "dtype", None) == "float32":
        return to_json(np.float32(value))
    return value
