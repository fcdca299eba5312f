"""Learning-rate schedulers, and the whole course that each one has planned."""

import contextlib
import copy
import warnings
from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from .hooks import Hooks
from .places import Place, definition_of, users_place
from .record import Schedule
from .rows import first_peak, rises_for_ever

FARTHEST_STEPPED_TICK = 20_000
# A tick is one `scheduler.step()`. Curves are sampled at the first 32, then 4% apart up to 1e8.
_GRID = sorted({*range(32), *(round(32 * 1.04**power) for power in range(382))})
Curve = list[tuple[int, list[float]]]  # each group's learning rate at some ticks


class Schedules:
    def __init__(self, hooks: Hooks) -> None:
        self.hooks = hooks
        self.places: dict[Any, Place | None] = {}  # where each scheduler was built
        self._curves: dict[Any, Curve] = {}
        for name in ("LRScheduler", "SequentialLR", "ChainedScheduler", "ReduceLROnPlateau"):
            hooks.patches.after(getattr(lr_scheduler, name), "__init__", self._built)
        hooks.patches.after(lr_scheduler.LRScheduler, "step", self._stepped)

    def _built(self, result: None, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        for part in getattr(scheduler, "_schedulers", ()):
            self.places.pop(part, None)
        self.places[scheduler] = users_place(building=scheduler)

    def _stepped(self, *args: Any, **kwargs: Any) -> None:
        if self.hooks.record.backwards:  # A scheduler also steps itself as it is built.
            self.hooks.note_place("scheduler_step")

    def place(self) -> Place | None:
        """Where the schedule is set: in a function of the user's, or where it was built."""
        for scheduler, built in self.places.items():
            formulas = map(definition_of, getattr(scheduler, "lr_lambdas", ()))
            return next(filter(None, formulas), built)
        return None

    def ticks(self) -> int | None:
        return next((getattr(s, "last_epoch", None) for s in self.places), None)

    def _curve(self, optimizer: Optimizer) -> Curve:
        """It is empty where no single scheduler tells the learning rate."""
        attached = [s for s in self.places if s.optimizer.param_groups is optimizer.param_groups]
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
        if rises_for_ever([(tick, max(lrs)) for tick, lrs in curve]):
            return  # The fast-forward shows how far the run takes it.
        for index, group in enumerate(optimizer.param_groups):
            if curve:
                group["lr"] = first_peak([lrs[index] for _, lrs in curve])
            elif is_rising and isinstance(group.get("lr"), float):
                group["lr"] = max(group["lr"], group.get("initial_lr", optimizer.defaults["lr"]))

    def stray(self, optimizers: Iterable[Optimizer]) -> tuple[str, Place | None] | None:
        """Finds a scheduler that ticks, but on an optimizer that never steps."""
        stepping = {id(group) for optimizer in optimizers for group in optimizer.param_groups}
        for scheduler, place in self.places.items():
            is_apart = stepping.isdisjoint(map(id, scheduler.optimizer.param_groups))
            if is_apart and getattr(scheduler, "last_epoch", 0) > 1:
                return type(scheduler).__name__, place
        return None

    def follows_a_metric(self) -> bool:
        return any(isinstance(s, lr_scheduler.ReduceLROnPlateau) for s in self.places)

    def describe(self, optimizer: Optimizer) -> Schedule | None:
        points = [(tick, max(lrs)) for tick, lrs in self._curve(optimizer)]
        parts = (part for s in self._curves for part in getattr(s, "_schedulers", [s]))
        return Schedule([type(part).__name__ for part in parts], points) if points else None


def _evaluate(scheduler: Any) -> Curve:
    if isinstance(scheduler, lr_scheduler.LambdaLR):
        pairs, points = list(zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)), []
        with contextlib.suppress(Exception):  # The user's formula need not hold past the run's end.
            for tick in _GRID:
                points.append((tick, [float(base * factor(tick)) for base, factor in pairs]))
        return points if len(points) > 1 else []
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
