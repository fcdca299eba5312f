"""Converting our weights to Hugging Face's names and back. The names are in `families/`.

Every tensor of a checkpoint must be used or be known to be redundant; otherwise the checkpoint is
refused. That check reads only the files' headers, except when a tied model stores both its
embedding and its LM head.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.config.settings import ModelSettings
from stoker.errors import StokerError
from stoker.i18n import Message
from stoker.models.hf_files import LazyTensor, Tensors, list_briefly, quantized_error
from stoker.models.lora import base_parameters
from stoker.models.native.decoder import Decoder, meta_decoder
from stoker.models.native.families import FAMILIES
from stoker.models.native.families.family import Family
from stoker.models.weights import Weights

# Older versions of Transformers saved these buffers, and today's compute them from the config.
_RECOMPUTED = re.compile(r"\.(rotary_emb\w*\.inv_freq|attn\.(masked_)?bias)$")
# Our decoder has no vision tower. An export takes its tensors from the base model again.
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_LANGUAGE_MODEL = re.compile(r"^(model\.)?language_model\.")
_QUANTIZED = re.compile(r"(weight|input)_scale|\.(qweight|weight_packed|absmax|SCB)$")
_FUSED_EXPERTS = re.compile(r".*\.(\d+)\.mlp\.experts\.(gate_up|down)_proj")


class StoredTensor(NamedTuple):
    """One tensor of a Hugging Face checkpoint, and the parameters of ours that it holds."""

    name: str  # In a MoE, `{}` in it stands for each expert's number.
    parts: dict[str, Tensor]  # our parameters by name, which it joins along their first dimension
    transposed: bool
    offset: float  # Our value is the stored one plus this.

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the joined parts, before any transposing."""
        parts = list(self.parts.values())
        return sum(map(len, parts)), *parts[0].shape[1:]

    def split(self, joined: Tensor) -> Weights:
        return zip(self.parts, joined.split(list(map(len, self.parts.values()))), strict=True)


def stored_tensors(model: Decoder, family: Family) -> Iterator[StoredTensor]:
    grouped: dict[str, dict[str, Tensor]] = {}
    for name, parameter in base_parameters(model).items():
        module, _, kind = name.rpartition(".")
        theirs = f"{family.module_name(module)}.{kind}"
        grouped.setdefault(theirs, {})[name] = parameter.detach()
    for name, parts in grouped.items():
        ours, first = next(iter(parts.items()))
        is_block_matrix = name.startswith(family.block_prefix) and first.ndim == 2
        offset = family.norm_weight_offset if ours.endswith("norm.weight") else 0.0
        yield StoredTensor(name, parts, family.transposed and is_block_matrix, offset)


def hf_tensors(model: Decoder, family: Family) -> Weights:
    """Yields the tensors one at a time, as the family's Transformers class stores them."""
    for name, parts, transposed, offset in stored_tensors(model, family):
        joined = torch.cat([*parts.values()]) if len(parts) > 1 else next(iter(parts.values()))
        joined = joined - offset if offset else joined
        if joined.ndim == 3:  # Each expert's matrix is a tensor of its own.
            yield from ((name.format(n), matrix.clone()) for n, matrix in enumerate(joined))
        else:
            yield name, (joined.T if transposed else joined).contiguous()


