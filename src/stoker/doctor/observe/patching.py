"""Monkey-patching whose errors never reach the script, and hooks on the import of a library."""

import contextlib
import functools
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


class Patches(contextlib.ExitStack):
    """A set of monkey-patches. Closing it undoes them all."""

    def __init__(self, problems: list[str] | None = None) -> None:
        super().__init__()
        self.problems = [] if problems is None else problems
        self.seconds = 0.0  # spent observing
        self._observing = threading.local()
        self._made: list[tuple[Any, str, Any, Any]] = []  # owner, name, original, wrapper

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """`around` takes the original function, then its arguments."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        is_inherited = name not in vars(owner)
        setattr(owner, name, wrapper)
        self._made.append((owner, name, original, wrapper))
        if is_inherited:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, original)

    @contextlib.contextmanager
    def lifted(self, *owners: Any) -> Iterator[None]:
        """Puts the owners' own functions back for a while, for code that knows them by identity."""
        made = [p for p in self._made if p[0] in owners and getattr(p[0], p[1]) is p[3]]
        try:
            for owner, name, original, _ in made:
                setattr(owner, name, original)
            yield
        finally:
            for owner, name, _, wrapper in made:
                setattr(owner, name, wrapper)

    def after_import(self, name: str, action: Callable[[ModuleType], None]) -> None:
        after_import(name, action)
        self.callback(_stop_waiting, name, action)

    def wrap_everywhere(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Also reaches the modules that have already imported the function, under any name."""
        original = getattr(owner, name)
        for module in list(sys.modules.values()):
            for alias, value in list(getattr(module, "__dict__", {}).items()):
                if value is original:
                    self.wrap(module, alias, around)

    def after(self, owner: Any, name: str, observe: Callable[..., None]) -> None:
        """`observe` takes the result, then the arguments."""

        def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            with self.observing():
                observe(result, *args, **kwargs)
            return result

        self.wrap(owner, name, around)

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """Surrounds the doctor's own work, to time it and to keep its errors from the script."""
        start, was_observing = time.perf_counter(), getattr(self._observing, "is_on", False)
        self._observing.is_on = True
        try:
            yield
        except Exception:
            if (problem := traceback.format_exc()) not in self.problems:
                self.problems.append(problem)
        finally:
            self._observing.is_on = was_observing
            self.seconds += 0 if was_observing else time.perf_counter() - start


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
        return
    if not _waiting:
        sys.meta_path.insert(0, _Finder())
    _waiting.setdefault(name, []).append(action)


def _stop_waiting(name: str, action: Callable[[ModuleType], None]) -> None:
    if action in _waiting.get(name, ()):
        _waiting[name].remove(action)
    if not any(_waiting.values()):
        _waiting.clear()
        sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _Finder)]


class _Finder:
    def __init__(self) -> None:
        self._asking: set[str] = set()  # Guards against finders that call us back.

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not _waiting.get(name) or name in self._asking:
            return None
        self._asking.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._asking.discard(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        actions = _waiting[module.__spec__.name]
        self._loader.exec_module(module)
        while actions:
            actions.pop(0)(module)
