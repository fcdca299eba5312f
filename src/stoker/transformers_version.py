"""Which Transformers is installed, found without the seconds that importing it takes."""

import importlib.util
import re
from importlib import metadata
from pathlib import Path

from stoker.errors import StokerError

OLDEST = "5.17"


def installed_version() -> str | None:
    """From the source that would be imported, which pip's records need not describe."""
    spec = importlib.util.find_spec("transformers")
    if spec is None or spec.origin is None:
        return None
    stated = re.search(rb'^__version__ = "(.+)"', Path(spec.origin).read_bytes(), re.MULTILINE)
    return stated[1].decode() if stated else metadata.version("transformers")


def require_transformers() -> None:
    """An older one reads the same files as another model: 4.57 drops the scaling of RoPE."""
    found = installed_version()
    if found is None or _release(found) < _release(OLDEST):
        raise StokerError(
            f"Stoker needs Transformers {OLDEST} or later, and this Python has {found or 'none'}: "
            f"pip install 'transformers>={OLDEST}'"
        )


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
