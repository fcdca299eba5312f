"""Watching backward passes, optimizer steps and learning-rate schedulers."""

import copy
import math
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler
from torch.optim import optimizer as optimizer_module

from .adapters import Adapters
from .passes import PassWatcher
from .patching import Patches
from .tensors import dtype_name, grad_scaler, leaves, on_host, peak, peaks, rms, sample, samples

FARTHEST_STEPPED_TICK = 20_000
# A tick is one `scheduler.step()`. Curves are sampled at the first 32, then 4% apart up to 1e8.
_GRID = sorted({*range(32), *(round(32 * 1.04**power) for power in range(382))})

STEPS, MIN_STEPS, SLOW_RUN_SECONDS = 8, 4, 45
MAX_STEPS_WITH_OVERFLOWS = 48


class ScheduleWatcher:
    def __init__(self, patches: Patches) -> None:
        self._schedulers: dict[Any, None] = {}
        self._curves: dict[Any, list[tuple[int, list[float]]]] = {}
        patches.after(lr_scheduler.LRScheduler, "__init__", self._created)
        for name in ("SequentialLR", "ChainedScheduler", "ReduceLROnPlateau"):
            patches.after(getattr(lr_scheduler, name), "__init__", self._created)

    def _created(self, result: None, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        for part in getattr(scheduler, "_schedulers", ()):
            self._schedulers.pop(part, None)
        self.add(scheduler)

    def add(self, scheduler: Any) -> None:
        self._schedulers[scheduler] = None

    def ticks(self) -> int | None:
        return next((getattr(s, "last_epoch", None) for s in self._schedulers), None)

    def _curve(self, optimizer: Optimizer) -> list[tuple[int, list[float]]]:
        """Each group's learning rate at some ticks, or nothing where no single scheduler tells."""
        groups = optimizer.param_groups
        attached = [s for s in self._schedulers if s.optimizer.param_groups is groups]
        if len(attached) != 1 or not hasattr(attached[0], "last_epoch") or self.follows_a_metric():
            return []
        if attached[0] not in self._curves:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._curves[attached[0]] = _evaluate(attached[0])
        return self._curves[attached[0]]

    def raise_to_peak(self, optimizer: Optimizer, is_rising: bool) -> None:
        """With no scheduler, a rising learning rate is assumed to peak at the initial one."""
        curve = self._curve(optimizer)
        for index, group in enumerate(optimizer.param_groups):
            if curve:
                group["lr"] = max(lrs[index] for _, lrs in curve)
            elif is_rising and isinstance(group.get("lr"), float):
                group["lr"] = max(group["lr"], group.get("initial_lr", optimizer.defaults["lr"]))

    def strays(self, optimizers: Iterable[Optimizer]) -> list[str]:
        """Schedulers that tick, but on an optimizer that never steps."""
        stepping = {id(group) for optimizer in optimizers for group in optimizer.param_groups}
        return [
            type(scheduler).__name__
            for scheduler in self._schedulers
            if getattr(scheduler, "last_epoch", 0) > 1
            and stepping.isdisjoint(map(id, scheduler.optimizer.param_groups))
        ]

    def follows_a_metric(self) -> bool:
        return any(isinstance(s, lr_scheduler.ReduceLROnPlateau) for s in self._schedulers)

    def describe(self, optimizer: Optimizer) -> dict[str, Any] | None:
        curve = [(tick, max(lrs)) for tick, lrs in self._curve(optimizer)]
        return {"curve": curve, "name": type(next(iter(self._curves))).__name__} if curve else None


def _evaluate(scheduler: Any) -> list[tuple[int, list[float]]]:
    if isinstance(scheduler, lr_scheduler.LambdaLR):
        pairs = list(zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True))
        return [(tick, [float(base * factor(tick)) for base, factor in pairs]) for tick in _GRID]
    stand_in = Optimizer.__new__(Optimizer)
    groups = scheduler.optimizer.param_groups
    stand_in.param_groups = [{k: v for k, v in g.items() if k != "params"} for g in groups]
    stand_in.step = lambda: None  # type: ignore[method-assign,assignment]
    clone = copy.deepcopy(scheduler, {id(scheduler.optimizer): stand_in})
    closed_form = lr_scheduler.CosineAnnealingLR, lr_scheduler.LinearLR, lr_scheduler.StepLR
    if isinstance(clone, closed_form):
        curve = []
        for clone.last_epoch in _GRID:
            curve.append((clone.last_epoch, list(map(float, clone._get_closed_form_lr()))))
        return curve
    curve, grid = [], set(_GRID)
    for tick in range(clone.last_epoch, clone.last_epoch + FARTHEST_STEPPED_TICK):
        if tick in grid or not curve:
            curve.append((tick, [float(group["lr"]) for group in stand_in.param_groups]))
        try:
            clone.step()
        except (ValueError, TypeError):  # It has ended, or follows a metric.
            break
    return curve if len(curve) > 1 else []


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _steps_taken(optimizer: Optimizer) -> int:
    holders = [*optimizer.state.values(), *optimizer.param_groups]
    return max((int(h.get("step", 0)) for h in holders if isinstance(h, dict)), default=0)


