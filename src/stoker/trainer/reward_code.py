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
from stoker.checkpoint.checkpoints import Checkpoints
from stoker.console import tr
from stoker.errors import StokerError
from stoker.outputs import reward_file
from stoker.trainer.run_folder import RunFolder

_PLAIN = (str, bytes, int, float, type(None))


def require_named_rewards(given: Mapping[str, Any], run: RunFolder) -> None:
    """A run's folder may come from anyone, so its config.yaml alone never makes a file run."""
    saved = run.settings().grpo.reward or []
    if "grpo.reward" not in given and (code := [file for r in saved if (file := reward_file(r))]):
        raise StokerError(
            f"The run {run.path} takes its reward from {code[0]}, and code runs only if the "
            f"command names it. If you trust that file, add: --grpo.reward {shlex.join(saved)}"
        )


def reward_fingerprint(rewards: Sequence[str], functions: Sequence[Callable[..., Any]]) -> str:
    """Of the rewards' files and of the functions passed in Python. Comments do not count."""
    paths = [Path(file).expanduser() for reward in rewards if (file := reward_file(reward))]
    parts: list[object] = [
        text for path in paths for text in _sources(path, path.resolve().parent, set())
    ]
    parts += [part for function in functions for part in _described(function, set())]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def restart_best_if_changed(run: RunFolder, fingerprint: str) -> None:
    """Scores under two rewards cannot be compared, so the checkpoints give up their old ones."""
    if run.reward_fingerprint() not in (None, fingerprint):
        for checkpoint in Checkpoints(run.checkpoints).all():
            if checkpoint.damage() is None:
                afresh = {"best_loss": None, "since_best": 0, "first_loss": None}
                validation = checkpoint.state()["validation"] | afresh
                checkpoint.amend({"val_loss": None, "validation": validation})
        console.note(
            tr(
                "The reward's code has changed, so the best checkpoint is chosen afresh.",
                "奖励的代码已改变，因此重新开始挑选最好的检查点。",
            )
        )
    run.amend(reward_fingerprint=fingerprint)


def _sources(file: Path, root: Path, seen: set[Path]) -> Iterator[str]:
    """The file's code, and that of the modules which it imports from its folder, `root`."""
    if file in seen or not file.is_file():
        return
    seen.add(file)
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # in a module that is named but never imported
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


def _described(value: Any, seen: set[int]) -> Iterator[object]:
    """A function's code, with the constants and the functions of its module that it uses.

    Lists, dicts and objects are left out: they hold counters and clients, which change anyway.
    """
    if isinstance(value, _PLAIN):
        yield value
    elif isinstance(value, frozenset):
        yield sorted(map(repr, value))
    elif id(value) not in seen:
        if callable(value):
            seen.add(id(value))
        if isinstance(value, CodeType):
            with contextlib.suppress(OSError, SyntaxError):  # The source outlasts a new Python.
                yield ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(value))))
                if value.co_name != "<lambda>":  # Its line may hold another one too.
                    return
            yield value.co_code, value.co_names
        for part in _parts(value):
            yield from _described(part, seen)


def _parts(value: Any) -> Sequence[Any]:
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
    used = {name: value.__globals__.get(name) for name in _names(code)}
    used = {k: v for k, v in used.items() if getattr(v, "__module__", module) == module}
    for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            used[name] = cell.cell_contents
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):  # a counter, and no constant
            used.pop(instruction.argval, None)
    defaults = value.__defaults__, tuple((value.__kwdefaults__ or {}).items())
    return code, *defaults, *(used[name] for name in sorted(used) if used[name] is not None)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a comprehension or an inner function
            yield from _names(constant)
