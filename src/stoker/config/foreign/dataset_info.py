"""LLaMA-Factory's `dataset_info.json`, which describes each data set by name."""

import json
from pathlib import Path
from typing import Any

from stoker.config.foreign.datasets import Dataset, located
from stoker.config.foreign.keys import Keys, Table
from stoker.i18n import Message

_ENTRY = Table(
    {
        **{"formatting": "alpaca", "ranking": False, "split": "train"},
        **dict.fromkeys(("file_name", "hf_hub_url", "subset", "folder", "num_samples")),
        **dict.fromkeys(("columns", "tags")),
    },
    no_effect="ms_hub_url om_hub_url file_sha1",
    lacking="script_url cloud_file_name",
)
_COLUMNS = Table(
    {
        **{"prompt": "instruction", "query": "input", "response": "output"},
        "messages": "conversations",
        **dict.fromkeys(("history", "system", "tools", "chosen", "rejected")),
    },
    lacking="images videos audios kto_tag",
)
_ROLES = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "observation_tag": "tool",
    "function_tag": "function_call",
    "system_tag": "system",
}
_TAGS = Table(dict.fromkeys(("role_tag", "content_tag", *_ROLES)))


def read_datasets(keys: Keys, key: str, objective: str) -> list[Dataset]:
    """Returns the data sets that `key` lists by name."""
    if not (names := keys.words(key)):
        return []
    folder = keys.text("dataset_dir")
    if folder == "ONLINE":  # The names are the hub's, and the columns have their defaults.
        entries = {name: {"hf_hub_url": name} for name in names}
    else:
        path = Path(folder).expanduser() / "dataset_info.json"
        try:
            entries = dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            reason = Message("{path} cannot be read: {error}", path=path, error=error)
            keys.refuse("dataset_dir", reason)
            return []
    datasets = []
    for name in names:
        if name not in entries:
            keys.refuse(key, Message("{path} has no data set {name}", path=path, name=name))
            continue
        entry = keys.part(_ENTRY, entries[name], name)
        path_and_rows = _location(entry, Path(folder))
        layout = path_and_rows.layout | _layout(entry, objective)
        datasets.append(Dataset(path_and_rows.path, layout))
        entry.account_for_the_rest()
    return datasets


def _location(entry: Keys, folder: Path) -> Dataset:
    if name := entry.text("hf_hub_url"):
        return located(entry, name, entry.text("folder") or entry.text("subset"))
    if not (name := entry.text("file_name")):
        entry.refuse("file_name", Message("it needs {name}", name="file_name / hf_hub_url"))
        return Dataset("", {})
    path = folder / name
    return Dataset(str(path), located(entry, str(path), None).layout)


def _layout(entry: Keys, objective: str) -> dict[str, Any]:
    is_chat = entry.choice("formatting", {"alpaca": False, "sharegpt": True, "openai": True})
    if entry.value("ranking", bool) != (objective == "dpo"):
        entry.refuse("ranking", Message("DPO needs preference pairs, and only DPO takes them"))
    layout: dict[str, Any] = {"columns": _columns(entry, objective, is_chat)}
    if is_chat:
        layout |= _tags(entry)
    if objective == "pretrain":
        layout["lines"] = True
    if samples := entry.value("num_samples", int, at_least=1):
        layout["samples"] = samples
    return layout


def _columns(entry: Keys, objective: str, is_chat: bool) -> dict[str, Any]:
    given = entry.mapping("columns")
    names = entry.part(_COLUMNS, given, "columns")
    columns: dict[str, Any]
    if is_chat:
        columns = {"prompt" if objective == "dpo" else "messages": names.text("messages")}
    else:
        # The prompt is both columns, or whichever is filled.
        prompt, query = (
            names.text("prompt"),
            None if names.is_null("query") else names.text("query"),
        )
        specs = [f"{{{prompt}}}\n{{{query}}}", query, prompt] if query else [prompt]
        columns = {"text" if objective == "pretrain" else "prompt": specs}
    if objective == "dpo":
        columns |= {side: names.text(side) or side for side in ("chosen", "rejected")}
    elif objective == "sft" and not is_chat:
        columns["completion"] = names.text("response")
    if objective != "pretrain":
        extras = ("system", "tools") if is_chat else ("system", "tools", "history")
        columns |= {name: column for name in extras if (column := names.text(name))}
    names.account_for_the_rest()
    return columns


def _tags(entry: Keys) -> dict[str, Any]:
    """ShareGPT's own tags, which are the defaults, need no renaming."""
    tags = entry.part(_TAGS, entry.raw("tags"), "tags")
    fields = {name: field for name in ("role", "content") if (field := tags.text(f"{name}_tag"))}
    roles = {tag: role for key, role in _ROLES.items() if (tag := tags.text(key))}
    tags.account_for_the_rest()
    return {name: value for name, value in (("fields", fields), ("roles", roles)) if value}
