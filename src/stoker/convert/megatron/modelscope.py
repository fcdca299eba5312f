"""Reading a ModelScope GPT-3 folder as Megatron shards, and its config as our settings."""

from pathlib import Path
from typing import Any, NamedTuple

from stoker import console, files
from stoker.config.settings import ModelSettings
from stoker.convert.megatron.legacy import (
    Shard,
    plain_tensors,
    require_exact_tensors,
    require_one_checkpoint,
    stored_shape,
)
from stoker.data.tokenizer.modelscope import (
    CONFIG,
    CONFIGURATION,
    MODEL_TYPE,
    SINGLE_FILE,
    is_sharded,
    model_types,
    shard_path,
)
from stoker.errors import StokerError
from stoker.i18n import tr
from stoker.models.native.folder import settings_from_file
from stoker.runs.torch_file import read_torch_file


class _Form(NamedTuple):
    """One of ModelScope's two checkpoint forms. They read different keys of the same config."""

    entry: str  # the key of the state dict, unless the file is a bare state dict
    renames: dict[str, str]
    version: int  # the Megatron checkpoint version with the same order of query, key and value
    dropout: str
    attention_dropout: str


_SHARDED = _Form(
    "module",
    {"transformer.": "encoder.", ".attention.": ".self_attention."},
    2,
    "hidden_dropout",
    "attention_dropout",
)
_SINGLE = _Form(
    "state_dict", {"embedding.": ""}, 0, "hidden_dropout_prob", "attention_probs_dropout_prob"
)
# For each of our settings: its key in the config, and ModelScope's default.
_SHAPE = {
    "layers": ("num_hidden_layers", 12),
    "width": ("hidden_size", 768),
    "context": ("max_position_embeddings", 2048),
    "vocab_size": ("vocab_size", 25600),
}


def read_modelscope(folder: Path, heads: int | None) -> tuple[list[Shard], ModelSettings]:
    """Refuses a folder unless its tensors are exactly those of the model that it describes."""
    config, sharded = _read_config(folder), is_sharded(folder)
    form = _SHARDED if sharded else _SINGLE
    shards = [_read_shard(path, folder, form) for path in _weight_files(folder, sharded)]
    require_one_checkpoint(shards)

    values = stored_shape(shards)
    config_keys = dict(_SHAPE)
    if sharded:
        config_keys["ffn_width"] = "ffn_hidden_size", 4 * values["width"]
    for ours, (theirs, default) in config_keys.items():
        if (stated := config.get(theirs, default)) != values[ours]:
            raise StokerError(
                "{key} is {stated!r} by {config}, and {value} in the weights.",
                key=theirs,
                stated=stated,
                config=folder / CONFIG,
                value=values[ours],
            )
    values |= {
        "heads": config.get("num_attention_heads", 12),
        "norm_eps": config.get("layernorm_epsilon", 1e-12),
        # The fused kernel computes GELU's tanh approximation.
        "activation": "gelu_tanh" if sharded and config.get("bias_gelu_fusion", True) else "gelu",
        "dropout": config.get(form.dropout, 0.1),
        "attention_dropout": config.get(form.attention_dropout, 0.1),
    }
    settings = settings_from_file(values, folder / CONFIG)
    _check_heads(settings.heads, heads, len(shards), folder / CONFIG)
    if sharded:
        _check_options(config, settings, folder / CONFIG)
    if config.get("hidden_act", "gelu") != "gelu":
        console.note(
            tr(
                "hidden_act is {name!r}. Like ModelScope, Stoker uses GELU.",
                name=config["hidden_act"],
            )
        )
    require_exact_tensors(shards[0], settings)
    return shards, settings


def _read_config(folder: Path) -> dict[str, Any]:
    if (folder / CONFIGURATION).is_file():
        files.read_json(folder / CONFIGURATION)  # A damaged one would hide the model's type.
    if (types := model_types(folder)) and MODEL_TYPE not in types:
        raise StokerError(
            "{folder} is a {type} model. Of ModelScope's own, Stoker reads {model_type}.",
            folder=folder,
            type=types[0],
            model_type=MODEL_TYPE,
        )
    if not (folder / CONFIG).is_file():
        raise StokerError("{path} is missing. It holds the model's shape.", path=folder / CONFIG)
    config = files.read_json(folder / CONFIG)
    return {key: value for key, value in config.items() if value is not None}


def _weight_files(folder: Path, sharded: bool) -> list[Path]:
    """Shards are counted on disk, since users edit the config's count to suit their GPUs."""
    count = len(list(shard_path(folder, 0).parent.glob("mp_rank_*_model_states.pt")))
    ranks = range(max(count, 1))
    paths = [shard_path(folder, rank) for rank in ranks] if sharded else [folder / SINGLE_FILE]
    for path in paths:
        if not path.is_file():
            raise StokerError("A file of weights is missing: {path}.", path=path)
    return paths


def _read_shard(path: Path, folder: Path, form: _Form) -> Shard:
    saved = read_torch_file(path)
    tree = saved.get(form.entry, saved) if isinstance(saved, dict) else None
    if not isinstance(tree, dict):
        raise StokerError("{path} does not hold tensors by name.", path=path)
    # ModelScope's loader also accepts names saved from the class that wraps the model.
    tree = {str(name).removeprefix("model."): value for name, value in tree.items()}
    return Shard(
        path,
        folder,
        plain_tensors(tree, path),
        version=form.version,
        kind="ModelScope GPT-3",
        renames=form.renames,
    )


def _check_heads(heads: int, requested: int | None, shards: int, path: Path) -> None:
    if requested not in (None, heads):
        raise StokerError(
            "model.heads is {requested}, and {path} says {heads}.",
            requested=requested,
            path=path,
            heads=heads,
        )
    if heads % shards:
        raise StokerError(
            "{path} has num_attention_heads={heads}, which cannot be split over {shards} shards.",
            path=path,
            heads=heads,
            shards=shards,
        )


def _check_options(config: dict[str, Any], settings: ModelSettings, path: Path) -> None:
    fixed = {"apply_residual_connection_post_layernorm": False, "kv_channels": settings.head_size}
    if refused := [key for key, value in fixed.items() if config.get(key, value) != value]:
        options = ", ".join(f"{key}={config[key]!r}" for key in refused)
        raise StokerError(
            "{path} has {options}, which Stoker cannot reproduce.", path=path, options=options
        )
