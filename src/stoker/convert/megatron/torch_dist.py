"""Reading a checkpoint in today's Megatron format, `torch_dist`."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from stoker.config.settings import ModelSettings
from stoker.convert.megatron.legacy import checked_heads, gelu_of, iteration_folder, list_names
from stoker.convert.megatron.shape import family_of, model_settings_of
from stoker.errors import StokerError
from stoker.i18n import Message
from stoker.models.native.decoder import Decoder, meta_decoder
from stoker.models.native.folder import settings_from_file
from stoker.models.native.hf_config import export_family, why_not_exportable
from stoker.runs.checkpoints import read_index
from stoker.runs.torch_file import Placeholder, read_torch_bytes, read_torch_file, reading

COMMON_FILE = "common.pt"
COMMON_ENTRY = "common_state/shard_0_1"  # The newest Megatron keeps common.pt under this key.

_NAMES = {
    "embedding": "embedding.word_embeddings",
    "position_embedding": "embedding.position_embeddings",
    "final_norm": "decoder.final_layernorm",
    "head": "output_layer",
}
# Transformer Engine keeps a norm inside the next linear layer; Megatron's own layers keep it apart.
_BLOCK_NAMES = {
    "attention_norm": ("self_attention.linear_qkv.layer_norm_", "input_layernorm."),
    "attention.query": ("self_attention.linear_qkv.",),
    "attention.key": ("self_attention.linear_qkv.",),
    "attention.value": ("self_attention.linear_qkv.",),
    "attention.query_norm": ("self_attention.q_layernorm.",),
    "attention.key_norm": ("self_attention.k_layernorm.",),
    "attention.output": ("self_attention.linear_proj.",),
    "mlp_norm": ("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm."),
    "mlp.gate": ("mlp.linear_fc1.",),
    "mlp.up": ("mlp.linear_fc1.",),
    "mlp.down": ("mlp.linear_fc2.",),
    "mlp.router": ("mlp.router.",),
    "mlp.experts.gate": ("mlp.experts.experts.linear_fc1.",),
    "mlp.experts.up": ("mlp.experts.experts.linear_fc1.",),
    "mlp.experts.down": ("mlp.experts.experts.linear_fc2.",),
}
_NOT_WEIGHTS = re.compile(r"(chained_\d+\.)?(optimizer|rng_state|rerun_state)|.*_extra_state")
_SIZES = {
    "layers": "num_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "context": "max_position_embeddings",
}
_OPTIONAL = {
    "head_size": "kv_channels",
    "ffn_width": "ffn_hidden_size",
    "dropout": "hidden_dropout",
    "attention_dropout": "attention_dropout",
}
# Arguments that change what the weights compute, with the values that we support besides "off".
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "position_embedding_type": ("learned_absolute", "rope"),
    "normalization": ("LayerNorm", "RMSNorm"),
    "softmax_type": ("vanilla",),
    "moe_router_score_function": ("softmax",),
    "moe_router_topk_scaling_factor": (1,),
    "moe_router_load_balancing_type": ("aux_loss", "seq_aux_loss", "global_aux_loss", "none"),
    "moe_layer_freq": (1,),
    **dict.fromkeys(
        (
            *("apply_residual_connection_post_layernorm", "squared_relu", "quick_geglu"),
            *("glu_linear_offset", "activation_func_clamp_value", "rotary_interleaved"),
            *("no_rope_freq", "window_size", "softmax_scale", "qk_l2_norm", "use_mup"),
            *("attention_output_gate", "multi_latent_attention", "experimental_attention_variant"),
            *("mtp_num_layers", "hybrid_override_pattern", "hybrid_layer_pattern"),
            *("moe_shared_expert_intermediate_size", "moe_router_enable_expert_bias"),
            *("moe_router_group_topk", "moe_expert_capacity_factor", "moe_latent_size"),
            *("moe_apply_probs_on_input", "moe_router_force_load_balancing"),
            "moe_mlp_glu_interleave_size",
        ),
        (),
    ),
}


def is_torch_dist(folder: Path) -> bool:
    iteration = iteration_folder(folder)
    return (iteration / "metadata.json").is_file() or any(iteration.glob("*.distcp"))


class DistFolder:
    """One iteration's folder: its saved arguments, and its tensors, read on demand."""

    def __init__(self, folder: Path) -> None:
        self.path = iteration_folder(folder)
        if not (self.path / ".metadata").is_file():
            raise StokerError(
                "{path} has no .metadata. Its save did not finish, a copy left out hidden files, "
                "or its --ckpt-format is not torch_dist. Give a whole torch_dist checkpoint.",
                path=self.path,
            )
        with reading(self.path / ".metadata"):
            index = read_index(self.path)
            self.tensors = {
                name: stored
                for name, stored in index.state_dict_metadata.items()
                if isinstance(stored, dcp.TensorStorageMetadata)
            }
            self._locations = {
                (key.fqn, tuple(key.offset or ())): location
                for key, location in index.storage_data.items()
            }
        common = self._common()
        args, iteration = common.get("args"), common.get("iteration")
        args = args.state if isinstance(args, Placeholder) else args
        if not isinstance(args, dict):
            raise StokerError(
                "{path} does not hold Megatron's saved arguments, which tell the model's shape. "
                "Give a checkpoint that Megatron-LM's training wrote, with its common.pt if "
                "it had one. For a Stoker run, use `stoker export`.",
                path=self.path,
            )
        self.args: dict[str, Any] = args
        self.iteration = iteration if isinstance(iteration, int) else None

    def read(self, name: str, at: tuple[int, ...]) -> Tensor:
        """`tensor[at]` in fp32. Only the chunks in it are read, since one tensor has all layers."""
        stored, depth = self.tensors[name], len(at)
        whole = torch.empty(stored.size[depth:])
        filled = 0
        with reading(Message("{name} in {path}", name=name, path=self.path)):
            for chunk in stored.chunks:
                within = tuple(i - start for i, start in zip(at, chunk.offsets, strict=False))
                if all(0 <= i < size for i, size in zip(within, chunk.sizes, strict=False)):
                    piece = self._entry(name, tuple(chunk.offsets)).read().reshape(chunk.sizes)
                    spans = zip(chunk.offsets[depth:], chunk.sizes[depth:], strict=True)
                    whole[tuple(slice(start, start + n) for start, n in spans)] = piece[within]
                    filled += math.prod(chunk.sizes[depth:])
            if filled != whole.numel():
                raise ValueError(Message("its chunks do not cover it"))
        return whole

    def _common(self) -> dict[str, Any]:
        common = None
        if (self.path / COMMON_FILE).is_file():
            common = read_torch_file(self.path / COMMON_FILE)
        elif (COMMON_ENTRY, ()) in self._locations:
            with reading(Message("{name} in {path}", name=COMMON_ENTRY, path=self.path)):
                (common,) = self._entry(COMMON_ENTRY, ())
        return common if isinstance(common, dict) else {}

    def _entry(self, name: str, offsets: tuple[int, ...]) -> Any:
        location = self._locations[name, offsets]
        if not (path := self.path / Path(location.relative_path).name).is_file():
            raise StokerError("A shard is missing: {path}. Restore it from a copy.", path=path)
        if location.offset + location.length > path.stat().st_size:
            raise StokerError("{path} is truncated. Restore it from a copy.", path=path)
        with path.open("rb") as file:
            file.seek(location.offset)
            return read_torch_bytes(file.read(location.length))


