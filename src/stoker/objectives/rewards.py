"""Reward functions with TRL's signature: finding them, calling them, and checking what they say."""

import contextlib
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from stoker.config.settings import GrpoSettings
from stoker.errors import RewardError, RewardInterrupted, StokerError
from stoker.objectives.builtin_rewards import CHECKERS, Checker, pattern_reward
from stoker.objectives.interruption import Interrupted, interruptible
from stoker.objectives.trl_arguments import (
    Answer,
    RewardContext,
    Scorer,
    event_loop,
    with_trl_arguments,
)

FROM_PYTHON = "python:"
CHOICES = "exact_match, final_number, regex:PATTERN or FILE.py:FUNCTION"
SHOWN_CHARS = 400
LARGEST_REWARD = 1e30
_passed_in: ContextVar[Mapping[str, Callable[..., Any]]] = ContextVar("rewards")


class Reward(NamedTuple):
    name: str
    weight: float
    score: Scorer
    checker: Checker | None = None  # of a reward that needs the rows' keys


@contextlib.contextmanager
def naming_functions(rewards: Any) -> Iterator[Any]:
    """Settings are text, so a function that is passed in Python goes by a name during the run."""
    functions: dict[str, Callable[..., Any]] = {}

    def named(reward: Any) -> Any:
        if not callable(reward):
            return reward
        own = getattr(getattr(reward, "func", reward), "__name__", type(reward).__name__)
        name = FROM_PYTHON + own
        name += f"_{len(functions) + 1}" if name in functions else ""
        functions[name] = reward
        return name

    names = list(map(named, rewards)) if isinstance(rewards, list | tuple) else named(rewards)
    before = _passed_in.set(functions)
    try:
        yield names
    finally:
        _passed_in.reset(before)


def load_rewards(grpo: GrpoSettings) -> list[Reward]:
    """This runs the files that the user has named."""
    if not grpo.reward:
        raise StokerError(f"GRPO needs --grpo.reward: {CHOICES}.")
    weights = grpo.reward_weights or [1.0] * len(grpo.reward)
    if len(weights) != len(grpo.reward):
        raise StokerError(
            f"grpo.reward_weights has {len(weights)} value(s), for {len(grpo.reward)} reward(s)."
        )
    if not any(weights):
        raise StokerError("grpo.reward_weights are all 0, so there would be nothing to learn.")
    modules: dict[str, ModuleType] = {}
    rewards: list[Reward] = []
    for spec, weight in zip(grpo.reward, weights, strict=True):
        checker = None
        if name := _checker_name(spec):
            score = _by_keys(checker := CHECKERS[name]())
        else:
            name, score = _find(spec, modules)
        name += f"_{len(rewards) + 1}" if name in (each.name for each in rewards) else ""
        rewards.append(Reward(name, weight, score, checker))
    return rewards


def _checker_name(spec: str) -> str | None:
    name = spec.strip().lower().replace("-", "_")
    return name if name in CHECKERS else None


def _find(spec: str, modules: dict[str, ModuleType]) -> tuple[str, Scorer]:
    if spec.startswith("regex:"):
        return "regex", _by_pattern(spec.removeprefix("regex:"))
    if spec.startswith(FROM_PYTHON):
        name = spec.removeprefix(FROM_PYTHON)
        if (function := _passed_in.get({}).get(spec)) is None:
            raise StokerError(
                f"The run's reward, {name}, was passed in Python. To resume, call stoker.grpo "
                'with the same grpo={"reward": ...} again.'
            )
        return name, with_trl_arguments(function)
    file, _, name = f"{spec}:".rpartition(":") if spec.endswith(".py") else spec.rpartition(":")
    if not file.endswith(".py"):
        raise StokerError(f"grpo.reward: {spec!r} is none of {CHOICES}.")
    module = modules[file] = modules.get(file) or _import(Path(file).expanduser())
    if not callable(function := getattr(module, name, None)):
        own = [n for n, value in vars(module).items() if inspect.isfunction(value)]
        raise StokerError(f"{file} has no function {name!r}. It has: {', '.join(own) or 'none'}.")
    return name, with_trl_arguments(function)


