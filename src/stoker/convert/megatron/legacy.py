"""Reading a GPT-2 or PanGu-α checkpoint in Megatron's old `mp_rank` shards."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stoker import console
from stoker.config.settings import ModelSettings
from stoker.dtensor import assign
from stoker.errors import StokerError
from stoker.i18n import Message, tr
from stoker.models.loading import MEGATRON_TRACKER_FILE
from stoker.models.native.decoder import Decoder, meta_decoder
from stoker.models.native.folder import settings_from_file
from stoker.runs.torch_file import Placeholder, StoredTensor, read_torch_file, reading

MAX_NESTING = 16  # A pickle may hold a dictionary inside itself.
SHARD_FILE = "model_optim_rng.pt"

_NAMES = {
    "embedding": "embedding.word_embeddings",
    "position_embedding": "embedding.position_embeddings",
    "query_embedding": "topQueryEmbedding.top_query_embeddings",
    "final_norm": "transformer.final_layernorm",
}
_BLOCK_NAMES = {
    "attention_norm": "input_layernorm",
    "attention.query": "attention.query",
    "attention.key": "attention.key",
    "attention.value": "attention.value",
    "attention.output": "attention.dense",
    "mlp_norm": "post_attention_layernorm",
    "mlp.up": "mlp.dense_h_to_4h",
    "mlp.down": "mlp.dense_4h_to_h",
}
_FUSED = "attention.query_key_value"
_FUSED_PARTS = ("attention.query", "attention.key", "attention.value")
# The rows of a fused QKV weight unflatten to three axes: heads, head size, and Q/K/V. The
# checkpoint version gives the position of the Q/K/V axis.
_PARTS_AXIS = {0: 0, 1: 2, 2: 1}
_SAVED_ARGS = {
    "heads": "num_attention_heads",
    "norm_eps": "layernorm_epsilon",
    "dropout": "hidden_dropout",
    "attention_dropout": "attention_dropout",
}


@dataclass
class Shard:
    """One tensor-parallel rank's file."""

    path: Path
    folder: Path  # of the whole checkpoint
    tensors: dict[str, StoredTensor]  # by their names within the language model
    args: dict[str, Any] = field(default_factory=dict)  # Megatron's merging tool drops them.
    version: Any = None
    iteration: int | None = None
    kind: str = Message("Megatron 1.1 GPT-2 or PanGu-α")
    renames: dict[str, str] = field(default_factory=dict)  # where names differ from Megatron's

    def stored_name(self, name: str) -> str:
        """This file's name for what Megatron 1.1 calls `name`."""
        for old, new in self.renames.items():
            name = name.replace(old, new)
        return name


def read_shards(folder: Path) -> list[Shard]:
    """`folder` holds the tracker file, or is one iteration's folder."""
    shards = [_read_shard(path) for path in _shard_files(iteration_folder(folder))]
    require_one_checkpoint(shards)
    return shards


def require_one_checkpoint(shards: Sequence[Shard]) -> None:
    for shard in shards[1:]:
        if _signature(shard) != _signature(shards[0]):
            raise StokerError(
                "{path} and {other} are of different checkpoints.",
                path=shard.path,
                other=shards[0].path,
            )


def plain_tensors(tree: dict[Any, Any], path: Path) -> dict[str, StoredTensor]:
    """Flattens a nested state dict, and drops the prefix `language_model.` from its names."""
    tensors = {}
    for name, value in _leaves(tree):
        if not isinstance(value, StoredTensor):
            raise StokerError("{name} in {path} is not a plain tensor.", name=name, path=path)
        tensors[name.removeprefix("language_model.")] = value
    return tensors


def _signature(shard: Shard) -> object:
    shapes = {name: tensor.shape for name, tensor in shard.tensors.items()}
    return shapes, shard.version, shard.iteration


def iteration_folder(folder: Path) -> Path:
    if not (tracker := folder / MEGATRON_TRACKER_FILE).is_file():
        return folder
    latest = tracker.read_text(errors="replace").strip()
    if not re.fullmatch(r"release|[0-9]{1,18}", latest):
        raise StokerError(
            "{tracker} should hold an iteration number or the word release.", tracker=tracker
        )
    latest_folder = folder / (latest if latest == "release" else f"iter_{int(latest):07}")
    if not latest_folder.is_dir():
        raise StokerError(
            "{tracker} names {folder}, which is missing. Give an iter_ folder.",
            tracker=tracker,
            folder=latest_folder,
        )
    return latest_folder


