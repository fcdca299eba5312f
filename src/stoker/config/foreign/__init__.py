"""Translating the configs of LLaMA-Factory, Axolotl, and TRL or Transformers' Trainer.

keys.py             reading keys, and accounting for every one
trainer.py          the Trainer's arguments, which all three share
adapters.py         LoRA and quantisation, likewise
llama_factory.py, axolotl.py, trl.py    each tool's own keys and defaults
dataset_info.py, axolotl_datasets.py    their descriptions of data sets, as layouts
datasets.py         paths, splits and slices of data sets
templates.py        chat templates that are given by name

To support a key, give it a default in its tool's `Table`, and read it in that file.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from stoker.config.foreign import axolotl, llama_factory, trainer, trl
from stoker.config.foreign.keys import Keys, Translation
from stoker.errors import StokerError
from stoker.i18n import Message

# Keys that fit several tools equally go to the first.
TOOLS = (trl, llama_factory, axolotl)


def is_foreign(key: str) -> bool:
    return trainer.TABLE.has(key) or any(tool.TABLE.has(key) for tool in TOOLS)


def tool_of(*sources: Mapping[str, Any]) -> ModuleType:
    """Returns the tool that knows most of the first source's keys, or in a tie of the next's."""
    own_keys = [[key for key in source if not trainer.TABLE.has(key)] for source in sources]
    return max(TOOLS, key=lambda tool: [sum(map(tool.TABLE.has, keys)) for keys in own_keys])


def translate(
    from_file: Mapping[str, Any],
    overrides: Mapping[str, Any],
    ours: Mapping[str, Any],
    verb: str,
    ranks: int,
) -> Translation:
    """Returns the settings that these keys mean, or raises with every key that is refused.

    `ours` has the settings that the user gave in our own spelling, which will override these.
    """
    tool = tool_of(from_file, overrides)
    translation = Translation(verb, ranks, ours)
    keys = Keys(trainer.TABLE.extended(tool.TABLE), translation, from_file, overrides)
    # A flag or two among our own settings must not bring all the other tool's defaults along.
    translation.takes_defaults = bool(from_file) or keys.is_given("model_name_or_path")
    translation.out = keys.text("output_dir")
    tool.translate(keys)
    keys.account_for_the_rest()
    if translation.refusals:
        raise StokerError(
            "These keys, read as {tool}'s, cannot be followed:\n  {refusals}",
            tool=tool.NAME,
            refusals=Message("\n  ").join(dict.fromkeys(translation.refusals)),
        )
    translation.tool = tool.NAME
    return translation
