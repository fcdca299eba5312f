"""One short run of `--prove`: the script trains with some fixes, then scores its next batches."""

import random
import sys
import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module

from . import rows
from .fast_forward import stop_before_reaching_out
from .passes import MAX_RECORDED_TOKENS, LossWatcher, PassWatcher
from .patching import Patches
from .reporting import BATCHES_FILE, Reporter
from .steps import parameters_of
from .tensors import SIXTEEN_BITS, grad_scaler, leaves


class Fixes:
    """Applies the changes that `choose` in experiments/prove.py has picked."""

    def __init__(self, patches: Patches, changes: dict[str, Any]) -> None:
        self.changes = changes
        self.models: dict[nn.Module, None] = {}
        self._generator = torch.Generator().manual_seed(1)  # Leaves the script's RNG untouched.
        self._plain: Optimizer | None = None
        patches.wrap(nn.Module, "_apply", self._apply)
        if "zero_gradients" in changes:
            patches.wrap(nn.Module, "zero_grad", lambda *_, **__: None)
            patches.wrap(Optimizer, "zero_grad", lambda *_, **__: None)

    def _apply(self, original: Any, module: nn.Module, cast: Any, *args: Any, **kwargs: Any) -> Any:
        def keeping_precision(old: Tensor) -> Tensor:
            new = cast(old)
            fix = "fp32_weights" if isinstance(old, nn.Parameter) else "tables"
            narrows = new.dtype in SIXTEEN_BITS and old.dtype == torch.float32
            is_harmed = narrows or (old.is_complex() and not new.is_complex())
            return old.to(new.device) if fix in self.changes and is_harmed else new

        return original(module, keeping_precision, *args, **kwargs)

    @torch.no_grad()
    def before_first_call(self, model: nn.Module) -> None:
        self.models[model] = None
        named, changes = dict(model.named_parameters()), self.changes
        if "fp32_weights" in changes:
            for tensor in (*model.parameters(), *model.buffers()):
                if tensor.dtype in SIXTEEN_BITS:
                    tensor.data = tensor.data.float()
        for name, weight in named.items():
            if f".{changes.get('initialise')}".endswith(f".{name}"):
                weight.copy_(0.02 * torch.randn(weight.shape, generator=self._generator))
            if "other_seed" in changes and weight.ndim == 2:
                # Shuffling within rows acts as another seed, and keeps the script's init scales.
                order = torch.rand(weight.shape, generator=self._generator).argsort(1)
                weight.copy_(weight.gather(1, order.to(weight.device)))
        if "unfreeze" in changes:
            adapters = [p for name, p in named.items() if "lora" in name.lower()]
            for weight in adapters or named.values():
                weight.requires_grad_(weight.is_floating_point())

    def adopt(self, optimizers: list[Optimizer], weights: list[Tensor]) -> None:
        """Gives the first optimizer the trainable weights that none has."""
        if "adopt" in self.changes:
            known = {p for optimizer in optimizers for p in parameters_of(optimizer)}
            orphans = [p for p in weights if p.requires_grad and p not in known]
            optimizers[0].param_groups[0]["params"] += orphans

    def lr(self, script_lr: float, step: int) -> float:
        """Returns the learning rate to use in one of the script's parameter groups."""
        if "plain_loop" in self.changes:
            return 0.0  # Our own optimizer takes the step.
        if "schedule" in self.changes:
            return self._scheduled(step)
        return script_lr * self.changes.get("lr_factor", 1)

    def _scheduled(self, step: int) -> float:
        peak, warmup, steps = self.changes["schedule"]
        return peak * min((step + 1) / warmup, 1 - 0.9 * step / steps)

    def after_step(self, weights: list[Tensor], step: int, is_training: bool) -> None:
        trainable = [weight for weight in weights if weight.requires_grad]
        if "plain_loop" in self.changes and is_training:
            self._plain = self._plain or torch.optim.AdamW(trainable, betas=(0.9, 0.95))
            self._plain.param_groups[0]["lr"] = self._scheduled(step)
            self._plain.step()
        if "zero_gradients" in self.changes or "adopt" in self.changes:
            for weight in trainable:
                weight.grad = None


