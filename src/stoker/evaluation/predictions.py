"""A model's own answers to examples, and their ROUGE and BLEU scores."""

import itertools
import re
import statistics
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stoker import console
from stoker.data.examples.building import Example
from stoker.data.examples.encoding import Encoder
from stoker.extras import is_usable
from stoker.i18n import tr
from stoker.inference.generate import generate
from stoker.inference.reasoning import (
    MAX_TAG_TOKENS,
    answer_of,
    has_reasoning_tags,
    open_reasoning_tag,
)
from stoker.inference.sampling import Sampling
from stoker.models.causal_lm import CausalLM

MAX_DEFAULT_ANSWER_TOKENS = 256

_KANA = "\u3041-\u30ff"
_IDEOGRAPHS = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
_CJK_PUNCTUATION = "\u3001-\u3040\ufe30-\ufe4f\uff01-\uff65·—‘’“”…"  # and full-width forms
_CJK_LETTER = re.compile(f"[{_KANA}{_IDEOGRAPHS}]")
_CJK_CHARACTER = re.compile(f"([{_KANA}{_IDEOGRAPHS}{_CJK_PUNCTUATION}])")


@dataclass
class Prediction:
    """A row of the --predictions file."""

    place: str
    source: str
    target: str
    prediction: str
    stopped: bool  # The answer ended by itself, before the token limit.
    source_shortened: bool
    # What is scored: the target and the prediction without their reasoning.
    target_answer: str
    predicted_answer: str


