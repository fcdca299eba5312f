"""Watching backward passes and optimizer steps. An optimizer is read by what its step does."""

import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from .adapters import Adapters
from .hooks import Call, Hooks, Listener
from .passes import PassWatcher
from .record import Backward, Clip, NonFinite, Parameter, Start, Step
from .schedules import Schedules
from .tensors import (
    dtype_name,
    leaves,
    norm,
    on_host,
    parameters_of,
    peak,
    peaks,
    rms,
    sample,
    samples,
)

STEPS, MIN_STEPS, SLOW_RUN_SECONDS = 8, 4, 45
MAX_STEPS_WITH_OVERFLOWS = 48
USUAL_STD = 0.02  # It stands in for the size of a matrix that starts at zero.


class _Stopwatch:
    """Splits a step's time into its phases."""

    def __init__(self, hooks: Hooks) -> None:
        self.hooks, self.phase, self.since = hooks, "data", hooks.clock()
        self.seconds: dict[str, float] = defaultdict(float)

    def switch(self, phase: str, ending: str | None = None) -> None:
        # A GPU's queue is the script's work, so waiting for it is not counted as the doctor's.
        waiting_since = time.perf_counter()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.hooks.patches.seconds -= time.perf_counter() - waiting_since
        now = self.hooks.clock()
        self.seconds[ending or self.phase] += now - self.since
        self.phase, self.since = phase, now


