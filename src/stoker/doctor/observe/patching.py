"""Monkey-patching whose errors never reach the script, and hooks on the import of a library."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


class Patches(contextlib.ExitStack):
    """A set of monkey-patches. Closing it undoes them all."""

    def __init__(self) -> None:
        super().__init__()
        self.problems: list[str] = []

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """`around` takes the original function, then its arguments."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        setattr(owner, name, wrapper)
        self.callback(setattr, owner, name, original)

    def after(self, owner: Any, name: str, observe: Callable[..., None]) -> None:
        """`observe` takes the result, then the arguments."""

        def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            with self.recording_errors():
                observe(result, *args, **kwargs)
            return result

        self.wrap(owner, name, around)

    @contextlib.contextmanager
    def recording_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if (problem := traceback.format_exc()) not in self.problems:
                self.problems.append(problem)


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
        return
    if not _waiting:
        sys.meta_path.insert(0, _Finder())
    _waiting.setdefault(name, []).append(action)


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
