"""Letting the script's loop run on, with the model's work taken out.

That shows the real learning rate at every step, far more batches, the evaluation and the first
save. The weights no longer learn, so it ends before anything can be sent anywhere.
"""

import functools
import os
import socket
import ssl
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .heads import ForwardPass
from .hooks import Call, Hooks, Listener, Loss
from .passes import find_bad_id
from .patching import Patches
from .record import FastForward
from .replay import replaying
from .rows import batch_hash, transposed
from .steps import StepWatcher
from .tensors import grad_scaler, leaves, mapped, parameters_of

MAX_ROWS = 500_000

_PROGRAMS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn", "os.kill")
_CONNECTIONS = ("socket.connect", "socket.sendto", "socket.sendmsg")


class StandIn:
    """Answers a call like the captured one with zeros, in the shapes that its batch needs."""

    def __init__(self, hooks: Hooks, captured: ForwardPass, weights: list[Tensor]) -> None:
        assert captured.call is not None
        self.hooks, self.call, self.table = hooks, captured.call, captured.table
        self.arguments = list(leaves([self.call.args, self.call.kwargs]))
        self.tokens_at = next(
            (at for at, argument in enumerate(self.arguments) if _equal(argument, captured.tokens)),
            None,
        )
        ids = (
            at
            for at, arg in enumerate(self.arguments)
            if arg.ndim == 2 and not arg.is_floating_point()
        )
        # The first lookup is an encoder's, and the tokens may be cut out of an argument.
        is_first = self.tokens_at is not None and captured.source is None
        self.first_ids_at = self.tokens_at if is_first else next(ids, None)
        with hooks.unwatched(), replaying(self.call):
            self.output = self.call.repeat()
        # A loop may read gradients, as to copy them to master weights, so the last real ones stay.
        self.gradients = {
            p: torch.zeros_like(p) if p.grad is None else p.grad for p in weights if p.requires_grad
        }
        self.patches = Patches()
        scaler = grad_scaler()
        self.patches.wrap(scaler, "step", lambda _, __, optimizer, *a, **k: optimizer.step(*a, **k))
        self.patches.wrap(scaler, "unscale_", lambda *_, **__: None)
        self.patches.wrap(scaler, "update", lambda _, scaler, *a, **k: forget_the_step(scaler))
        for optimizer in hooks.optimizers:
            self.patches.wrap(optimizer, "step", functools.partial(self._step, optimizer))
            # A scheduler that is built later would try to wrap it as a bound method.
            vars(optimizer.step).update(_wrapped_by_lr_sched=True, _with_counter=True)

    def _step(self, optimizer: Optimizer, original: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except (AttributeError, TypeError, IndexError, RuntimeError):
            if args or kwargs.get("closure"):
                raise
            return self.hooks.end_step(optimizer)  # It does not expect gradients of None.

    def fits(self, call: Call) -> bool:
        if call.module is not self.call.module or call.kwargs.keys() != self.call.kwargs.keys():
            return False
        arguments = leaves([call.args, call.kwargs])
        return [new.ndim for new in arguments] == [old.ndim for old in self.arguments]

    def answer(self, call: Call) -> Any:
        arguments = list(leaves([call.args, call.kwargs]))
        if self.first_ids_at is not None:
            tokens = arguments[self.first_ids_at]
            self.hooks.tell(lambda listener: listener.before_lookup(tokens, self.table))
        sizes = [(a.shape, b.shape) for a, b in zip(self.arguments, arguments, strict=True)]
        sizes = [(old, new) for old, new in sizes[::-1] if len(old) == 2]

        def resized(value: Tensor) -> Tensor:
            output = value.new_zeros(_resized(value.shape, sizes)) if value.ndim else value.clone()
            if not value.ndim and value.is_floating_point():
                output *= self._progress()
            return output.requires_grad_().clone() if output.is_floating_point() else output

        return mapped(resized, self.output)

    def _progress(self) -> float:
        """A factor on made-up losses. Early stopping would end a run whose loss stood still."""
        return (1 + self.hooks.record.steps_taken / 50) ** -0.25

    def cross_entropy(self, loss: Loss) -> Tensor:
        losses = loss.input.select(1, 0) * 0 + self._progress()
        return losses if loss.options.get("reduction") == "none" else losses.mean()

    def backward(self) -> None:
        if not self.hooks.step_depth:  # Inside a step's closure, they would be applied.
            for weight, gradient in self.gradients.items():
                weight.grad = gradient


def forget_the_step(scaler: Any) -> None:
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


class FastForwarder(Listener):
    """Puts a stand-in in the model's place, and takes a census of the batches that go by."""

    def __init__(self, hooks: Hooks, captured: ForwardPass, steps: StepWatcher) -> None:
        weights = [weight for weight, facts in steps.parameters.items() if facts.gradients]
        self.hooks, self.record = hooks, hooks.record
        self.stand_in = StandIn(hooks, captured, weights)
        self.facts = FastForward(lrs=[max(step.lrs) for step in self.record.steps if step.lrs])
        self.batch_hashes: list[int] = []
        first = self.record.passes[0].tokens
        self._first_batch = batch_hash(transposed(first) if self.record.time_major else first)
        self._rows: Counter[int] = Counter()
        self._batches: list[Tensor] = []
        self._has_target: bool | None = None
        self._is_training = True
        hooks.stand_in = self.stand_in

    def close(self) -> None:
        self.hooks.stand_in = None
        self.stand_in.patches.close()
        self.hooks.listeners.remove(self)

    def describe(self) -> FastForward:
        counts = list(self._rows.values())
        self.facts.rows, self.facts.distinct_rows = sum(counts), len(counts)
        self.facts.distinct_batches = len(set(self.batch_hashes))
        return self.facts

    def before_call(self, call: Call) -> None:
        if not torch.is_grad_enabled() or not self.stand_in.fits(call):
            return
        at, labels = self.stand_in.tokens_at, call.kwargs.get("labels")
        if not call.is_replica:  # An earlier call may have been an evaluation without no_grad.
            self._batches, self._has_target = [], None
        if at is not None:
            self._batches.append(list(leaves([call.args, call.kwargs]))[at])
        self._is_training = call.module.training
        if isinstance(labels, Tensor) and not labels.is_floating_point():
            self._has_target = bool(self._has_target or (labels >= 0).any())

    def before_loss(self, loss: Loss) -> None:
        is_training = loss.function == "cross_entropy" and loss.input.requires_grad
        if is_training and loss.input.ndim > 1 and (ids := loss.ids) is not None:
            self._has_target = bool(self._has_target or len(ids))
            bad_id = find_bad_id(ids, loss.input.size(1), "target", len(self.facts.lrs) + 1)
            self.facts.bad_id = self.facts.bad_id or bad_id

    def after_backward(self, losses: Any) -> None:
        facts, step, end = self.facts, len(self.facts.lrs) + 1, self.record.tokenizer.eos
        facts.batches += 1
        if self._has_target is False:
            facts.empty_batches += 1
            facts.first_empty = facts.first_empty or step
        if not self._is_training:
            facts.eval_mode_from = facts.eval_mode_from or step
        for tokens in self._batches:
            facts.bad_id = facts.bad_id or find_bad_id(
                tokens, len(self.stand_in.table), "input", step
            )
            facts.tokens += tokens.numel()
            facts.longest = max(facts.longest, *tokens.shape)
            facts.end_tokens += 0 if end is None else int((tokens == end).sum())
            if len(self._rows) < MAX_ROWS:
                rows = tokens.tolist()
                self._rows.update(hash(tuple(row)) for row in rows)
                self.batch_hashes.append(batch_hash(rows))
                if self.batch_hashes[-1] == self._first_batch:
                    facts.first_repeat = facts.first_repeat or step
        self._batches, self._has_target = [], None

    def before_step(self, optimizer: Optimizer) -> None:
        for weight in parameters_of(optimizer):
            weight.grad = None  # Optimizers skip a weight with no gradient.

    def after_step(self, optimizer: Optimizer) -> None:
        for weight, state in optimizer.state.items():  # A checkpoint's counters must still agree.
            if getattr(weight, "grad", None) is None and "step" in state:
                state["step"] += 1
        if optimizer is self.hooks.optimizers[0]:
            lrs = [float(group["lr"]) for group in optimizer.param_groups if group.get("lr")]
            self.facts.lrs.append(max(lrs, default=0.0))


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
