"""Dynamic loss scaling, which keeps fp16 gradients from underflowing or overflowing."""

from typing import Any

from stoker.config.settings import LossScaleSettings


class LossScaler:
    """As in Megatron: overflows halve the scale, and `window` steps without one double it."""

    def __init__(self, settings: LossScaleSettings, enabled: bool) -> None:
        self.settings, self.enabled = settings, enabled
        self.value = settings.initial if enabled else 1.0
        self.clean_steps = self.overflows = self.overflows_in_a_row = 0

    @property
    def overflow_is_expected(self) -> bool:
        """Whether the loss scale could be the cause of a non-finite gradient."""
        return self.enabled and (self.value > self.settings.minimum or not self.settings.dynamic)

    def update(self, overflowed: bool) -> None:
        self.overflows_in_a_row = self.overflows_in_a_row + 1 if overflowed else 0
        if not (self.enabled and self.settings.dynamic):
            return
        self.clean_steps = 0 if overflowed else self.clean_steps + 1
        self.overflows += overflowed
        if overflowed and self.overflows >= self.settings.hysteresis:
            self.value = max(self.value / 2, self.settings.minimum)
        elif not overflowed and self.clean_steps % self.settings.window == 0:
            self.value, self.overflows = 2 * self.value, 0

    def state_dict(self) -> dict[str, Any]:
        names = "value", "clean_steps", "overflows"
        return {name: getattr(self, name) for name in names} if self.enabled else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # With automatic precision, a run may resume in fp16 from another precision, or back.
        if self.enabled and self.settings.dynamic:
            vars(self).update(state)