def _shard_files(folder: Path) -> list[Path]:
    rank_folders = {path.name for path in folder.glob("mp_rank_*") if path.is_dir()}
    if not rank_folders:
        raise StokerError(
            "{folder} is not a Megatron checkpoint. Give the folder that holds {tracker}, or the "
            "one that holds mp_rank_00/model_optim_rng.pt; or a ModelScope GPT-3 folder, which "
            "holds configuration.json.",
            folder=folder,
            tracker=MEGATRON_TRACKER_FILE,
        )
    if any(name.count("_") > 2 for name in rank_folders):
        raise StokerError(
            "{folder} is split into pipeline stages, which Stoker does not read.", folder=folder
        )
    paths = [folder / f"mp_rank_{rank:02}" / SHARD_FILE for rank in range(len(rank_folders))]
    for path in paths:
        if not path.is_file():
            raise StokerError("A shard is missing: {path}.", path=path)
    return paths


def _read_shard(path: Path) -> Shard:
    saved = read_torch_file(path)
    if not isinstance(saved, dict) or not isinstance(saved.get("model"), dict):
        raise StokerError(
            "{path} is not a Megatron checkpoint: it has no entry `model`.", path=path
        )
    args, iteration = saved.get("args"), saved.get("iteration")
    args = args.state if isinstance(args, Placeholder) else args
    return Shard(
        path,
        path.parents[1],
        plain_tensors(saved["model"], path),
        args if isinstance(args, dict) else {},
        saved.get("checkpoint_version"),
        iteration if isinstance(iteration, int) else None,
    )


