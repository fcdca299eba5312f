"""A step's examples, joined end to end with no padding and dealt out evenly to the ranks."""

import numpy as np

from stoker.data.batches import Batch, Collator, MicroBatch
from stoker.data.examples.encoding import Encoded
from stoker.data.examples.sets import Selection

# For a rank that has nothing left, and must still take its turn.
_FILLER = Encoded(np.zeros(2, np.int64), np.zeros(2, bool))


def deal(lengths: np.ndarray, capacity: int, ranks: int, pack: bool = True) -> list[list[int]]:
    """Places in `lengths` for each micro-batch. Every rank gets as many, of like size."""
    longest_first = np.argsort(-lengths, kind="stable").tolist()
    if not pack:
        return [[place] for place in longest_first] + [[]] * (-len(lengths) % ranks)
    count = max(-(-int(lengths.sum()) // (capacity * ranks)), 1) * ranks
    while True:
        parts: list[list[int]] = [[] for _ in range(count)]
        loads = np.zeros(count, np.int64)
        for place in longest_first:
            parts[lightest := loads.argmin()].append(place)
            loads[lightest] += lengths[place]
        if loads.max() <= max(capacity, lengths.max()):
            return parts
        count += ranks


def own_share(examples: Selection, collate: Collator, seq_len: int, pack: bool) -> Batch:
    capacity = collate.micro_batch_size * seq_len
    parts = deal(examples.column("length"), capacity, collate.data_size, pack)
    micro_batches = [
        _micro_batch([examples.store.read(n) for n in examples.numbers[part]] or [_FILLER], collate)
        for part in parts[collate.data_rank :: collate.data_size]
    ]
    return Batch(micro_batches, sum(len(each.targets) for each in micro_batches), examples.tokens)


def _micro_batch(examples: list[Encoded], collate: Collator) -> MicroBatch:
    lengths = [len(ids) - 1 for ids, _ in examples]
    tokens = np.concatenate([ids[:-1] for ids, _ in examples])
    following = np.concatenate([ids[1:] for ids, _ in examples])
    places = np.flatnonzero(np.concatenate([trained[1:] for _, trained in examples]))
    positions = np.concatenate([np.arange(length) for length in lengths])
    documents = np.repeat(np.arange(len(lengths)), lengths)
    arrays = tokens[None], following[places], places, positions[None], documents[None]
    return MicroBatch(*map(collate.tensor, arrays))
