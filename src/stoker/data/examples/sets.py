"""A run's examples: which of them train and which validate, and in what order."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from stoker import console
from stoker.config.recipe import DataFacts
from stoker.config.settings import DataSettings, Settings
from stoker.data.cache import Cache
from stoker.data.examples.building import ROWS_AT_ONCE, ExampleBuilder
from stoker.data.examples.encoding import Encoder
from stoker.data.examples.store import ExampleStore
from stoker.data.formats import encoder_for, serve_as_trained
from stoker.data.shuffle import derive_seed, permute
from stoker.data.sources import find_tables, require_paths
from stoker.data.tokenizer import Tokenizer
from stoker.errors import StokerError

HELD_OUT_FRACTION, SMALL_SET_FRACTION, ENOUGH_HELD_OUT, MOST_HELD_OUT = 0.02, 0.1, 64, 1000
FOR_TEXT_ALONE = ("weights", "split", "mask_after_end")


@dataclass
class Selection:
    """A subset of a store's examples, by index."""

    store: ExampleStore
    numbers: np.ndarray
    span: int = 1  # A preference pair is two examples in a row, and has the number of the first.

    @classmethod
    def whole(cls, store: ExampleStore, span: int = 1) -> "Selection":
        return cls(store, np.arange(0, len(store), span), span)

    def __len__(self) -> int:
        return len(self.numbers)

    def column(self, name: str, member: int = 0) -> np.ndarray:
        return self.store.rows[name][self.numbers + member]

    @property
    def tokens(self) -> int:
        return sum(int(self.column("length", n).sum(dtype=np.int64)) for n in range(self.span))

    def __getitem__(self, places: np.ndarray | slice) -> "Selection":
        return Selection(self.store, self.numbers[places], self.span)

    def shuffled(self, places: range, seed: int) -> "Selection":
        """The examples at these indices of the training order, which is reshuffled each epoch."""
        epochs, within = np.divmod(np.array(places), len(self))
        for epoch in np.unique(epochs).tolist():
            mine = epochs == epoch
            within[mine] = permute(within[mine], len(self), derive_seed(seed, "examples", epoch))
        return self[within]

    def thinned(self, most_tokens: int) -> "Selection":
        count = min(len(self), -(-len(self) * most_tokens // max(self.tokens, 1)))
        return self[np.arange(count) * len(self) // max(count, 1)]


@dataclass
class ExampleSet:
    tokenizer: Tokenizer
    encoder: Encoder
    training: Selection
    validation: Selection

    @property
    def stores(self) -> list[ExampleStore]:
        return [self.training.store]

    @property
    def has_own_validation(self) -> bool:
        return self.validation.store is not self.training.store

    def facts(self) -> DataFacts:
        training, validation = self.training, self.validation
        return DataFacts(
            self.tokenizer.vocab_size, training.tokens, validation.tokens, len(training)
        )

    def counts(self) -> dict[str, object]:
        rows = {"training": asdict(self.training.store.tally)}
        if self.has_own_validation:
            rows["validation"] = asdict(self.validation.store.tally)
        return {"rows": rows}

    def identity(self) -> dict[str, object]:
        separate = [self.validation.store.fingerprint] if self.has_own_validation else []
        return {"training": [self.training.store.fingerprint], "validation": separate}


def open_examples(
    settings: Settings,
    tokenizer: Tokenizer,
    cache: Cache,
    kind: type[ExampleBuilder] = ExampleBuilder,
) -> ExampleSet:
    data = settings.data
    for name in FOR_TEXT_ALONE:
        if getattr(data, name):
            raise StokerError(f"data.{name} is for plain text, and not for pairs or chats.")

    def checked(files: Sequence[Path], is_training: bool = False) -> Selection:
        encoder = encoder_for(tokenizer, data)
        store = cache.examples(kind.for_run(files, settings, encoder))
        store.account.show(has_rewards=store.has_columns)
        serve_as_trained(encoder, store.tally, data, is_training)
        return Selection.whole(store, kind.examples_a_row)

    # Both are looked for first, so that a misspelled name does not wait for the tokenising.
    found = find_tables(require_paths(data.path), data).show("train")
    eval_files = found.validation
    if data.eval_path:
        eval_files = find_tables(data.eval_path, data, "validation").show("validation").files
    everything = checked(found.files, is_training=True)
    encoder = encoder_for(tokenizer, data)  # The rows may have changed the template.
    if eval_files:
        return ExampleSet(tokenizer, encoder, everything, checked(eval_files))
    held = _held_out(everything.column("source_hash"))
    held &= settings.eval.tokens != 0
    return ExampleSet(tokenizer, encoder, everything[~held], everything[held])


def sampled_lengths(
    data: DataSettings, tokenizer: Tokenizer, most: int, kind: type[ExampleBuilder]
) -> list[int]:
    """The token counts of the first rows that fit in `most` tokens, once shortened."""
    data = replace(data, too_long="cut_middle", skip_broken=True)
    # Any fault in the data is reported when all of it is read.
    with console.muted(), contextlib.suppress(StokerError):
        files = find_tables(require_paths(data.path), data).files
        examples = kind(files, data, encoder_for(tokenizer, data), most).examples()
        return [len(example.encoded.ids) for example in itertools.islice(examples, ROWS_AT_ONCE)]
    return []


def _held_out(hashes: np.ndarray) -> np.ndarray:
    """Holds out by source hash, so that rows with the same source never straddle the split."""
    count = len(hashes)
    wanted = max(HELD_OUT_FRACTION * count, min(SMALL_SET_FRACTION * count, ENOUGH_HELD_OUT), 1)
    wanted = min(wanted, MOST_HELD_OUT)
    _, group, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    sizes[sizes > min(2 * wanted, count / 2)] = 0
    return ((sizes > 0) & (np.cumsum(sizes) - sizes < wanted))[group]