def default_answer_tokens(examples: Sequence[Example], seq_len: int) -> int:
    """Allows a quarter more than the longest target."""
    longest = max(int(example.encoded.loss_mask.sum()) for example in examples)
    return max(min(longest + longest // 4, MAX_DEFAULT_ANSWER_TOKENS, seq_len // 2), 1)


def predict(
    model: CausalLM,
    encoder: Encoder,
    examples: Sequence[Example],
    seq_len: int,
    answer_tokens: int,
    truncation: str,
    reasoning_tokens: int = 0,
) -> list[Prediction]:
    """Generates the last answer of each example.

    All prompts are truncated to the same length, so that none leaks the length of its target. An
    answer that reasons and is unfinished after `answer_tokens` gets `reasoning_tokens` more.
    """
    max_prompt_tokens = seq_len - min(answer_tokens, seq_len // 2)
    if model.has_learned_positions:
        answer_tokens = min(answer_tokens, model.context - max_prompt_tokens + 1)
    encoded_prompts = [
        encoder.truncated_prompt(example.row.turns[:-1], max_prompt_tokens, truncation)
        for example in examples
    ]
    prompts = [prompt for prompt, _ in encoded_prompts]
    tokenizer, stop_ids = encoder.tokenizer, encoder.template.stop_ids
    prompt_ends = [tokenizer.decode(prompt[-MAX_TAG_TOKENS:]) for prompt in prompts]
    is_open = [bool(open_reasoning_tag(text)) for text in prompt_ends]
    answers = _greedy(model, encoder, prompts, answer_tokens)
    unfinished = [
        index
        for index, tokens in enumerate(answers)
        if tokens[-1] not in stop_ids
        and (is_open[index] or has_reasoning_tags(tokenizer.decode(tokens)))
    ]
    so_far = [prompts[index] + answers[index] for index in unfinished]
    if so_far and model.has_learned_positions:
        reasoning_tokens = min(reasoning_tokens, model.context - max(map(len, so_far)) + 1)
    if so_far and reasoning_tokens > 0:
        endings = _greedy(model, encoder, so_far, reasoning_tokens)
        for index, ending in zip(unfinished, endings, strict=True):
            answers[index] += ending
    is_truncated = [truncated for _, truncated in encoded_prompts]
    rows = zip(examples, answers, is_open, is_truncated, strict=True)
    return [_prediction(encoder, *row) for row in rows]


def _greedy(
    model: CausalLM, encoder: Encoder, prompts: Sequence[list[int]], limit: int
) -> list[list[int]]:
    stop_ids, vocab_size = encoder.template.stop_ids, encoder.tokenizer.vocab_size
    answers: list[list[int]] = [[] for _ in prompts]
    greedy, finished = Sampling(temperature=0), 0
    with console.progress_bar(tr("Generating"), len(prompts)) as show_progress:
        for index, token in generate(model, prompts, limit, greedy, stop_ids, vocab_size):
            answers[index].append(token)
            if token in stop_ids or len(answers[index]) == limit:
                finished += 1
                show_progress(finished)
    return answers


def _prediction(
    encoder: Encoder, example: Example, tokens: list[int], is_open: bool, is_truncated: bool
) -> Prediction:
    row, encoded, decode = example.row, example.encoded, encoder.tokenizer.decode
    stopped = tokens[-1] in encoder.template.stop_ids
    text = decode(tokens[:-1] if stopped else tokens)
    source = row.turns[-2].content if len(row.turns) > 1 else ""
    start = np.flatnonzero(~encoded.loss_mask).max(initial=-1) + 1
    # This is the target as the chat template wrote it, with any tool calls and reasoning.
    templated_target = decode(encoded.ids[start:-1].tolist())
    target = row.turns[-1].content if row.turns[-1].is_plain else templated_target
    # A model that was taught to answer without closing the prompt's tag has not been reasoning.
    is_open = is_open and (not stopped or bool(answer_of(templated_target, is_open)))
    answers = answer_of(target), answer_of(text, is_open)
    if not answers[0]:  # A target of nothing but reasoning must not equal every empty answer.
        answers = target.strip(), text.strip()
    return Prediction(row.file_and_place, source, target, text, stopped, is_truncated, *answers)


class Segmenter:
    """Splits text like rouge_score's own tokenizer, but keeps the letters outside ASCII."""

    def tokenize(self, text: str) -> list[str]:
        text = text.lower()
        parts = _CJK_CHARACTER.split(text) if _CJK_LETTER.search(text) else [text]
        # The odd parts are the CJK characters that `split` captured.
        words = ([part] if index % 2 else _words(part) for index, part in enumerate(parts))
        return list(itertools.chain.from_iterable(words))


def _words(text: str) -> list[str]:
    """A word is letters, digits and combining marks. `\\w` would split Hindi at its vowels."""
    kept = (char if _is_in_word(char) else " " for char in text)
    return [word for word in "".join(kept).split() if any(map(str.isalnum, word))]


def _is_in_word(char: str) -> bool:
    return char.isalpha() or char.isdecimal() or unicodedata.category(char).startswith("M")


def overlap_scores(predictions: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Returns ROUGE and BLEU, from 0 to 1. A score whose library is missing is left out."""
    scores: dict[str, float] = {}
    for library, scorer in SCORERS.items():
        if is_usable(library):
            scores |= scorer(predictions, references)
    return scores


def _rouge(predictions: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Averages each row's F1."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rouge1", "rougeL"], tokenizer=Segmenter())
    rows = [scorer.score(*pair) for pair in zip(references, predictions, strict=True)]
    return {
        "rouge-1": statistics.fmean(row["rouge1"].fmeasure for row in rows),
        "rouge-l": statistics.fmean(row["rougeL"].fmeasure for row in rows),
    }


def _bleu(predictions: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    from sacrebleu.metrics import BLEU

    tokenizer = "zh" if any(map(_CJK_LETTER.search, references)) else BLEU.TOKENIZER_DEFAULT
    # sacrebleu's "zh" tokenizer would leave a run of Japanese kana as one word.
    spaced_predictions, spaced_references = (
        [re.sub(f"[{_KANA}]", r" \g<0> ", text) for text in texts]
        for texts in (predictions, references)
    )
    scores = {}
    for order in (1, 4):
        bleu = BLEU(tokenize=tokenizer, max_ngram_order=order, force=True)
        percent = bleu.corpus_score(spaced_predictions, [spaced_references]).score
        scores[f"bleu-{order}"] = min(percent / 100, 1.0)
    return scores


SCORERS = {"rouge-score": _rouge, "sacrebleu": _bleu}
