"""A Transformers config as our model settings, and building its class from those settings."""

import contextlib
import copy
import json
import re
import textwrap
from typing import Any

import torch
from torch import nn

from stoker.config.settings import ModelSettings
from stoker.errors import StokerError
from stoker.extras import quietly
from stoker.i18n import Message
from stoker.models.hf_files import config_class

UNLIMITED_CONTEXT = 1 << 17  # stands for the context of a model that has no limit, such as Mamba
# The usual names of each size. Only the estimates of memory and the default rates depend on these.
_SIZE_FIELDS = {
    "layers": ("num_hidden_layers",),
    "heads": ("num_attention_heads",),
    "kv_heads": ("num_key_value_heads",),
    "head_size": ("head_dim",),
    "ffn_width": ("moe_intermediate_size", "intermediate_size", "ffn_dim"),
    "experts": ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
    "active_experts": ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "top_k_experts"),
}
_CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_DROPOUT_FIELD = re.compile("dropout|pdrop|layerdrop")


def briefly(error: Exception) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 300)


def text_config(config: Any) -> Any:
    """The language model's part of a config. Without a vision tower, that is the config itself."""
    return config.get_text_config(decoder=True) if config.sub_configs else config


def model_class(config: Any) -> Any:
    """The class that holds all of the model, a vision tower included. None if it is no LM."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    mappings = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING
    with quietly():
        classes = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    saved_as = [each for each in classes if each.__name__ in (config.architectures or ())]
    return next(iter(saved_as or classes), None)


def from_transformers_config(config: Any, source: str) -> ModelSettings:
    """The settings hold the whole config as text, and beside it the sizes that the recipe uses."""
    if config.is_encoder_decoder or model_class(config) is None:
        raise StokerError(
            "{source} is a {model_type} model, which Transformers has no causal language model "
            "for. The doctor (`stoker doctor SCRIPT.py`) and stoker.Monitor work with any model.",
            source=source,
            model_type=config.model_type,
        )
    config.architectures = [model_class(config).__name__]
    values = config.to_dict()
    for part in values, *(value for value in values.values() if isinstance(value, dict)):
        for field in "_name_or_path", "quantization_config", "auto_map", "transformers_weights":
            part.pop(field, None)  # These describe the files that it came from.
    text, network = text_config(config), meta_network(copy.deepcopy(config))
    embedding, head = network.get_input_embeddings(), network.get_output_embeddings()
    if not all(hasattr(table, "weight") for table in (embedding, head)):
        raise StokerError(
            "{name} has no token embedding and LM head of the usual kind, so it cannot be trained "
            "on text.",
            name=type(network).__name__,
        )
    width = _number(text, "hidden_size") or embedding.weight.size(1)
    sizes: dict[str, Any] = {name: _number(text, *keys) for name, keys in _SIZE_FIELDS.items()}
    heads, experts = sizes["heads"] or 1, sizes["experts"] if (sizes["experts"] or 0) > 1 else None
    limit = _number(text, *_CONTEXT_FIELDS)
    return ModelSettings(
        backend="transformers",
        transformers_config=json.dumps(values, ensure_ascii=False, sort_keys=True),
        arch=config.model_type,
        layers=sizes["layers"] or 1,
        width=width,
        heads=heads,
        kv_heads=sizes["kv_heads"] or heads,
        head_size=sizes["head_size"] or max(width // heads, 1),
        ffn_width=sizes["ffn_width"] or 4 * width,
        experts=experts,
        active_experts=experts and min(sizes["active_experts"] or 1, experts),
        vocab_size=text.vocab_size,
        context=_usable_positions(network, limit) if limit else UNLIMITED_CONTEXT,
        positions="learned" if limit and not getattr(text, "rope_parameters", None) else "rope",
        activation="swiglu",  # The estimate of memory then allows for a gated MLP.
        tied=embedding.weight is head.weight,
        query_layer=False,
    )


def _number(config: Any, *fields: str) -> int | None:
    for field in fields:
        with contextlib.suppress(Exception):  # A field that differs by layer may refuse to be read.
            if type(value := getattr(config, field)) is int and value > 0:
                return value
    return None


def _usable_positions(network: Any, limit: int) -> int:
    """RoBERTa's kind counts positions from just after its padding index."""
    tables = (module for module in network.modules() if isinstance(module, nn.Embedding))
    for table in tables:
        is_by_position = table is not network.get_input_embeddings() and len(table.weight) == limit
        if is_by_position and table.padding_idx is not None:
            return limit - table.padding_idx - 1
    return limit


def to_transformers_config(settings: ModelSettings, to_compute: bool = True) -> Any:
    """The stored config, with the run's vocabulary size. An export keeps all else as it was."""
    values = json.loads(settings.transformers_config or "")
    with quietly():
        config = config_class(values["model_type"], Message("The run")).from_dict(values)
    text = text_config(config)
    if (size := text.vocab_size) != settings.vocab_size:
        # Gemma 4 has a second table by token, with a field of its own.
        fields = [
            name for name in vars(text) if "vocab_size" in name and _number(text, name) == size
        ]
        text.update(dict.fromkeys(["vocab_size", *fields], settings.vocab_size))
        for field in "pad_token_id", "bos_token_id", "eos_token_id":
            if (_number(text, field) or 0) >= settings.vocab_size:
                setattr(text, field, None)
    if to_compute:
        _set_dropout(config, settings)
        if _number(text, "rescale_every"):  # RWKV would divide its weights whenever it evaluates.
            text.rescale_every = 0
    return config


def _set_dropout(config: Any, settings: ModelSettings) -> None:
    """As with our decoder, the run's settings decide the dropout, and by default there is none."""
    for field, value in list(vars(config).items()):
        if field in config.sub_configs and value is not None:
            _set_dropout(value, settings)
        elif _DROPOUT_FIELD.search(field) and type(value) in (int, float):
            rate = settings.attention_dropout if "att" in field else settings.dropout
            setattr(config, field, type(value)(0) if "layerdrop" in field or not rate else rate)


def build_network(config: Any) -> Any:
    """Builds Transformers' model in fp32, with random weights, on the default device."""
    class_ = model_class(config)
    try:
        with quietly():
            return class_._from_config(config, dtype=torch.float32)
    except Exception as error:  # A model's own checks raise all kinds.
        raise StokerError(
            "Transformers cannot build this {model_type} model from its config.json ({cause}).",
            model_type=config.model_type,
            cause=briefly(error),
        ) from None


def meta_network(config: Any) -> Any:
    """Builds it on the meta device, where it takes no memory."""
    model_class(config)  # Its module must not be imported under that device.
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return build_network(config)


def computed_buffers(config: Any) -> dict[str, torch.Tensor]:
    """As `from_pretrained` does, this has the class initialise them while no weight exists."""
    network = meta_network(config)
    for name, buffer in list(network.named_buffers(remove_duplicate=False)):
        module, _, kind = name.rpartition(".")
        # One that the class leaves alone must not pass for a valid one.
        unset = torch.nan if buffer.is_floating_point() else 0
        setattr(network.get_submodule(module), kind, torch.full_like(buffer, unset, device="cpu"))
    for part in network.modules():
        vars(part).pop("_is_hf_initialized", None)
    with quietly(), torch.random.fork_rng(devices=[]):
        network.initialize_weights()
    return dict(network.named_buffers(remove_duplicate=False))
