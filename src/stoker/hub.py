"""Names on the Hugging Face hub: downloading them, or using what was downloaded before."""

import contextlib
import functools
import re
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stoker import console, files
from stoker.console import tr
from stoker.errors import StokerError

PATIENCE_SECONDS = 5
_DATA_SET = re.compile(
    r"(?:hf://datasets/)?(?P<name>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>[\w.-]+))?(?:/(?P<part>.*))?"
)


def local_files_only(name: str) -> bool:
    """The argument for Transformers, which would otherwise retry an unreachable hub for minutes."""
    if Path(name).exists():
        return True
    from huggingface_hub import constants, try_to_load_from_cache

    offline, endpoint = constants.is_offline_mode(), constants.ENDPOINT
    if not offline and _answers(endpoint):
        return False
    why = "HF_HUB_OFFLINE is set"
    if not offline:
        why = f"the hub at {endpoint} does not answer within {PATIENCE_SECONDS} s"
    with contextlib.suppress(ValueError):  # It is no hub name either.
        configs = ("config.json", "tokenizer_config.json", "tokenizer.json")
        if any(isinstance(try_to_load_from_cache(name, each), str) for each in configs):
            if not offline:
                _note_once(
                    tr(
                        f"Using the downloaded copy of {name}, since {why}.",
                        f"{endpoint} 在 {PATIENCE_SECONDS} 秒内没有响应，改用已下载的 {name}。",
                    )
                )
            return True
    raise StokerError(
        f"{name} is no folder here and has not been downloaded, and {why}. Set HF_ENDPOINT to a "
        "mirror, or give a local folder. HF_HUB_OFFLINE=1 uses earlier downloads without asking."
    )


def file_of(source: str, name: str) -> str | None:
    """The path of a file of a folder or a hub name, if it has one."""
    from transformers.utils import cached_file

    local = local_files_only(source)
    return cached_file(
        source, name, local_files_only=local, _raise_exceptions_for_missing_entries=False
    )


def folder_at(name: str, revision: str, file_names: Iterable[str]) -> Path:
    """The folder in the cache with these files of one commit. Only missing ones are downloaded."""
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    paths = []
    for file in file_names:
        if not isinstance(path := try_to_load_from_cache(name, file, revision=revision), str):
            is_online = not constants.is_offline_mode() and _answers(constants.ENDPOINT)
            try:
                path = hf_hub_download(
                    name, file, revision=revision, local_files_only=not is_online
                )
            except Exception as error:  # Hub and network errors share no base class.
                why = str(error).strip().partition("\n")[0]
                raise StokerError(
                    f"{file} of {name} at revision {revision} cannot be downloaded: {why}"
                ) from None
        paths.append(Path(path))
    return next(folder for folder in paths[0].parents if folder.name == revision)


def name_and_revision(folder: Path) -> tuple[str, str] | None:
    """Of a model's folder in the hub's cache."""
    repository = folder.parent.parent.name
    if folder.parent.name != "snapshots" or not repository.startswith("models--"):
        return None
    return repository.removeprefix("models--").replace("--", "/"), folder.name


def may_be_data_set(name: str) -> bool:
    """Such as `org/name`, `org/name@revision` or `org/name/subset`, with no folder `org` here."""
    return bool(_DATA_SET.fullmatch(name)) and not Path(name.partition("/")[0]).exists()


def download_data_set(name: str) -> str:
    """The path, or glob, of the named part in the hub's cache."""
    from huggingface_hub import constants

    return _downloaded(name, constants.ENDPOINT, constants.HF_HUB_CACHE)


@functools.cache  # A run looks for its files more than once.
def _downloaded(name: str, endpoint: str, cache: str) -> str:
    from huggingface_hub import constants, snapshot_download

    parts = _DATA_SET.fullmatch(name)
    assert parts is not None
    part = (parts["part"] or "").rstrip("/")
    download: Any = functools.partial(
        snapshot_download,
        parts["name"],
        repo_type="dataset",
        revision=parts["revision"],
        allow_patterns=[part, f"{part}/*"] if part else None,
    )
    is_online = not constants.is_offline_mode() and _answers(endpoint)
    try:
        if is_online:
            needed = sum(each.file_size for each in download(dry_run=True) if each.will_download)
            files.require_space(Path(cache), needed, name, f"name one folder of it: {name}/FOLDER")
        return str(Path(download(local_files_only=not is_online), part))
    except StokerError:
        raise
    except Exception as error:  # Hub and network errors share no base class.
        why = f"the hub at {endpoint} is not reached, and no earlier download has that name"
        if is_online:
            why = f"the hub gives no such data set ({str(error).strip().splitlines()[0]})"
        raise StokerError(
            f"No file, folder or prepared store matches {name}, and {why}. "
            "HF_ENDPOINT selects a mirror, and HF_TOKEN opens private data sets."
        ) from None


@functools.cache
def _answers(endpoint: str) -> bool:
    from huggingface_hub import get_session

    answered = threading.Event()

    def ask() -> None:
        with contextlib.suppress(Exception):
            get_session().head(endpoint, timeout=PATIENCE_SECONDS, follow_redirects=False)
            answered.set()

    # On a thread, since the timeout does not cover the DNS lookup.
    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(PATIENCE_SECONDS)
    return answered.is_set()


_note_once = functools.cache(console.note)
