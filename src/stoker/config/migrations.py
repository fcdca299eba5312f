"""Migrations that bring a stored `config.yaml` up to date, so that an old run resumes unchanged.

To change a default that stored runs rely on, raise `CONFIG_VERSION`, and record the old default
here for every earlier version.
"""

from pathlib import Path
from typing import Any

from stoker.errors import require_version

CONFIG_VERSION = 2
# For each old version, the values that it implied for settings that its files omit.
OLD_DEFAULTS = {
    "1": {"train.cpu_bf16": "false", "data.reader_version": "1", "schedule.warmup_unit": "steps"}
}
# What a run was trained with, if it was stored before these settings existed.
AS_IT_WAS_TRAINED = {
    "train.weight_bits": "32",
    "optim.state_bits": "32",
    "train.sampled_softmax": "false",
}


def pop_version(tree: dict[str, Any], path: Path) -> str:
    """Takes the version out of a config file's contents, and refuses one that is too new."""
    version = str(tree.pop("version", CONFIG_VERSION))
    require_version(int(version) if version.isdecimal() else version, CONFIG_VERSION, path)
    return version


def migrate(values: dict[str, Any], version: str) -> dict[str, Any]:
    """Returns values that mean today what `values` meant in a file of this version."""
    values = OLD_DEFAULTS.get(version, {}) | values
    # Only a stored run names its reader. Any other file leaves these for Stoker to choose.
    return AS_IT_WAS_TRAINED | values if "data.reader_version" in values else values
