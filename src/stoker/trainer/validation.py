"""Periodic validation: the loss on held-out text, any benchmarks, and a generated sample."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stoker import console
from stoker.config.settings import Settings
from stoker.console import tr
from stoker.distributed.layout import Layout
from stoker.evaluation.multiple_choice import Benchmark
from stoker.inference.generate import generate
from stoker.inference.sampling import NonFiniteLogits, Sampling
from stoker.model.decoder import Decoder
from stoker.monitor.writers import RunLog
from stoker.objectives.loss import Score
from stoker.objectives.objective import Objective
from stoker.trainer.benchmarks import score_benchmarks
from stoker.trainer.progress import RunProgress


@dataclass
class Validation:
    settings: Settings
    objective: Objective
    layout: Layout
    benchmarks: Sequence[Benchmark] = ()
    best_loss: float | None = None
    since_best: int = 0  # validations
    done: int = 0
    first_loss: float | None = None  # of the pretrained model

    def before_tuning(self, model: Decoder, log: RunLog) -> None:
        if score := self.objective.validate(model, self.layout, "validation", 0):
            self.first_loss = score.loss
            log.event(0, "baseline", val_loss=score.loss, **_own_metrics(score))
            line = tr("validation loss", "验证损失") + f" {score.loss:.3f}"
            line = self.objective.describe_score(score, None) or line
            console.say(tr("before tuning  ", "微调前  ") + line, style="bold")
        if accuracies := self._score_benchmarks(model, tr("before tuning  ", "微调前  ")):
            log.event(0, "benchmark_baseline", **accuracies)

    def _score_benchmarks(self, model: Decoder, when: str) -> dict[str, float]:
        accuracies, lines = score_benchmarks(self.benchmarks, model, self.objective, self.layout)
        for line in lines:
            console.say(when + line, style="bold")
        return accuracies

    def run(
        self, model: Decoder, step: int, log: RunLog, progress: RunProgress
    ) -> tuple[float | None, bool]:
        """The loss, if there is text to validate on, and whether it is the run's lowest."""
        score = self.objective.validate(model, self.layout, "validation", self.done)
        for ranked in self.objective.ranked_samples():
            log.event(step, "ranked_sample", **ranked)
        accuracies = self._score_benchmarks(model, tr(f"step {step:,}  ", f"第 {step:,} 步  "))
        if score is None:
            log.metrics(step, accuracies)
            return None, False
        self.done += 1
        losses = {"val_loss": score.loss, "val_bpb": score.bpb}
        log.metrics(step, losses | _own_metrics(score) | accuracies)
        sample = None
        if self.settings.log.sample_tokens and math.isfinite(score.loss):
            sample = self._sample(model, step)
            log.event(step, "sample", text=sample)
        progress.validation(step, score, sample, self.first_loss)
        is_best = score.loss < (math.inf if self.best_loss is None else self.best_loss)
        if is_best:
            self.best_loss = score.loss
        self.since_best = 0 if is_best else self.since_best + 1
        return score.loss, is_best

    @property
    def is_out_of_patience(self) -> bool:
        return 0 < self.settings.eval.patience <= self.since_best

    def run_test(self, model: Decoder, step: int, log: RunLog) -> None:
        """On the third part of `data.split`, where there is one."""
        if score := self.objective.validate(model, self.layout, "test", 0):
            log.metrics(step, {"test_loss": score.loss, "test_bpb": score.bpb})
            line = tr(f"step {step:,}  test loss", f"第 {step:,} 步  测试损失")
            console.say(f"{line} {score.loss:.3f}", style="bold")

    def _sample(self, model: Decoder, step: int) -> str:
        layout, tokenizer = self.layout, self.objective.tokenizer
        length = self.settings.log.sample_tokens
        text, prompt, stop_ids = self.objective.sample_prompt()
        # No stop tokens: a rank that finished early would hang the others' collectives.
        made = generate(model, [prompt], length, Sampling(seed=step), (), tokenizer.vocab_size)
        tokens: list[int] = []
        with layout.evaluating(model), contextlib.suppress(NonFiniteLogits):
            tokens.extend(token for _, token in made)
        return text + tokenizer.decode(
            list(itertools.takewhile(lambda t: t not in stop_ids, tokens))
        )

    def state_dict(self) -> dict[str, Any]:
        names = "best_loss", "since_best", "done", "first_loss"
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_loss, self.done = state["best_loss"], state["done"]
        self.first_loss, self.since_best = state["first_loss"], state.get("since_best", 0)


def _own_metrics(score: Score) -> dict[str, float]:
    return {f"val_{name}": value for name, value in score.metrics.items()}