class _Source(NamedTuple):
    """A matrix or vector of ours is `tensor[at]`, or a part of that."""

    name: str
    at: tuple[int, ...] = ()
    part: str = ""  # query, key, value, gate or up, where the tensor fuses several


def dist_settings(folder: DistFolder, heads: int | None) -> ModelSettings:
    """Refuses a checkpoint unless its tensors are exactly those of the model that it describes."""
    args = {name: value for name, value in folder.args.items() if value is not None}
    if refused := list(_unsupported_flags(args)):
        raise StokerError(
            "{path} was trained with {flags}, which Stoker cannot reproduce.",
            path=folder.path,
            flags=", ".join(refused),
        )
    if lacking := [name for name in _SIZES.values() if type(args.get(name)) is not int]:
        raise StokerError(
            "The saved arguments in {path} lack {names}.",
            path=folder.path,
            names=list_names(lacking),
        )
    checked_heads(args["num_attention_heads"], heads)
    embedding = f"{_NAMES['embedding']}.weight"
    if embedding not in folder.tensors or len(folder.tensors[embedding].size) != 2:
        raise StokerError(
            "{path} is not Megatron's GPT model: it lacks {name}.", path=folder.path, name=embedding
        )

    values = {ours: args.get(theirs) for ours, theirs in (_SIZES | _OPTIONAL).items()} | {
        "vocab_size": folder.tensors[embedding].size[0],
        "norm_eps": args.get("norm_epsilon", args.get("layernorm_epsilon", 1e-5)),
        "activation": gelu_of(args),
        "tied": not args.get("untie_embeddings_and_output_weights"),
        **model_settings_of(args),
    }
    settings = settings_from_file(values | {"arch": family_of(values)}, folder.path)
    _require_exact_tensors(folder, settings)
    if export_family(settings) is None:  # Checked now, before the slow loading.
        raise StokerError(why_not_exportable(settings))
    return settings


