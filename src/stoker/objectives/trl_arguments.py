"""Calling a reward function as TRL's `GRPOTrainer` calls it."""

import asyncio
import contextlib
import copy
import functools
import inspect
import json
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


class Answer(NamedTuple):
    """One sample, as a reward sees it."""

    place: str
    told: Mapping[str, Any]  # the store's `prompt`, `answer` and `row`
    text: str  # without special tokens
    ids: list[int]
    whole: str  # with them, and after the reasoning's opening tag if the prompt wrote it
    after_reasoning: str


@dataclass
class TrainerState:
    """The fields of Transformers' class of this name, which takes seconds to import."""

    global_step: int = 0  # steps finished
    max_steps: int = 0
    epoch: float = 0.0
    num_train_epochs: int = 0
    num_input_tokens_seen: int = 0
    train_batch_size: int = 0
    logging_steps: int = 1
    eval_steps: int = 0
    save_steps: int = 0
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True
    metrics_file: Path | None = None

    @property
    def log_history(self) -> list[dict[str, Any]]:
        if not (self.metrics_file and self.metrics_file.exists()):
            return []
        *lines, _unfinished = self.metrics_file.read_text("utf-8").split("\n")
        return [json.loads(line) for line in lines]


@dataclass
class RewardContext:
    """What rewards are told of the run, and what they log, while they score one rank's answers."""

    trainer_state: TrainerState
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extras: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        """They go to JSON files, so whatever JSON lacks becomes text."""
        listed = values.tolist() if hasattr(values, "tolist") else list(values)
        self.extras[str(column)] += json.loads(json.dumps(listed, default=str), parse_constant=str)

    def extras_of(self, number: int) -> dict[str, Any]:
        return {name: each[number] for name, each in self.extras.items() if number < len(each)}


Scorer = Callable[[Sequence[Answer], RewardContext], Any]


def with_trl_arguments(function: Callable[..., Any]) -> Scorer:
    """An `async` function gives a future, so that several can wait for their judges at once."""
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    def score(answers: Sequence[Answer], context: RewardContext) -> Any:
        # A copy, since a function may change its arguments.
        arguments: dict[str, Any] = copy.deepcopy(_columns(answers))
        arguments |= {n: getattr(context, n) for n in ("trainer_state", "log_metric", "log_extra")}
        taken = {
            name: value for name, value in arguments.items() if takes_any or name in parameters
        }
        for name, each in parameters.items():
            is_one = each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
            if is_one and each.default is each.empty and name not in taken:
                raise TypeError(f"it takes {name!r}, and is given only {', '.join(arguments)}")
        result = function(**taken)
        if not inspect.isawaitable(result):
            return result
        return asyncio.run_coroutine_threadsafe(_awaited(result), event_loop())

    return score


def _columns(answers: Sequence[Answer]) -> dict[str, list[Any]]:
    """An answer to a list of messages is a list of one message."""
    rows = [each.told["row"] for each in answers]
    prompts = [each.told["prompt"] for each in answers]
    completions = [
        each.text if isinstance(prompt, str) else [{"role": "assistant", "content": each.text}]
        for each, prompt in zip(answers, prompts, strict=True)
    ]
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row.get(name) for row in rows] for name in names}
    ids = [each.ids for each in answers]
    return columns | {"prompts": prompts, "completions": completions, "completion_ids": ids}


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One for all steps, since a client or a semaphore belongs to the loop that first used it.

    It has its own thread, because a notebook's thread already runs a loop.
    """
    loop = asyncio.new_event_loop()

    def run() -> None:
        while not loop.is_closed():
            # These two stop a loop, and would leave the caller waiting for its task's exception.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run, name="stoker-rewards", daemon=True).start()
    return loop
