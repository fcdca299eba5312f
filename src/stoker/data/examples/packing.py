"""Sequence packing: a step's examples, concatenated and balanced across the ranks."""

from collections.abc import Sequence

import numpy as np

from stoker.data.batches import Batch, Collator, MicroBatch
from stoker.data.examples.encoding import Encoded
from stoker.data.examples.sets import Selection
from stoker.kernels.attention import Documents

Group = Sequence[Encoded]  # examples that may begin alike, such as the answers to one prompt
# A dummy example: a rank with no data must still join the collectives.
_FILLER = Encoded(np.zeros(2, np.int64), np.zeros(2, bool))
FIXED_LENGTH_MULTIPLE = 128
TOKENS_WORTH_A_PASS = 512  # The overhead of one more micro-batch, in tokens.


def balance_micro_batches(
    lengths: np.ndarray, capacity: int, ranks: int, pack: bool = True
) -> list[list[int]]:
    """Indices into `lengths` for each micro-batch, balanced, with as many for every rank."""
    longest_first = np.argsort(-lengths, kind="stable").tolist()
    if not pack:
        parts = [[place] for place in longest_first] or [[]]
        return parts + [[]] * (-len(parts) % ranks)
    count = max(-(-int(lengths.sum()) // (capacity * ranks)), 1) * ranks
    while True:
        parts = [[] for _ in range(count)]
        loads = np.zeros(count, np.int64)
        for place in longest_first:
            parts[lightest := loads.argmin()].append(place)
            loads[lightest] += lengths[place]
        if loads.max() <= max(capacity, lengths.max(initial=0)):
            return parts
        count += ranks


def fixed_length(steps: Sequence[np.ndarray], longest: int, capacity: int, ranks: int) -> int:
    """One length for all micro-batches: that which wastes least on these steps' examples."""
    totals = np.array([lengths.sum() for lengths in steps])
    candidates = np.arange(longest, max(capacity, longest) + 1, FIXED_LENGTH_MULTIPLE)
    candidates += -longest % FIXED_LENGTH_MULTIPLE
    passes = np.ceil(totals[:, None] / (candidates * ranks)).sum(0)
    return int(candidates[np.argmin(passes * (candidates + TOKENS_WORTH_A_PASS))])


def rank_batch(
    examples: Selection, collate: Collator, seq_len: int, pack: bool, length: int | None = None
) -> Batch:
    """With `length`, every micro-batch is padded to it, as compiled code needs."""
    capacity = length or collate.micro_batch_size * seq_len
    micro_batches = []
    for part in own_parts(examples.column("length"), capacity, collate, pack):
        own = [[examples.store.read(number)] for number in examples.numbers[part]]
        micro_batches.append(micro_batch(own, collate, seq_len, length))
    return Batch(micro_batches, examples.tokens)


def own_parts(lengths: np.ndarray, capacity: int, collate: Collator, pack: bool) -> list[list[int]]:
    """Those of this rank's micro-batches."""
    parts = balance_micro_batches(lengths, capacity, collate.data_size, pack)
    return parts[collate.data_rank :: collate.data_size]


def micro_batch(
    groups: Sequence[Group],
    collate: Collator,
    seq_len: int,
    length: int | None = None,
    may_share: bool = False,
) -> MicroBatch:
    """Its targets are in the order of the examples. A group's shared prefix is computed once.

    `may_share` says that the run's other micro-batches have shared prefixes, if this one has none.
    """
    groups = list(groups) or [[_FILLER]]
    padding = -sum(map(packed_length, groups)) % (length or collate.token_multiple)
    for start in range(0, padding, seq_len):  # Pad with dummy examples that are masked out.
        size = min(seq_len, padding - start) + 1
        groups.append([Encoded(np.zeros(size, np.int64), np.zeros(size, bool))])

    # First as if nothing were shared: `is_stored` marks the tokens that the row will hold.
    examples = [example for group in groups for example in group]
    lengths = [len(ids) - 1 for ids, _ in examples]
    sources, start = np.arange(sum(lengths)), 0
    for group in groups:
        first, shared = start, _shared_length(group)
        for ids, _ in group:
            sources[start : start + shared] = np.arange(first, first + shared)
            start += len(ids) - 1
    is_stored = sources == np.arange(len(sources))
    whole = collate.flat(
        tokens=np.concatenate([ids[:-1] for ids, _ in examples])[is_stored],
        following=np.concatenate([ids[1:] for ids, _ in examples]),
        loss_mask=(loss_mask := np.concatenate([mask[1:] for _, mask in examples])),
        positions=np.concatenate([np.arange(length) for length in lengths])[is_stored],
        documents=Documents.of_lengths(lengths, seq_len),
    )
    # One compiled graph then serves both kinds.
    if is_stored.all() and not (may_share and collate.fixed_shapes):
        return whole
    spread = (is_stored.cumsum() - 1)[sources]
    indices = collate.tensor(spread), collate.tensor(np.flatnonzero(is_stored))
    return whole._replace(
        target_indices=collate.tensor(spread[loss_mask]),
        documents=whole.documents._replace(shared_prefixes=indices),
    )


def packed_length(group: Group) -> int:
    """The tokens that it takes up in a micro-batch. An example's last token is no input."""
    return sum(len(ids) - 1 for ids, _ in group) - (len(group) - 1) * _shared_length(group)


def _shared_length(group: Group) -> int:
    if len(group) == 1:
        return 0
    shortest = min(len(ids) - 1 for ids, _ in group)
    inputs = np.stack([ids[:shortest] for ids, _ in group])
    return int((inputs == inputs[0]).all(0).cumprod().sum())
