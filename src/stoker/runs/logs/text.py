"""From a log's bytes to its lines, with limits on a line's length and a JSON value's depth."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.errors import StokerError
from stoker.i18n import Message
from stoker.runs.logs.curves import Omissions

# A whole trainer_state.json may be on one line.
MAX_LINE_LENGTH = 64_000_000
MAX_JSON_DEPTH = 100

TOP_LINES = 50
MAX_PRINTED_LENGTH = 100_000
_TOO_LONG = Message("printed lines of over {limit:,} characters", limit=MAX_PRINTED_LENGTH)
_COLOURS = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_HALF_A_CHARACTER = ("unexpected end of data", "incomplete multibyte sequence", "truncated data")


def line_too_long(path: Path, line: int) -> StokerError:
    return StokerError(
        "{where} is over {limit:,} characters long, the limit for a line of a log.",
        where=_location(path, line),
        limit=MAX_LINE_LENGTH,
    )


def _location(path: Path, line: int | None) -> str:
    return Message("{path}, line {line:,}", path=path, line=line) if line else str(path)


def parse_json(text: str | bytes, path: Path, line: int | None = None) -> Any:
    """Returns None if the text is not JSON. `path` and `line` are for errors."""
    try:
        value = json.loads(text)
    except ValueError:
        return None
    except RecursionError:
        raise too_deep(path, line) from None
    require_shallow(value, path, line)
    return value


def require_shallow(value: Any, path: Path, line: int | None = None) -> None:
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    raise too_deep(path, line)


def too_deep(path: Path, line: int | None = None) -> StokerError:
    return StokerError(
        "{where} is nested over {limit} levels deep, the limit for a log.",
        where=_location(path, line),
        limit=MAX_JSON_DEPTH,
    )


@dataclass
class LogText:
    path: Path
    encoding: str
    # A log that is still growing may end inside a character. Its last line is then skipped.
    ends_mid_character: bool = False

    def lines(self) -> Iterator[str]:
        """A progress bar's carriage returns end lines too."""
        try:
            with self.path.open(encoding=self.encoding) as file:
                lines = iter(lambda: file.readline(MAX_LINE_LENGTH + 1), "")
                for number, line in enumerate(lines, 1):
                    if len(line) > MAX_LINE_LENGTH and not line.endswith("\n"):
                        raise line_too_long(self.path, number)
                    yield _COLOURS.sub("", line.removeprefix("\ufeff"))
        except LookupError:
            raise StokerError(
                "data.encoding: there is no text encoding {encoding!r}. Examples are utf-8 and "
                "gb18030.",
                encoding=self.encoding,
            ) from None
        except UnicodeError as error:
            if getattr(error, "reason", None) not in _HALF_A_CHARACTER:
                raise StokerError(
                    "{path} is not {encoding} text. Name its encoding with data.encoding, for "
                    "example --data.encoding gb18030. If only a few bytes are damaged, latin-1 "
                    "reads past them.",
                    path=self.path,
                    encoding=self.encoding,
                ) from None
            self.ends_mid_character = True

    def top(self) -> list[str]:
        """The first lines, where a header may be. Empty ones do not count toward TOP_LINES."""
        top, non_empty = [], 0
        for line in self.lines():
            top.append(line)
            non_empty += bool(line.strip(" \t\n,;|"))
            if non_empty > TOP_LINES:
                break
        return top

    def printed(self, omissions: Omissions) -> Iterator[tuple[int, str]]:
        """Yields numbered lines, except very long ones, as when a trainer prints a batch."""
        for number, line in enumerate(self.lines(), 1):
            if len(line) > MAX_PRINTED_LENGTH:
                omissions.add(_TOO_LONG, line=number)
            else:
                yield number, line
