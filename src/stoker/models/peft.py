"""Reading PEFT's adapters. Plain LoRA is merged one tensor at a time, and other kinds by PEFT."""

import copy
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stoker import files, hub
from stoker.config.settings import ModelSettings
from stoker.errors import StokerError
from stoker.extras import import_extra, quietly
from stoker.i18n import Message, message_of
from stoker.models.hf_files import (
    in_memory,
    list_briefly,
    open_weights,
    read_hf_config,
    reading_model,
    weight_files,
)
from stoker.models.native.decoder import meta_decoder
from stoker.models.native.families import FAMILIES
from stoker.models.native.families.family import Family
from stoker.models.native.hf_config import export_family, from_hf_config
from stoker.models.native.hf_weights import HfCheckpoint, StoredTensor, stored_tensors
from stoker.models.transformers.config import from_transformers_config, text_config
from stoker.models.transformers.model import TransformersLM
from stoker.models.transformers.weights import TransformersCheckpoint, load_network, weights_of
from stoker.models.weights import Weights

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
# What PEFT adds to a tensor's name, as in `base_model.model.lm_head.base_layer.weight`.
_WRAPPERS = re.compile(r"^base_model\.model\.|\.base_layer|\.modules_to_save(\.default)?")

PROBE_TOKENS = 16
TOLERANCE = 2e-3  # Merging may change a logit by this fraction of the largest one.


