"""Batching sequences of similar length, so that little is spent on padding."""

from collections.abc import Sequence

# A batch may have this much padding before another forward pass is the cheaper choice.
FREE_PADDING_TOKENS = 128
MAX_PADDING_SHARE = 0.2


def group_by_length(lengths: Sequence[int]) -> list[list[int]]:
    """Returns batches of indices into `lengths`, each with its longest document first."""
    groups: list[list[int]] = []
    padding = tokens = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        padding += lengths[groups[-1][0]] - lengths[index] if groups else 0
        tokens += lengths[index]
        limit = max(FREE_PADDING_TOKENS, MAX_PADDING_SHARE * tokens)
        if not groups or padding > limit:
            groups.append([])
            padding, tokens = 0, lengths[index]
        groups[-1].append(index)
    return groups
