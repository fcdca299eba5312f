"""Data sets as the `datasets` library names them, turned into our paths and layouts."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from stoker.config.foreign.keys import Keys
from stoker.i18n import Message

_SPLIT = re.compile(r"(?P<name>\w+)(?:\[(?P<rows>(?:-?\d+%?)?:(?:-?\d+%?)?)\])?")


class Dataset(NamedTuple):
    path: str
    layout: dict[str, Any]  # see `data/layouts.py`


def located(keys: Keys, path: str, subset: str | None, key: str = "split") -> Dataset:
    """Finds the part of a file, folder or hub data set that the split in `key` names."""
    split = _SPLIT.fullmatch(keys.text(key).replace(" ", ""))
    if not split:
        keys.refuse(key, Message("expected one split, with or without a slice such as [:10%]"))
        return Dataset(path, {})
    is_one_file = Path(path).expanduser().is_file() or "*" in path
    if subset and subset != "default" and not is_one_file:
        path = f"{path}/{subset}"
    elif split["name"] != "train" and not is_one_file:
        path = f"{path}/**"
    # A folder gives its training split unasked. Other splits are found by their files' names.
    if split["name"] != "train" and not is_one_file:
        path = f"{path}/{split['name']}[-.]*"
    return Dataset(path, {"rows": split["rows"]} if split["rows"] else {})


def set_datasets(keys: Keys, key: str, datasets: Sequence[Dataset], is_eval: bool = False) -> None:
    if not datasets:
        return
    prefix = "data.eval_" if is_eval else "data."
    keys.set(f"{prefix}path", [dataset.path for dataset in datasets], key)
    if any(dataset.layout for dataset in datasets):
        keys.set(f"{prefix}layouts", [dataset.layout for dataset in datasets], key)


def set_validation(keys: Keys, key: str) -> None:
    """Holds out the share of rows in `key`. With none, and no other set, nothing is validated."""
    translation = keys.translation
    named = {*translation.settings, *translation.overridden}
    if named & {"data.eval_path", "data.val_size", "data.split"}:
        return
    size = keys.value(key, float, at_least=0)
    if translation.settings.get("train.objective") != "pretrain":
        keys.set(*(("data.val_size", size) if size else ("eval.tokens", 0)), key)
    elif size >= 1:
        keys.refuse(key, Message("for plain text, give a fraction"))
    else:
        keys.set("data.split", [1 - size, size], key)
        if size:
            keys.differs(key, Message("the last documents are held out, not random ones"))
