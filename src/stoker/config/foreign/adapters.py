"""LoRA's and QLoRA's keys. Each tool's table gives them TRL's names, and its own defaults."""

import math
import re

from stoker.config.foreign.keys import Keys
from stoker.i18n import Message

NAME_AS_BASE = Message("give the adapters' folder as the model instead, and they are merged")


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
    _targets(keys, key, all_targets)
    # PEFT takes these as the ends of modules' names.
    modules = [re.escape(name) for name in keys.words("lora_modules_to_save")]
    keys.set("train.unfrozen", modules or None, "lora_modules_to_save")
    if keys.is_on("loraplus_lr_ratio"):
        keys.copy("loraplus_lr_ratio", "optim.loraplus_ratio")


def _targets(keys: Keys, lora_key: str, all_targets: bool) -> None:
    key, stacks = "lora_target_modules", keys.words("lora_target_parameters")
    names = ["all"] if all_targets else keys.words(key)
    if not (names or stacks):
        how = Message("every projection gets an adapter, where PEFT chooses a few by model type")
        keys.differs(key, how)
    if stacks:  # Our decoder would give the experts' gate and up an adapter each.
        keys.set("model.backend", "transformers", "lora_target_parameters")
    if stacks or names not in ([], ["all"], ["all-linear"]):
        keys.set("lora.targets", names + stacks, lora_key, key, "lora_target_parameters")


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