def _decays_by_gradient(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Whether weight decay is added to the gradient (Adam's L2), not decoupled as in AdamW."""
    is_adam = type(optimizer) is torch.optim.Adam and not group.get("decoupled_weight_decay")
    return is_adam and group["weight_decay"] > 0


class StepWatcher:
    """Records each step: its backward passes, then the updates of all its optimizers."""

    def __init__(
        self,
        patches: Patches,
        record: dict[str, Any],
        passes: PassWatcher,
        on_step: Callable[[], None],
        on_non_finite: Callable[[], None],
        stop: Callable[[], None],
    ) -> None:
        self.patches, self.record, self.passes = patches, record, passes
        self.on_step, self.on_non_finite, self.stop = on_step, on_non_finite, stop
        self.schedules = ScheduleWatcher(patches)
        self.optimizers: dict[Optimizer, None] = {}
        self.facts: dict[Tensor, dict[str, Any]] = {}
        self.is_scaled, self._scale = False, 1.0
        self._backwards: list[dict[str, Any]] = []
        self._stepping: list[tuple[dict[Tensor, Tensor], list[Any]]] = []
        self.adapters: Adapters | None = None
        self._adapted: list[Tensor] = []
        self._depth = 0
        self._enough, self._created_at, self._began = STEPS, time.monotonic(), math.inf
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.callback(optimizer_module.register_optimizer_step_pre_hook(self._before).remove)
        patches.callback(optimizer_module.register_optimizer_step_post_hook(self._after).remove)
        patches.after(grad_scaler(), "scale", self._scaled)
        patches.after(grad_scaler(), "update", self._scaler_updated)

    @property
    def updates(self) -> int:
        return sum(not step["overflowed"] for step in self.record["steps"])

    def _scaled(self, result: object, scaler: Any, *args: Any, **kwargs: Any) -> None:
        self.is_scaled |= scaler.is_enabled()
        self._scale = scaler.get_scale()

    def _scaler_updated(self, result: object, scaler: Any, *args: Any, **kwargs: Any) -> None:
        if self.is_scaled and self._backwards:  # The GradScaler skipped the step.
            self._open_step()["overflowed"] = True
            if len(self.record["steps"]) >= MAX_STEPS_WITH_OVERFLOWS:
                self.stop()

    def _open_step(self) -> dict[str, Any]:
        step = {"backwards": self._backwards, "rates": [], "overflowed": False, "ratio": 0.0}
        self.record["steps"].append(step | {"ticks": self.schedules.ticks()})
        self._backwards = []
        return self.record["steps"][-1]

    def _start_tracking(self, weights: Iterable[Tensor]) -> None:
        for weight, first in samples(p for p in weights if p not in self.facts).items():
            self.facts[weight] = {"first": first, "rms": rms(first), "gradients": 0}

    def _held_gradients(self) -> list[float]:
        """For each optimizer, the largest value in some of its gradients."""
        lists = [[p for p in parameters_of(o) if p.requires_grad] for o in self.optimizers]
        # Master weights get fresh gradients each step; accumulation happens on the model's own.
        names, optimised = self.passes.names(), {p for params in lists for p in params}
        weights = [p for p in names if isinstance(p, Tensor) and p.requires_grad]
        if copied := [p for p in weights if p.element_size() == 2 and p not in optimised]:
            lists = [params if any(p in names for p in params) else copied for params in lists]
        # The first four too: a stride may hit only LoRA's A matrices, whose gradients start at 0.
        lists = [params[:4] + params[:: len(params) // 8 + 1] for params in lists]
        return [max(peaks(p.grad for p in params), default=0.0) for params in lists]

    def _backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self.passes.paused:  # Reentrant activation checkpointing calls it again from inside.
            return original(tensors, *args, **kwargs)
        entry: dict[str, Any] = {}
        with self.patches.recording_errors():
            entry["before"] = self._held_gradients()
            entry["loss"] = sum(peak(loss) for loss in leaves(tensors))
        with self.passes.unwatched():
            result = original(tensors, *args, **kwargs)
        with self.patches.recording_errors():
            entry |= {"after": self._held_gradients(), "scale": self._scale}
            self._backwards.append(entry)
            self.record["backwards"] = self.passes.backwards + 1
            for forward in self.record["passes"][::-1]:
                if forward["backward"] < self.passes.backwards:
                    break
                forward["zero_loss"] = entry["loss"] == 0
            self._note_gradients(math.isfinite(entry["loss"]))
        self.passes.end_backward()
        return result

    def _note_gradients(self, loss_is_finite: bool) -> None:
        bad = None
        weights = [p for p in self.passes.names() if isinstance(p, Tensor) and p.requires_grad]
        self._start_tracking(weights)
        for weight, largest in zip(weights, peaks(p.grad for p in weights), strict=True):
            facts = self.facts[weight]
            facts["gradients"] += weight.grad is not None
            facts["largest_gradient"] = max(largest, facts.get("largest_gradient", 0.0))
            if not self.is_scaled and not math.isfinite(largest):
                bad = weight  # The last is the first that the backward pass reached.
        no_target = self.passes.recent and self.passes.recent[-1].entry.get("all_ignored")
        if bad is not None or not (loss_is_finite or no_target):
            where = "gradient" if loss_is_finite else "output"
            self._non_finite(where, bad)

    def _non_finite(self, where: str, weight: Tensor | None, **details: Any) -> None:
        name = self.passes.names().get(weight)
        step = len(self.record["steps"]) + (where in ("gradient", "output"))
        origin = {"where": where, "name": name, "step": step, **details}
        self.record.setdefault("non_finite", origin)
        self.on_non_finite()

    def _before(self, optimizer: Optimizer, *_: object) -> None:
        self._depth += 1
        if self._depth > 1:  # A wrapping optimizer is stepping its inner one.
            return
        with self.patches.recording_errors():
            is_first_optimizer = optimizer is next(iter(self.optimizers), optimizer)
            is_out_of_steps = len(self.record["steps"]) >= MAX_STEPS_WITH_OVERFLOWS
            if is_first_optimizer and (self.updates >= self._enough or is_out_of_steps):
                self.stop()
                return
            if not self.optimizers:
                ticks = self.schedules.ticks()
                self.record["start"] = {"optimizer_steps": _steps_taken(optimizer), "ticks": ticks}
            self.optimizers[optimizer] = None
            lrs = [group.get("lr") for group in optimizer.param_groups]
            before = samples(p for p in parameters_of(optimizer) if p.is_floating_point())
            self._stepping = [(before, lrs)]
            with self.passes.unwatched():
                if self.adapters is None and self.passes.roots:
                    self.adapters = Adapters(self.passes.roots)
                    self.record["adapter_size"] = self.adapters.size()
                self._adapted = self.adapters.outputs() if self.adapters else []
            # The last step is taken at the peak learning rate, which a warm-up would hide.
            if self.updates >= self._enough - is_first_optimizer:
                seen = [max(step["rates"]) for step in self.record["steps"] if step["rates"]]
                self.schedules.raise_to_peak(optimizer, is_rising=seen[-1] > seen[0])

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        self._depth -= 1
        if self._depth or not self._stepping:
            return
        with self.patches.recording_errors():
            before, lrs = self._stepping.pop()
            is_new = self._backwards or not self.record["steps"]  # Else a second optimizer stepped.
            step = self._open_step() if is_new else self.record["steps"][-1]
            step["rates"] += [float(lr) for lr in lrs if lr is not None]
            largest = peaks(p.grad for p in before)
            step["largest_gradient"] = max(step.get("largest_gradient", 0.0), *largest, 0.0)
            step["optimised"] = step.get("optimised", 0) + sum(p.requires_grad for p in before)
            step["overflowed"] = self.is_scaled and not all(map(math.isfinite, largest))
            if not step["overflowed"]:
                self._note_update(optimizer, before, step)
            for group, lr in zip(optimizer.param_groups, lrs, strict=True):
                if lr is not None:
                    group["lr"] = lr
            self._began = min(self._began, time.monotonic())
            self.record["start"].setdefault("counts_steps", _steps_taken(optimizer) > 0)
            self.record["optimizers"] = len(self.optimizers)
            self.record["start_seconds"] = self._began - self._created_at
            taken = max(len(self.record["steps"]) - 1, 1)
            self.record["step_seconds"] = max((time.monotonic() - self._began) / taken, 1e-3)
            # Ranks must stop at the same step, so only a single process stops early.
            if time.monotonic() - self._began > SLOW_RUN_SECONDS and self.record["ranks"] == 1:
                self._enough = min(self._enough, max(self.updates + 1, MIN_STEPS))
            self.on_step()

    def _note_update(
        self, optimizer: Optimizer, before: dict[Tensor, Tensor], step: dict[str, Any]
    ) -> None:
        ratios, decays = [], []
        is_stock = type(optimizer).__module__.startswith("torch.")
        self._start_tracking(before)
        after = samples(before)
        dense = {p: p.grad for p in before if p.grad is not None and not p.grad.is_sparse}
        gradients = dict(zip(dense, on_host(map(sample, dense.values())), strict=True))
        states = {p: list(leaves(optimizer.state.get(p, {}))) for p in before}
        kept = [tensor for p, state in states.items() for tensor in (p, *state)]
        is_finite = dict(zip(kept, map(math.isfinite, peaks(kept)), strict=True))
        for group in optimizer.param_groups:
            for weight in (param for param in group["params"] if param in before):
                facts, change = self.facts[weight], after[weight] - before[weight]
                facts["optimizer"] = "stock" if is_stock else type(optimizer).__name__
                if not all(is_finite[tensor] for tensor in (weight, *states[weight])):
                    details = {"dtype": dtype_name(weight), "eps": group.get("eps")}
                    self._non_finite("state" if is_finite[weight] else "weights", weight, **details)
                if (gradient := gradients.get(weight)) is None or not change.numel():
                    continue
                has_gradient = gradient != 0
                if has_gradient.any() and group.get("lr"):
                    unchanged = (change == 0) & has_gradient
                    facts["lost"] = unchanged.sum().item() / has_gradient.sum().item()
                    facts["rate"] = float(group["lr"])
                if weight.ndim > 1 and has_gradient.any():
                    # 0.02, the usual initial std, stands in for a matrix that starts at zero.
                    ratios.append(rms(change) / max(facts["rms"], 0.02))
                    if _decays_by_gradient(optimizer, group):
                        decays.append(group["weight_decay"] * rms(after[weight]) / rms(gradient))
        if decays:
            step["decay_to_gradient"] = sorted(decays)[len(decays) // 2]
        if len(ratios) > 1:  # A lone matrix is a soft prompt or a probe, which takes larger steps.
            step["ratio"] = max(step["ratio"], sorted(ratios)[len(ratios) // 2])
        if self.adapters and self._adapted:
            with self.passes.unwatched():
                step["adapted_ratio"] = self.adapters.change_since(self._adapted)
