"""MoE layers, recognised by what they do and not by their names.

A module uses a matrix with a row for each expert, picks among that many scores, and then uses
the experts.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from .hooks import Call, Hooks
from .passes import PassWatcher
from .patching import Patches
from .record import MoELayer, Pass
from .tensors import is_sharded, leaves, widened

_SORTS = ("sort", "argsort")
_PICKS = ("topk", "argmax", "max", "multinomial", *_SORTS)
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList)


class ExpertLayout(NamedTuple):
    """The likely experts and routers of a layer. They go by name, as FSDP swaps the tensors."""

    size: int  # the number of experts
    experts: list[str]
    routers: list[str]


def layouts_of(module: nn.Module) -> list[ExpertLayout]:
    """What may be experts close below this module, and the matrices that may route to them."""
    weights = dict(module.named_parameters())
    groups: dict[int, list[str]] = {}
    for name, weight in weights.items():
        if weight.ndim == 3 and name.count(".") < 4:
            groups.setdefault(len(weight), []).append(name)
    tables = set()
    for name, part in module.named_modules():
        if isinstance(part, nn.Embedding):
            tables.add(f"{name}.weight")
        elif isinstance(part, _LISTS) and name and name.count(".") < 2:
            groups.setdefault(len(part), []).extend(n for n in weights if n.startswith(f"{name}."))
    near = [n for n, p in weights.items() if p.ndim == 2 and n.count(".") < 4 and n not in tables]
    layouts = []
    for count, experts in groups.items():
        routers = [n for n in near if count in weights[n].shape and n not in experts]
        if count > 1 and experts and routers:
            layouts.append(ExpertLayout(count, experts, routers))
    return layouts


@dataclass(eq=False)
class _Routing:
    """One call of a module that may be an MoE layer."""

    layout: ExpertLayout
    weights: dict[int, str]
    used: list[str] = field(default_factory=list)  # router matrices used before the first top-k
    has_picked: bool = False
    chosen: Tensor | None = None  # [tokens, active]; a sort does not say how many are active
    is_moe: bool = False

    def note(self, arguments: list[Tensor]) -> None:
        for name in filter(None, (self.weights.get(id(argument)) for argument in arguments)):
            if name not in self.layout.routers:
                self.is_moe |= self.has_picked
            elif not self.has_picked and name not in self.used:
                self.used.append(name)


class _Picks(TorchFunctionMode):
    def __init__(self, patches: Patches) -> None:
        super().__init__()
        self.patches = patches
        self.routings: list[_Routing] = []  # innermost last
        self.pin: Callable[[Tensor], Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        with self.patches.observing():
            name = getattr(func, "__name__", "")
            if name in _PICKS and args and _is_along_last_axis(name, args, kwargs or {}):
                return self._picked(name, args[0], result)
            if isinstance(result, Tensor):
                arguments = list(leaves([*args, *(kwargs or {}).values()], depth=2))
                for routing in self.routings:
                    routing.note(arguments)
        return result

    def _picked(self, name: str, scores: Tensor, result: Any) -> Any:
        indices = result if isinstance(result, Tensor) else result[1]
        if scores.ndim < 2 or not scores.is_floating_point() or indices.is_floating_point():
            return result
        fitting = (r for r in self.routings[::-1] if r.used and r.layout.size == scores.size(-1))
        routing, rows = next(fitting, None), scores.shape[:-1]
        if routing is None or not scores.numel() or indices.shape[: len(rows)] != rows:
            return result
        if self.pin is not None:
            indices = self.pin(indices)
            if isinstance(result, Tensor):
                result = indices
            else:
                values = scores.gather(-1, indices.reshape(*rows, -1)).view_as(indices)
                result = type(result)((values, indices))
        routing.has_picked, chosen = True, indices.reshape(rows.numel(), -1)
        if name not in _SORTS and (routing.chosen is None or name == "topk"):
            routing.chosen = chosen.clone()
        return result


def _is_along_last_axis(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    rest = args[1 + (name == "topk") :] if name != "multinomial" else ()
    axis = kwargs.get("dim", rest[0] if rest else -1)
    return isinstance(axis, int) and axis in (-1, args[0].ndim - 1)


class _InFp32(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") != "__get__":
            args, kwargs = tree_map(widened, (args, kwargs))
        return func(*args, **(kwargs or {}))


@dataclass
class _MoELayer:
    layout: ExpertLayout
    routers: list[str]
    call: Call
    active: int = 0
    loads: list[tuple[Pass, list[int]]] = field(default_factory=list)  # for each pass


class RouterWatcher:
    def __init__(self, hooks: Hooks, passes: PassWatcher) -> None:
        self.hooks, self.patches, self.passes = hooks, hooks.patches, passes
        self.moe_layers: dict[nn.Module, _MoELayer] = {}
        self._layouts: MutableMapping[nn.Module, list[ExpertLayout]] = weakref.WeakKeyDictionary()
        self._picks = _Picks(self.patches)
        self.patches.wrap(nn.Module, "_call_impl", self._call)

    def _call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        routings, picks = [], self._picks
        is_watched = self.passes in self.hooks.listeners and not self.hooks.paused
        # Replicas run side by side, and their picks would be mixed up.
        is_replica = getattr(module, "_is_replica", False)
        if picks.pin or (is_watched and self.passes.current and not is_replica):
            with self.patches.observing():
                routings = self._routings(module)
        if not routings:
            return original(module, *args, **kwargs)
        outer = picks.routings
        picks.routings = outer + routings
        try:
            with contextlib.nullcontext() if outer else picks:
                output = original(module, *args, **kwargs)
        finally:
            picks.routings = outer
        if picks.pin is None and (routing := next((r for r in routings if r.is_moe), None)):
            with self.patches.observing():
                args, kwargs = tree_map(_detached, (args, kwargs))
                self._note(routing, Call(module, args, kwargs))
        return output

    def _routings(self, module: nn.Module) -> list[_Routing]:
        if module not in self._layouts:
            self._layouts[module] = layouts_of(module)
        weights = dict(module.named_parameters()) if self._layouts[module] else {}
        return [
            _Routing(
                layout, {id(weights[n]): n for n in layout.experts + layout.routers if n in weights}
            )
            for layout in self._layouts[module]
        ]

    def _note(self, routing: _Routing, call: Call) -> None:
        moe = _MoELayer(routing.layout, routing.used, call)
        moe = self.moe_layers.setdefault(call.module, moe)
        moe.call, current, chosen = call, self.passes.current, routing.chosen
        if current is None or chosen is None:
            return
        for tokens in (current.tokens, current.source):
            if tokens is not None and tokens.numel() == len(chosen):
                # Each id counts once, since padding and frequent words rightly go one way.
                ids, order = tokens.flatten().to(chosen.device).sort(stable=True)
                distinct = order[ids != ids.roll(-1)]
                loads = chosen[distinct].flatten().bincount(minlength=moe.layout.size)
                moe.active = chosen.size(1)
                moe.loads.append((current.entry, loads.tolist()))
                break

    @contextlib.contextmanager
    def pinned(self, replays: Callable[[], int]) -> Iterator[None]:
        """Makes every replay route as the first did.

        Otherwise one changed token affects others, through an expert's capacity or the rounding of
        a matmul of another size, and that would look like an attention leak.
        """
        first: dict[int, Tensor] = {}
        counters: dict[int, Iterator[int]] = {}

        def pin(indices: Tensor) -> Tensor:
            nth_pick = next(counters.setdefault(replays(), itertools.count()))
            known = first.setdefault(nth_pick, indices.clone())
            return known.clone() if known.shape == indices.shape else indices

        self._picks.pin = pin if self.moe_layers else None
        try:
            yield
        finally:
            self._picks.pin = None

    def describe(self, may_call: bool) -> list[MoELayer]:
        names = self.passes.names()
        return [
            _describe(module, moe, names, may_call)
            for module, moe in self.moe_layers.items()
            if module in names
        ]


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _describe(module: nn.Module, moe: _MoELayer, names: dict[Any, str], may_call: bool) -> MoELayer:
    weights, layout = dict(module.named_parameters()), moe.layout
    # A router's bias and earlier layers belong to it.
    holders = {n.split(".")[0] for n in moe.routers} - {n.split(".")[0] for n in layout.experts}
    bias_shape = (layout.size,)
    parts = [n for n, p in weights.items() if n.split(".")[0] in holders or p.shape == bias_shape]
    steps: dict[int, Tensor] = {}
    for entry, loads in moe.loads:
        if entry.backward is not None:
            steps[entry.step] = steps.get(entry.step, 0) + torch.tensor(loads)
    pull = None
    if may_call:
        with contextlib.suppress(Exception):  # Some kernels take no fp32.
            pull = _pull(moe.call, [weights[name] for name in moe.routers])

    def named(group: list[str]) -> list[str]:
        return [names[weights[name]] for name in group if name in weights]

    return MoELayer(
        name=names[module],
        routers=named(moe.routers),
        parts=named(parts),
        experts=named(layout.experts),
        active=moe.active,
        loads=[load.tolist() for load in steps.values()],
        pull=pull,
    )


def _pull(call: Call, routers: list[Tensor]) -> float | None:
    """The router's gradient from the layer's output alone, scaled to be near 1, or near 0 if cut.

    The run's own gradient cannot show a detached router, since a load-balancing loss adds to it.
    """
    routers = [router for router in routers if router.requires_grad]
    if not routers or any(map(is_sharded, routers)):
        return None
    layer_input = next(t for t in leaves([call.args, call.kwargs]) if t.is_floating_point())
    x = layer_input.float().clone().requires_grad_()
    buffers = [(b, b.clone()) for b in call.module.buffers() if b.numel() < 1 << 16]
    try:
        with torch.random.fork_rng([x.device] if x.is_cuda else []), torch.enable_grad():
            args, kwargs = tree_map(
                lambda value: x.clone() if value is layer_input else value, (call.args, call.kwargs)
            )
            # The layer may leave a balancing loss behind, which the script's next backward pass
            # must survive: so the graph is kept, and the hooks switch its version checks off.
            with _InFp32(), torch.autograd.graph.saved_tensors_hooks(_detached, _detached):
                output = call.module(*args, **kwargs)
            y = next(tensor for tensor in leaves(output) if tensor.shape == x.shape)
            # With `x` among the inputs, reentrant checkpointing raises rather than giving None.
            _, *gradients = torch.autograd.grad(
                y, [x, *routers], torch.randn_like(y), retain_graph=True, allow_unused=True
            )
    finally:
        for buffer, before in buffers:
            buffer.copy_(before)
    size = min(y.norm().item(), (y - x).norm().item()) * x.size(-1) ** 0.5
    largest = max((g.float().norm().item() for g in gradients if g is not None), default=0.0)
    return largest / size if size else None
