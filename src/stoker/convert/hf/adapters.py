"""Writing LoRA adapters as a folder for PEFT, with their base model if it is nowhere else."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from stoker import files
from stoker.config.settings import LoraSettings
from stoker.convert.hf.model import Storage, building_export, write_hf_model
from stoker.convert.hf.model_card import History, model_card
from stoker.data.tokenizer import Tokenizer
from stoker.errors import StokerError
from stoker.models.lora import LoraExperts, LoraLinear, lora_embeddings, merged_weights
from stoker.models.native.decoder import Decoder, is_adapter, materialize, meta_decoder
from stoker.models.native.families.family import Family
from stoker.models.native.hf_config import export_family, why_not_exportable
from stoker.models.native.weights import load_weights, save_tensors
from stoker.models.size import adapter_parameter_count, parameter_count
from stoker.outputs import FolderOutput

ADAPTER_FOLDER = FolderOutput("adapters")
BASE_FOLDER = "base"


class Base(NamedTuple):
    """Where PEFT finds the weights that the adapters were trained on."""

    name: str
    revision: str | None = None
    has_vision: bool = False

    def module_name(self, name: str) -> str:
        """Beside a vision tower, Transformers keeps all but the head one level further down."""
        if self.has_vision and name.startswith("model."):
            return name.replace("model.", "model.language_model.", 1)
        return name


def write_adapter_folder(
    out: Path,
    model: Decoder,
    tokenizer: Tokenizer,
    storage: Storage,
    history: History,
    base: Base | None,
) -> None:
    """With no `base`, the model's frozen weights go into the folder, and its adapters are reset."""
    if (family := export_family(model.settings)) is None:
        raise StokerError(why_not_exportable(model.settings))
    lora = history.settings.lora
    count = adapter_parameter_count(model.settings, lora)
    size = storage.dtype.itemsize * (count + (0 if base else parameter_count(model.settings)))
    card = model_card(out.resolve().name, "peft", model.settings, tokenizer, history)
    with building_export(out, ADAPTER_FOLDER, size, tokenizer, history.step, card) as folder:
        write_adapters(model, lora, family, base or Base(str(out / BASE_FOLDER)), folder, storage)
        if base is None:
            (base_folder := folder / BASE_FOLDER).mkdir()
            write_hf_model(_without_adapters(model), family, base_folder, tokenizer, storage)
            tokenizer.save(base_folder)


@torch.no_grad()
def _without_adapters(model: Decoder) -> Decoder:
    for module in model.modules():
        if isinstance(module, LoraLinear):
            module.lora_b.weight.zero_()
    base = materialize(meta_decoder(model.settings), torch.device("cpu"))
    load_weights(base, merged_weights(model))
    return base


def write_adapters(
    model: Decoder, lora: LoraSettings, family: Family, base: Base, folder: Path, storage: Storage
) -> None:
    if any(isinstance(module, LoraExperts) for module in model.modules()):
        raise StokerError(
            "PEFT has no form for these experts' adapters. Export without --adapters, which merges "
            "them; or train with --lora.targets query key value output."
        )
    groups: dict[str, list[torch.nn.Linear]] = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and not is_adapter(name):
            groups.setdefault(base.module_name(family.module_name(name)), []).append(module)
    tensors, ranks = {}, {}
    for name, parts in groups.items():
        if any(isinstance(part, LoraLinear) for part in parts):
            down, up = _as_one_adapter(parts)
            tensors[f"base_model.model.{name}.lora_A.weight"] = down
            tensors[f"base_model.model.{name}.lora_B.weight"] = up
            # A short name would match the vision tower's modules too.
            ranks[name if base.has_vision else ".".join(name.split(".")[-2:])] = len(down)
    for name, table in lora_embeddings(model).items():  # PEFT saves a resized embedding whole.
        module_name = base.module_name(family.module_name(name))
        tensors[f"base_model.model.{module_name}.weight"] = table.matrix().detach()
    other_ranks = {name: rank for name, rank in ranks.items() if rank != lora.rank}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": sorted(ranks),
        "rank_pattern": other_ranks,
        "alpha_pattern": {name: lora.scale * rank for name, rank in other_ranks.items()},
        "fan_in_fan_out": family.transposed,
        "bias": "none",
        "inference_mode": True,
    }
    files.write_json(folder / "adapter_config.json", config)
    stored = {name: storage.cast(name, tensor) for name, tensor in tensors.items()}
    save_tensors(stored, folder / "adapter_model.safetensors")


@torch.no_grad()
def _as_one_adapter(parts: list[torch.nn.Linear]) -> tuple[Tensor, Tensor]:
    """GPT-2 fuses QKV, so the three adapters become one of three times the rank."""
    downs = [part.lora_a.weight for part in parts if isinstance(part, LoraLinear)]
    ups = [
        part.lora_b.weight if isinstance(part, LoraLinear) else torch.empty(part.out_features, 0)
        for part in parts
    ]
    return torch.cat(downs), torch.block_diag(*ups)
