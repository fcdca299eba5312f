"""A model's own answer to each example, by greedy generation in batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stoker import console
from stoker.data.examples.building import Example
from stoker.data.examples.encoding import Encoder
from stoker.inference.generate import generate
from stoker.inference.reasoning import (
    MARKER_TOKENS,
    answer_of,
    has_markers,
    opens_reasoning,
)
from stoker.inference.sampling import Sampling
from stoker.model.decoder import Decoder

LONGEST_DEFAULT_ANSWER = 256


@dataclass
class Prediction:
    place: str
    source: str
    target: str
    prediction: str
    stopped: bool  # at its end token, and not at the limit
    source_shortened: bool
    # What is scored: the two without their reasoning.
    target_answer: str
    predicted_answer: str


def default_answer_tokens(examples: Sequence[Example], seq_len: int) -> int:
    longest = max(int(example.encoded.loss_mask.sum()) for example in examples)
    return max(min(longest + longest // 4, LONGEST_DEFAULT_ANSWER, seq_len // 2), 1)


def predict(
    model: Decoder,
    encoder: Encoder,
    examples: Sequence[Example],
    seq_len: int,
    answer_tokens: int,
    cut: str,
    reasoning_tokens: int = 0,
) -> list[Prediction]:
    """Generates each last answer. Prompts get equal budgets, so none leaks its target's length.

    An answer that reasons, and is cut at `answer_tokens`, gets `reasoning_tokens` more.
    """
    room = seq_len - min(answer_tokens, seq_len // 2)
    if model.settings.has_position_table:
        answer_tokens = min(answer_tokens, model.settings.context - room + 1)
    fitted = [encoder.fitted_prompt(example.row.turns[:-1], room, cut) for example in examples]
    prompts = [prompt for prompt, _ in fitted]
    tokenizer, stop_ids = encoder.tokenizer, encoder.template.stop_ids
    is_open = [opens_reasoning(tokenizer.decode(prompt[-MARKER_TOKENS:])) for prompt in prompts]
    answers = _greedy(model, encoder, prompts, answer_tokens)
    unfinished = [
        number
        for number, tokens in enumerate(answers)
        if tokens[-1] not in stop_ids and (is_open[number] or has_markers(tokenizer.decode(tokens)))
    ]
    begun = [prompts[number] + answers[number] for number in unfinished]
    if begun and model.settings.has_position_table:
        reasoning_tokens = min(reasoning_tokens, model.settings.context - max(map(len, begun)) + 1)
    if begun and reasoning_tokens > 0:
        endings = _greedy(model, encoder, begun, reasoning_tokens)
        for number, ending in zip(unfinished, endings, strict=True):
            answers[number] += ending
    return [
        _prediction(encoder, example, tokens, opened, shortened)
        for example, tokens, opened, (_, shortened) in zip(
            examples, answers, is_open, fitted, strict=True
        )
    ]


def _greedy(
    model: Decoder, encoder: Encoder, prompts: Sequence[list[int]], limit: int
) -> list[list[int]]:
    stop_ids, vocab_size = encoder.template.stop_ids, encoder.tokenizer.vocab_size
    answers: list[list[int]] = [[] for _ in prompts]
    greedy, finished = Sampling(temperature=0), 0
    with console.progress_bar("Generating", len(prompts)) as show:
        for number, token in generate(model, prompts, limit, greedy, stop_ids, vocab_size):
            answers[number].append(token)
            if token in stop_ids or len(answers[number]) == limit:
                show(finished := finished + 1)
    return answers


def _prediction(
    encoder: Encoder, example: Example, tokens: list[int], is_open: bool, shortened: bool
) -> Prediction:
    row, encoded, decode = example.row, example.encoded, encoder.tokenizer.decode
    stopped = tokens[-1] in encoder.template.stop_ids
    text = decode(tokens[:-1] if stopped else tokens)
    source = row.turns[-2].content if len(row.turns) > 1 else ""
    start = np.flatnonzero(~encoded.loss_mask).max(initial=-1) + 1
    written = decode(encoded.ids[start:-1].tolist())  # with calls and reasoning, by the template
    target = row.turns[-1].content if row.turns[-1].is_plain else written
    # A model that was taught to answer without closing the prompt's tag has not been reasoning.
    is_open = is_open and (not stopped or bool(answer_of(written, is_open)))
    answers = answer_of(target), answer_of(text, is_open)
    if not answers[0]:  # A target of nothing but reasoning must not equal every empty answer.
        answers = target.strip(), text.strip()
    return Prediction(row.whole_place, source, target, text, stopped, shortened, *answers)
