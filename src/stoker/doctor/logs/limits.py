"""How long a line and how deep a JSON value may be."""

import json
from typing import Any

from stoker.errors import StokerError

# A whole trainer_state.json may stand on one line.
LONGEST_LINE = 64_000_000
DEEPEST = 100


def line_too_long(where: str) -> StokerError:
    return StokerError(
        f"{where} is over {LONGEST_LINE:,} characters long, the limit for a line of a log."
    )


def parse_json(text: str | bytes, where: str) -> Any:
    """None if it is not JSON."""
    try:
        value = json.loads(text)
    except ValueError:
        return None
    except RecursionError:
        raise too_deep(where) from None
    require_shallow(value, where)
    return value


def require_shallow(value: Any, where: str) -> None:
    level = [value]
    for _ in range(DEEPEST + 1):
        if not (nests := [each for each in level if isinstance(each, dict | list)]):
            return
        level = [v for nest in nests for v in (nest.values() if isinstance(nest, dict) else nest)]
    raise too_deep(where)


def too_deep(where: str) -> StokerError:
    return StokerError(f"{where} is nested over {DEEPEST} levels deep, the limit for a log.")
