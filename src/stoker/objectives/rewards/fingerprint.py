"""The code of a run's rewards: it runs only if the command names it, and a change is noticed."""

import ast
import contextlib
import dis
import functools
import hashlib
import inspect
import shlex
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

from stoker import console
from stoker.errors import StokerError
from stoker.i18n import tr
from stoker.outputs import reward_file
from stoker.runs.checkpoints import Checkpoints
from stoker.runs.folder import RunFolder

_CONSTANT_TYPES = (str, bytes, int, float, type(None))


def require_named_rewards(overrides: Mapping[str, Any], run: RunFolder) -> None:
    """A run's folder may come from anyone, so its config.yaml alone never makes a file run."""
    rewards = run.settings().grpo.reward or []
    files = [file for reward in rewards if (file := reward_file(reward))]
    if files and "grpo.reward" not in overrides:
        raise StokerError(
            "The run {path} takes its reward from {file}, and code runs only if the command names "
            "it. If you trust that file, add: --grpo.reward {rewards}",
            path=run.path,
            file=files[0],
            rewards=shlex.join(rewards),
        )


def reward_fingerprint(rewards: Sequence[str], functions: Sequence[Callable[..., Any]]) -> str:
    """Hashes the rewards' files and the functions passed in Python. Comments do not count."""
    paths = [Path(file).expanduser() for reward in rewards if (file := reward_file(reward))]
    parts: list[object] = [
        text for path in paths for text in _sources(path, path.resolve().parent, set())
    ]
    parts += [part for function in functions for part in _hashable_parts(function, set())]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def restart_best_if_changed(run: RunFolder, fingerprint: str) -> None:
    """Scores under two rewards cannot be compared, so a change clears the checkpoints' scores."""
    if run.reward_fingerprint() not in (None, fingerprint):
        for checkpoint in Checkpoints(run.checkpoints).all():
            if checkpoint.find_damage() is None:
                checkpoint.reset_validation()
        console.note(tr("The reward's code has changed, so the best checkpoint is chosen afresh."))
    run.update_record(reward_fingerprint=fingerprint)


def _sources(file: Path, root: Path, seen: set[Path]) -> Iterator[str]:
    """Yields the file's code, and that of the modules which it imports from its folder, `root`."""
    if file in seen or not file.is_file():
        return
    seen.add(file)
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # A broken module may be named but never imported.
        return
    yield ast.unparse(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                module = file.resolve().parents[level - 1] if level else root
                for part in filter(None, f"{package}.{alias.name}".split(".")):
                    module /= part
                    yield from _sources(module / "__init__.py", root, seen)
                    yield from _sources(module.with_name(f"{part}.py"), root, seen)


def _hashable_parts(value: Any, seen: set[int]) -> Iterator[object]:
    """Yields a function's code, with the constants and the functions of its module that it uses.

    Lists, dicts and objects are left out: they hold counters and clients, which change anyway.
    """
    if isinstance(value, _CONSTANT_TYPES):
        yield value
    elif isinstance(value, frozenset):
        yield sorted(map(repr, value))
    elif id(value) not in seen:
        if callable(value):
            seen.add(id(value))
        if isinstance(value, CodeType):
            # The source is preferred, since bytecode changes with Python's version.
            with contextlib.suppress(OSError, SyntaxError):
                yield ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(value))))
                if value.co_name != "<lambda>":  # A lambda's source line may hold a second lambda.
                    return
            yield value.co_code, value.co_names
        for part in _dependencies(value):
            yield from _hashable_parts(part, seen)


def _dependencies(value: Any) -> Sequence[Any]:
    """Returns the values that `value` directly depends on."""
    if isinstance(value, tuple):
        return value
    if isinstance(value, CodeType):
        return value.co_consts
    if isinstance(value, functools.partial):
        return value.func, *value.args, *sorted(value.keywords.items())
    if inspect.ismethod(value):
        return [value.__func__]
    if not inspect.isfunction(value):
        methods = vars(type(value)).values() if callable(value) else ()
        return [method for method in methods if inspect.isfunction(method)]
    code, module = value.__code__, value.__module__
    used = {name: value.__globals__.get(name) for name in _global_names(code)}
    used = {k: v for k, v in used.items() if getattr(v, "__module__", module) == module}
    for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            used[name] = cell.cell_contents
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):  # The function changes it.
            used.pop(instruction.argval, None)
    defaults = value.__defaults__, tuple((value.__kwdefaults__ or {}).items())
    return code, *defaults, *(used[name] for name in sorted(used) if used[name] is not None)


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a comprehension or an inner function
            yield from _global_names(constant)