class HfCheckpoint:
    """A Hugging Face checkpoint whose tensors are known to match its config."""

    def __init__(self, source: str, settings: ModelSettings, tensors: Tensors) -> None:
        self.source, self.tensors = source, tensors
        self._family = FAMILIES[settings.arch]
        self._by_name = _with_standard_names(tensors, self._family, source)
        self.settings = self._with_actual_tying(settings)
        self._stored = list(stored_tensors(meta_decoder(self.settings), self._family))
        self._require_every_tensor_used()

    def weights(self) -> Weights:
        """Yields the weights one at a time, under our names."""
        for stored in self._stored:
            parts = [self._by_name[name].read() for name in _names_in_file(stored)]
            tensor = torch.stack(parts) if "{}" in stored.name else parts[0]
            tensor = tensor.T if stored.transposed else tensor
            yield from stored.split(tensor.float() + stored.offset if stored.offset else tensor)

    def _with_actual_tying(self, settings: ModelSettings) -> ModelSettings:
        """As in Transformers, a tied model may store either matrix. Two that differ are untied."""
        embedding, head = (f"{self._family.module_name(n)}.weight" for n in ("embedding", "head"))
        if not settings.tied or head not in self._by_name:
            return settings
        second = self._by_name[head]
        first = self._by_name.setdefault(embedding, second)
        if first is not second and not torch.equal(first.read(), second.read()):
            return replace(settings, tied=False)
        del self._by_name[head]
        return settings

    def _require_every_tensor_used(self) -> None:
        source, tensors = self.source, self._by_name
        if quantized := [name for name in tensors if _QUANTIZED.search(name)]:
            raise quantized_error(source, list_briefly(quantized))
        shapes = {name: _shape_in_file(s) for s in self._stored for name in _names_in_file(s)}
        extra = tensors.keys() - shapes.keys()
        if missing := shapes.keys() - tensors.keys():
            message = Message(
                "The weights in {source} have no tensor {missing}.",
                source=source,
                missing=list_briefly(missing),
            )
            if extra:
                message += Message(" They do have {extra}.", extra=list_briefly(extra))
            raise StokerError(message)
        if extra:
            raise StokerError(
                "The weights in {source} hold {extra}, for which the language model of its "
                "config.json has no place. Correct config.json; or, if the model does not need "
                "them, load it with Transformers' AutoModelForCausalLM and save it again.",
                source=source,
                extra=list_briefly(extra),
            )
        for name, shape in shapes.items():
            if not tensors[name].is_float:
                raise quantized_error(source, Message("{name} holds integers", name=name))
            if tensors[name].shape != shape:
                raise StokerError(
                    "The shape of {name} in {source} does not fit its config.json: it is {shape}, "
                    "and should be {expected}.",
                    name=name,
                    source=source,
                    shape=list(tensors[name].shape),
                    expected=list(shape),
                )


def _names_in_file(stored: StoredTensor) -> list[str]:
    if "{}" in stored.name:
        return [stored.name.format(expert) for expert in range(stored.shape[0])]
    return [stored.name]


def _shape_in_file(stored: StoredTensor) -> tuple[int, ...]:
    shape = stored.shape[1:] if "{}" in stored.name else stored.shape
    return shape[::-1] if stored.transposed else shape


def _with_standard_names(tensors: Tensors, family: Family, source: str) -> dict[str, LazyTensor]:
    """Renames tensors to what the family's class saves today, and drops the redundant ones."""
    # For Llama, `root` is "model", and `inner` is {"embed_tokens", "norm", "layers"}.
    root = family.block_prefix.partition(".")[0]
    inner = {name.split(".")[1] for name in family.weight_names.values() if "." in name}
    inner.add(family.block_prefix.split(".")[1])
    has_vision = any(map(_LANGUAGE_MODEL.match, tensors))
    renamed: dict[str, LazyTensor] = {}
    for stored_name, tensor in tensors.items():
        if _RECOMPUTED.search(stored_name) or (has_vision and _VISION.match(stored_name)):
            continue
        name = _LANGUAGE_MODEL.sub("", stored_name)
        if name.partition(".")[0] in inner:  # The bare model was saved, as the original GPT-2 was.
            name = f"{root}.{name}"
        for part_name, part in _with_separate_experts(name, tensor, family):
            if renamed.setdefault(part_name, part) is not part:
                raise StokerError(
                    "The weights in {source} hold {name} twice, once as {stored_name}. Remove "
                    "the one that is out of date.",
                    source=source,
                    name=part_name,
                    stored_name=stored_name,
                )
    return renamed


def _with_separate_experts(
    name: str, tensor: LazyTensor, family: Family
) -> Iterator[tuple[str, LazyTensor]]:
    """Splits the two tensors in which Transformers 5 may save all of a block's experts."""
    router = family.block_weight_names.get("mlp.router")
    fused = _FUSED_EXPERTS.fullmatch(name)
    if not (router and fused and len(tensor.shape) == 3):
        yield name.replace(".mlp.gate.", f".{router}.") if router else name, tensor
        return
    matrices = fused[2].split("_")
    experts, rows, columns = tensor.shape
    rows //= len(matrices)

    def read(expert: int, start: int) -> Tensor:
        return tensor.read()[expert, start : start + rows]

    for index, matrix in enumerate(matrices):
        module = family.module_name(f"blocks.{fused[1]}.mlp.experts.{matrix}")
        for expert in range(experts):
            reader = functools.partial(read, expert, index * rows)
            yield (
                f"{module.format(expert)}.weight",
                LazyTensor((rows, columns), tensor.dtype, reader),
            )
