"""What `data.reader_version` 2 decides otherwise, so that a stored run keeps its examples."""

import re

# The first of these that a row has is its prompt, or its answer.
PROMPTS = (
    *("prompt", "messages", "conversations", "conversation"),
    *("instruction", "question", "query", "problem", "source", "input"),
)
ANSWERS = (
    *("answer", "solution", "ground_truth", "target", "output", "completion", "response"),
    *("label", "reward_model.ground_truth"),
)
_CHOICE_COLUMN = re.compile(r"choices|options|(choice|option|op|选项)[_ ]?[b2]")


def has_choices(columns: set[str]) -> bool:
    """By the columns' names alone."""
    return columns >= {"a", "b"} or any(map(_CHOICE_COLUMN.fullmatch, columns))
