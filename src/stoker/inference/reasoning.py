"""Separating a model's reasoning (`<think>...</think>`) from its answer, which is what counts."""

import re

MAX_TAG_TOKENS = 32  # An opening tag fits in this many tokens, even at one token a byte.

_WORD = r"(?:\w+:)?(?:think|thinking|thoughts?|reasoning|scratchpad)"
_OPENS = re.compile(
    rf"<{_WORD}>|\[{_WORD}\]|◁{_WORD}▷|<\|(?:begin|start)_(?:of_)?{_WORD}\|>"
    r"|<start_working_out>|<\|channel>thought|<\|channel\|>analysis<\|message\|>",
    re.IGNORECASE,
)
# In gpt-oss's format, the reasoning ends where another channel begins.
_CLOSES = re.compile(
    rf"</{_WORD}>|\[/{_WORD}\]|◁/{_WORD}▷|<\|end_(?:of_)?{_WORD}\|>|<end_working_out>|<channel\|>"
    r"|<\|channel\|>final<\|message\|>|(?=<\|channel\|>commentary)",
    re.IGNORECASE,
)
# A prompt may have opened the tag, and the token limit may have cut off its end.
_ANSWER_TAGS = re.compile(
    r"(?:<(?:answer|solution)>|<\|(?:begin_of_solution|start_response)\|>)"
    r"|(</(?:answer|solution)>|<\|(?:end_of_solution|end_response)\|>)",
    re.IGNORECASE,
)


def open_reasoning_tag(prompt: str) -> str:
    """Returns the opening tag, such as `<think>\\n`, that the prompt ends with, or else "".

    DeepSeek-R1's template ends so, and the model's first word is then already reasoning.
    """
    end = len(prompt.rstrip())
    return next((prompt[m.start() :] for m in _OPENS.finditer(prompt) if m.end() == end), "")


def after_reasoning(text: str, is_open: bool = False) -> str:
    """Returns the text after the last reasoning, or "" if that reasoning never ends."""
    *reasoning, rest = _CLOSES.split(text)
    if is_open and not reasoning:
        return ""
    return _OPENS.split(rest.lstrip() if reasoning else rest)[0]


def tagged_answer(text: str) -> str | None:
    """Returns the contents of the last `<answer>` tags or their like, if there are any."""
    start, answer = 0, None
    for tag in _ANSWER_TAGS.finditer(text):
        is_closing = tag[1] is not None
        answer = text[start : tag.start()] if is_closing else text[tag.end() :]
        start = tag.end()
    return answer


def answer_of(text: str, is_open: bool = False) -> str:
    """Strips reasoning and answer tags. `is_open` says that the prompt opened the reasoning."""
    rest = after_reasoning(text, is_open)
    tagged = tagged_answer(rest)
    return (rest if tagged is None else tagged).strip()


def has_reasoning_tags(text: str) -> bool:
    """Whether `text` has a tag such as `<think>`, `</think>` or `<answer>`."""
    return any(tags.search(text) for tags in (_OPENS, _CLOSES, _ANSWER_TAGS))
