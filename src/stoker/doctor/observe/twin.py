"""One short run of `--prove`: the script trains with some changes, then scores its next batches."""

import random
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from . import rows
from .hooks import Call
from .passes import MAX_RECORDED_TOKENS, PassWatcher
from .patching import Patches
from .record import BATCHES_FILE, Pass, Twin
from .session import Session
from .tensors import SIXTEEN_BITS, leaves, parameters_of

SMALL_STD = 0.02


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
        for name, weight in ((name, p) for name, p in named.items() if p.requires_grad):
            is_named = any(f".{n}".endswith(f".{name}") for n in changes.get("initialise", ()))
            std = SMALL_STD if is_named else changes.get("sound_initialisation")
            if std and weight.ndim > 1:
                weight.copy_(std * torch.randn(weight.shape, generator=self._generator))
            elif std and name.endswith(("bias", "weight")):  # A lone weight is a norm's gain.
                weight.fill_(name.endswith("weight"))
            if "other_seed" in changes and weight.ndim == 2:
                # Shuffling within rows acts as another seed, and keeps the script's init scales.
                order = torch.rand(weight.shape, generator=self._generator).argsort(1)
                weight.copy_(weight.gather(1, order.to(weight.device)))
        if scale := changes.get("embedding_scale"):
            for layer in model.modules():
                if isinstance(layer, nn.Embedding) and layer.weight.numel() == scale[0]:
                    layer.register_forward_hook(lambda _, __, output: output * scale[1])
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
            nn.utils.clip_grad_norm_(trainable, 1.0)
            self._plain.step()
        if "zero_gradients" in self.changes or "adopt" in self.changes:
            for weight in trainable:
                weight.grad = None


class TwinRun(Session):
    def __init__(self, folder: str, settings: dict[str, Any]) -> None:
        super().__init__(folder, settings)
        # Twins of a script that sets no seed still start alike, and meet the same batches.
        random.seed(0)
        torch.manual_seed(0)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(0)
        self.step, self.patches = 0, self.hooks.patches
        self.twin = self.record.twin = Twin()
        self.passes = PassWatcher(self.hooks, lambda: self.end("error"))
        self.passes.heads.uses_plain_loss = "plain_loss" in settings["fixes"]
        self.fixes = Fixes(self.patches, settings["fixes"])
        self.hooks.listeners += [self.passes, self]
        self._lrs: list[Any] = []
        self._losses: list[tuple[float, int]] = []
        self._trained: set[int] = set()
        self._training: list[list[Tensor]] = [[]]  # each step's batches
        # The loss and the batches of each later backward pass, by a hash of its rows.
        self._unseen: dict[str, tuple[float, list[Tensor]]] = {}
        self._seen: dict[str, tuple[float, list[Tensor]]] = {}

    @property
    def is_training(self) -> bool:
        return self.step < self.settings["steps"]

    def before_state_dict(self, module: nn.Module) -> None:
        if self.step:
            self.guard()

    def before_call(self, call: Call) -> None:
        is_outermost = not self.hooks.stack and not call.is_replica
        # A teacher is called without a gradient, and must stay as it is.
        if is_outermost and torch.is_grad_enabled() and call.module not in self.fixes.models:
            self.fixes.before_first_call(call.module)

    def after_backward(self, losses: Any) -> None:
        passes, self.record.passes = self.record.passes, []
        self.passes.tokens_left = MAX_RECORDED_TOKENS
        total = sum(loss.sum().item() for loss in leaves(losses))
        self._measure([p for p in passes if p.tokens], total / (self.hooks.loss_scale() or 1))

    def _measure(self, passes: list[Pass], script_loss: float) -> None:
        for forward in passes if self.settings["time_major"] else ():
            rows.put_batch_first(forward)
        loss, count = script_loss * self.settings["micro_batches"], 1
        if self.settings["reads_cross_entropy"]:
            readings = [p.reading for p in passes if p.reading and p.reading.count]
            if not (count := sum(reading.count for reading in readings)):
                return
            loss = sum((reading.loss or 0) * reading.count for reading in readings) / count
        hashes = [hash(tuple(row)) for p in passes for row in p.source or p.tokens]
        kept = [
            torch.tensor([forward.tokens, forward.logits.targets], dtype=torch.int32)
            for forward in passes
            if self.settings["keeps_batches"] and forward.logits and forward.logits.count
        ]
        if self.is_training:
            self._trained.update(hashes)
            self._losses.append((loss, count))
            self._training[-1] += kept
        else:
            is_seen = sum(row_hash in self._trained for row_hash in hashes) > len(hashes) / 10
            later = self._seen if is_seen else self._unseen
            later[str(hash(tuple(hashes)) if hashes else len(later))] = loss, kept

    def before_step(self, optimizer: Optimizer) -> None:
        self._lrs = [group.get("lr") for group in optimizer.param_groups]
        for group in (group for group in optimizer.param_groups if "lr" in group):
            group["lr"] = self.fixes.lr(group["lr"], self.step) if self.is_training else 0.0

    def after_step(self, optimizer: Optimizer) -> None:
        lr_used = max(float(group.get("lr") or 0) for group in optimizer.param_groups)
        for group, lr in zip(optimizer.param_groups, self._lrs, strict=True):
            if lr is not None:
                group["lr"] = lr
        optimizers = self.hooks.optimizers
        if optimizer is optimizers[-1] and len(optimizers) >= self.settings["optimizers"]:
            self._end_step(lr_used)

    def _end_step(self, lr: float) -> None:
        weights = list(self.passes.weights())
        self.fixes.adopt(self.hooks.optimizers, weights)
        with self.hooks.unwatched():
            self.fixes.after_step(weights, self.step, self.is_training)
        if self.is_training:
            losses, self._losses = self._losses, []
            count = sum(count for _, count in losses)
            self.twin.curve.append(sum(a * b for a, b in losses) / count if count else None)
            self.twin.lrs.append(lr)
            self._training.append([])
        self.step += 1
        if self.step == self.settings["steps"]:
            self._switch_dropout_off()
        if self.step == self.settings["steps"] + self.settings["held_out"]:
            self.end("done")
        if self.step % 10 == 1:
            self.write()

    def _switch_dropout_off(self) -> None:
        """Patches dropout out. eval() would not last, as the script calls train() again."""

        def attend(original: Any, *args: Any, **kwargs: Any) -> Any:
            if len(args) > 4:
                return original(*args[:4], 0.0, *args[5:], **kwargs)
            return original(*args, **kwargs | {"dropout_p": 0.0})

        self.patches.wrap(F, "dropout", lambda _, input, *args, **kwargs: input)
        self.patches.wrap(F, "scaled_dot_product_attention", attend)

    def conclude(self, why: str) -> None:
        # One or two unseen batches would be too noisy to compare twins by.
        self.twin.is_on_trained_rows = len(self._unseen) < len(self._seen) / 4
        later = self._unseen | self._seen if self.twin.is_on_trained_rows else self._unseen
        self.twin.held_out = {name: loss for name, (loss, _) in later.items()}
        if self.settings["keeps_batches"]:
            held_out = [(name, batch) for name, (_, kept) in later.items() for batch in kept]
            batches = {"training": self._training, "held_out": held_out}
            with self.hooks.unwatched():
                torch.save(batches, self.folder / BATCHES_FILE)
