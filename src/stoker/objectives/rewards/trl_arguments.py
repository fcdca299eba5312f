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
from typing import Any, NamedTuple

from stoker.i18n import Message
from stoker.runs.folder import RunFolder


class Answer(NamedTuple):
    """One sample, as a reward sees it."""

    place: str  # where its prompt is in the user's file
    columns: Mapping[str, Any]  # the `prompt`, the right `answer`, and the whole `row`
    text: str  # without special tokens
    ids: list[int]
    raw_text: str  # with special tokens, and with the reasoning tag that the prompt opened, if any
    after_reasoning: str


@dataclass
class TrainerState:
    """A stand-in for Transformers' class of this name, which takes seconds to import."""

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
    run: RunFolder | None = None

    @property
    def log_history(self) -> list[dict[str, Any]]:
        return self.run.metrics() if self.run else []


@dataclass
class RewardContext:
    """What rewards are told of the run, and what they log, while they score one rank's answers."""

    trainer_state: TrainerState
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extras: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        """The values go to JSON files, so any that JSON cannot hold become text."""
        listed = values.tolist() if hasattr(values, "tolist") else list(values)
        self.extras[str(column)] += json.loads(json.dumps(listed, default=str), parse_constant=str)

    def extras_of(self, index: int) -> dict[str, Any]:
        return {name: values[index] for name, values in self.extras.items() if index < len(values)}


# Returns a score for each answer, or a future of those scores.
ScoreFunction = Callable[[Sequence[Answer], RewardContext], Any]


def with_trl_arguments(function: Callable[..., Any]) -> ScoreFunction:
    """Adapts a user's function. An `async` one gives a future, so that several can run at once."""
    parameters = inspect.signature(function).parameters
    takes_kwargs = any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def score(answers: Sequence[Answer], context: RewardContext) -> Any:
        # The function gets a copy, since it may change its arguments.
        arguments: dict[str, Any] = copy.deepcopy(_columns(answers))
        arguments |= {n: getattr(context, n) for n in ("trainer_state", "log_metric", "log_extra")}
        kwargs = {
            name: value for name, value in arguments.items() if takes_kwargs or name in parameters
        }
        for name, parameter in parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if not is_variadic and parameter.default is parameter.empty and name not in kwargs:
                raise TypeError(
                    Message(
                        "it takes {name!r}, and is given only {arguments}",
                        name=name,
                        arguments=", ".join(arguments),
                    )
                )
        result = function(**kwargs)
        if not inspect.isawaitable(result):
            return result
        return asyncio.run_coroutine_threadsafe(_awaited(result), event_loop())

    return score


def _columns(answers: Sequence[Answer]) -> dict[str, list[Any]]:
    """As in TRL, the completion of a list of messages is itself a list of one message."""
    rows = [answer.columns["row"] for answer in answers]
    prompts = [answer.columns["prompt"] for answer in answers]
    completions = [
        answer.text if isinstance(prompt, str) else [{"role": "assistant", "content": answer.text}]
        for answer, prompt in zip(answers, prompts, strict=True)
    ]
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row.get(name) for row in rows] for name in names}
    ids = [answer.ids for answer in answers]
    return columns | {"prompts": prompts, "completions": completions, "completion_ids": ids}


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One event loop for all steps, since an async client is bound to the loop that first ran it.

    The loop has its own thread, because a notebook's thread already runs a loop.
    """
    loop = asyncio.new_event_loop()

    def run() -> None:
        while not loop.is_closed():
            # A task that raises one of these stops the loop, and its caller would wait for ever.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run, name="stoker-rewards", daemon=True).start()
    return loop
