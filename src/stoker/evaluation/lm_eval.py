"""Running lm-eval's tasks, with our model answering as their Hugging Face back end does."""

import difflib
import glob
import itertools
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, handle_non_serializable, make_disjoint_window

from stoker import console
from stoker.data.examples.packing import Group
from stoker.data.examples.templates import stop_ids
from stoker.data.tokenizer.base import Tokenizer
from stoker.errors import StokerError
from stoker.evaluation.likelihood import (
    Likelihoods,
    LikelihoodScorer,
    encode_continuations,
    prefix_id,
    truncated_example,
)
from stoker.i18n import Message, tr
from stoker.inference.generate import generate
from stoker.inference.sampling import Sampling
from stoker.inference.text_generator import TextStream

TRANSFORMERS_TOP_K = 50  # A task that samples gets this default from Transformers.

OUR_NAMES = {
    "acc,none": "accuracy",
    "acc_stderr,none": "accuracy_stderr",
    "acc_norm,none": "accuracy_norm",
    "acc_norm_stderr,none": "accuracy_norm_stderr",
}


class StokerLM(LM):
    """Implements lm-eval's model interface."""

    def __init__(
        self,
        scorer: LikelihoodScorer,
        tokenizer: Tokenizer,
        seq_len: int,
        seed: int = 0,
        max_new_tokens: int | None = None,
    ) -> None:
        super().__init__()
        self.scorer, self.tokenizer, self.seq_len = scorer, tokenizer, seq_len
        self.seed, self.max_new_tokens = seed, max_new_tokens
        self.truncated_prompts = 0
        self.has_started = False

    def loglikelihood(self, requests: Sequence[Instance]) -> list[tuple[float, bool]]:
        groups = []
        # The choices of one question are consecutive requests.
        for prompt, choices in itertools.groupby(requests, lambda request: request.args[0]):
            continuations = [request.args[1] for request in choices]
            context, endings = encode_continuations(self.tokenizer, prompt, continuations)
            self.truncated_prompts += len(context) + max(map(len, endings)) > self.seq_len + 1
            groups.append([truncated_example(context, ending, self.seq_len) for ending in endings])
        log_probs, misses = self._score(groups, count_misses=True)
        return list(zip(log_probs.tolist(), (misses == 0).tolist(), strict=True))

    def loglikelihood_rolling(self, requests: Sequence[Instance]) -> list[float]:
        groups, counts, tokenizer = [], [], self.tokenizer
        for ids in tokenizer.encode_batch([request.args[0] for request in requests]):
            ids = tokenizer.opening_ids + ids
            windows = list(get_rolling_token_windows(ids, prefix_id(tokenizer), self.seq_len, 1))
            for context, continuation in map(make_disjoint_window, windows):
                groups.append([truncated_example(context, continuation, self.seq_len)])
            counts.append(len(windows))
        log_probs = iter(self._score(groups).log_probs.tolist())
        return [sum(itertools.islice(log_probs, count), 0.0) for count in counts]

    def _score(self, groups: Sequence[Group], count_misses: bool = False) -> Likelihoods:
        self.has_started = True
        with console.progress_bar(tr("Scoring"), len(groups)) as show_progress:
            return self.scorer.score(groups, count_misses, show_progress)

    def generate_until(self, requests: Sequence[Instance]) -> list[str]:
        self.has_started = True
        by_options = defaultdict(list)  # Requests with the same options are generated together.
        for index, request in enumerate(requests):
            by_options[json.dumps(request.args[1], sort_keys=True)].append(index)
        answers: dict[int, str] = {}
        for indices in by_options.values():
            options = normalize_gen_kwargs(requests[indices[0]].args[1])
            texts = self._generate([requests[index].args[0] for index in indices], dict(options))
            answers.update(zip(indices, texts, strict=True))
        return [answers[index] for index in range(len(requests))]

    @torch.inference_mode()
    def _generate(self, texts: Sequence[str], options: dict[str, Any]) -> list[str]:
        tokenizer, end_ids = self.tokenizer, stop_ids(self.tokenizer)
        until = [text for text in options["until"] if text]
        limit = self.max_new_tokens or options["max_gen_toks"]
        max_prompt_tokens = self.seq_len - limit if limit < self.seq_len else self.seq_len // 2
        prompts = [tokenizer.encode_prompt(text) for text in texts]
        self.truncated_prompts += sum(len(prompt) > max_prompt_tokens for prompt in prompts)
        sampling = Sampling(
            temperature=options.get("temperature", 1.0) if options["do_sample"] else 0,
            top_k=options.get("top_k", TRANSFORMERS_TOP_K),
            top_p=options.get("top_p", 1.0),
            repetition_penalty=options.get("repetition_penalty", 1.0),
            seed=self.seed,
        )
        streams = [TextStream(tokenizer, [], until) for _ in prompts]
        pieces: list[list[str]] = [[] for _ in prompts]
        ended: set[int] = set()
        prompts = [prompt[-max_prompt_tokens:] for prompt in prompts]
        with console.progress_bar(tr("Generating"), len(prompts)) as show_progress:
            model, vocab_size = self.scorer.model, tokenizer.vocab_size
            tokens = generate(model, prompts, limit, sampling, end_ids, vocab_size, ended=ended)
            for index, token in tokens:
                stream, answer = streams[index], pieces[index]
                answer.append("" if token in end_ids else stream.add(token))
                if token in end_ids or stream.has_stopped or len(answer) == limit:
                    answer.append(stream.end())
                    ended.add(index)
                    show_progress(len(ended))
        return ["".join(answer) for answer in pieces]