class Adapters:
    """A folder or hub name with PEFT's adapters."""

    def __init__(self, source: str, config: Path, weights: str) -> None:
        self.source, self.config = source, files.read_json(config)
        with reading_model(source):
            self.tensors = {_WRAPPERS.sub("", n): t for n, t in open_weights(weights).items()}
            self.has_tokenizer = bool(hub.file_of(source, "tokenizer_config.json"))
            # If a model is in the same folder, Transformers uses it, whichever base is named.
            self.include_base = _holds_model(source)

    @classmethod
    def find(cls, source: str) -> "Adapters | None":
        """Returns None if `source` has no adapters."""
        with reading_model(source):
            if not (config := hub.file_of(source, ADAPTER_CONFIG)):
                return None
            paths = (hub.file_of(source, f"adapter_model.{end}") for end in ("safetensors", "bin"))
            if not (weights := next(filter(None, paths), None)):
                if _holds_model(source):
                    return None
                raise FileNotFoundError(Message("it has no adapter_model.safetensors"))
        return cls(source, Path(config), weights)

    @property
    def base(self) -> str:
        """Where the base model is. A relative path is tried from each folder above the adapters."""
        if self.include_base:
            return self.source
        name = self.config.get("base_model_name_or_path") or ""
        adapter_folder = Path(self.source).resolve()
        if Path(name).name == "base" and (adapter_folder / "base" / "config.json").is_file():
            return str(adapter_folder / "base")  # `stoker export --adapters` may write it there.
        candidates = (folder / name for folder in (Path(), *adapter_folder.parents))
        local_base = next((folder for folder in candidates if folder.exists()), None)
        if not name or (local_base and local_base.resolve() == adapter_folder):
            raise StokerError("its adapter_config.json names no other model as the base.")
        if not local_base and (revision := self.config.get("revision")):
            try:
                return _base_at_revision(name, revision)
            except StokerError:
                # Only a commit hash must be found: some tools write a mere label as the revision.
                if re.fullmatch("[0-9a-f]{40}", revision):
                    raise
        return str(local_base or name)

    def settings_with_vocab(self, base: ModelSettings) -> ModelSettings:
        """Adapters that hold a whole embedding may have more tokens than their base."""
        tensors = (self.tensors.get(name) for name in _embedding_and_head_names(base))
        return next((replace(base, vocab_size=t.shape[0]) for t in tensors if t), base)

    def why_not_plain_lora(self, settings: ModelSettings) -> str | None:
        """Names the first field or tensor that `merged` cannot handle. PEFT must then merge."""
        if not settings.is_native:
            return Message("for a {model_type} model", model_type=settings.arch)
        for key, value in ({"peft_type": "unknown"} | self.config).items():
            is_off = value is False or value in (None, [], {})  # 0 may be a layer's number.
            if not (is_off or key in _UNDERSTOOD or value in _PLAIN_VALUES.get(key, ())):
                return f"{key}={value}"
        embedding, head = _embedding_and_head_names(settings)
        shape = settings.vocab_size, settings.width
        shapes: dict[str, tuple[int, ...]] = {
            n: shape for n in (embedding, head) if n in self.tensors
        }
        if settings.tied and self._is_targeted(head.removesuffix(".weight")):
            return Message("LoRA on a tied head")
        if settings.tied and head in shapes:
            first = self.tensors.get(embedding)
            if first is None or not first.read().equal(self.tensors[head].read()):
                return head
        for stored in _stored(settings):
            module = stored.name.removesuffix(".weight")
            if module != stored.name and self._is_targeted(module):
                if len(stored.shape) != 2 or stored.name == embedding:
                    return Message("LoRA on {module}", module=module)
                rank, (outputs, inputs) = self._option(module, "rank_pattern", "r"), stored.shape
                lora_a, lora_b = _lora_names(stored.name)
                shapes |= {lora_a: (rank, inputs), lora_b: (outputs, rank)}
        actual_shapes = {name: tensor.shape for name, tensor in self.tensors.items()}
        if not actual_shapes:
            return Message("no tensors")
        return min((name for name, _ in shapes.items() ^ actual_shapes.items()), default=None)

    def merged(self, base: Weights, settings: ModelSettings) -> Weights:
        stored_by_name = {name: stored for stored in _stored(settings) for name in stored.parts}
        for name, values in base:
            stored = stored_by_name[name]
            if stored.name in self.tensors:  # An embedding or a head, saved whole.
                values = self.tensors[stored.name].read()
            if values.shape != stored.parts[name].shape:
                raise StokerError(
                    "{name} in {source} does not fit its base, {base}.",
                    name=stored.name,
                    source=self.source,
                    base=self.base,
                )
            if (delta := self._delta(stored.name)) is not None:
                values = values.float() + dict(stored.split(delta))[name]
            yield name, values

    def _delta(self, name: str) -> Tensor | None:
        lora_a, lora_b = (self.tensors.get(part) for part in _lora_names(name))
        if lora_a is None or lora_b is None:
            return None
        alpha = self._option(name.removesuffix(".weight"), "alpha_pattern", "lora_alpha")
        rank = lora_a.shape[0]
        scale = alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        return lora_b.read().float() @ lora_a.read().float() * scale

    def _is_targeted(self, module: str) -> bool:
        targets = self.config.get("target_modules") or []
        if isinstance(targets, str):
            return bool(re.fullmatch(targets, module))
        return any(f".{module}".endswith(f".{target}") for target in targets)

    def _option(self, module: str, pattern_key: str, default_key: str) -> Any:
        """The module's rank or alpha. PEFT's default for both is 8."""
        patterns = (self.config.get(pattern_key) or {}).items()
        matching = (value for key, value in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(matching, self.config.get(default_key, 8))


def _holds_model(source: str) -> bool:
    return bool(hub.file_of(source, "config.json") and weight_files(source))


def _base_at_revision(name: str, revision: str) -> str:
    """Returns the hub name if it is still at that revision, and otherwise a cached folder.

    Unlike `hub.folder_at`, it has no list of the files, and the revision may be a branch or a tag.
    """
    from huggingface_hub import snapshot_download

    with reading_model(Message("{name} at revision {revision}", name=name, revision=revision)):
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


def _lora_names(name: str) -> list[str]:
    """Returns PEFT's names for a weight's A and B."""
    module, _, kind = name.rpartition(".")
    return [f"{module}.lora_{part}.{kind}" for part in "AB"]


def _embedding_and_head_names(settings: ModelSettings) -> list[str]:
    if not settings.is_native:
        model = TransformersLM(settings)
        return [model.embedding_name, model.head_name]
    return [f"{_family(settings).module_name(name)}.weight" for name in ("embedding", "head")]


def _stored(settings: ModelSettings) -> list[StoredTensor]:
    return list(stored_tensors(meta_decoder(settings), _family(settings)))


def _family(settings: ModelSettings) -> Family:
    return export_family(settings) or FAMILIES[settings.arch]


@torch.no_grad()
def merge_with_peft(
    adapters: Adapters, base: HfCheckpoint | TransformersCheckpoint, reason: str
) -> tuple[ModelSettings, Callable[[], Weights]]:
    """Returns the merged model's settings and weights. `reason` says why PEFT is needed."""
    purpose = Message(
        "Merging the adapters in {source} ({reason})", source=adapters.source, reason=reason
    )
    peft = import_extra("peft", "peft", purpose)
    try:
        with quietly(), torch.random.fork_rng(devices=[]):
            # Some kinds start from a randomised SVD, and every rank must get the same model.
            torch.default_generator.manual_seed(0)
            model = _merged(peft, adapters, _transformers_model(base, adapters))
    except Exception as error:  # PEFT's errors share no base class.
        cause = message_of(error)
        if not isinstance(cause, Message):
            cause = " ".join(cause.split())[:400]
        raise StokerError(
            "PEFT cannot merge the adapters in {source} ({reason}) into {base}: {cause}\n"
            "Stoker needs one set of weights. Check that this is their base; adapters of a kind "
            "that cannot be merged run only under PEFT.",
            source=adapters.source,
            reason=reason,
            base=base.source,
            cause=cause,
        ) from None
    tensors = model.state_dict()
    if isinstance(base, TransformersCheckpoint):
        embedding, head = (tensors[name] for name in _embedding_and_head_names(base.settings))
        if not embedding.equal(head):
            model.config.tie_word_embeddings = text_config(model.config).tie_word_embeddings = False
        # Loading it again shows that the class has a place for all that merging has made.
        network = load_network(model.config, adapters.source, tensors, dtype=torch.float32)
        return from_transformers_config(model.config, adapters.source), lambda: weights_of(network)
    settings = from_hf_config(model.config, adapters.source)
    # Merging may untie embedding and head. If they are still equal, `HfCheckpoint` ties them.
    settings = _with_new_biases(replace(settings, tied=base.settings.tied), model, tensors)
    merged = HfCheckpoint(adapters.source, settings, in_memory(tensors))
    return merged.settings, merged.weights


def _transformers_model(base: HfCheckpoint | TransformersCheckpoint, adapters: Adapters) -> Any:
    """Builds it from tensors, since `from_pretrained` would apply any adapters in the folder."""
    tensors = {name: tensor.read().clone() for name, tensor in base.tensors.items()}
    model = load_network(read_hf_config(base.source), base.source, tensors, dtype=torch.float32)
    if (size := adapters.settings_with_vocab(base.settings).vocab_size) != base.settings.vocab_size:
        model.resize_token_embeddings(size)
    return model


def _merged(peft: Any, adapters: Adapters, base: Any) -> Any:
    model = peft.PeftModel.from_pretrained(base, adapters.source, torch_device="cpu")
    if model.active_peft_config.is_prompt_learning:
        raise ValueError(Message("they are a learned prompt, and change no weight."))
    # Loaded once more, since only this call tells which tensors were left over.
    loaded = model.load_adapter(adapters.source, "default", torch_device="cpu")
    if extra := loaded.unexpected_keys:
        raise ValueError(Message("it has no place for {names}.", names=list_briefly(extra)))
    if missing := loaded.missing_keys:
        raise ValueError(Message("their file lacks {names}.", names=list_briefly(missing)))
    vocab_size = base.config.get_text_config().vocab_size
    probe = torch.linspace(0, vocab_size // 2, PROBE_TOKENS).long()[None]
    before = model.eval()(input_ids=probe).logits
    _prepare_to_merge(model)
    merged = model.merge_and_unload()
    gap = (merged(input_ids=probe).logits - before).abs().max()
    if not gap <= TOLERANCE * before.abs().max():
        raise ValueError(Message("merging them changes the logits by {gap:.3g}.", gap=gap.item()))
    return merged


def _prepare_to_merge(model: nn.Module) -> None:
    """Unties weights and adds biases, so that every adapter has its own tensor to merge into."""
    seen = set()
    modules: Iterator[Any] = model.modules()
    for module in modules:
        # An adapter on a tied embedding must not reach the head by being merged, nor the reverse.
        if isinstance(module, nn.Linear | nn.Embedding):
            if module.weight.data_ptr() in seen:
                module.weight = copy.deepcopy(module.weight)
            seen.add(module.weight.data_ptr())
        if any(getattr(module, "lora_bias", {}).values()):
            layer = module.get_base_layer()
            if isinstance(layer, nn.Linear) and layer.bias is None:
                layer.bias = nn.Parameter(torch.zeros(layer.out_features))


def _with_new_biases(
    settings: ModelSettings, model: nn.Module, tensors: dict[str, Tensor]
) -> ModelSettings:
    """Turns on the biases that `lora_bias` added, for all of attention or all of the MLP."""
    linears = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    biased = [name for name, linear in linears.items() if linear.bias is not None]
    for part, switches in ("self_attn", ("qkv_bias", "output_bias")), ("mlp", ("mlp_bias",)):
        was_on = tuple(getattr(settings, switch) for switch in switches)
        # Qwen2 has biases on query, key and value already, so only one on the output is new.
        marker = f".{part}.o_proj" if any(was_on) else f".{part}."
        if all(was_on) or not any(marker in name and "vision" not in name for name in biased):
            continue
        changes: dict[str, Any] = dict.fromkeys(switches, True)
        settings = replace(settings, **changes)
        for name, linear in linears.items():
            if f".{part}." in name:
                tensors.setdefault(f"{name}.bias", torch.zeros(linear.out_features))
    return settings
