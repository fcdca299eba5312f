"""Names on the Hugging Face hub: downloading them, or using what was downloaded before."""

import contextlib
import functools
import re
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stoker import console, files
from stoker.errors import StokerError
from stoker.i18n import Message, tr

TIMEOUT_SECONDS = 5
_DATA_SET = re.compile(
    r"(?:hf://datasets/)?(?P<name>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>[\w.-]+))?(?:/(?P<part>.*))?"
)


def local_files_only(name: str) -> bool:
    """The value to pass to Transformers, which would retry an unreachable hub for minutes."""
    if Path(name).exists():
        return True
    from huggingface_hub import constants, try_to_load_from_cache

    offline, endpoint = constants.is_offline_mode(), constants.ENDPOINT
    if not offline and _is_reachable(endpoint):
        return False
    reason = Message("HF_HUB_OFFLINE is set")
    if not offline:
        reason = Message(
            "the hub at {endpoint} does not answer within {seconds} s",
            endpoint=endpoint,
            seconds=TIMEOUT_SECONDS,
        )
    with contextlib.suppress(ValueError):  # `name` is not a valid hub name either.
        configs = ("config.json", "tokenizer_config.json", "tokenizer.json")
        if any(isinstance(try_to_load_from_cache(name, file), str) for file in configs):
            if not offline:
                console.note_once(
                    tr(
                        "Using the downloaded copy of {name}, since {reason}.",
                        name=name,
                        reason=reason,
                    )
                )
            return True
    raise StokerError(
        "{name} is no folder here and has not been downloaded, and {reason}. Set HF_ENDPOINT to a "
        "mirror, or give a local folder. HF_HUB_OFFLINE=1 uses earlier downloads without asking.",
        name=name,
        reason=reason,
    )


def file_of(source: str, name: str) -> str | None:
    """Returns the path of the file `name` in a folder or hub model, or None if there is none."""
    from transformers.utils import cached_file

    local = local_files_only(source)
    return cached_file(
        source, name, local_files_only=local, _raise_exceptions_for_missing_entries=False
    )


def folder_at(name: str, revision: str, file_names: Iterable[str]) -> Path:
    """Returns the cache folder of one revision, after downloading any of these files it lacks."""
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    paths = []
    for file in file_names:
        if not isinstance(path := try_to_load_from_cache(name, file, revision=revision), str):
            offline = constants.is_offline_mode() or not _is_reachable(constants.ENDPOINT)
            try:
                path = hf_hub_download(name, file, revision=revision, local_files_only=offline)
            except Exception as error:  # Hub and network errors share no base class.
                raise StokerError(
                    "{file} of {name} at revision {revision} cannot be downloaded: {reason}",
                    file=file,
                    name=name,
                    revision=revision,
                    reason=str(error).strip().partition("\n")[0],
                ) from None
        paths.append(Path(path))
    return next(folder for folder in paths[0].parents if folder.name == revision)


def name_and_revision(folder: Path) -> tuple[str, str] | None:
    """Returns the hub name and revision of a model folder, if it is in the hub's cache."""
    repository = folder.parent.parent.name
    if folder.parent.name != "snapshots" or not repository.startswith("models--"):
        return None
    return repository.removeprefix("models--").replace("--", "/"), folder.name


def may_be_data_set(name: str) -> bool:
    """Whether it looks like `org/name[@revision][/subset]`, and there is no local folder `org`."""
    return bool(_DATA_SET.fullmatch(name)) and not Path(name.partition("/")[0]).exists()


def download_data_set(name: str) -> str:
    """Downloads a data set, or the named part of it, and returns its path or glob in the cache."""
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
    is_online = not constants.is_offline_mode() and _is_reachable(endpoint)
    try:
        if is_online:
            needed = sum(file.file_size for file in download(dry_run=True) if file.will_download)
            advice = Message("name one folder of it: {name}/FOLDER", name=name)
            files.require_space(Path(cache), needed, name, advice)
        return str(Path(download(local_files_only=not is_online), part))
    except StokerError:
        raise
    except Exception as error:  # Hub and network errors share no base class.
        reason = Message(
            "the hub at {endpoint} is not reached, and no earlier download has that name",
            endpoint=endpoint,
        )
        if is_online:
            cause = str(error).strip().splitlines()[0]
            reason = Message("the hub gives no such data set ({cause})", cause=cause)
        raise StokerError(
            "No file, folder or prepared store matches {name}, and {reason}. HF_ENDPOINT selects a "
            "mirror, and HF_TOKEN opens private data sets.",
            name=name,
            reason=reason,
        ) from None


@functools.cache
def _is_reachable(endpoint: str) -> bool:
    from huggingface_hub import get_session

    answered = threading.Event()

    def ask() -> None:
        with contextlib.suppress(Exception):
            get_session().head(endpoint, timeout=TIMEOUT_SECONDS, follow_redirects=False)
            answered.set()

    # This runs on a thread, since the timeout does not cover the DNS lookup.
    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(TIMEOUT_SECONDS)
    return answered.is_set()
