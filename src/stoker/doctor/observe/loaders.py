"""Where the training rows come from, and in what order."""

import contextlib
import itertools
import random
import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, Subset, dataloader

from .hooks import Hooks
from .patching import Patches
from .places import Place, definition_of, users_place
from .record import DatasetChange, Loader
from .tensors import leaves

INDICES_KEPT, EXAMPLES_KEPT, SHORTEST_SHUFFLE = 256, 32, 16


@dataclass
class Epoch:
    """One iteration over a loader."""

    number: int
    loader: DataLoader[Any]
    indices: list[int] = field(default_factory=list)
    fetched: int = 0
    batch_size: int | None = None
    sampler_epoch: int | None = None


class LoaderWatcher:
    def __init__(self, hooks: Hooks) -> None:
        self.record, patches = hooks.record, hooks.patches
        self.epochs: list[Epoch] = []
        self.latest: Epoch | None = None
        self.shuffles = 0
        self._places: dict[int, Place | None] = {}
        base = dataloader._BaseDataLoaderIter
        patches.after(DataLoader, "__init__", self._built)
        patches.after(base, "__init__", self._opened)
        patches.after(base, "_next_index", self._indexed)
        patches.after(base, "__next__", self._fetched)
        patches.after(random, "shuffle", lambda _, items: self._shuffled(items))
        patches.after(random.Random, "shuffle", lambda _, generator, items: self._shuffled(items))
        for owner, name in ((random, "sample"), (torch, "randperm")):
            patches.after(owner, name, self._shuffled)

        def watch_datasets(module: Any) -> None:
            for name in ("map", "filter"):
                patches.after(module.Dataset, name, self._transformed)

        patches.after_import("datasets.arrow_dataset", watch_datasets)

    def _shuffled(self, items: Any, *args: Any, **kwargs: Any) -> None:
        self.shuffles += len(items) >= SHORTEST_SHUFFLE

    def _drawn(self) -> None:
        self.shuffles += 1

    def _transformed(self, result: Any, dataset: Any, function: Any = None, **options: Any) -> None:
        if len(result) != len(dataset):
            batch_size = options.get("batch_size", 1000) if options.get("batched") else None
            place = (function and definition_of(function)) or users_place()
            self.record.dataset_changes.append(
                DatasetChange(len(dataset), len(result), batch_size, place)
            )

    def _built(self, result: None, loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        # Accelerate builds a second loader around the same dataset. The first is the user's.
        self._places.setdefault(id(loader.dataset), users_place(building=loader))

    def _opened(self, result: None, iterator: Any, loader: DataLoader[Any]) -> None:
        iterator._stoker_epoch = Epoch(len(self.epochs), loader)
        self.epochs.append(iterator._stoker_epoch)

    def _indexed(self, index: Any, iterator: Any) -> None:
        epoch, indices = iterator._stoker_epoch, index if isinstance(index, list) else [index]
        # A sampler shuffles when it is first asked, not when it is opened.
        if epoch.batch_size is None:
            epoch.batch_size, epoch.sampler_epoch = len(indices), _sampler_epoch(epoch.loader)
        if len(epoch.indices) < INDICES_KEPT:
            epoch.indices += [i for i in indices if isinstance(i, int)]

    def _fetched(self, batch: object, iterator: Any) -> None:
        self.latest = getattr(iterator, "_stoker_epoch", None)
        if self.latest is not None:
            self.latest.fetched += 1

    def describe(self, number: int, may_restart: bool) -> Loader:
        epoch = self.epochs[number]
        loader, dataset = epoch.loader, epoch.loader.dataset
        self.record.places.loader = self._places.get(id(dataset))
        is_iterable = isinstance(dataset, IterableDataset)
        facts = Loader(type(dataset).__name__, loader.num_workers, is_iterable, self.shuffles > 0)
        if isinstance(dataset, IterableDataset):
            shuffles = self.shuffles
            if may_restart:
                # Some can only be read inside a worker.
                with contextlib.suppress(Exception), Patches() as patches:
                    for draw in ("randrange", "choice"):  # from a generator of its own
                        patches.after(random.Random, draw, lambda *_, **__: self._drawn())
                    facts.repeats = _ignores_seed(lambda: list(itertools.islice(dataset, 4)))
            facts.saw_a_shuffle = self.shuffles > shuffles
            return facts
        strides = {after - before for before, after in itertools.pairwise(epoch.indices)}
        facts.in_order = (
            len(epoch.indices) >= 8
            and len(strides) == 1
            and min(strides) > 0
            and not _is_rearranged(dataset)
            and _ignores_seed(lambda: dataset[0])
        )
        facts.epoch, facts.batch = epoch.sampler_epoch, epoch.batch_size
        facts.shuffles = facts.epoch is not None or isinstance(loader.sampler, RandomSampler)
        if hasattr(dataset, "__len__"):
            facts.rows, facts.length = len(dataset), len(loader)
        with torch.random.fork_rng([]), contextlib.suppress(Exception):  # Not all are mappings.
            for index in epoch.indices[:EXAMPLES_KEPT]:
                fields = {key: _as_row(value) for key, value in dataset[index].items()}
                facts.examples.append({str(key): row for key, row in fields.items() if row})
        return facts


def _sampler_epoch(loader: DataLoader[Any]) -> int | None:
    """Returns the epoch that the loader's sampler shuffles by, however the sampler is wrapped."""
    holder: Any = loader
    while holder is not None:
        if isinstance(epoch := getattr(holder, "epoch", None), int) and holder is not loader:
            return epoch if getattr(holder, "shuffle", True) else None
        inner = getattr(holder, "batch_sampler", None)
        holder = getattr(holder, "sampler", None) if inner is None else inner
    return None


def _as_row(value: Any) -> list[int] | str | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    is_ids = isinstance(value, list) and all(isinstance(item, int) for item in value)
    return value if is_ids or isinstance(value, str) else None


def _is_rearranged(dataset: Any) -> bool:
    if isinstance(dataset, Subset):
        first = [int(index) for index in dataset.indices[:64]]
        return first != sorted(first)
    return getattr(dataset, "_indices", None) is not None  # a shuffled Hugging Face dataset


def _ignores_seed(read: Any) -> bool:
    """Whether `read()` gives the same result under two different global seeds."""
    results = []
    numpy = sys.modules.get("numpy")
    states = random.getstate(), numpy and numpy.random.get_state()
    with torch.random.fork_rng([]):
        for seed in (1, 2):
            random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if numpy:
                numpy.random.seed(seed)
            items = read()
            results.append([tensor.tolist() for tensor in leaves(items)] or repr(items))
    random.setstate(states[0])
    if numpy:
        numpy.random.set_state(states[1])
    return results[0] == results[1]