def _leaves(tree: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and prefix.count(".") < MAX_NESTING:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def megatron_settings(shards: Sequence[Shard], heads: int | None) -> ModelSettings:
    """Refuses a checkpoint unless its tensors are exactly those of the model that it describes."""
    first, args = shards[0], shards[0].args
    values = stored_shape(shards) | {
        ours: args[theirs] for ours, theirs in _SAVED_ARGS.items() if args.get(theirs) is not None
    }
    values["heads"] = checked_heads(values.get("heads"), heads, len(shards))
    values["activation"] = gelu_of(args)
    settings = settings_from_file(values, first.path)

    if args.get("apply_residual_connection_post_layernorm"):
        raise StokerError(
            "{path} was trained with --apply-residual-connection-post-layernorm, which Stoker "
            "cannot reproduce.",
            path=first.path,
        )
    if args.get("num_layers", settings.layers) != settings.layers:
        raise StokerError(
            "{path} stores {layers} layer(s) for --num-layers {num_layers}. Stoker cannot share "
            "layers as --num-unique-layers does.",
            path=first.path,
            layers=settings.layers,
            num_layers=args["num_layers"],
        )
    require_exact_tensors(first, settings)
    if any(_FUSED in name for name in first.tensors):
        _check_version(first)
    return settings


def gelu_of(args: dict[str, Any]) -> str:
    """Megatron's fused kernel computes GELU's tanh approximation, as --openai-gelu does."""
    return "gelu_tanh" if args.get("openai_gelu") or args.get("bias_gelu_fusion") else "gelu"


def require_exact_tensors(shard: Shard, settings: ModelSettings) -> None:
    needed = {_source(name, shard)[0] for name, _ in meta_decoder(settings).named_parameters()}
    if unknown := shard.tensors.keys() - needed:
        raise StokerError(
            "{path} has tensors that Stoker cannot use: {unknown}.",
            path=shard.path,
            unknown=list_names(unknown),
        )
    _require_tensors(needed, shard)


def load_megatron_weights(shards: Sequence[Shard], model: Decoder) -> None:
    for name, parameter in model.named_parameters():
        stored, part = _source(name, shards[0])
        with reading(Message("{name} in {path}", name=stored, path=shards[0].folder)):
            pieces = [shard.tensors[stored].read() for shard in shards]
        if part is not None and len(pieces[0]) * len(pieces) == 3 * len(parameter):
            heads = model.settings.heads // len(shards)
            axis = _PARTS_AXIS[shards[0].version or 0]
            pieces = [_unfuse(piece, heads, axis, part) for piece in pieces]
        elif part is not None:
            raise _shape_error(stored, shards)
        joined = _join(pieces, parameter.shape)
        if joined.shape != parameter.shape:
            raise _shape_error(stored, shards)
        assign(parameter, joined)


def stored_shape(shards: Sequence[Shard]) -> dict[str, Any]:
    """The model settings that the tensors' names and shapes reveal."""
    first, tensors = shards[0], shards[0].tensors
    names = [
        "embedding.word_embeddings.weight",
        "embedding.position_embeddings.weight",
        "transformer.layers.0.mlp.dense_h_to_4h.weight",
        "transformer.layers.0.attention.dense.weight",
    ]
    names = [first.stored_name(name) for name in names]
    _require_tensors(names, first)
    for name in names:
        if len(tensors[name].shape) != 2:
            raise _shape_error(name, shards)
    vocab_rows, width = tensors[names[0]].shape
    context, ffn_rows = tensors[names[1]].shape[0], tensors[names[2]].shape[0]
    attention_width = tensors[names[3]].shape[1]  # Each shard has a part of the heads.
    if attention_width * len(shards) != width:
        raise StokerError(
            "{path} is one of {total} shard(s), and {folder} holds {count}.",
            path=first.path,
            total=width // max(attention_width, 1),
            folder=first.folder,
            count=len(shards),
        )
    prefix = first.stored_name("transformer.layers.")
    layers = {name.split(".")[2] for name in tensors if name.startswith(prefix)}
    return {
        "arch": "pangu" if any("topQuery" in name for name in tensors) else "gpt2",
        "layers": len(layers),
        "width": width,
        "context": context,
        "vocab_size": vocab_rows * len(shards),
        "ffn_width": ffn_rows * len(shards),
    }


def checked_heads(saved: Any, requested: int | None, shards: int = 1) -> Any:
    if saved is None and requested is None:
        raise StokerError(
            "This checkpoint does not record its number of attention heads. Give the value of "
            "--num-attention-heads as --model.heads (32 for PanGu-α 2.6B)."
        )
    if saved is not None and requested not in (None, saved):
        raise StokerError(
            "model.heads is {heads}, and the checkpoint was trained with {saved}.",
            heads=requested,
            saved=saved,
        )
    if requested is not None and requested % shards:
        raise StokerError(
            "model.heads ({heads}) cannot be split over {shards} shards.",
            heads=requested,
            shards=shards,
        )
    return requested or saved


def _check_version(shard: Shard) -> None:
    if shard.version not in (None, *_PARTS_AXIS):
        raise StokerError(
            "{path} has checkpoint_version {version}. Stoker reads those of Megatron 1.1, which "
            "end at 2.0.",
            path=shard.path,
            version=shard.version,
        )
    if shard.version is None and not shard.args:
        console.note(
            tr(
                "This checkpoint has no version, so it is read as Megatron reads it: in the oldest "
                "query/key/value order. Megatron's merging tool drops the version. If the model "
                "writes nonsense, import the shards that it was merged from."
            )
        )


def _source(name: str, shard: Shard) -> tuple[str, int | None]:
    """The stored tensor that holds our parameter, and which third of it if it is a fused QKV."""
    # `blocks.3.mlp.up.weight` gives `blocks.3`, `mlp.up` and `weight`.
    block, module, kind = re.findall(r"^(?:(blocks\.\d+|query_block)\.)?(.+)\.(\w+)$", name)[0]
    if not block:
        return shard.stored_name(f"{_NAMES[module]}.{kind}"), None
    parent = block.replace("blocks", "layers").replace("query_block", "topQueryLayer")
    fused = shard.stored_name(f"transformer.{parent}.{_FUSED}.{kind}")
    if module in _FUSED_PARTS and fused in shard.tensors:
        return fused, _FUSED_PARTS.index(module)
    return shard.stored_name(f"transformer.{parent}.{_BLOCK_NAMES[module]}.{kind}"), None


def _unfuse(fused: Tensor, heads: int, axis: int, part: int) -> Tensor:
    nesting = [heads, -1]
    nesting.insert(axis, 3)
    return fused.unflatten(0, nesting).select(axis, part).flatten(0, 1)


def _join(pieces: list[Tensor], shape: torch.Size) -> Tensor:
    """Concatenates tensor-parallel shards along their split axis. Unsplit tensors are replicas."""
    sizes = zip(pieces[0].shape, shape, strict=False)
    sharded_axes = [axis for axis, (part, whole) in enumerate(sizes) if part != whole]
    return torch.cat(pieces, sharded_axes[0]) if sharded_axes else pieces[0]


def _require_tensors(names: Collection[str], shard: Shard) -> None:
    if missing := set(names) - shard.tensors.keys():
        raise StokerError(
            "{path} is not a {kind} model: it lacks {missing}.",
            path=shard.path,
            kind=shard.kind,
            missing=list_names(missing),
        )


def _shape_error(name: str, shards: Sequence[Shard]) -> StokerError:
    shape = list(shards[0].tensors[name].shape)
    return StokerError(
        "{name} in {path} has shape {shape}, which fits no other tensor.",
        name=name,
        path=shards[0].path,
        shape=shape,
    )


def list_names(names: Collection[str], limit: int = 8) -> str:
    shown = ", ".join(sorted(names)[:limit])
    more = len(names) - limit
    return Message("{names} and {more:,} more", names=shown, more=more) if more > 0 else shown
