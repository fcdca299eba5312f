"""Values that JSON lacks: dates, decimals, sets and bytes.

Each travels as a tag, such as `{"python_type": "date", "value": "2024-05-01"}`. The model reads
its `value`, and a reward function gets the Python object back.
"""

import base64
import datetime
import enum
import math
import os
import uuid
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

TAG = "python_type"
_REVIVERS: dict[str, Callable[[Any], Any]] = {
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
    "time": datetime.time.fromisoformat,
    "Decimal": Decimal,
    "UUID": uuid.UUID,
    "bytes": str.encode,
    "set": lambda items: {tuple(item) if isinstance(item, list) else item for item in items},
}


def to_json(value: Any) -> Any:
    """Any Python value as one that JSON can hold. NaN, NaT and pandas' NA are null."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, Mapping):
        return {_key(key): to_json(item) for key, item in value.items()}
    if isinstance(value, enum.Enum):
        return to_json(value.value)
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if isinstance(value, str | int):
        return value
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers and arrays
        return to_json(_from_array(value))
    return _tagged(value)


def _key(key: Any) -> Any:
    return key if key is None or isinstance(key, str | int | float) else str(key)


def _from_array(array: Any) -> Any:
    dtype = str(getattr(array, "dtype", ""))
    if dtype in ("float16", "float32"):  # 0.1 is not to become 0.10000000149.
        return array.astype(str).astype(float).tolist()
    if dtype in ("datetime64[ns]", "timedelta64[ns]"):  # These would become integers.
        return array.astype(dtype.replace("ns", "us")).tolist()
    return array.tolist()


def _tagged(value: Any) -> Any:
    if isinstance(value, datetime.datetime):
        return {TAG: "datetime", "value": str(value).removesuffix(" 00:00:00")}
    if isinstance(value, Decimal) and value.is_nan():
        return None
    for kind in datetime.date, datetime.time, Decimal, uuid.UUID:
        if isinstance(value, kind):
            return {TAG: kind.__name__, "value": str(value)}
    if isinstance(value, set | frozenset):  # A set's own order differs from process to process.
        are_numbers = all(isinstance(item, int | float) for item in value)
        return {TAG: "set", "value": to_json(sorted(value, key=float if are_numbers else str))}
    if isinstance(value, bytes | bytearray):
        try:
            return {TAG: "bytes", "value": value.decode()}
        except UnicodeDecodeError:
            return {TAG: "bytes", "base64": base64.b64encode(value).decode()}
    if isinstance(value, datetime.timedelta | os.PathLike):
        return str(value)
    # Harmless in a column that is not read. In one that is, it is refused as no text.
    return {TAG: type(value).__name__}


def untagged(value: Any) -> Any:
    """As the model reads it: a date or bytes as text, a decimal as a number, a set as a list."""
    if isinstance(value, list):
        return [untagged(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _is_tag(value, "value"):
        return revived(value) if value[TAG] == "Decimal" else untagged(value["value"])
    return {key: untagged(item) for key, item in value.items()}


def revived(value: dict[str, Any]) -> Any:
    """An `object_hook` for `json.loads` that turns tags back into Python objects."""
    try:
        if _is_tag(value, "base64"):
            return base64.b64decode(value["base64"])
        return _REVIVERS[value[TAG]](value["value"]) if _is_tag(value, "value") else value
    except (ValueError, TypeError, ArithmeticError):  # The user's own object, with such keys.
        return value


def _is_tag(value: dict[str, Any], content: str) -> bool:
    return TAG in value and value.keys() == {TAG, content} and str(value[TAG]) in _REVIVERS
