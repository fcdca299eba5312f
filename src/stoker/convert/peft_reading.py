"""Reading PEFT's adapters, and merging plain LoRA into its base one tensor at a time."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from stoker import files, hub
from stoker.config.settings import ModelSettings
from stoker.convert.huggingface_config import export_family, reading_model
from stoker.convert.huggingface_weights import (
    StoredTensor,
    open_weights,
    stored_tensors,
    weight_files,
)
from stoker.errors import StokerError
from stoker.model.decoder import blank_decoder
from stoker.model.families import FAMILIES
from stoker.model.families.family import Family
from stoker.model.loading import Weights

ADAPTER_CONFIG = "adapter_config.json"
# Fields that are read below, or have no bearing on what a saved adapter computes.
_UNDERSTOOD = (
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_modules"),
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config"),
)
# Any other field must be off, or have one of these values.
_PLAIN_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian"),  # Others, such as PiSSA, change the base too.
}
_WRAPPERS = re.compile(r"^base_model\.model\.|\.base_layer|\.modules_to_save(\.default)?")


class Adapters:
    def __init__(self, source: str, config: Path, weights: str) -> None:
        self.source, self.config = source, files.read_json(config)
        with reading_model(source):
            self.tensors = {_WRAPPERS.sub("", n): t for n, t in open_weights(weights).items()}
            self.has_tokenizer = bool(hub.file_of(source, "tokenizer_config.json"))
            # Transformers then applies them to that model, whichever base they name.
            self.lie_with_base = _holds_model(source)

    @classmethod
    def find(cls, source: str) -> "Adapters | None":
        """None for a model without adapters."""
        with reading_model(source):
            if not (config := hub.file_of(source, ADAPTER_CONFIG)):
                return None
            found = (hub.file_of(source, f"adapter_model.{end}") for end in ("safetensors", "bin"))
            if not (weights := next(filter(None, found), None)):
                if _holds_model(source):
                    return None
                raise FileNotFoundError("it has no adapter_model.safetensors")
        return cls(source, Path(config), weights)

    @property
    def base(self) -> str:
        """A relative path is from wherever the adapters were trained, which is often above them."""
        if self.lie_with_base:
            return self.source
        name, here = self.config.get("base_model_name_or_path") or "", Path(self.source).resolve()
        if Path(name).name == "base" and (here / "base" / "config.json").is_file():
            return str(here / "base")  # Our export has brought its base along.
        places = (place / name for place in (Path(), *here.parents))
        found = next((place for place in places if place.exists()), None)
        if not name or (found and found.resolve() == here):
            raise StokerError(f"its {ADAPTER_CONFIG} names no other model as the base.")
        if not found and (revision := self.config.get("revision")):
            try:
                return _at_revision(name, revision)
            except StokerError:
                if re.fullmatch("[0-9a-f]{40}", revision):  # Some tools write a label there.
                    raise
        return str(found or name)

    def settings_over(self, base: ModelSettings) -> ModelSettings:
        """Adapters that hold a whole embedding may have more tokens than their base."""
        tables = (self.tensors.get(name) for name in _table_names(base))
        return next((replace(base, vocab_size=table.shape[0]) for table in tables if table), base)

    def why_not_plain(self, settings: ModelSettings) -> str | None:
        """The first field or tensor that `merged` does not understand. PEFT then merges them."""
        for key, value in ({"peft_type": "unknown"} | self.config).items():
            is_off = value is False or value in (None, [], {})  # 0 may be a layer's number.
            if not (is_off or key in _UNDERSTOOD or value in _PLAIN_VALUES.get(key, ())):
                return f"{key}={value}"
        embedding, head = _table_names(settings)
        shapes: dict[str, tuple[int, ...]] = {
            name: (settings.vocab_size, settings.width)
            for name in (embedding, head)
            if name in self.tensors
        }
        if settings.tied and self._is_targeted(head.removesuffix(".weight")):
            return "LoRA on a tied head"
        if settings.tied and head in shapes:
            first = self.tensors.get(embedding)
            if first is None or not first.read().equal(self.tensors[head].read()):
                return head
        for stored in _stored(settings):
            module = stored.name.removesuffix(".weight")
            if module != stored.name and self._is_targeted(module):
                if len(stored.shape) != 2 or stored.name == embedding:
                    return f"LoRA on {module}"
                rank, (outputs, inputs) = self._option(module, "rank_pattern", "r"), stored.shape
                down, up = _halves(stored.name)
                shapes |= {down: (rank, inputs), up: (outputs, rank)}
        found = {name: tensor.shape for name, tensor in self.tensors.items()}
        if not found:
            return "no tensors"
        return min((name for name, _ in shapes.items() ^ found.items()), default=None)

    def merged(self, base: Weights, settings: ModelSettings) -> Weights:
        holders = {name: stored for stored in _stored(settings) for name in stored.parts}
        for name, values in base:
            stored = holders[name]
            if stored.name in self.tensors:  # An embedding or a head, saved whole.
                values = self.tensors[stored.name].read()
            if values.shape != stored.parts[name].shape:
                raise StokerError(
                    f"{stored.name} in {self.source} does not fit its base, {self.base}."
                )
            if (change := self._change(stored.name)) is not None:
                values = values.float() + dict(stored.split(change))[name]
            yield name, values

    def _change(self, name: str) -> Tensor | None:
        down, up = (self.tensors.get(half) for half in _halves(name))
        if down is None or up is None:
            return None
        alpha = self._option(name.removesuffix(".weight"), "alpha_pattern", "lora_alpha")
        rank = down.shape[0]
        scale = alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        return up.read().float() @ down.read().float() * scale

    def _is_targeted(self, module: str) -> bool:
        targets = self.config.get("target_modules") or []
        if isinstance(targets, str):
            return bool(re.fullmatch(targets, module))
        return any(f".{module}".endswith(f".{target}") for target in targets)

    def _option(self, module: str, by_pattern: str, for_all: str) -> Any:
        """The module's rank or alpha. PEFT's default for both is 8."""
        patterns = (self.config.get(by_pattern) or {}).items()
        matching = (value for key, value in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(matching, self.config.get(for_all, 8))


def _holds_model(source: str) -> bool:
    return bool(hub.file_of(source, "config.json") and weight_files(source))


def _at_revision(name: str, revision: str) -> str:
    """The hub name itself if it is still at that commit, and otherwise a folder in the cache."""
    from huggingface_hub import snapshot_download

    with reading_model(f"{name} at revision {revision}"):
        if Path(hub.file_of(name, "config.json") or "").parent.name == revision:
            return name
        for weights in "model*.safetensors", "pytorch_model*.bin":
            folder = snapshot_download(
                name,
                revision=revision,
                allow_patterns=["*.json", "*.jinja", "*.txt", "*.model", weights],
                local_files_only=hub.local_files_only(name),
            )
            if any(Path(folder).glob(weights)):
                break
        return folder


def _halves(name: str) -> list[str]:
    """Where PEFT keeps A and B."""
    module, _, kind = name.rpartition(".")
    return [f"{module}.lora_{half}.{kind}" for half in "AB"]


def _table_names(settings: ModelSettings) -> list[str]:
    return [f"{_family(settings).module_name(name)}.weight" for name in ("embedding", "head")]


def _stored(settings: ModelSettings) -> list[StoredTensor]:
    return list(stored_tensors(blank_decoder(settings), _family(settings)))


def _family(settings: ModelSettings) -> Family:
    return export_family(settings) or FAMILIES[settings.arch]
