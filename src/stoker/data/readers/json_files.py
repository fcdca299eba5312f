"""Reading JSON lines and JSON arrays, one value at a time."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import IO, Any

from stoker.data.readers.base import (
    BLOCK_CHARS,
    MAX_RECORD_CHARS,
    Columns,
    RawRow,
    Record,
    Rows,
    Unreadable,
    bounded_lines,
    place_message,
    too_long,
)
from stoker.data.readers.python_values import TAG
from stoker.i18n import Message


def _json_record(
    place: str, value: Any, columns: Columns, has_tags: bool = False
) -> RawRow | Record:
    if isinstance(value, str) and columns.bare:
        return Record(place, {columns.bare: value})
    if not isinstance(value, dict):
        problem = Message("expected a JSON object, not {type}", type=type(value).__name__)
        return Record(place, problem=problem)
    if (use := columns.find(value)) is None:
        return Record(place, problem=columns.missing(value))
    return RawRow(place, value, use, has_tags)


def wrapped_rows(value: Any, columns: Columns) -> list[Any] | None:
    """Returns the rows of a file such as `{"version": 1, "data": [...]}`."""
    if not (columns.nested and isinstance(value, dict)) or columns.find(value) is not None:
        return None

    def holds_rows(key: str, rows: Any) -> bool:
        first = rows[0] if isinstance(rows, list) and rows else None
        is_text = isinstance(first, str) and key == "data" and columns.bare is not None
        return is_text or (isinstance(first, dict) and columns.find(first) is not None)

    lists = [rows for key, rows in value.items() if holds_rows(key, rows)]
    return lists[0] if len(lists) == 1 else None


def _table_rows(value: Any) -> list[Any] | None:
    """Returns the rows of a whole table in one object, as pandas' `to_json` writes it."""
    if not (isinstance(value, dict) and value):
        return None
    parts = list(value.values())
    if {"columns", "data"} <= value.keys() <= {"columns", "index", "data"}:  # orient="split"
        if all(isinstance(part, list) for part in (*parts, *value["data"])):
            return [dict(zip(value["columns"], row, strict=False)) for row in value["data"]]
    elif all(isinstance(part, dict) for part in parts):
        if all(map(str.isdecimal, value)):  # orient="index"
            return parts
        index = parts[0].keys()
        if index and all(map(str.isdecimal, index)) and all(p.keys() == index for p in parts):
            return [{name: value[name][row] for name in value} for row in index]  # the default
    elif all(isinstance(part, list) and len(part) == len(parts[0]) > 1 for part in parts):
        # Lists of messages are one row's, and a lone list of strings is one text's lines.
        has_messages = any(isinstance(part[0], dict) for part in parts)
        if len(parts) > 1 and not has_messages:
            return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    return None


def _unpacked_rows(value: Any, columns: Columns) -> list[Any] | None:
    return wrapped_rows(value, columns) or _table_rows(value)


def _json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return Message(
            "not valid JSON ({reason} at column {column})",
            reason=error.msg.removesuffix(" at"),
            column=error.colno,
        )
    return Message("the JSON is nested too deeply, or holds an oversized number")


_JSON = json.JSONDecoder(strict=False, parse_float=Decimal)  # 3.10 must not become 3.1.


def read_jsonl(file: IO[str], columns: Columns) -> Rows:
    for number, line in enumerate(bounded_lines(file), 1):
        # Files joined with `cat` keep each part's byte-order mark.
        if not (line := line.strip().removeprefix("\ufeff")):
            continue
        if number == 1 and (line == "[" or line.startswith("[{")):
            raise Unreadable(
                Message("line 1: this is a JSON array, not JSON lines. Name the file .json.")
            )
        try:
            value, end = _JSON.raw_decode(line)
            if end < len(line):
                _JSON.decode(line)  # Raises "Extra data", with its column.
            yield _json_record(f"line {number}", value, columns, TAG in line)
        except (ValueError, ArithmeticError, RecursionError) as error:
            yield Record(f"line {number}", problem=_json_problem(error))


_BEFORE_NEXT_OBJECT = re.compile(r"[^\n]+(?=\n+\{|\s*\Z)")
_BETWEEN_VALUES = re.compile(r"[\s,\[\]\ufeff]*")


def _may_be_incomplete(error: Exception, end: int) -> bool:
    """Tells whether the error may only mean that the buffer ends inside the value."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    # An error near the end may be a token cut short. The margin fits an escaped surrogate pair.
    return error.msg.startswith("Unterminated") or end - error.pos <= len("\\ud83d\\ude00")


def read_json(
    file: IO[str],
    columns: Columns,
    unpack: Callable[[Any, Columns], list[Any] | None] = _unpacked_rows,
) -> Rows:
    """Reads an array's values, or values one after another, without loading the whole file.

    `unpack` finds the rows inside a top-level object that holds many.
    """
    buffer, position = "", 0
    line, number = 1, 0  # the current line, and the rows read
    open_arrays = 0
    line_break = False  # A line break precedes the next value.
    shares_lines = False  # Several rows are on one line.
    while True:
        gap = _BETWEEN_VALUES.match(buffer, position)[0]  # type: ignore[index]
        position, line = position + len(gap), line + gap.count("\n")
        open_arrays += gap.count("[") - gap.count("]")
        line_break = "\n" in gap.rpartition("[")[2] or (line_break and "[" not in gap)
        if open_arrays > 1:
            raise Unreadable(
                Message("line {line}: expected an array of objects, not of arrays.", line=line)
            )
        try:
            value, end = _JSON.raw_decode(buffer, position)
        except (ValueError, ArithmeticError, RecursionError) as error:
            unread = len(buffer) - position
            is_cut_short = _may_be_incomplete(error, len(buffer))
            if is_cut_short and (more := file.read(max(BLOCK_CHARS, unread))):
                if unread >= MAX_RECORD_CHARS:
                    raise too_long(line) from None
                buffer, position = buffer[position:] + more, 0
                continue
            if unread and not open_arrays:
                # It may be JSON lines named .json, where reading can resume at the next line.
                buffer += file.readline(MAX_RECORD_CHARS) + file.read(1)
                if rest := _BEFORE_NEXT_OBJECT.match(buffer, position):
                    yield Record(f"line {line}", problem=_json_problem(error))
                    position = rest.end()
                    continue
            if unread:
                line += buffer.count("\n", position, getattr(error, "pos", position))
                place = f"line {line} (row {number + 1})" if shares_lines else f"line {line}"
                place, problem = place_message(place), _json_problem(error)
                message = Message("{place}: {problem}.", place=place, problem=problem)
                raise Unreadable(message) from None
            if open_arrays:
                message = Message("line {line}: the file ends inside its array.", line=line)
                raise Unreadable(message) from None
            return
        if end - position > MAX_RECORD_CHARS:
            raise too_long(line)
        if not open_arrays and (rows := unpack(value, columns)):
            yield from (_json_record(f"row {n}", row, columns) for n, row in enumerate(rows, 1))
        else:
            # Where an array's rows share a line, a line number would not tell them apart.
            shares_lines = shares_lines or bool(open_arrays and not line_break)
            number, line_break = number + 1, False
            yield _json_record(f"row {number}" if shares_lines else f"line {line}", value, columns)
        line += buffer.count("\n", position, end)
        position = end
