"""What trained fully beside LoRA's adapters, as the whole modules that PEFT saves with them."""

from typing import Any

from torch import Tensor

from stoker.errors import StokerError
from stoker.models.lora import is_adapter
from stoker.models.native.families.family import Family
from stoker.models.native.hf_weights import hf_tensors
from stoker.runs.checkpoints import named_weights


def modules_to_save(model: Any, family: Family | None) -> dict[str, dict[str, Tensor]]:
    """The tensors of each module with an unfrozen parameter, all under Transformers' names."""
    parameters = model.named_parameters(remove_duplicate=False)
    unfrozen = (name for name, p in parameters if p.requires_grad and not is_adapter(name))
    modules = dict.fromkeys(name.rpartition(".")[0] for name in unfrozen)
    if family is None:
        for name in modules:
            _require_plain(model, name)
        return {name: named_weights(model.get_submodule(name)) for name in modules}

    saved: dict[str, dict[str, Tensor]] = {family.module_name(name): {} for name in modules}
    for name in modules:
        if model.settings.experts and ".mlp." in name:  # Transformers names these anew on loading.
            raise _no_form_for(name)
    # One of Transformers' modules may join several of ours, as GPT-2's `c_attn` does.
    layers = model.lora_layers()
    for name, module in model.named_modules():
        if module in layers and family.module_name(name) in saved:
            _require_plain(model, name)
    for name, tensor in hf_tensors(model, family) if saved else ():
        module_name, _, kind = name.rpartition(".")
        if module_name in saved:
            saved[module_name][kind] = tensor
    if model.settings.tied and "head" in modules:
        saved[family.module_name("head")] = saved[family.module_name("embedding")]
    return saved


def _require_plain(model: Any, name: str) -> None:
    """PEFT replaces a saved module whole, so no part of it can have adapters or be in 4 bits."""
    weights = named_weights(model.get_submodule(name), name)
    if not name or any(is_adapter(key) or key.endswith(".scales") for key in weights):
        raise _no_form_for(name)


def _no_form_for(name: str) -> StokerError:
    return StokerError(
        "PEFT has no form for what train.unfrozen trained in {name}. Export without --adapters, "
        "which gives the whole model.",
        name=name,
    )
