"""What the first model makes of each answer, kept in the run's folder: DPO's reference."""

from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from stoker import console, files
from stoker.console import tr
from stoker.errors import require_version

REFERENCE_VERSION = 2
FILE_NAME = "reference.safetensors"


class ReferenceLogProbs:
    """By a store's fingerprint, the summed log-probability of each example. NaN until known."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self.values = {name: np.full(size, np.nan, np.float32) for name, size in sizes.items()}

    def load(self, folder: Path, key: str | None) -> dict[str, np.ndarray]:
        """Those that were saved for the same stores, under the run's key. Version 1 has no key."""
        if not (path := folder / FILE_NAME).exists():
            return {}
        try:
            with safetensors.safe_open(path, "numpy") as file:
                require_version(int(file.metadata()["version"]), REFERENCE_VERSION, path)
                if file.metadata().get("key", "") != (key or ""):
                    return {}
                return {name: file.get_tensor(name) for name in self.values.keys() & file.keys()}
        except safetensors.SafetensorError:
            console.note(
                tr(f"{path} is damaged; making it again.", f"{path} 已损坏，正在重新生成。")
            )
            return {}

    def save(self, folder: Path, key: str | None) -> None:
        metadata = {"version": str(REFERENCE_VERSION), "key": key or ""}
        files.write_bytes(folder / FILE_NAME, safetensors.numpy.save(self.values, metadata))
