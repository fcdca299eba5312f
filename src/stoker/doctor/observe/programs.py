"""Stopping a child program that is not known to be harmless. One that does nothing runs instead.

These are the four ways in which Python starts a program. `subprocess`, `multiprocessing`,
`asyncio`, `os.popen` and `os.spawn*` build on them.
"""

# This is loaded before pathlib.
# ruff: noqa: PTH109, PTH118
import _posixsubprocess
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from .commands import Judge
from .overlay import Overlay
from .patching import Patches
from .stops import Stops

_SHELL = "/bin/sh"
_NOTHING = [_SHELL, "-c", ":"]
_BOOT = f"{__file__.rpartition('/')[0]}/boot"


def install(overlay: Overlay, stops: Stops) -> None:
    guard, wrap = _Guard(overlay, stops), Patches().wrap
    wrap(_posixsubprocess, "fork_exec", guard.fork_exec)
    if hasattr(subprocess := sys.modules.get("subprocess"), "_fork_exec"):
        wrap(subprocess, "_fork_exec", guard.fork_exec)
    wrap(os, "system", guard.system)
    for name in ("execve", "posix_spawn", "posix_spawnp"):
        wrap(os, name, guard.execute)
    wrap(os, "execv", lambda _, path, args: os.execve(path, args, os.environ))


class _Guard:
    def __init__(self, overlay: Overlay, stops: Stops) -> None:
        self._overlay, self._stops = overlay, stops
        self._ours = {k: v for k, v in os.environ.items() if k.startswith("STOKER_DOCTOR_")}

    def fork_exec(self, original: Any, args: Any, candidates: Any, *rest: Any) -> Any:
        close, keep, folder, pairs, *others = rest
        given = None if pairs is None else dict(pair.split(b"=", 1) for pair in pairs)
        environment = self._with_the_sandbox(given)
        folder_name = os.path.join(os.getcwd(), os.fsdecode(folder or ""))
        found = [c for c in candidates if _can_run(os.path.join(folder_name, os.fsdecode(c)))]
        # A program that is not there fails as it always does.
        if found and not self._allows([found[0], *args[1:]], environment, folder_name):
            args, candidates, folder = _NOTHING, (_SHELL.encode(),), None
        pairs = [os.fsencode(f"{name}={value}") for name, value in environment.items()]
        return original(args, candidates, close, keep, folder, pairs, *others)

    def system(self, original: Any, command: Any) -> Any:
        environment = self._with_the_sandbox(None)
        if not self._allows([_SHELL, "-c", command], environment, os.getcwd()):
            return original(":")
        lost = [f"{k}={v}" for k, v in environment.items() if os.environ.get(k) != v]
        return original(f"export {shlex.join(lost)}; {os.fsdecode(command)}" if lost else command)

    def execute(self, original: Any, path: Any, argv: Any, env: Any, **options: Any) -> Any:
        environment = self._with_the_sandbox(env)
        is_there = "/" not in os.fsdecode(path) or _can_run(path)
        if is_there and not self._allows([path, *argv[1:]], environment, os.getcwd()):
            path, argv = _SHELL, _NOTHING
        return original(path, argv, environment, **options)

    def _with_the_sandbox(self, given: Mapping[Any, Any] | None) -> dict[str, str]:
        """A Python child loads the sandbox even if the script gives it another environment."""
        pairs = (os.environ if given is None else given).items()
        environment = {os.fsdecode(name): os.fsdecode(value) for name, value in pairs} | self._ours
        if (path := environment.get("PYTHONPATH", "")).partition(":")[0] != _BOOT:
            environment["PYTHONPATH"] = f"{_BOOT}:{path}" if path else _BOOT
        return environment

    def _allows(self, command: Sequence[Any], environment: dict[str, str], folder: str) -> bool:
        words = list(map(os.fsdecode, command))
        if Judge(self._overlay.is_open_to_native_code, environment, folder).is_harmless(words):
            return True
        shown = shlex.join([words[0].rpartition("/")[2], *words[1:]])
        self._stops.add("program", words[2] if words[:2] == _NOTHING[:2] and words[2:] else shown)
        return False


def _can_run(path: Any) -> bool:
    """On the real disk, where a program that the script has deleted still is."""
    return bool(sys.modules["posix"].access(path, os.X_OK))
