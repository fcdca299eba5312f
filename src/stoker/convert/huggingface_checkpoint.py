"""Matching a Hugging Face checkpoint to our decoder, with every one of its tensors accounted for.

A tensor is used, or is known to be redundant, or the checkpoint is refused. Only the headers are
read for this, and the two tables of a tied model that stores both.
"""

import functools
import re
from collections.abc import Collection, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from stoker.config.settings import ModelSettings
from stoker.convert.huggingface_config import quantized_error
from stoker.convert.huggingface_weights import LazyTensor, StoredTensor, Tensors, stored_tensors
from stoker.errors import StokerError
from stoker.model.decoder import blank_decoder
from stoker.model.families import FAMILIES
from stoker.model.families.family import Family
from stoker.model.loading import Weights

# Older versions of Transformers saved these buffers, and today's compute them from the config.
_RECOMPUTED = re.compile(r"\.(rotary_emb\w*\.inv_freq|attn\.(masked_)?bias)$")
# `read_hf_settings` says that these are left out.
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_LANGUAGE_MODEL = re.compile(r"^(model\.)?language_model\.")
_QUANTIZED = re.compile(r"(weight|input)_scale|\.(qweight|weight_packed|absmax|SCB)$")
_FUSED_EXPERTS = re.compile(r".*\.(\d+)\.mlp\.experts\.(gate_up|down)_proj")


class HfCheckpoint:
    def __init__(self, source: str, settings: ModelSettings, tensors: Tensors) -> None:
        self.source, self.tensors = source, tensors
        self._family = FAMILIES[settings.arch]
        self._found = _by_class_names(tensors, self._family, source)
        self.settings = self._with_true_tying(settings)
        self._stored = list(stored_tensors(blank_decoder(self.settings), self._family))
        self._require_every_tensor_used()

    def weights(self) -> Weights:
        """Under our names, one at a time."""
        for stored in self._stored:
            parts = [self._found[name].read() for name in _names_in_file(stored)]
            tensor = torch.stack(parts) if "{}" in stored.name else parts[0]
            tensor = tensor.T if stored.transposed else tensor
            yield from stored.split(tensor.float() + stored.offset if stored.offset else tensor)

    def _with_true_tying(self, settings: ModelSettings) -> ModelSettings:
        """As in Transformers, either table may stand for both, and two that differ are untied."""
        embedding, head = (f"{self._family.module_name(n)}.weight" for n in ("embedding", "head"))
        if not settings.tied or head not in self._found:
            return settings
        first, second = self._found.setdefault(embedding, self._found[head]), self._found[head]
        if first is not second and not torch.equal(first.read(), second.read()):
            return replace(settings, tied=False)
        del self._found[head]
        return settings

    def _require_every_tensor_used(self) -> None:
        source, found = self.source, self._found
        if packed := [name for name in found if _QUANTIZED.search(name)]:
            raise quantized_error(source, listed(packed))
        shapes = {
            name: _shape_in_file(stored)
            for stored in self._stored
            for name in _names_in_file(stored)
        }
        if missing := shapes.keys() - found.keys():
            extra = found.keys() - shapes.keys()
            others = f" They do have {listed(extra)}." if extra else ""
            raise StokerError(f"The weights in {source} have no tensor {listed(missing)}.{others}")
        if extra := found.keys() - shapes.keys():
            raise StokerError(
                f"The weights in {source} hold {listed(extra)}, for which the language model of "
                "its config.json has no place. Correct config.json; or, if the model does not need "
                "them, load it with Transformers' AutoModelForCausalLM and save it again."
            )
        for name, shape in shapes.items():
            if not found[name].is_float:
                raise quantized_error(source, f"{name} holds integers")
            if found[name].shape != shape:
                raise StokerError(
                    f"The shape of {name} in {source} does not fit its config.json: it is "
                    f"{list(found[name].shape)}, and should be {list(shape)}."
                )


def listed(names: Collection[str]) -> str:
    first = ", ".join(sorted(names)[:3])
    return first if len(names) <= 3 else f"{first} and {len(names) - 3:,} more"


def _names_in_file(stored: StoredTensor) -> list[str]:
    if "{}" in stored.name:
        return [stored.name.format(expert) for expert in range(stored.shape[0])]
    return [stored.name]


def _shape_in_file(stored: StoredTensor) -> tuple[int, ...]:
    shape = stored.shape[1:] if "{}" in stored.name else stored.shape
    return shape[::-1] if stored.transposed else shape


def _by_class_names(tensors: Tensors, family: Family, source: str) -> dict[str, LazyTensor]:
    """Under the names that the family's causal language model saves, less the redundant ones."""
    root = family.block_prefix.partition(".")[0]
    inner = {name.split(".")[1] for name in family.weight_names.values() if "." in name}
    inner.add(family.block_prefix.split(".")[1])
    has_vision = any(map(_LANGUAGE_MODEL.match, tensors))
    renamed: dict[str, LazyTensor] = {}
    for written, tensor in tensors.items():
        if _RECOMPUTED.search(written) or (has_vision and _VISION.match(written)):
            continue
        name = _LANGUAGE_MODEL.sub("", written)
        if name.partition(".")[0] in inner:  # The bare model was saved, as the original GPT-2 was.
            name = f"{root}.{name}"
        for part_name, part in _with_separate_experts(name, tensor, family):
            if renamed.setdefault(part_name, part) is not part:
                raise StokerError(
                    f"The weights in {source} hold {part_name} twice, once as {written}. "
                    "Remove the one that is out of date."
                )
    return renamed


def _with_separate_experts(
    name: str, tensor: LazyTensor, family: Family
) -> Iterator[tuple[str, LazyTensor]]:
    """Transformers 5 holds all of a block's experts in two tensors, and can save them so."""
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

    for place, matrix in enumerate(matrices):
        module = family.module_name(f"blocks.{fused[1]}.mlp.experts.{matrix}")
        for expert in range(experts):
            reader = functools.partial(read, expert, place * rows)
            yield f"{module.format(expert)}.weight", LazyTensor((rows, columns), True, reader)
