"""Which of the user's functions make the batch, the targets and a hand-set learning rate.

No hook reaches them, so for one step the user's own functions are traced, as a debugger would.
"""

import sys
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .calls import looks_like_positions
from .hooks import Hooks, Listener, Loss
from .places import Place, frames, is_users
from .tensors import leaves

TRACED_STEPS, KEPT_RETURNS = 1, 4096


class OriginWatcher(Listener):
    def __init__(self, hooks: Hooks) -> None:
        self.hooks, self.places = hooks, hooks.record.places
        self._ids: list[tuple[Place, Tensor]] = []
        self._numbers: dict[float, Place] = {}
        self._inputs_address = 0
        self._loss_maker: Place | None = None
        self._lr: Any = None
        self._line: Place | None = None  # the user's latest
        self._lr_line: Place | None = None
        self._is_on = False
        hooks.patches.callback(self.stop)

    def stop(self) -> None:
        if self._is_on:
            sys.settrace(None)
            for frame in frames():
                frame.f_trace = None
        self._is_on, self._ids = False, []

    def after_step(self, optimizer: Optimizer) -> None:
        if self.hooks.record.steps_taken > TRACED_STEPS:
            self.stop()
        elif sys.gettrace() is None:  # Otherwise a debugger needs it.
            self._is_on, self._lr = True, optimizer.param_groups[0].get("lr")
            for frame in frames():
                frame.f_trace = self._trace if is_users(frame.f_code.co_filename) else None
            sys.settrace(self._trace)

    def _trace(self, frame: Any, event: str, value: Any) -> Any:
        if not is_users(frame.f_code.co_filename) or self.hooks.stack:
            return None
        lr = self.hooks.optimizers[0].param_groups[0].get("lr")
        if lr is not self._lr:
            self._lr, self._lr_line = lr, self._lr_line or self._line
        self._line = place = Place(frame.f_code.co_filename, frame.f_lineno)
        if event == "return" and type(value) is float:
            self._numbers.setdefault(value, place)
        elif event == "return" and isinstance(value, Tensor | tuple | list | dict):
            with self.hooks.patches.observing():
                if isinstance(value, Tensor) and value.requires_grad and not value.ndim:
                    self._loss_maker = self._loss_maker or place
                ids = [(place, t) for t in leaves(value, 2) if not t.is_floating_point()]
                self._ids += ids[: KEPT_RETURNS - len(self._ids)]
        return self._trace

    def _maker_of(self, ids: Tensor) -> Place | None:
        """Finds the first function that returned these very values, in any shape."""
        values = ids.flatten().cpu()
        alike = ((place, t) for place, t in self._ids if t.numel() == len(values))
        return next((place for place, t in alike if t.flatten().to(values).equal(values)), None)

    def before_lookup(self, ids: Tensor, table: Tensor) -> None:
        if self._ids and self.places.batch is None and not looks_like_positions(ids):
            self.places.batch = self._maker_of(ids) or self._ids[-1][0]
            self._inputs_address = ids.data_ptr()

    def before_loss(self, loss: Loss) -> None:
        if self._ids and self.places.targets is None and loss.target is not None:
            # Targets that the loss has only shifted are still the batch's, if that masked them.
            ids = loss.ids
            is_masked = ids is not None and len(ids) < loss.target.numel()
            has_a_mask = any((tensor < 0).any() for _, tensor in self._ids[-8:])
            by_mask = self.places.batch if is_masked and has_a_mask else None
            # If the batch has other targets, it is the loss that has picked the inputs.
            made = {t.data_ptr() for place, t in self._ids if place == self.places.batch}
            if loss.target.data_ptr() != self._inputs_address or len(made) < 2:
                self.places.targets = self._maker_of(loss.target) or by_mask

    def before_backward(self, losses: Any) -> None:
        # A log_softmax inside the model is not where a hand-written loss is made.
        calls = self.hooks.record.loss_calls
        if self._loss_maker and all(
            call.is_in_a_module and call.function == "log_softmax" for call in calls
        ):
            self.places.loss = self._loss_maker

    def before_step(self, optimizer: Optimizer) -> None:
        lr = optimizer.param_groups[0].get("lr")
        maker = self._numbers.get(lr) if type(lr) is float else None
        self.places.scheduler = self.places.scheduler or maker or self._lr_line
