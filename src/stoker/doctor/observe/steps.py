"""Watching backward passes and optimizer steps."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module

from .adapters import Adapters
from .passes import PassWatcher
from .patching import Patches
from .schedules import ScheduleWatcher
from .tensors import dtype_name, grad_scaler, leaves, on_host, peak, peaks, rms, sample, samples

STEPS, FEWEST_STEPS, HURRY_SECONDS = 8, 4, 45
MAX_STEPS_WITH_OVERFLOWS = 48


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _steps_taken(optimizer: Optimizer) -> int:
    holders = [*optimizer.state.values(), *optimizer.param_groups]
    return max((int(each.get("step", 0)) for each in holders if isinstance(each, dict)), default=0)


def _decays_by_gradient(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Adam adds the decay to the gradient, and so scales it up with it. AdamW does not."""
    is_adam = type(optimizer) is torch.optim.Adam and not group.get("decoupled_weight_decay")
    return is_adam and group["weight_decay"] > 0


class StepWatcher:
    """A step is all that happens from one backward pass to the next that follows an update."""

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
        self._enough, self._made, self._began = STEPS, time.monotonic(), math.inf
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

    def _meet(self, weights: Iterable[Tensor]) -> None:
        for weight, first in samples(each for each in weights if each not in self.facts).items():
            self.facts[weight] = {"first": first, "rms": rms(first), "gradients": 0}

    def _held_gradients(self) -> list[float]:
        """For each optimizer, the largest value in some of its gradients."""
        lists = [[p for p in parameters_of(each) if p.requires_grad] for each in self.optimizers]
        # Master weights get fresh gradients each step; accumulation happens on the model's own.
        names, optimised = self.passes.names(), {p for each in lists for p in each}
        weights = [p for p in names if isinstance(p, Tensor) and p.requires_grad]
        if copied := [p for p in weights if p.element_size() == 2 and p not in optimised]:
            lists = [each if any(p in names for p in each) else copied for each in lists]
        # Neighbours too, since a stride alone may meet only the halves of adapters that start idle.
        lists = [each[:4] + each[:: len(each) // 8 + 1] for each in lists]
        return [max(peaks(p.grad for p in each), default=0.0) for each in lists]

    def _backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self.passes.paused:  # Reentrant activation checkpointing calls it again from inside.
            return original(tensors, *args, **kwargs)
        entry: dict[str, Any] = {}
        with self.patches.careful():
            entry["before"] = self._held_gradients()
            entry["loss"] = sum(peak(loss) for loss in leaves(tensors))
        with self.passes.unwatched():
            result = original(tensors, *args, **kwargs)
        with self.patches.careful():
            entry |= {"after": self._held_gradients(), "scale": self._scale}
            self._backwards.append(entry)
            self.record["backwards"] = self.passes.backwards + 1
            for own in self.record["passes"][::-1]:
                if own["backward"] < self.passes.backwards:
                    break
                own["zero_loss"] = entry["loss"] == 0
            self._note_gradients(math.isfinite(entry["loss"]))
        self.passes.end_backward()
        return result

    def _note_gradients(self, loss_is_finite: bool) -> None:
        bad = None
        weights = [p for p in self.passes.names() if isinstance(p, Tensor) and p.requires_grad]
        self._meet(weights)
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
        self.record.setdefault(
            "non_finite", {"where": where, "name": name, "step": step, **details}
        )
        self.on_non_finite()

    def _before(self, optimizer: Optimizer, *_: object) -> None:
        self._depth += 1
        if self._depth > 1:  # It only wraps another.
            return
        with self.patches.careful():
            leads = optimizer is next(iter(self.optimizers), optimizer)
            if leads and (
                self.updates >= self._enough
                or len(self.record["steps"]) >= MAX_STEPS_WITH_OVERFLOWS
            ):
                self.stop()
                return
            if not self.optimizers:
                ticks = self.schedules.ticks()
                self.record["start"] = {"optimizer_steps": _steps_taken(optimizer), "ticks": ticks}
            self.optimizers[optimizer] = None
            rates = [group.get("lr") for group in optimizer.param_groups]
            before = samples(p for p in parameters_of(optimizer) if p.is_floating_point())
            self._stepping = [(before, rates)]
            with self.passes.unwatched():
                if self.adapters is None and self.passes.roots:
                    self.adapters = Adapters(self.passes.roots)
                    self.record["adapter_size"] = self.adapters.size()
                self._adapted = self.adapters.outputs() if self.adapters else []
            # The last step is taken at the peak rate, which a warm-up would hide.
            if self.updates >= self._enough - leads:
                seen = [max(step["rates"]) for step in self.record["steps"] if step["rates"]]
                self.schedules.raise_to_peak(optimizer, is_rising=seen[-1] > seen[0])

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        self._depth -= 1
        if self._depth or not self._stepping:
            return
        with self.patches.careful():
            before, rates = self._stepping.pop()
            step = (
                self._open_step()
                if self._backwards or not self.record["steps"]
                else self.record["steps"][-1]
            )
            step["rates"] += [float(rate) for rate in rates if rate is not None]
            largest = peaks(p.grad for p in before)
            step["largest_gradient"] = max(step.get("largest_gradient", 0.0), *largest, 0.0)
            step["optimised"] = step.get("optimised", 0) + sum(p.requires_grad for p in before)
            step["overflowed"] = self.is_scaled and not all(map(math.isfinite, largest))
            if not step["overflowed"]:
                self._note_update(optimizer, before, step)
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                if rate is not None:
                    group["lr"] = rate
            self._began = min(self._began, time.monotonic())
            self.record["start"].setdefault("counts_steps", _steps_taken(optimizer) > 0)
            self.record["optimizers"] = len(self.optimizers)
            self.record["start_seconds"] = self._began - self._made
            taken = max(len(self.record["steps"]) - 1, 1)
            self.record["step_seconds"] = max((time.monotonic() - self._began) / taken, 1e-3)
            # Ranks must stop at the same step, so only a single process hurries.
            if time.monotonic() - self._began > HURRY_SECONDS and self.record["ranks"] == 1:
                self._enough = min(self._enough, max(self.updates + 1, FEWEST_STEPS))
            self.on_step()

    def _note_update(
        self, optimizer: Optimizer, before: dict[Tensor, Tensor], step: dict[str, Any]
    ) -> None:
        ratios, decays = [], []
        is_stock = type(optimizer).__module__.startswith("torch.")
        self._meet(before)
        after = samples(before)
        dense = {p: p.grad for p in before if p.grad is not None and not p.grad.is_sparse}
        gradients = dict(zip(dense, on_host(map(sample, dense.values())), strict=True))
        states = {p: list(leaves(optimizer.state.get(p, {}))) for p in before}
        kept = [each for p, state in states.items() for each in (p, *state)]
        is_finite = dict(zip(kept, map(math.isfinite, peaks(kept)), strict=True))
        for group in optimizer.param_groups:
            for weight in (each for each in group["params"] if each in before):
                facts, change = self.facts[weight], after[weight] - before[weight]
                facts["optimizer"] = "stock" if is_stock else type(optimizer).__name__
                if not all(is_finite[each] for each in (weight, *states[weight])):
                    details = {"dtype": dtype_name(weight), "eps": group.get("eps")}
                    self._non_finite("state" if is_finite[weight] else "weights", weight, **details)
                if (gradient := gradients.get(weight)) is None or not change.numel():
                    continue
                pushed = gradient != 0
                if pushed.any() and group.get("lr"):
                    facts["lost"] = ((change == 0) & pushed).sum().item() / pushed.sum().item()
                    facts["rate"] = float(group["lr"])
                if weight.ndim > 1 and pushed.any():
                    # Against the usual scale where a matrix starts at zero.
                    ratios.append(rms(change) / max(facts["rms"], 0.02))
                    if _decays_by_gradient(optimizer, group):
                        decays.append(group["weight_decay"] * rms(after[weight]) / rms(gradient))
        if decays:
            step["decay_to_gradient"] = sorted(decays)[len(decays) // 2]
        if len(ratios) > 1:  # One alone is a soft prompt or a probe, and bears far higher rates.
            step["ratio"] = max(step["ratio"], sorted(ratios)[len(ratios) // 2])
        if self.adapters and self._adapted:
            with self.passes.unwatched():
                step["adapted_ratio"] = self.adapters.change_since(self._adapted)
