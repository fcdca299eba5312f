"""Multiple-choice benchmarks: their prompts, and accuracy as lm-eval defines it."""

import math
import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stoker.config.settings import ModelSettings
from stoker.data.examples.answer_keys import LETTERS
from stoker.data.examples.packing import Group
from stoker.data.examples.questions import Question, QuestionFile
from stoker.data.readers import uncompressed_name
from stoker.data.shuffle import derive_seed
from stoker.data.tokenizer.base import Tokenizer
from stoker.errors import StokerError
from stoker.evaluation.likelihood import encode_continuations, fitted

TIE = 1e-6  # Scores this close, relatively, differ only by rounding in fp32.
_IDEOGRAPH = re.compile("[\u4e00-\u9fff]")


class Asking(NamedTuple):
    """How the questions are put to the model."""

    seq_len: int
    shots: int = 0
    seed: int = 0
    by_letter: bool = False  # The prompt lists the choices, and their letters are scored.
    limit: int | None = None  # questions of each file


class Posed(NamedTuple):
    place: str
    question: Question
    choices: Sequence[str]  # as they are scored
    group: Group
    is_shortened: bool

    def chosen(self, scores: np.ndarray) -> int | None:
        """The choice with the highest score. A tie, or a score of NaN, chooses nothing."""
        best = int(scores.argmax())
        tied = np.isclose(scores, scores[best], rtol=TIE, atol=0)
        # Choices with the same tokens are one to the model, whatever rounding or length says.
        tied |= [np.array_equal(ids, self.group[best].ids) for ids, _ in self.group]
        return best if tied.sum() == 1 and not np.isnan(scores).any() else None


@dataclass
class Benchmark:
    name: str
    posed: list[Posed]

    @classmethod
    def of(
        cls,
        name: str,
        files: Sequence[QuestionFile],
        tokenizer: Tokenizer,
        model: ModelSettings,
        asking: Asking,
    ) -> "Benchmark":
        posed = [each for file in files for each in _pose(file, tokenizer, asking)]
        for each in posed if model.has_position_table else ():
            if max(len(ids) - 1 for ids, _ in each.group) > model.context:
                raise StokerError(
                    f"{each.place}: a choice is longer than the model's {model.context:,} "
                    "positions, and cannot be scored. Shorten it, or remove the question."
                )
        return cls(name, posed)

    @property
    def groups(self) -> list[Group]:
        return [each.group for each in self.posed]

    @property
    def shortened(self) -> int:
        return sum(each.is_shortened for each in self.posed)

    def by_question(self, log_probs: np.ndarray) -> list[np.ndarray]:
        return np.split(log_probs, np.cumsum([len(each.choices) for each in self.posed])[:-1])

    def scores(self, log_probs: np.ndarray) -> dict[str, Any]:
        """From the log-likelihood of every choice of every question."""
        right: dict[str, list[bool]] = {"accuracy": [], "accuracy_norm": []}
        for each, own in zip(self.posed, self.by_question(log_probs), strict=True):
            per_character = own / [len(choice) for choice in each.choices]
            for marks, values in zip(right.values(), (own, per_character), strict=True):
                marks.append(each.chosen(values) == each.question.gold)
        scores: dict[str, Any] = {}
        for name, marks in right.items():
            scores[name] = mean = float(np.mean(marks))
            others = len(marks) - 1
            scores[f"{name}_stderr"] = math.sqrt(mean * (1 - mean) / others) if others else None
        chance = float(np.mean([1 / len(each.choices) for each in self.posed]))
        return scores | {
            "chance": chance,
            "questions": len(self.posed),
            "shortened": self.shortened,
        }


def with_error(scores: dict[str, Any], name: str) -> str:
    error = scores[f"{name}_stderr"]
    return f"{scores[name]:.4f}" + ("" if error is None else f" ± {error:.4f}")


def benchmark_names(paths: Sequence[Path]) -> list[str]:
    """Each one's stem, after as many of its folders as tell it from the others."""
    wholes = [path.absolute() for path in paths]
    parts = [(*p.parts[1:-1], p.name if p.is_dir() else uncompressed_name(p).stem) for p in wholes]
    for depth in range(1, max(map(len, parts)) + 1):
        if len(set(names := ["_".join(each[-depth:]) for each in parts])) == len(paths):
            return names
    return [f"{each[-1]}_{number}" for number, each in enumerate(parts, 1)]


def _pose(file: QuestionFile, tokenizer: Tokenizer, asking: Asking) -> list[Posed]:
    questions = file.questions
    is_chinese = 2 * sum(bool(_IDEOGRAPH.search(q.text)) for q in questions) > len(questions)
    most_choices = max(len(question.choices) for question in questions)
    if asking.by_letter and most_choices > len(LETTERS):
        raise StokerError(f"{file.path} has more choices than letters. Use --choices text.")
    framed = [_frame(question, is_chinese, asking.by_letter) for question in questions]
    solved = [f"{p} {c[q.gold]}\n\n" for q, (p, c) in zip(questions, framed, strict=True)]
    prompts = [prompt for prompt, _ in framed]
    copies = Counter(prompts)
    if asking.shots > (others := len(prompts) - max(copies.values())):
        raise StokerError(
            f"eval.shots is {asking.shots}, and {file.path} has only {others} other question(s) "
            "to show. Lower it."
        )
    posed = []
    for number, (prompt, choices) in enumerate(framed[: asking.limit]):
        # A copy of the question would give its answer away, so enough are drawn to spare them.
        chance = random.Random(derive_seed(asking.seed, "shots", number))
        drawn = chance.sample(range(len(prompts)), asking.shots + copies[prompt])
        shots = [solved[other] for other in drawn if prompts[other] != prompt][: asking.shots]
        context, endings = encode_continuations(
            tokenizer, "".join(shots) + prompt, [f" {choice}" for choice in choices]
        )
        group = [fitted(context, ending, asking.seq_len) for ending in endings]
        is_shortened = len(context) + max(map(len, endings)) > asking.seq_len + 1
        place = f"{file.path.name} {questions[number].place}"
        posed.append(Posed(place, questions[number], choices, group, is_shortened))
    return posed


def _frame(question: Question, is_chinese: bool, by_letter: bool) -> tuple[str, Sequence[str]]:
    """The prompt, and what may follow it after a space."""
    asks, answers = ("问题：", "答案：") if is_chinese else ("Question: ", "Answer:")
    lines, choices = [question.passage] if question.passage else [], question.choices
    if by_letter:
        listed = [f"{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False)]
        return "\n".join([*lines, question.text, *listed, answers]), LETTERS[: len(choices)]
    if question.is_prompt:
        return "\n".join([*lines, question.text]), choices
    return "\n".join([*lines, asks + question.text.removeprefix(asks), answers]), choices