@torch.no_grad()
def load_dist_weights(folder: DistFolder, model: Decoder) -> None:
    args = folder.args
    # With either flag, Megatron stores each norm weight minus 1.
    zero_centered = args.get("apply_layernorm_1p") or args.get("layernorm_zero_centered_gamma")
    for name, target, source in _matches(folder, model):
        values = _unfuse(folder.read(source.name, source.at), source.part, model.settings)
        target.copy_(values + 1 if zero_centered and name.endswith("norm.weight") else values)


def _unsupported_flags(args: dict[str, Any]) -> Iterator[str]:
    for name, allowed in _SUPPORTED_VALUES.items():
        if name.startswith("moe_") and not args.get("num_experts"):
            continue
        value = args.get(name)
        # Some are given for each layer, or for each of several losses.
        items = value if isinstance(value, list) else [value]
        if value and not all(item in allowed for item in items):
            yield f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")


def _require_exact_tensors(folder: DistFolder, settings: ModelSettings) -> None:
    matches = list(_matches(folder, meta_decoder(settings)))
    needed = {source.name for _, _, source in matches}
    if unknown := [n for n in folder.tensors.keys() - needed if not _NOT_WEIGHTS.match(n)]:
        raise StokerError(
            "{path} has tensors that Stoker cannot use: {unknown}.",
            path=folder.path,
            unknown=list_names(unknown),
        )
    if missing := needed - folder.tensors.keys():
        raise StokerError(
            "{path} lacks {missing}, which its arguments call for.",
            path=folder.path,
            missing=list_names(missing),
        )
    expected: dict[str, list[int]] = {}
    # Layers and experts come in order, so the last match of a stacked tensor gives its length.
    for _, target, (name, at, part) in matches:
        rows = len(target) * (2 if part in ("gate", "up") else 1)
        if part in ("query", "key", "value"):
            rows = (settings.heads + 2 * settings.kv_heads) * settings.head_size
        expected[name] = [*(index + 1 for index in at), rows, *target.shape[1:]]
    for name, shape in expected.items():
        if (stored := list(folder.tensors[name].size)) != shape:
            raise StokerError(
                "{name} in {path} has shape {stored}, and its arguments call for {shape}.",
                name=name,
                path=folder.path,
                stored=stored,
                shape=shape,
            )


def _matches(folder: DistFolder, model: Decoder) -> Iterator[tuple[str, Tensor, _Source]]:
    """Each parameter, or each expert's matrix in one, with where it is stored."""
    for name, parameter in model.named_parameters():
        layer, module, kind = re.findall(r"^(?:blocks\.(\d+)\.)?(.+)\.(\w+)$", name)[0]
        if not layer:
            yield name, parameter, _Source(f"{_NAMES[module]}.{kind}")
            continue
        experts = enumerate(parameter.detach()) if ".experts." in module else [(None, parameter)]
        for expert, target in experts:
            gated = model.settings.is_gated
            sources = list(_possible_sources(int(layer), expert, module, kind, gated))
            yield name, target, next((s for s in sources if s.name in folder.tensors), sources[0])


def _possible_sources(
    layer: int, expert: int | None, module: str, kind: str, gated: bool
) -> Iterator[_Source]:
    """Layers and experts are stacked on first axes or numbered; gate and up are fused or apart."""
    part = module.rpartition(".")[2]
    if part not in ("query", "key", "value", *(("gate", "up") if gated else ())):
        part = ""
    for prefix, at in (("decoder.layers.", (layer,)), (f"decoder.layers.{layer}.", ())):
        for spelling in _BLOCK_NAMES[module]:
            name = f"{prefix}{spelling}{kind}"
            yield _Source(name, at if expert is None else (*at, expert), part)
            name = name.replace("experts.experts.", f"experts.experts.{expert}.")
            yield _Source(name + {"gate": "_w", "up": "_v"}.get(part, ""), at)


def _unfuse(fused: Tensor, part: str, settings: ModelSettings) -> Tensor:
    if not part:
        return fused
    if part in ("gate", "up"):
        gate, up = fused.chunk(2)
        return gate if part == "gate" else up
    # Each key/value head has consecutive rows: its query heads, then its key, then its value.
    groups = fused.unflatten(0, (settings.kv_heads, -1, settings.head_size))
    heads = {"query": slice(-2), "key": slice(-2, -1), "value": slice(-1, None)}[part]
    return groups[:, heads].flatten(0, 2)
