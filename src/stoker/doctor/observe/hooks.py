"""The one layer of hooks into a training loop. It tells its listeners what the script does.

The examination, the twins of `--prove` and the launches of `--resume` differ only in who listens.
"""

import contextlib
import functools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module

from .patching import Patches
from .places import Place, frames, users_place
from .record import Record
from .tensors import grad_scaler, parameters_of

WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
LOSS_FUNCTIONS = (
    *("cross_entropy", "nll_loss", "kl_div", "binary_cross_entropy_with_logits"),
    *("mse_loss", "l1_loss", "smooth_l1_loss"),
)
# Each function that clips, and the name of its limit.
CLIPS = {
    "clip_grad_norm_": "max_norm",
    "clip_grads_with_norm_": "max_norm",
    "clip_grad_value_": "clip_value",
}


@dataclass(eq=False)
class Call:
    """A module's call, with all that is needed to repeat it."""

    module: nn.Module  # For a replica of nn.DataParallel, this is the module that it copies.
    args: Any
    kwargs: Any
    is_replica: bool = False
    autocast: Callable[[], Any] = contextlib.nullcontext
    place: Place | None = None

    def repeat(self) -> Any:
        with self.autocast():
            return self.module(*self.args, **self.kwargs)


class Loss(NamedTuple):
    """A call of a loss function. log_softmax counts as one, with no target."""

    function: str
    input: Tensor
    target: Tensor | None
    options: dict[str, Any]

    @property
    def ids(self) -> Tensor | None:
        """The targets that are not ignored, if they are class ids."""
        if self.target is None or self.target.is_floating_point():
            return None
        return self.target[self.target != self.options.get("ignore_index", -100)]


class Listener:
    """An error in any of these methods is recorded, and never reaches the script."""

    def before_call(self, call: Call) -> None: ...
    def after_call(self, call: Call, output: Any) -> None: ...
    def before_lookup(self, ids: Tensor, table: Tensor) -> None: ...
    def on_dropout(self, probability: float, is_on: bool) -> None: ...
    def before_loss(self, loss: Loss) -> None: ...
    def after_loss(self, loss: Loss, result: Tensor) -> None: ...
    def before_backward(self, losses: Any) -> None: ...
    def after_backward(self, losses: Any) -> None: ...
    def before_clip(self, weights: list[Tensor], limit: float, by_value: bool) -> None: ...
    def before_step(self, optimizer: Optimizer) -> None: ...
    def after_step(self, optimizer: Optimizer) -> None: ...
    def after_scaler_update(self) -> None: ...
    def before_state_dict(self, module: nn.Module) -> None: ...
    def after_state_dict(self, state: Any) -> None: ...
    def before_save(self, contents: Any, is_safetensors: bool) -> None: ...
    def after_load(self, holder: nn.Module | Optimizer, state: Any, result: Any) -> None: ...


class StandIn(Protocol):
    """Takes the place of the model's work. See `fast_forward.py`."""

    def fits(self, call: Call) -> bool: ...
    def answer(self, call: Call) -> Any: ...
    def cross_entropy(self, loss: Loss) -> Tensor: ...
    def backward(self) -> None: ...


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stack: list[Call] = []
        self.is_paused = False


