"""Letting the script's loop run on for a few seconds, with the model's work taken out.

That shows the real learning rate at every step, and far more batches. The weights no longer learn,
so it ends before they can be saved or sent anywhere.
"""

import math
import os
import socket
import ssl
import sys
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module
from torch.utils._pytree import tree_map

from .calls import ForwardPass
from .passes import ignored_id
from .patching import Patches
from .replay import replaying
from .rows import batch_hash
from .steps import parameters_of
from .tensors import grad_scaler, leaves

MAX_STEPS, MAX_ROWS = 100_000, 500_000

_PROGRAMS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn", "os.kill")
_CONNECTIONS = ("socket.connect", "socket.sendto", "socket.sendmsg")


class StandIn:
    """Answers a call like the captured one with zeros, in the shapes that its batch needs."""

    def __init__(self, captured: ForwardPass) -> None:
        assert captured.call is not None
        self.call, self.vocab_size = captured.call, len(captured.table)
        self.arguments = list(leaves([self.call.args, self.call.kwargs]))
        self.tokens_at = next(
            (at for at, argument in enumerate(self.arguments) if _equal(argument, captured.tokens)),
            None,
        )
        with replaying(captured):
            self.output = self.call()

    def fits(self, module: nn.Module, kwargs: Any, arguments: list[Tensor]) -> bool:
        is_alike = [new.ndim for new in arguments] == [old.ndim for old in self.arguments]
        return module is self.call.module and kwargs.keys() == self.call.kwargs.keys() and is_alike

    def answer(self, arguments: list[Tensor]) -> Any:
        sizes = [(a.shape, b.shape) for a, b in zip(self.arguments, arguments, strict=True)]
        sizes = [(old, new) for old, new in sizes[::-1] if len(old) == 2]

        def resized(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            output = value.new_zeros(_resized(value.shape, sizes)) if value.ndim else value.clone()
            return output.requires_grad_().clone() if output.is_floating_point() else output

        return tree_map(resized, self.output)


def _forget_the_step(scaler: Any) -> None:
    getattr(scaler, "_per_optimizer_states", {}).clear()


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and first.cpu().equal(second.cpu())


def _resized(shape: Any, sizes: list[tuple[Any, Any]]) -> tuple[int, ...]:
    """Maps an output's shape to a new batch. `sizes` has each argument's (old, new) shape."""
    for shift in (0, 1):  # The last position may be left out.
        for old, new in sizes:
            if shape[:2] == (old[0], old[1] - shift):
                return new[0], new[1] - shift, *shape[2:]
            if shape[0] == old[0] * (old[1] - shift):
                return new[0] * (new[1] - shift), *shape[1:]
    return next(((new[0], *shape[1:]) for old, new in sizes if shape[0] == old[0]), tuple(shape))


class FastForward:
    """Fills `facts`. `on_end` is called once, perhaps from another thread, and never returns."""

    def __init__(
        self,
        captured: ForwardPass,
        optimizers: list[Optimizer],
        record: dict[str, Any],
        on_end: Callable[[], None],
    ) -> None:
        self.stand_in, self.optimizers, self.on_end = StandIn(captured), optimizers[:], on_end
        self.planned = (record.get("plan") or {}).get("steps") or math.inf
        self.end_token = (record.get("tokenizer") or {}).get("eos")
        self.lrs = [max(step["rates"]) for step in record["steps"] if step["rates"]]
        self.facts: dict[str, Any] = {"batches": 0, "tokens": 0, "longest": 0, "end_tokens": 0}
        self.facts |= {"empty_batches": 0, "ended": None}
        self.patches, self.pid = Patches(), os.getpid()
        self._rows: Counter[int] = Counter()
        self._batch: dict[str, Any] = {}
        self._lock, self._last_step = threading.Lock(), math.inf
        self.batch_hashes: list[int] = []
        for optimizer in optimizers:
            for weight in parameters_of(optimizer):
                weight.grad = None  # Optimizers skip a weight with no gradient.

    def start(self, seconds: float) -> None:
        self.stand_in_for_the_model()
        self._last_step = min(self.planned, MAX_STEPS)
        self.patches.wrap(nn.Module, "state_dict", lambda *_, **__: self.end("save"))
        stop_before_reaching_out(lambda: self.end("outside"))
        timer = threading.Timer(seconds, self.end, ["time"])
        timer.daemon = True
        timer.start()

    def stand_in_for_the_model(self) -> None:
        """Replaces the forward and backward passes with stubs, until `patches` is closed."""
        wrap = self.patches.wrap
        wrap(nn.Module, "_call_impl", self._call)
        wrap(F, "cross_entropy", self._cross_entropy)
        wrap(torch.autograd, "backward", lambda *_, **__: self._backward())
        wrap(grad_scaler(), "step", lambda _, __, optimizer, *a, **k: optimizer.step(*a, **k))
        wrap(grad_scaler(), "unscale_", lambda *_, **__: None)
        wrap(grad_scaler(), "update", lambda _, scaler, *a, **k: _forget_the_step(scaler))
        hook = optimizer_module.register_optimizer_step_post_hook(self._stepped)
        self.patches.callback(hook.remove)

    def end(self, why: str) -> None:
        with self._lock:  # Any other thread that gets here waits for the process to be ended.
            counts = list(self._rows.values())
            self.facts |= {"ended": why, "rates": self.lrs[:], "rows": sum(counts)}
            self.facts["distinct_rows"] = len(counts)
            self.on_end()

    def _call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module is not self.stand_in.call.module:
            return original(module, *args, **kwargs)
        arguments = list(leaves([args, kwargs]))
        if not self.stand_in.fits(module, kwargs, arguments):
            return original(module, *args, **kwargs)
        if torch.is_grad_enabled():
            at, labels = self.stand_in.tokens_at, kwargs.get("labels")
            self._batch = {"tokens": None if at is None else arguments[at]}
            self._batch["training"] = module.training
            if isinstance(labels, Tensor) and not labels.is_floating_point():
                self._batch["has_target"] = bool((labels >= 0).any())
        return self.stand_in.answer(arguments)

    def _cross_entropy(
        self, original: Any, input: Tensor, target: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if target.is_floating_point() or input.ndim < 2:
            return original(input, target, *args, **kwargs)
        ids = target[target != ignored_id(args, kwargs)]
        if input.requires_grad:
            self._batch["has_target"] = self._batch.get("has_target", False) or bool(len(ids))
            self._check_range(ids, input.size(1), "target")
        losses = input.select(1, 0) * 0 + 1
        return losses if kwargs.get("reduction") == "none" else losses.mean()

    def _check_range(self, ids: Tensor, vocab_size: int, role: str) -> None:
        if len(bad := ids[(ids < 0) | (ids >= vocab_size)]):
            bad_id = {"id": bad[0].item(), "rows": vocab_size, "role": role}
            self.facts.setdefault("out_of_range", bad_id | {"step": len(self.lrs) + 1})

    def _backward(self) -> None:
        batch, self._batch, facts = self._batch, {}, self.facts
        facts["batches"] += bool(batch)
        if batch.get("has_target") is False:
            facts["empty_batches"] += 1
            facts.setdefault("first_empty", len(self.lrs) + 1)
        if batch.get("training") is False:
            facts.setdefault("eval_mode_from", len(self.lrs) + 1)
        if (tokens := batch.get("tokens")) is not None:
            self._check_range(tokens, self.stand_in.vocab_size, "input")
            facts["tokens"] += tokens.numel()
            facts["longest"] = max(facts["longest"], *tokens.shape)
            facts["end_tokens"] += int((tokens == self.end_token).sum()) if self.end_token else 0
            if len(self._rows) < MAX_ROWS:
                rows = tokens.tolist()
                self._rows.update(hash(tuple(row)) for row in rows)
                self.batch_hashes.append(batch_hash(rows))

    def _stepped(self, optimizer: Optimizer, *_: object) -> None:
        for state in optimizer.state.values():  # A checkpoint's counters must still agree.
            if "step" in state and optimizer in self.optimizers:
                state["step"] += 1
        if optimizer is self.optimizers[0]:
            lrs = [float(group["lr"]) for group in optimizer.param_groups if group.get("lr")]
            self.lrs.append(max(lrs, default=0.0))
            if len(self.lrs) >= self._last_step:
                self.end("done" if len(self.lrs) >= self.planned else "time")


def stop_before_reaching_out(stop: Callable[[], None]) -> None:
    """From now on, `stop` is called in place of any use of the network or of a program."""
    pid = os.getpid()  # A loader's workers may go on reading a stream.

    def check(connection: Any) -> None:
        if connection.family in (socket.AF_INET, socket.AF_INET6) and os.getpid() == pid:
            stop()

    def audit(event: str, args: Any) -> None:
        if event in _PROGRAMS and os.getpid() == pid:
            stop()
        elif event in _CONNECTIONS:
            check(args[0])

    def send(original: Any, connection: Any, *args: Any, **kwargs: Any) -> Any:
        check(connection)
        return original(connection, *args, **kwargs)

    sys.addaudithook(audit)
    for kind in (socket.socket, ssl.SSLSocket):  # Sending on an open connection is not audited.
        for name in ("send", "sendall"):
            Patches().wrap(kind, name, send)
