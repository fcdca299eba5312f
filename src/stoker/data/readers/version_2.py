"""Rows as `data.reader_version` 1 and 2 hold them, so that stored runs keep their tokens."""

import json
from collections.abc import Iterable
from typing import Any

from stoker.data.readers.base import RawRow, Record, record_of


def record(row: RawRow) -> Record:
    """With its cells as their format has them."""
    return record_of(row.place, row.cells, row.use)


def without_filler(value: Any, depth: int = 0) -> Any:
    """A row of an Arrow file, without the nulls that lie deep inside it."""
    if isinstance(value, list):
        return [without_filler(item, depth) for item in value]
    if not isinstance(value, dict):
        return value
    kept = ((key, item) for key, item in value.items() if item is not None or depth < 2)
    return {key: without_filler(item, depth + 1) for key, item in kept}


def rows_of_data_frame(frame: Any) -> Iterable[Any]:
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def as_line(row: dict[str, Any]) -> str:
    """A row in memory. Of a value that JSON lacks, only the type is kept."""
    return json.dumps(row, default=_as_json)


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else {"python_type": type(value).__name__}
