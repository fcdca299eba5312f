"""Telling a model's answer, which scores and rewards read, from the reasoning before it."""

import re

MARKER_TOKENS = 32  # A tag that opens reasoning fits in so many tokens, even a byte at a time.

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


def opens_reasoning(prompt: str) -> bool:
    """Whether the model's first word is already reasoning, as under DeepSeek-R1's template."""
    return bool(opening_of(prompt))


def opening_of(prompt: str) -> str:
    """The tag that opens reasoning at the prompt's end, if any, with the white space after it."""
    end = len(prompt.rstrip())
    return next((prompt[m.start() :] for m in _OPENS.finditer(prompt) if m.end() == end), "")


def after_reasoning(text: str, is_open: bool = False) -> str:
    """What follows the last reasoning. Reasoning that never ends is followed by nothing."""
    *reasoning, rest = _CLOSES.split(text)
    if is_open and not reasoning:
        return ""
    return _OPENS.split(rest.lstrip() if reasoning else rest)[0]


def tagged_answer(text: str) -> str | None:
    """What stands in the last `<answer>` tags, or the like."""
    start, found = 0, None
    for tag in _ANSWER_TAGS.finditer(text):
        is_closing = tag[1] is not None
        found = text[start : tag.start()] if is_closing else text[tag.end() :]
        start = tag.end()
    return found


def answer_of(text: str, is_open: bool = False) -> str:
    """`is_open` says that the prompt has opened the reasoning."""
    rest = after_reasoning(text, is_open)
    tagged = tagged_answer(rest)
    return (rest if tagged is None else tagged).strip()


def has_markers(text: str) -> bool:
    return any(marks.search(text) for marks in (_OPENS, _CLOSES, _ANSWER_TAGS))