class StepWatcher(Listener):
    """Records each step: its backward passes, then the updates of all its optimizers."""

    def __init__(
        self,
        hooks: Hooks,
        passes: PassWatcher,
        on_step: Callable[[], None],
        stop: Callable[[], None],
    ) -> None:
        self.hooks, self.record, self.passes = hooks, hooks.record, passes
        self.on_step, self.stop = on_step, stop
        self.schedules = Schedules(hooks)
        self.parameters: dict[Tensor, Parameter] = {}
        self.initial: dict[Tensor, Tensor] = {}  # a sample of each weight
        self.adapters: Adapters | None = None
        self._reached: dict[Tensor, Tensor] = {}  # which of the sample has had a gradient
        self._arrived: dict[Tensor, float] = {}  # each gradient's peak after the last backward
        self._backwards: list[Backward] = []
        self._clips: list[Clip] = []
        self._stepped: Counter[Tensor] = Counter()
        self._held: list[float] = []
        self._before: dict[Tensor, Tensor] = {}
        self._given: tuple[dict[Tensor, float], float] | None = None
        self._lrs: list[Any] = []
        self._adapted: list[Tensor] = []
        self._stopwatch = _Stopwatch(hooks)
        self._enough, self._created_at, self._began = STEPS, time.monotonic(), math.inf

    @property
    def updates(self) -> int:
        return sum(not step.overflowed for step in self.record.steps)

    def before_call(self, call: Call) -> None:
        if self._stopwatch.phase == "data" and torch.is_grad_enabled():
            self._stopwatch.switch("forward")

    def before_backward(self, losses: Any) -> None:
        self._stopwatch.switch("backward")
        self._held = self._held_gradients()
        if self.record.steps and not self._backwards:
            weights = [weight for weight in self._arrived if weight.grad is not None]
            for weight, largest in zip(weights, peaks(p.grad for p in weights), strict=True):
                self.parameters[weight].stale_steps += largest > 0

    def after_backward(self, losses: Any) -> None:
        self._stopwatch.switch("data")
        self._given = None  # A step's closure may add to the gradients that the step began with.
        loss, scale = sum(peak(part) for part in leaves(losses)), self.hooks.loss_scale()
        self._backwards.append(Backward(self._held, self._held_gradients(), loss, scale or 1.0))
        for forward in self.record.passes[::-1]:
            if forward.backward != self.record.backwards - 1:
                break
            forward.zero_loss = loss == 0
        weights = [weight for weight in self.passes.weights() if weight.requires_grad]
        self._track(weights)
        self._arrived = dict(zip(weights, peaks(p.grad for p in weights), strict=True))
        bad = None
        for weight, largest in self._arrived.items():
            facts = self.parameters[weight]
            facts.gradients += weight.grad is not None
            facts.largest_gradient = max(largest, facts.largest_gradient)
            if scale is None and not math.isfinite(largest):
                bad = weight  # The last is the first that the backward pass reached.
        has_no_target = self.passes.recent and self.passes.recent[-1].entry.all_ignored
        if bad is not None or not (math.isfinite(loss) or has_no_target):
            self._non_finite("gradient" if math.isfinite(loss) else "output", bad)

    def _held_gradients(self) -> list[float]:
        """For each optimizer, the largest value in some of its gradients."""
        lists = [[p for p in parameters_of(o) if p.requires_grad] for o in self.hooks.optimizers]
        # Master weights get fresh gradients each step; accumulation happens on the model's own.
        named, optimised = self.passes.weights(), {p for params in lists for p in params}
        weights = [p for p in named if p.requires_grad]
        if copied := [p for p in weights if p.element_size() == 2 and p not in optimised]:
            lists = [params if any(p in named for p in params) else copied for params in lists]
        # The first four too: a stride may hit only LoRA's A matrices, whose gradients start at 0.
        lists = [params[:4] + params[:: len(params) // 8 + 1] for params in lists]
        return [max(peaks(p.grad for p in params), default=0.0) for params in lists]

    def before_clip(self, weights: list[Tensor], limit: float, by_value: bool) -> None:
        given = sum(weight.grad is not None for weight in weights)
        if limit < math.inf:  # Otherwise the script only wants to know the norm.
            self._clips.append(Clip(limit, by_value, len(self._backwards), given))

    def after_scaler_update(self) -> None:
        if self._backwards:  # The GradScaler skipped the step.
            self._open_step().overflowed = True
            if len(self.record.steps) >= MAX_STEPS_WITH_OVERFLOWS:
                self.stop()

    def _open_step(self) -> Step:
        step = Step(self._backwards, self._clips, self.schedules.ticks(), self._stopwatch.seconds)
        self.record.steps.append(step)
        self._backwards, self._clips, self._stepped = [], [], Counter()
        self._stopwatch.seconds = defaultdict(float)
        return step

    def _track(self, weights: Iterable[Tensor]) -> None:
        for weight, values in samples(p for p in weights if p not in self.initial).items():
            self.initial[weight] = values
            std = values.std().item() if len(values) > 1 else 0.0
            self.parameters[weight] = Parameter(rms=rms(values), std=std)

    def _non_finite(
        self,
        part: Literal["output", "gradient", "weights", "state"],
        weight: Tensor | None,
        **details: Any,
    ) -> None:
        step = len(self.record.steps) + (part in ("gradient", "output"))
        name = self.passes.names().get(weight)
        self.record.non_finite = self.record.non_finite or NonFinite(part, name, step, **details)
        self.stop()

    def before_step(self, optimizer: Optimizer) -> None:
        record, is_first = self.record, optimizer is self.hooks.optimizers[0]
        is_out_of_steps = len(record.steps) >= MAX_STEPS_WITH_OVERFLOWS
        if is_first and (self.updates >= self._enough or is_out_of_steps):
            self.stop()
            return
        if self._backwards:  # Otherwise the step's closure has yet to make the gradients.
            self._stopwatch.switch("optimizer", ending="optimizer")
        record.start = record.start or Start(_steps_taken(optimizer), self.schedules.ticks())
        self._lrs = [group.get("lr") for group in optimizer.param_groups]
        self._before = samples(p for p in parameters_of(optimizer) if p.is_floating_point())
        self._given = _gradients_of(self._before) if self._backwards else None
        with self.hooks.unwatched():
            if self.adapters is None and self.passes.roots:
                self.adapters = Adapters(self.passes.roots)
                record.adapter_size = self.adapters.size()
            self._adapted = self.adapters.outputs() if self.adapters else []
        # The last step is taken at the peak learning rate, which a warm-up would hide.
        if self.updates >= self._enough - is_first:
            seen = [max(step.lrs) for step in record.steps if step.lrs] or [0.0]
            self.schedules.raise_to_peak(optimizer, is_rising=seen[-1] > seen[0])

    def after_step(self, optimizer: Optimizer) -> None:
        record = self.record
        self._stopwatch.switch("data", ending="optimizer")
        is_new = self._backwards or not record.steps  # Otherwise a second optimizer has stepped.
        step = self._open_step() if is_new else record.steps[-1]
        if not is_new and optimizer is self.hooks.optimizers[0] and not record.backwards:
            step = self._open_step()  # It steps, although backward() is never called.
        self._stepped.update(p for p in parameters_of(optimizer) if p.grad is not None)
        step.repeats = sum(count > 1 for count in self._stepped.values())
        step.lrs += [float(lr) for lr in self._lrs if lr is not None]
        given, size = self._given or _gradients_of(self._before)
        step.largest_gradient = max([step.largest_gradient, *given.values()])
        step.gradient_norm = math.hypot(step.gradient_norm, size)
        factors = [given[p] / self._arrived[p] for p in given if self._arrived.get(p)]
        if factors and self._given:
            step.gradient_factors = [min(factors), max(factors)]
        step.optimised += sum(weight.requires_grad for weight in self._before)
        is_finite = all(map(math.isfinite, given.values()))
        step.overflowed = self.hooks.loss_scale() is not None and not is_finite
        if not step.overflowed:
            self._note_update(optimizer, step)
        for group, lr in zip(optimizer.param_groups, self._lrs, strict=True):
            if lr is not None:
                group["lr"] = lr
        if record.start and record.start.counts_steps is None:
            record.start.counts_steps = _steps_taken(optimizer) > 0
        self._note_time()
        self.on_step()

    def _note_time(self) -> None:
        self._began = min(self._began, time.monotonic())
        record, seconds = self.record, time.monotonic() - self._began
        record.start_seconds = self._began - self._created_at
        record.step_seconds = max(seconds / max(len(record.steps) - 1, 1), 1e-3)
        # Ranks must stop at the same step, so only a single process stops early.
        if seconds > SLOW_RUN_SECONDS and record.ranks == 1:
            self._enough = min(self._enough, max(self.updates + 1, MIN_STEPS))

    def _note_update(self, optimizer: Optimizer, step: Step) -> None:
        before = self._before
        self._track(before)
        after = samples(before)
        dense = {p: p.grad for p in before if p.grad is not None and not p.grad.is_sparse}
        gradients = dict(zip(dense, on_host(map(sample, dense.values())), strict=True))
        states = {p: list(leaves(optimizer.state.get(p, {}))) for p in before}
        kept = [tensor for p, state in states.items() for tensor in (p, *state)]
        is_finite = dict(zip(kept, map(math.isfinite, peaks(kept)), strict=True))
        matrices: dict[str, list[float]] = defaultdict(list)
        for group in optimizer.param_groups:
            for weight in (param for param in group["params"] if param in before):
                facts, change = self.parameters[weight], after[weight] - before[weight]
                facts.in_optimizer = True
                if not all(is_finite[tensor] for tensor in (weight, *states[weight])):
                    part: Any = "state" if is_finite[weight] else "weights"
                    self._non_finite(part, weight, dtype=dtype_name(weight), eps=group.get("eps"))
                gradient = gradients.get(weight)
                if gradient is None or not (has_gradient := gradient != 0).any():
                    continue
                self._reached[weight] = has_gradient | self._reached.get(weight, False)
                facts.unreached = 1 - self._reached[weight].float().mean().item()
                if group.get("lr"):
                    facts.lost = (change[has_gradient] == 0).float().mean().item()
                    facts.lr = float(group["lr"])
                if weight.ndim > 1:
                    matrices["ratio"].append(rms(change) / max(facts.rms, USUAL_STD))
                    matrices["descent"].append(-F.cosine_similarity(change, gradient, 0, 0).item())
                    if isinstance(group.get("eps"), float) and "betas" in group:
                        matrices["epsilon"].append(group["eps"] / rms(gradient))
                    if _decays_by_gradient(optimizer, group):
                        decay = group["weight_decay"] * rms(after[weight])
                        matrices["decay"].append(decay / rms(gradient))
        medians = {name: statistics.median_high(values) for name, values in matrices.items()}
        step.decay_to_gradient = medians.get("decay", step.decay_to_gradient)
        step.epsilon_to_gradient = medians.get("epsilon", step.epsilon_to_gradient)
        # A lone matrix is a soft prompt or a probe, which takes larger steps.
        if len(matrices["ratio"]) > 1:
            step.update_ratio = max(step.update_ratio, medians["ratio"])
            step.descent = medians["descent"] if medians["ratio"] else None
        if self.adapters and self._adapted:
            with self.hooks.unwatched():
                step.adapted_ratio = self.adapters.change_since(self._adapted)


def _gradients_of(weights: Iterable[Tensor]) -> tuple[dict[Tensor, float], float]:
    """Returns each gradient's largest value, and the norm of them all."""
    gradients = {weight: weight.grad for weight in weights}
    return dict(zip(gradients, peaks(gradients.values()), strict=True)), norm(gradients.values())


def _steps_taken(optimizer: Optimizer) -> int:
    holders = [*optimizer.state.values(), *optimizer.param_groups]
    return max((int(h.get("step", 0)) for h in holders if isinstance(h, dict)), default=0)


def _decays_by_gradient(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Whether weight decay is added to the gradient (Adam's L2), not decoupled as in AdamW."""
    is_adam = isinstance(optimizer, torch.optim.Adam) and not group.get("decoupled_weight_decay")
    return is_adam and group["weight_decay"] > 0
