"""Axolotl's lists of data sets, and the `type` that says how each one's rows become prompts."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from stoker.config.foreign import trainer
from stoker.config.foreign.datasets import Dataset, located, set_datasets, set_validation
from stoker.config.foreign.keys import Keys, Table
from stoker.config.foreign.templates import set_template
from stoker.i18n import Message

_ENTRY = Table(
    {
        **{"split": "train", "field": "text", "field_messages": "messages", "field_tools": "tools"},
        **{"field_chosen": "chosen", "field_rejected": "rejected", "roles_to_train": "assistant"},
        **dict.fromkeys(("path", "name", "data_files", "revision", "type", "chat_template")),
        **dict.fromkeys(("message_field_role", "message_field_content", "message_field_training")),
        **dict.fromkeys(("message_property_mappings", "roles", "drop_system_message")),
        "field_thinking": None,
    },
    no_effect="ds_type trust_remote_code preprocess_shards template_thinking_key",
    lacking="""
        shards shards_idx skip input_transform conversation chat_template_jinja split_thinking
        message_field_training_detail logprobs_field
    """,
    fixed={"train_on_eos": "turn", "train_on_eot": "turn"},
    aliases={"text_column": "field"},
)
_CUSTOM_SFT = Table(
    {
        **{f"field_{name}": name for name in ("system", "instruction", "input", "output")},
        **{"format": "{instruction} {input} ", "no_input_format": "{instruction} "},
        **{"system_prompt": "", "system_format": "{system}"},
    }
)
_CUSTOM_DPO = Table(
    {
        **{f"field_{name}": name for name in ("system", "prompt", "chosen", "rejected")},
        **{f"{name}_format": f"{{{name}}}" for name in ("prompt", "chosen", "rejected")},
    }
)
# Stanford Alpaca's prompts, for a row with an input and for one without.
_TASK = "Below is an instruction that describes a task"
_REQUEST = "Write a response that appropriately completes the request."
_WITH_INPUT = f"{_TASK}, paired with an input that provides further context. {_REQUEST}"
_WITHOUT_INPUT = f"{_TASK}. {_REQUEST}"
_ALPACA = {
    "alpaca": [
        _WITH_INPUT
        + "\n\n### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
        _WITHOUT_INPUT + "\n\n### Instruction:\n{instruction}\n\n### Response:\n",
    ],
    "alpaca:chat": [
        "SYSTEM: " + _WITH_INPUT + "\nUSER: {instruction}\n{input}\nASSISTANT:",
        "SYSTEM: " + _WITHOUT_INPUT + "\nUSER: {instruction}\nASSISTANT:",
    ],
    "alpaca:phi": [
        f"<|system|>\n{_WITH_INPUT}<|end|>\n<|user|>\n{{instruction}}<|end|>{{input}}<|assistant|>",
        f"<|system|>\n{_WITHOUT_INPUT}<|end|>\n<|user|>\n{{instruction}}<|end|>\n<|assistant|>\n",
    ],
}
# For DPO's types such as `chatml.intel`, the column of the prompt. None finds it by its name.
_DPO_PROMPTS = {
    **{"intel": "question", "icr": "input", "ultra": "prompt", "prompt_pairs": "prompt"},
    **dict.fromkeys(("default", "argilla_chat")),
}
_TOO_LONG = {"drop": "drop", "truncate": "cut_end", "raise": "stop"}
_LOADERS = ("json", "csv", "parquet", "arrow", "text")


class Reading(NamedTuple):
    """How one data set is read."""

    format: str  # a value of `data.format`
    layout: dict[str, Any]
    template: str | None = None


def translate(keys: Keys, is_dpo: bool) -> str:
    """Sets the data and the objective, which follows from the data. Returns the objective."""
    training = "pretraining_dataset" if keys.is_given("pretraining_dataset") else "datasets"
    readings = []
    for key in (training, "test_datasets"):
        datasets = []
        for number, values in enumerate(keys.items(key)):
            values = {"path": values} if isinstance(values, str) else values
            entry = keys.part(_ENTRY, values, f"{key}[{number}]")
            reading = _preferences(entry) if is_dpo else _examples(entry, training != "datasets")
            datasets += [Dataset(path, rows | reading.layout) for path, rows in _locations(entry)]
            readings.append(reading)
            entry.account_for_the_rest()
        set_datasets(keys, key, datasets, is_eval=key == "test_datasets")
    if len({(reading.format, reading.template) for reading in readings}) > 1:
        keys.refuse(training, Message("one run has one format of prompts, and these types differ"))
    data_format, _, template = readings[0] if readings else Reading("chat", {})

    objective = "dpo" if is_dpo else "pretrain" if data_format == "text" else "sft"
    trainer.set_objective(keys, objective, "rl" if is_dpo else training)
    keys.set("data.format", data_format, training)
    keys.copy("sequence_len", "train.seq_len")
    set_validation(keys, "val_set_size")
    if objective == "pretrain":
        _text(keys, training)
        return objective
    too_long = keys.choice("excess_length_strategy", _TOO_LONG)
    keys.set("data.too_long", too_long, "excess_length_strategy")
    if data_format == "pairs":
        keys.set("data.separator", "", training)
    elif jinja := keys.text("chat_template_jinja"):
        keys.set("data.chat_template", jinja, "chat_template_jinja")
    else:
        set_template(keys, template or keys.text("chat_template"), "chat_template")
    if data_format == "chat":
        keys.copy("chat_template_kwargs", "data.chat_template_kwargs")
    if not is_dpo:
        keys.copy("train_on_inputs", "data.train_on_prompt")
    return objective


def _text(keys: Keys, key: str) -> None:
    isolates = key == "datasets" or keys.value("pretrain_multipack_attn", bool)
    keys.set("data.isolate_documents", isolates, key)
    if not keys.is_on("sample_packing"):
        how = Message("documents are always packed, so a step has more tokens than with padding")
        keys.differs("sample_packing", how)


def _locations(entry: Keys) -> list[Dataset]:
    path, files = entry.text("path"), entry.words("data_files")
    if not path:
        entry.refuse("path", Message("it needs {name}", name="path"))
        return []
    if revision := entry.text("revision"):
        path = f"{path}@{revision}"
    if not files:
        return [located(entry, path, entry.text("name"))]
    rows = located(entry, path, None).layout
    if rows and len(files) > 1:
        entry.refuse("split", Message("Stoker can slice only one path; name the files' folder"))
    are_local = path in _LOADERS or all(Path(file).is_file() for file in files)
    return [Dataset(file if are_local else f"{path}/{file}", rows) for file in files]


def _examples(entry: Keys, is_pretraining: bool) -> Reading:
    kind = entry.raw("type")
    if isinstance(kind, Mapping):
        return _custom_examples(entry.part(_CUSTOM_SFT, kind, "type"))
    kind = entry.text("type") or ("pretrain" if is_pretraining else None)
    if kind in ("completion", "pretrain"):
        return Reading("text", {"columns": {"text": entry.text("field")}, "lines": True})
    if kind == "alpaca:phi":  # Its prompt spells the model's special tokens.
        entry.set("data.parse_special_tokens", True, "type")
    if kind in _ALPACA:
        return Reading("pairs", {"columns": {"prompt": _ALPACA[kind], "completion": "output"}})
    if kind != "chat_template":
        choices = ", ".join(["chat_template", *_ALPACA, "completion", "pretrain"])
        entry.refuse("type", Message("Stoker can follow only {choices}", choices=choices))
    if entry.words("roles_to_train") not in (["assistant"], ["gpt"], ["gpt", "assistant"]):
        entry.refuse("roles_to_train")
    columns = {"messages": entry.text("field_messages"), "tools": entry.text("field_tools")}
    return Reading("chat", {"columns": columns} | _messages(entry), entry.text("chat_template"))


def _preferences(entry: Keys) -> Reading:
    if isinstance(kind := entry.raw("type"), Mapping):
        return _custom_preferences(entry.part(_CUSTOM_DPO, kind, "type"))
    family, _, style = (entry.text("type") or "").partition(".")
    if family == "chat_template" and style in ("", "default", "argilla_chat", "argilla"):
        columns = {side: entry.text(f"field_{side}") for side in ("chosen", "rejected")}
        if not style.startswith("argilla"):  # There each side is a whole conversation.
            columns["prompt"] = entry.text("field_messages")
        return Reading("chat", {"columns": columns} | _messages(entry), entry.text("chat_template"))
    if family not in ("chatml", "llama3") or style not in _DPO_PROMPTS:
        choices = "chat_template.default, chat_template.argilla_chat, chatml.*, llama3.*"
        entry.refuse("type", Message("Stoker can follow only {choices}", choices=choices))
    if prompt := _DPO_PROMPTS.get(style):
        columns = {"prompt": prompt} | {name: name for name in ("chosen", "rejected", "system")}
        return Reading("chat", {"columns": columns}, family)
    return Reading("chat", {}, family)


def _messages(entry: Keys) -> dict[str, Any]:
    named = {
        "role": entry.text("message_field_role"),
        "content": entry.text("message_field_content"),
        "weight": entry.text("message_field_training"),
        "reasoning_content": entry.text("field_thinking"),
        **entry.mapping("message_property_mappings"),
    }
    fields = {ours: theirs for ours, theirs in named.items() if theirs not in (None, ours)}
    roles = {
        str(theirs): ours
        for ours, names in entry.mapping("roles").items()
        for theirs in (names if isinstance(names, list) else [names])
        if theirs != ours
    }
    if entry.value("drop_system_message", bool):
        roles |= {theirs: "drop" for theirs, ours in roles.items() if ours == "system"}
        roles["system"] = "drop"
    return {name: value for name, value in (("fields", fields), ("roles", roles)) if value}


def _custom_examples(kind: Keys) -> Reading:
    # A row's own system prompt wins over the fixed one.
    system_format, fixed = kind.text("system_format"), kind.text("system_prompt")
    escaped = fixed.replace("{", "{{").replace("}", "}}")
    openings = (
        _with_columns(kind, system_format),
        system_format.replace("{system}", escaped) if fixed else "",
    )
    bodies = [_with_columns(kind, kind.text(key)) for key in ("format", "no_input_format")]
    prompts = [opening + body for opening in openings for body in bodies]
    return _custom(kind, {"prompt": prompts, "completion": kind.text("field_output")})


def _custom_preferences(kind: Keys) -> Reading:
    sides = ("prompt", "chosen", "rejected")
    return _custom(kind, {side: _with_columns(kind, kind.text(f"{side}_format")) for side in sides})


def _custom(kind: Keys, columns: dict[str, Any]) -> Reading:
    kind.set("data.parse_special_tokens", True)  # Such formats spell the model's special tokens.
    kind.account_for_the_rest()
    return Reading("pairs", {"columns": columns})


def _with_columns(kind: Keys, text: str) -> str:
    """Replaces each placeholder, such as `{input}`, with the column that its `field_` key names."""

    def column(match: re.Match[str]) -> str:
        key = f"field_{match[1]}"
        return f"{{{kind.text(key)}}}" if key in kind.table.defaults else match[0]

    return re.sub(r"\{(\w+)\}", column, text)