def _import(file: Path) -> ModuleType:
    if not file.is_file():
        raise StokerError(f"grpo.reward: there is no file {file} in {Path.cwd()}.")
    spec: Any = importlib.util.spec_from_file_location(f"stoker_rewards_{file.stem}", file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if (folder := str(file.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # for the file's own helpers
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise StokerError(f"{file} cannot be imported: {_described(error)}") from error
    return module


def _by_keys(checker: Checker) -> Scorer:
    return lambda answers, context: [
        checker.score(answer.after_reasoning, answer.told["answer"]) for answer in answers
    ]


def _by_pattern(pattern: str) -> Scorer:
    score = pattern_reward(pattern)
    return lambda answers, context: [
        score(answer.whole, answer.after_reasoning) for answer in answers
    ]


def scores_of(
    rewards: Sequence[Reward], answers: Sequence[Answer], context: RewardContext
) -> list[list[float | None]]:
    """For each reward, its score of each answer. None says that it does not apply to a row."""
    if not answers:
        return []
    results = []
    for reward in rewards:
        with _blaming(reward, answers, context):
            results.append(reward.score(answers, context))
    scores = []
    for reward, result in zip(rewards, results, strict=True):
        with _blaming(reward, answers, context):
            values = _finished(result)
        scores.append(_checked(reward, values, answers))
    return scores


def _finished(result: Any) -> Any:
    return result.result() if isinstance(result, Future) else result


@contextlib.contextmanager
def _blaming(reward: Reward, answers: Sequence[Answer], context: RewardContext) -> Iterator[None]:
    """Whatever ends the reward's code, `exit()` included, becomes an error that names it."""
    try:
        try:
            with interruptible():
                yield
        except Interrupted:
            raise
        except BaseException as error:
            alone = (each for each in answers if _fails_alone(reward, each, context))
            raise _failure(
                reward, f"raised {_described(error)}", next(alone, answers[0])
            ) from error
    except Interrupted as stop:
        event_loop.cache_clear()  # The reward may be blocking it.
        raise RewardInterrupted(
            f"The reward {reward.name} had not returned after {stop} seconds when the run was "
            f"stopped{_place(stop.__context__)}. Give its calls a time limit."
        ) from None


def _checked(reward: Reward, result: Any, answers: Sequence[Answer]) -> list[float | None]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(answers):
        got = f"{len(values)} value(s)" if isinstance(values, list | tuple) else _short(values)
        problem = (
            f"returned {got} for {len(answers)} answers. It must give a list of one number each."
        )
        raise _failure(reward, problem, answers[0])
    for value, answer in zip(values, answers, strict=True):
        if value is not None and not _is_number(value):
            problem = (
                f"returned {_short(value)}. It must give a finite number, or None for no opinion."
            )
            raise _failure(reward, problem, answer)
    return [value if value is None else float(value) for value in values]


def _is_number(value: Any) -> bool:
    try:
        return not isinstance(value, str | bytes) and math.fabs(value) < LARGEST_REWARD
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


def _fails_alone(reward: Reward, answer: Answer, context: RewardContext) -> bool:
    try:
        with interruptible():
            _finished(reward.score([answer], context))
    except Interrupted:
        raise
    except BaseException:
        return True
    return False


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error)[:SHOWN_CHARS]}{_place(error)}."


def _place(error: BaseException | None) -> str:
    """The innermost line that is not ours or a library's."""
    elsewhere = (str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix, "<frozen")
    frames = traceback.extract_tb(error.__traceback__ if error else None)
    own = [frame for frame in frames if not frame.filename.startswith(elsewhere)]
    return f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""


def _failure(reward: Reward, problem: str, answer: Answer) -> RewardError:
    return RewardError(
        f"The reward {reward.name} {problem}\n  row     {answer.place}\n"
        f"  prompt  {_short(answer.told['prompt'])}\n  answer  {_short(answer.text)}"
    )


def _short(value: object) -> str:
    text = repr(value)
    return (
        text
        if len(text) <= SHOWN_CHARS
        else f"{text[: SHOWN_CHARS // 2]} ... {text[-SHOWN_CHARS // 2 :]}"
    )
