"""Turning Ctrl-C, SIGTERM, SIGHUP and Slurm's warning, SIGUSR1, into a request to save and stop."""

import signal
import threading
from types import FrameType
from typing import Any

from stoker.objectives.rewards.functions import interrupt, is_reward_running

# After a request to stop, a reward may run this long. Launchers kill after about 30 seconds.
REWARD_SECONDS = 5.0
# Wakes the main thread to interrupt a hanging reward. By default SIGURG is ignored, so it is safe.
REMINDER = signal.SIGURG


class StopRequest:
    """While in use, the first signal is only noted. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.signal = 0
        self._previous: dict[signal.Signals, Any] = {}
        self._ended = threading.Event()

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            signals = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
                signals.append(signal.SIGHUP)
            if signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:  # Keep the caller's handler.
                signals.append(signal.SIGUSR1)
            self._previous = {number: signal.signal(number, self._note) for number in signals}
            self._previous[REMINDER] = signal.signal(REMINDER, self._end_long_reward)
            threading.Thread(target=self._remind, args=[threading.get_ident()], daemon=True).start()
        return self

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.signal == number == signal.SIGINT:
            interrupt(frame, after_seconds=0)  # If a reward is running, end it and save.
            raise KeyboardInterrupt
        self.signal = number

    def _remind(self, main_thread: int) -> None:
        """A run stops at the end of a step, which never comes if a reward hangs."""
        while not self._ended.wait(REWARD_SECONDS / 10):
            if self.signal and is_reward_running():
                signal.pthread_kill(main_thread, REMINDER)

    def _end_long_reward(self, number: int, frame: FrameType | None) -> None:
        if self.signal:
            interrupt(frame, REWARD_SECONDS)

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        for number, handler in self._previous.items():
            signal.signal(number, handler)
