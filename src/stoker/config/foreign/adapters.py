"""LoRA's and QLoRA's keys. Each tool's table gives them TRL's names, and its own defaults."""

import math
import re

from stoker.config.foreign.keys import Keys
from stoker.i18n import Message

NAME_AS_BASE = Message("give the adapters' folder as the model instead, and they are merged")
# PEFT takes a single text as a regular expression over whole module names. This is the usual one,
# for some projections of every block: `model.layers.[\d]+.(mlp|self_attn).(up|q|v)_proj`.
_EVERY_BLOCK = re.compile(
    r"(?:model\.|language_model\.|text_model\.)+layers\.(?:\[\\d\]|\\d)\+\."
    r"(?:\(_checkpoint_wrapped_module\.\)\?)?"
    r"\(?(?P<parents>[\w|]+)\)?\.\((?P<names>(?:(?:[qkvo]|gate|up|down)\|?)+)\)_proj"
)


def translate_lora(keys: Keys, key: str, all_targets: bool = False) -> None:
    """`key` is the one that turned LoRA on."""
    rank = keys.value("lora_r", int, at_least=1)
    if rank is None:
        keys.refuse(key, Message("it needs {name}", name="lora_r"))
        return
    if not (rank := keys.translation.overridden.get("lora.rank", rank)):
        return
    keys.set("lora.rank", rank, key, "lora_r")
    alpha = keys.value("lora_alpha", float) or 2 * rank
    if keys.value("use_rslora", bool):  # Its scale is alpha / sqrt(rank).
        alpha *= math.sqrt(rank)
    keys.set("lora.alpha", alpha, key, "lora_alpha", "use_rslora")
    keys.set("lora.dropout", keys.raw("lora_dropout"), key, "lora_dropout")
    keys.set("lora.dora", keys.value("use_dora", bool) or None, "use_dora")
    if not all_targets:
        keys.set("lora.targets", _targets(keys), key, "lora_target_modules")


def _targets(keys: Keys) -> list[str] | None:
    key = "lora_target_modules"
    names = keys.words(key)
    if not names:
        how = Message("every projection gets an adapter, where PEFT chooses a few by model type")
        keys.differs(key, how)
    if names in ([], ["all"], ["all-linear"]):
        return None
    if all(re.fullmatch(r"[\w.]+", name) for name in names):
        return names
    if match := _EVERY_BLOCK.fullmatch(",".join(names).replace("\\.", ".")):
        parents = match["parents"].split("|")
        return [
            f"{name}_proj"
            for name in match["names"].split("|")
            if ("self_attn" if len(name) == 1 else "mlp") in parents
        ]
    keys.refuse(key, Message("give the modules' names, not a regular expression"))
    return None


def translate_quantisation(keys: Keys, bits: int, key: str) -> None:
    if bits == 4:
        keys.set("lora.quantize", "nf4", key)
    else:
        how = Message("the frozen weights are not quantised, which is more exact and larger")
        keys.differs(key, how)


def translate_quantisation_flags(keys: Keys) -> None:
    for bits in (4, 8):
        if keys.value(key := f"load_in_{bits}bit", bool):
            translate_quantisation(keys, bits, key)