class Tasks:
    """The tasks that --tasks names. The names are checked at once, before any weights are read."""

    def __init__(self, arguments: Sequence[str], include_path: Path | None) -> None:
        if include_path and not include_path.is_dir():
            raise StokerError(
                "--include_path {path} is not a folder of task YAMLs.", path=include_path
            )
        names = [name for argument in arguments for name in argument.split(",") if name]
        # Indexing lm-eval's built-in tasks takes seconds, so it is skipped if none can be needed.
        self.manager = TaskManager(include_path=include_path, include_defaults=False)
        if not all(n in self.manager.all_subtasks or _is_file_of_one_task(n) for n in names):
            self.manager = TaskManager(include_path=include_path)
        self.names = [task for name in names for task in self._matches(name)]

    def _matches(self, name: str) -> list[str]:
        if name.endswith((".yaml", ".yml")):
            if not (path := Path(name).expanduser()).is_file():
                raise StokerError("There is no task file {name}.", name=name)
            return [str(path)]
        if matches := self.manager.match_tasks([name]):
            return matches
        close_names = []
        if not glob.has_magic(name):
            close_names = difflib.get_close_matches(name, self.manager.all_tasks)
        hint = (
            Message(" Close names: {names}.", names=", ".join(close_names)) if close_names else ""
        )
        raise StokerError(
            "lm-eval has no task {name!r}.{hint} For a task of your own, give its YAML file, or "
            "its folder with --include_path. A file of questions goes to --data.path.",
            name=name,
            hint=hint,
        )

    def run(self, model: StokerLM, shots: int | None, limit: int | None) -> dict[str, Any]:
        """If `shots` is None, each task uses its own number of few-shot examples."""
        try:
            report: Any = simple_evaluate(
                model,
                tasks=list(self.names),
                num_fewshot=shots,
                limit=limit,
                task_manager=self.manager,
                log_samples=False,
            )
        except Exception as error:  # Hub, YAML, template and data errors share no base class.
            if model.has_started:
                raise
            raise StokerError(
                "lm-eval could not prepare {tasks}: {kind}: {error}\n"
                "Check the task's YAML, and that its data set can be reached. HF_ENDPOINT selects "
                "a hub mirror.",
                tasks=", ".join(self.names),
                kind=type(error).__name__,
                error=error,
            ) from error
        results = json.loads(json.dumps(report["results"], default=handle_non_serializable))
        _show_results(results)
        scores = {"tasks": results, "shots": report["n-shot"], "shortened": model.truncated_prompts}
        if len(self.names) == 1:
            # A task is its only result, whose name may differ from its YAML file's. A group has
            # a result under its own name, beside those of its tasks.
            result = results.get(next(iter(results)) if len(results) == 1 else self.names[0], {})
            scores |= {
                name: result[key] for key, name in OUR_NAMES.items() if _has_value(result, key)
            }
        return scores


def _is_file_of_one_task(name: str) -> bool:
    path = Path(name).expanduser()
    return (
        name.endswith((".yaml", ".yml")) and path.is_file() and b"group:" not in path.read_bytes()
    )


def _has_value(metrics: dict[str, Any], key: str) -> bool:
    """lm-eval writes "N/A" where it has no figure."""
    return isinstance(metrics.get(key), int | float)


def _show_results(results: dict[str, dict[str, Any]]) -> None:
    width = max(map(len, results), default=0) + 2
    for task, metrics in results.items():
        for key in metrics:
            metric, comma, filter_name = key.partition(",")
            if comma and _has_value(metrics, key) and not metric.endswith("_stderr"):
                error = f"{metric}_stderr,{filter_name}"
                spread = f" ± {metrics[error]:.4f}" if _has_value(metrics, error) else ""
                label = key.removesuffix(",none")
                console.say(f"{task:{width}}{label:17} {metrics[key]:.4f}{spread}")