class Twin(Reporter):
    def __init__(self, folder: str, settings: dict[str, Any]) -> None:
        super().__init__(folder, settings)
        # Twins of a script that sets no seed still start alike, and meet the same batches.
        random.seed(0)
        torch.manual_seed(0)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(0)
        self.step, self.patches = 0, Patches()
        self.result: dict[str, Any] = {"curve": [], "rates": [], "held_out": {}, "seen": 0}
        self._record: dict[str, Any] = {"passes": [], "steps": []}
        self.passes = PassWatcher(self.patches, self._record, lambda: self.end("error"))
        LossWatcher(self.patches, self._record, self.passes)
        self.fixes = Fixes(self.patches, settings["fixes"])
        self._optimizers: list[Optimizer] = []
        self._stepping: list[list[Any]] = []
        self._losses: list[tuple[float, int]] = []
        self._trained: set[int] = set()
        self._batches: dict[str, list[Any]] = {"training": [[]], "held_out": []}
        self._depth, self._scale, self._has_saved = 0, 1.0, False
        self._lock = threading.Lock()
        self.patches.wrap(nn.Module, "_call_impl", self._call)
        self.patches.wrap(torch.autograd, "backward", self._backward)
        self.patches.after(nn.Module, "state_dict", self._saving)
        self.patches.after(grad_scaler(), "scale", self._scaled)
        optimizer_module.register_optimizer_step_pre_hook(self._before)
        optimizer_module.register_optimizer_step_post_hook(self._after)

    @property
    def is_training(self) -> bool:
        return self.step < self.settings["steps"]

    def _scaled(self, result: object, scaler: Any, *args: Any, **kwargs: Any) -> None:
        self._scale = scaler.get_scale()

    def _saving(self, *args: Any, **kwargs: Any) -> None:
        if self.step and not self._has_saved:
            self._has_saved = True
            stop_before_reaching_out(lambda: self.end("outside"))

    def _call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._depth and not self.passes.paused and module not in self.fixes.models:
            self.fixes.before_first_call(module)
        self._depth += 1
        try:
            return original(module, *args, **kwargs)
        finally:
            self._depth -= 1

    def _backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self.passes.paused:
            return original(tensors, *args, **kwargs)
        with self.passes.unwatched():
            result = original(tensors, *args, **kwargs)
        self.passes.end_backward()
        entries = self._record["passes"]
        self._record |= {"passes": [], "calls": []}
        self.passes.tokens_left = MAX_RECORDED_TOKENS
        script_loss = sum(loss.sum().item() for loss in leaves(tensors)) / self._scale
        self._measure([entry for entry in entries if "tokens" in entry], script_loss)
        return result

    def _measure(self, entries: list[dict[str, Any]], script_loss: float) -> None:
        for entry in entries:
            rows.orient(entry, self.settings["time_major"])
        loss, count = script_loss * self.settings["micro_batches"], 1
        if self.settings["reads_cross_entropy"]:
            readings = [e if "count" in e else e.get("classifier", {}) for e in entries]
            readings = [reading for reading in readings if reading.get("count")]
            if not (count := sum(reading["count"] for reading in readings)):
                return
            loss = sum(reading["loss"] * reading["count"] for reading in readings) / count
        hashes = [hash(tuple(row)) for e in entries for row in e.get("source", e["tokens"])]
        kept = [
            torch.tensor([entry["tokens"], entry["targets"]], dtype=torch.int32)
            for entry in entries
            if self.settings["keeps_batches"] and entry.get("count")
        ]
        if self.is_training:
            self._trained.update(hashes)
            self._losses.append((loss, count))
            self._batches["training"][-1] += kept
        elif sum(row_hash in self._trained for row_hash in hashes) > len(hashes) / 10:
            self.result["seen"] += 1
        else:
            name = str(hash(tuple(hashes)) if hashes else len(self.result["held_out"]))
            self.result["held_out"][name] = loss
            self._batches["held_out"] += [(name, batch) for batch in kept]

    def _before(self, optimizer: Optimizer, *_: object) -> None:
        self._stepping.append([group.get("lr") for group in optimizer.param_groups])
        if len(self._stepping) > 1:  # A wrapped optimizer, or the plain loop's AdamW.
            return
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        for group in (group for group in optimizer.param_groups if "lr" in group):
            group["lr"] = self.fixes.lr(group["lr"], self.step) if self.is_training else 0.0

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        if len(self._stepping) == 1:
            lr_used = max(float(group.get("lr") or 0) for group in optimizer.param_groups)
            for group, lr in zip(optimizer.param_groups, self._stepping[0], strict=True):
                if lr is not None:
                    group["lr"] = lr
            are_all_known = len(self._optimizers) >= self.settings["optimizers"]
            if optimizer is self._optimizers[-1] and are_all_known:
                self._end_step(lr_used)
        self._stepping.pop()

    def _end_step(self, lr: float) -> None:
        weights = [part for part in self.passes.names() if isinstance(part, Tensor)]
        self.fixes.adopt(self._optimizers, weights)
        self.fixes.after_step(weights, self.step, self.is_training)
        if self.is_training:
            losses, self._losses = self._losses, []
            count = sum(count for _, count in losses)
            self.result["curve"].append(sum(a * b for a, b in losses) / count if count else None)
            self.result["rates"].append(lr)
            self._batches["training"].append([])
        self.step += 1
        if self.step == self.settings["steps"]:
            self._switch_dropout_off()
        if self.step == self.settings["steps"] + self.settings["held_out"]:
            self.end("done")
        self.report(self.step)

    def _switch_dropout_off(self) -> None:
        """Patches dropout out. eval() would not last, as the script calls train() again."""

        def attend(original: Any, *args: Any, **kwargs: Any) -> Any:
            if len(args) > 4:
                return original(*args[:4], 0.0, *args[5:], **kwargs)
            return original(*args, **kwargs | {"dropout_p": 0.0})

        self.patches.wrap(F, "dropout", lambda _, input, *args, **kwargs: input)
        self.patches.wrap(F, "scaled_dot_product_attention", attend)

    def end(self, why: str) -> None:
        with self._lock:
            if self.settings["keeps_batches"]:
                torch.save(self._batches, self.folder / BATCHES_FILE)
            self.report(self.step, self.result | {"ended": why})
            self.sleep()

    def at_exit(self) -> None:
        if self.step and not hasattr(sys, "last_value"):
            self.end("exit")
