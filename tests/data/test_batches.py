import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.data.batches import BatchStream, Collator
from stoker.data.prefetch import prefetch
from stoker.data.pretrain.windows import NO_TOKEN, ShuffledSequences, TokenStream
from stoker.errors import StokerError

END, START = 0, 1


def batches(seed, micro_batch_size):
    sequences = ShuffledSequences(TokenStream(np.arange(100), [(0, 100)]), 8, seed)
    return BatchStream(
        lambda numbers: Collator(100, micro_batch_size).batch_for_rank(sequences, numbers), 4
    )


def tokens(batch):
    return [token for part in batch.micro_batches for token in part.tokens[0].tolist()]


@given(st.integers(0, 2**32), st.integers(0, 12), st.integers(1, 4))
def test_batch_n_follows_from_seed_and_n(seed, number, micro_batch_size):
    walked, resumed = batches(seed, 4), batches(seed, micro_batch_size)
    for _ in range(number):
        next(walked)
    resumed.load_state_dict(walked.state_dict())
    expected = tokens(batches(seed, 4).batch(number))
    assert tokens(next(walked)) == tokens(next(resumed)) == expected
    assert tokens(batches(seed + 1, 4).batch(number)) != expected


@pytest.mark.parametrize("opening", [[], [START], [END]])
@given(lengths=st.lists(st.integers(1, 5), min_size=2, max_size=6), cut=st.integers(0, 1))
def test_isolation_follows_the_documents(opening, lengths, cut):
    documents = [[*opening, *[7] * length, END] for length in lengths]
    documents[0] = documents[0][cut:]
    collate = Collator(8, 1, END, opening == [END], isolate_documents=True, reset_positions=True)
    [part] = collate(np.concatenate(documents)[None]).micro_batches
    places = [
        (number, position) for number, ids in enumerate(documents) for position in range(len(ids))
    ]
    numbers = np.repeat(range(len(documents)), part.documents.cu_seqlens.diff())
    actual = zip(numbers.tolist(), part.positions[0].tolist(), strict=True)
    assert list(actual) == places[:-1]


def test_filler_is_no_target():
    batch = Collator(8, 2)(np.array([[1, 2, NO_TOKEN], [3, 4, 5]]))
    [part] = batch.micro_batches
    assert (part.targets.tolist(), part.target_indices.tolist()) == ([2, 4, 5], [0, 2, 3])


def test_an_id_past_the_vocabulary_is_refused():
    with pytest.raises(StokerError, match="token id 8"):
        Collator(8, 1)(np.array([[1, 8]]))


def test_prefetch_keeps_items_and_errors_in_order():
    ahead = prefetch(6 // number for number in (1, 2, 0))
    assert (next(ahead), next(ahead)) == (6, 3)
    with pytest.raises(ZeroDivisionError):
        next(ahead)


def test_dropping_a_prefetcher_does_not_wait_for_its_thread():
    """Waiting deadlocks when the garbage collector is what drops it."""
    busy, release, finished = threading.Event(), threading.Event(), threading.Event()

    def items():
        yield 1
        busy.set()
        release.wait(10)
        finished.set()

    ahead = prefetch(items())
    assert next(ahead) == 1 and busy.wait(10)
    ahead.close()
    assert not finished.is_set()
    release.set()
