"""The parts of a Transformers model, found from its modules and not from their names."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from stoker.models.layers import AutocastLinear
from stoker.models.transformers.config import text_config


def non_text_parameters(network: Any) -> set[Tensor]:
    """The parameters of vision and audio towers, and of what joins them to the language model."""
    config, text = network.config, text_config(network.config)
    if text is not config and (parts := list(_modules_with_config(network, text))):
        parts += [network.get_input_embeddings(), network.get_output_embeddings()]
        return set(network.parameters()) - {p for part in parts for p in part.parameters()}
    # The towers are inside the language model, as in Phi-4-multimodal.
    towers = [
        getattr(config, key) for key in config.sub_configs if "vision" in key or "audio" in key
    ]
    parts = [module for tower in towers for module in _modules_with_config(network, tower)]
    return {parameter for part in parts for parameter in part.parameters()}


def _modules_with_config(network: nn.Module, config: Any) -> Iterator[nn.Module]:
    return (m for m in network.modules() if type(getattr(m, "config", m)) is type(config))


def find_blocks(network: nn.Module, towers: set[Tensor]) -> list[nn.Module]:
    """The repeated layers of the language model, which are sharded and recomputed one by one."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    def outermost(module: nn.Module, any_list_item: bool) -> Iterator[nn.Module]:
        for child in module.children():
            is_item = any_list_item and isinstance(module, nn.ModuleList)
            if not (is_item or isinstance(child, GradientCheckpointingLayer)):
                yield from outermost(child, any_list_item)
            elif any(p.ndim >= 2 and p not in towers for p in child.parameters()):
                yield child

    # A few old classes do not mark their blocks.
    return list(dict.fromkeys(outermost(network, False))) or list(outermost(network, True))


def uses_of_tied_weights(network: nn.Module) -> list[list[tuple[nn.Module, str]]]:
    """For each parameter that is shared, the modules that hold it and its name in each."""
    uses = defaultdict(list)
    for module in network.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            uses[parameter].append((module, name))
    return [places for places in uses.values() if len(places) > 1]


def adaptable_layers(blocks: list[nn.Module], experts: int | None) -> set[nn.Module]:
    """The linear layers that LoRA can adapt. GPT-2's `Conv1D` is one, stored transposed."""
    from transformers.pytorch_utils import Conv1D

    layers: set[nn.Module] = set()
    for block in blocks:
        for name, layer in block.named_modules():
            if not isinstance(layer, nn.Linear | Conv1D) or "lora_" in name:
                continue
            parent_name, _, last_name = name.rpartition(".")
            is_gate = last_name == "gate" or "router" in name.split(".")
            is_router = experts and is_gate and len(layer.weight) >= experts
            # Mamba's kernels read these weights without calling the layers.
            is_in_mamba = hasattr(block.get_submodule(parent_name), "D")
            if not (is_router or (is_in_mamba and last_name in ("dt_proj", "out_proj"))):
                layers.add(layer)
    return layers


def use_our_linear_layers(blocks: list[nn.Module]) -> None:
    for module in (module for block in blocks for module in block.modules()):
        if type(module) is nn.Linear:  # A subclass may compute something else.
            module.__class__ = AutocastLinear


def is_stack_of_experts(module: nn.Module, parameter: Tensor, experts: int | None) -> bool:
    """Transformers keeps the matrices of all of a block's experts in one tensor."""
    is_stack = parameter.ndim == 3 and bool(experts) and len(parameter) >= (experts or 0)
    return is_stack and min(parameter.shape) > 1 and not isinstance(module, nn.Conv1d)
