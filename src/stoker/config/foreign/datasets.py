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
    if not (Path(path).expanduser().is_file() or "*" in path):
        folder = None if subset == "default" else subset
        if split["name"] != "train":  # A folder gives its training split unasked.
            path = f"{path}/{folder or '**'}/{split['name']}[-.]*"
        elif folder:
            path = f"{path}/{folder}"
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
    if any(map(translation.setting, ("data.eval_path", "data.val_size", "data.split"))):
        return
    size = keys.value(key, float, at_least=0)
    is_text = translation.settings.get("train.objective") == "pretrain"
    if not (is_text or size):
        turn_off_validation(keys, key)
    elif not is_text:
        keys.set("data.val_size", size, key)
    elif size >= 1:
        keys.refuse(key, Message("for plain text, give a fraction"))
    else:
        keys.set("data.split", [1 - size, size], key)
        if size:
            keys.differs(key, Message("the last documents are held out, not random ones"))


def turn_off_validation(keys: Keys, key: str) -> None:
    if keys.translation.verb != "eval":  # There the setting would leave nothing to score.
        keys.set("eval.tokens", 0, key)