class Hooks:
    def __init__(self) -> None:
        self.record = Record()
        self.patches = Patches(self.record.problems)
        self.listeners: list[Listener] = []
        self.stand_in: StandIn | None = None
        self._is_in_backward = False  # for all threads, since autograd has its own
        self.optimizers: list[Optimizer] = []  # those that step, without any that they wrap
        self.scalers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.ending_thread: int | None = None  # Once it is set, all others stop at their next hook.
        self._step_frames: list[Any] = []
        self._thread = _Thread()  # nn.DataParallel calls each replica in a thread of its own.
        self._install()

    def _install(self) -> None:
        wrap, after = self.patches.wrap, self.patches.after
        # PyTorch's global forward hooks would do, but before 2.6 they hide keyword arguments.
        wrap(nn.Module, "_call_impl", self._call)
        after(nn.Module, "_replicate_for_data_parallel", _mark_replica)
        wrap(F, "embedding", self._lookup)
        after(F, "dropout", self._dropout)
        wrap(F, "scaled_dot_product_attention", self._attention)
        wrap(torch.jit, "script", self._script)
        for name in LOSS_FUNCTIONS:
            wrap(F, name, functools.partial(self._loss, name))
        for owner in (torch, Tensor):  # F.log_softmax calls the method.
            after(owner, "log_softmax", self._log_softmax)
        wrap(torch.autograd, "backward", self._backward)
        for name, keyword in CLIPS.items():
            if hasattr(nn.utils, name):
                wrap(nn.utils, name, functools.partial(self._clip, keyword))
        self.patches.callback(
            optimizer_module.register_optimizer_step_pre_hook(self._before).remove
        )
        self.patches.callback(
            optimizer_module.register_optimizer_step_post_hook(self._after).remove
        )
        after(grad_scaler(), "scale", lambda _, scaler, *a, **k: self.scalers.add(scaler))
        after(grad_scaler(), "update", self._scaler_updated)
        wrap(nn.Module, "state_dict", self._state_dict)
        wrap(torch, "save", functools.partial(self._save, "obj"))
        self.patches.after_import("safetensors.torch", self._watch_safetensors)
        for holder in (nn.Module, Optimizer):
            after(holder, "load_state_dict", self._loaded)
            after(holder, "zero_grad", lambda *_, **__: self.note_place("zero_grad"))

    @property
    def stack(self) -> list[Call]:
        """The calls under way in this thread, outermost first."""
        return self._thread.stack

    @property
    def paused(self) -> bool:
        return self._is_in_backward or self._thread.is_paused

    @property
    def step_depth(self) -> int:
        """How many optimizer steps are under way. One that has raised is off the stack."""
        if self._step_frames:
            running = set(map(id, frames()))
            self._step_frames = [frame for frame in self._step_frames if id(frame) in running]
        return len(self._step_frames)

    def model_calls(self) -> list[Call]:
        """Returns the calls under way, from the model inwards. A bare embedding has none."""
        calls = self.stack
        if calls and isinstance(calls[0].module, WRAPPERS):
            # Lightning sends training_step through the wrapper, disguised as the module's forward.
            calls = calls[2 if hasattr(calls[0].module.module, "training_step") else 1 :]
        return [call for call in calls if not isinstance(call.module, nn.Embedding)]

    def loss_scale(self) -> float | None:
        return next((scaler.get_scale() for scaler in self.scalers if scaler.is_enabled()), None)

    def clock(self) -> float:
        """The time in seconds, not counting what the doctor took."""
        return time.perf_counter() - self.patches.seconds

    def note_place(self, what: str) -> None:
        if not self.paused and getattr(self.record.places, what) is None:
            setattr(self.record.places, what, users_place())

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """Hides the doctor's own experiments from the listeners. Other threads stay watched."""
        was_paused, self._thread.is_paused = self._thread.is_paused, True
        try:
            yield
        finally:
            self._thread.is_paused = was_paused

    def tell(self, event: Callable[[Listener], None]) -> None:
        if self.ending_thread not in (None, threading.get_ident()):
            threading.Event().wait()
        for listener in tuple(self.listeners):
            if not self.paused and listener in self.listeners:  # One may dismiss the others.
                with self.patches.observing():
                    event(listener)

    def _call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.paused:
            return original(module, *args, **kwargs)
        source = vars(module).get("_stoker_source", module)
        call = Call(source, args, kwargs, is_replica=source is not module)
        if len(self.stack) < 3:  # It may be a model, inside its wrappers.
            call.place = users_place()
        self.tell(lambda listener: listener.before_call(call))
        self.stack.append(call)
        try:
            if self.stand_in is not None and self.stand_in.fits(call):
                output = self.stand_in.answer(call)
            else:
                output = original(module, *args, **kwargs)
        finally:
            self.stack.pop()
        self.tell(lambda listener: listener.after_call(call, output))
        return output

    def _lookup(
        self, original: Any, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        table = weight
        if self.stack and self.stack[-1].is_replica:
            table = getattr(self.stack[-1].module, "weight", weight)
        if input.numel():
            self.tell(lambda listener: listener.before_lookup(input, table))
        return original(input, weight, *args, **kwargs)

    def _dropout(
        self, result: Any, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> None:
        if p > 0:
            self.tell(lambda listener: listener.on_dropout(p, training))

    def _attention(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._dropout(None, None, args[4] if len(args) > 4 else kwargs.get("dropout_p", 0.0))
        mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
        if mask is None or type(mask) is Tensor:
            return original(*args, **kwargs)
        with self.patches.lifted(F):  # A subclass such as CausalBias asks which function it is in.
            return original(*args, **kwargs)

    def _script(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) < 3:  # It looks up names in its caller's frame, which is now further away.
            kwargs["_frames_up"] = kwargs.get("_frames_up", 0) + 2
        with self.patches.lifted(F, torch):
            return original(*args, **kwargs)

    def _loss(
        self, name: str, original: Any, input: Tensor, target: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if self.paused or not input.numel():
            return original(input, target, *args, **kwargs)
        takes_ids = name in ("cross_entropy", "nll_loss") and len(args) > 2
        loss = Loss(name, input, target, kwargs | ({"ignore_index": args[2]} if takes_ids else {}))
        self.tell(lambda listener: listener.before_loss(loss))
        if self.stand_in is not None and name == "cross_entropy" and input.ndim > 1:
            return self.stand_in.cross_entropy(loss)
        result = original(input, target, *args, **kwargs)
        self.tell(lambda listener: listener.after_loss(loss, result))
        return result

    def _log_softmax(self, result: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> None:
        if input.requires_grad:
            loss = Loss("log_softmax", input, None, {})
            self.tell(lambda listener: listener.after_loss(loss, result))

    def _backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if self.paused:  # Reentrant activation checkpointing calls it again from inside.
            original(tensors, *args, **kwargs)
            return
        self.note_place("backward")
        if dist.is_available() and dist.is_initialized():
            self.record.rank, self.record.ranks = dist.get_rank(), dist.get_world_size()
        self.tell(lambda listener: listener.before_backward(tensors))
        if self.stand_in is not None:
            self.stand_in.backward()
        else:
            self._is_in_backward = True
            try:
                original(tensors, *args, **kwargs)
            finally:
                self._is_in_backward = False
        self.tell(lambda listener: listener.after_backward(tensors))

    def _clip(self, keyword: str, original: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        weights = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        limit, by_value = args[0] if args else kwargs.get(keyword, 0), keyword == "clip_value"
        self.note_place("clip")
        self.tell(lambda listener: listener.before_clip(weights, float(limit), by_value))
        return original(weights if self.stand_in is None else weights[:1], *args, **kwargs)

    def _before(self, optimizer: Optimizer, *_: object) -> None:
        self._step_frames.append(sys._getframe(1))
        if self.step_depth > 1 or self.paused:  # A wrapping optimizer is stepping its inner one.
            return
        self.note_place("step")
        if optimizer not in self.optimizers:
            self._enrol(optimizer)
        self.tell(lambda listener: listener.before_step(optimizer))

    def _enrol(self, optimizer: Optimizer) -> None:
        weights = set(parameters_of(optimizer))
        for index, earlier in enumerate(self.optimizers):
            if weights == set(parameters_of(earlier)):
                self.optimizers[index] = optimizer
                self.record.rebuilt_at.append(self.record.steps_taken + 1)
                return
        self.optimizers.append(optimizer)

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        if self.step_depth == 1 and not self.paused:
            self.end_step(optimizer)
        del self._step_frames[-1:]

    def end_step(self, optimizer: Optimizer) -> None:
        self.record.steps_taken += optimizer is self.optimizers[0]
        self.tell(lambda listener: listener.after_step(optimizer))

    def _scaler_updated(self, result: object, scaler: Any, *args: Any, **kwargs: Any) -> None:
        if scaler.is_enabled():
            self.tell(lambda listener: listener.after_scaler_update())

    def _state_dict(self, original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if "destination" in kwargs:  # Its parent is asking.
            return original(module, *args, **kwargs)
        self.tell(lambda listener: listener.before_state_dict(module))
        state = original(module, *args, **kwargs)
        self.tell(lambda listener: listener.after_state_dict(state))
        return state

    def _watch_safetensors(self, module: Any) -> None:
        self.patches.wrap_everywhere(module, "save_file", functools.partial(self._save, "tensors"))

    def _save(self, keyword: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        contents = args[0] if args else kwargs.get(keyword)
        self.tell(lambda listener: listener.before_save(contents, keyword == "tensors"))
        return original(*args, **kwargs)

    def _loaded(self, result: Any, holder: Any, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        self.note_place("load")
        if getattr(result, "missing_keys", None) and result.unexpected_keys:
            self.record.mismatched_keys = [result.missing_keys[0], result.unexpected_keys[0]]
        self.tell(lambda listener: listener.after_load(holder, state_dict, result))


def _mark_replica(replica: nn.Module, source: nn.Module) -> None:
    vars(replica)["_stoker_source"] = source
