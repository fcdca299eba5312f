"""Describing the model and each of its parameters, once the first steps have been watched."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from . import surroundings
from .building import BuildWatcher
from .heads import ForwardPass
from .hooks import Hooks
from .passes import PassWatcher
from .places import definition_of
from .record import Dropout, Model, Parameter
from .steps import StepWatcher
from .tensors import dtype_name, is_sharded, parameters_of, plain, samples

_SHARDING_WRAPPERS = ("FullyShardedDataParallel", "DeepSpeedEngine")


class ModelDescriber:
    def __init__(
        self, hooks: Hooks, building: BuildWatcher, passes: PassWatcher, steps: StepWatcher
    ) -> None:
        self.hooks, self.record = hooks, hooks.record
        self.building, self.passes, self.steps = building, passes, steps

    def describe_parameters(self) -> None:
        names, roots, record = self.passes.names(), self.passes.roots, self.record
        called = {*self.passes.callers, *roots}
        holders: dict[Tensor, list[nn.Module]] = {}
        parents: dict[nn.Module, nn.Module] = {}
        for module in (part for part in names if isinstance(part, nn.Module)):
            parents |= dict.fromkeys(module.children(), module)
            for held in module.parameters(recurse=False):
                holders.setdefault(held, []).append(module)
        seen, latest = self.steps.parameters, self.passes.captured()
        optimised = [p for optimizer in self.hooks.optimizers for p in parameters_of(optimizer)]
        # The optimizer may hold fp32 master weights in place of the model's 16-bit ones.
        masters = {p.shape for p in optimised if p not in names and p in seen and seen[p].lr}
        members = {root: set(root.parameters()) for root in roots}
        latest_values = samples(self.steps.initial)
        for weight, name in self.passes.weights().items():
            facts, layer = seen.get(weight, Parameter()), holders[weight][0]
            facts.name, facts.dtype, facts.trainable = (
                name,
                dtype_name(weight),
                weight.requires_grad,
            )
            facts.size = getattr(weight, "ds_numel", weight.numel())  # DeepSpeed's unsharded size
            facts.took_part = not called.isdisjoint(holders[weight])
            facts.owners = [id(root) for root in roots if weight in members[root]]
            facts.is_adapter = weight in getattr(self.steps.adapters, "weights", ())
            facts.changed = weight in seen and not self.steps.initial[weight].equal(
                latest_values[weight]
            )
            facts.is_classifier = latest is not None and layer is latest.class_head
            facts.has_master_copy = weight.shape in masters
            if weight.ndim == 2 and all(isinstance(part, nn.Linear) for part in holders[weight]):
                facts.fan_in = weight.size(1)
            facts.built = self.building.built.get(layer)
            facts.initialised = (
                self.building.initialised.get((id(weight), weight.shape)) or facts.built
            )
            forwards = [definition_of(m.forward) for m in _around(layer, parents) if m in called]
            facts.is_users = bool(forwards and forwards[0])
            facts.used = next(filter(None, forwards), facts.built)
            record.parameters.append(facts)
        record.model_name = ", ".join(
            type(getattr(root, "_orig_mod", root)).__name__ for root in roots
        )
        record.is_sharded = any(
            is_sharded(p) or type(p).__name__ in _SHARDING_WRAPPERS for p in names
        )
        record.places.model = next(filter(None, map(self.building.built.get, roots)), None)
        matrices = Counter(p.initialised for p in record.parameters if p.fan_in)
        record.places.initialisation = max(matrices, key=matrices.__getitem__, default=None)

    def describe_model(self, latest: ForwardPass) -> None:
        names, record = self.passes.names(), self.record
        head = getattr(latest.head, "weight", None)
        modules = [part for part in names if isinstance(part, nn.Module)]
        buffers = (buffer for module in modules for buffer in module.buffers(recurse=False))
        was_loaded = any(module in self.building.loaded for module in modules)
        record.model = Model(
            width=latest.table.size(-1),
            embedding=names.get(latest.table),
            head=names.get(head),
            tied=None if head is None else plain(head).data_ptr() == plain(latest.table).data_ptr(),
            declared_tying=surroundings.declared_tying(modules),
            was_loaded=was_loaded or surroundings.has_pretrained_name(modules),
            has_tables=any(map(_may_hold_positions, buffers)),
            compute_dtype=latest.compute_dtype or dtype_name(latest.table),
            casts=[
                replace(cast, name=f"{names[module]}.{name}")
                for module, casts in self.building.casts.items()
                if module in names
                for name, cast in casts.items()
            ],
        )
        any_is_training = any(root.training for root in self.passes.roots)
        for (module, is_on), (probability, place) in latest.dropouts.items():
            caller = self.passes.callers.get(module, module)
            # A frozen part may be left in evaluation mode on purpose.
            if is_on or not any_is_training or any(p.requires_grad for p in caller.parameters()):
                record.dropouts.append(Dropout(probability, is_on, names.get(module), place))

    def describe_embedding(self, latest: ForwardPass) -> None:
        """Records how far each used token's frozen embedding is from the mean, or from zero."""
        table = latest.table
        if table.requires_grad or is_sharded(table):
            return
        used = sorted({token for p in self.record.passes for row in p.tokens for token in row})
        sampled_rows = table[:: max(len(table) // 2048, 1)].float()
        centre = sampled_rows.mean(0)
        typical = (sampled_rows - centre).norm(dim=1).median()
        chunks = torch.tensor(used).split(1024)
        distances = torch.cat([(table[ids].float() - centre).norm(dim=1) for ids in chunks])
        sizes = torch.cat([table[ids].float().norm(dim=1) for ids in chunks])
        scores = (distances.minimum(sizes) / typical).tolist()
        self.record.frozen_rows = list(zip(used, scores, strict=True))


def _around(module: nn.Module, parents: dict[nn.Module, nn.Module]) -> Iterator[nn.Module]:
    """Yields the modules that hold this one, innermost first. The outermost stands for itself."""
    module = parents.get(module, module)
    yield module
    while module in parents:
        yield (module := parents[module])


def _may_hold_positions(buffer: Tensor) -> bool:
    """A mask has two values, and a table of angles has many."""
    if buffer.is_complex():
        return True
    return buffer.is_floating_point() and len(plain(buffer).flatten()[:4096].unique()) > 2
