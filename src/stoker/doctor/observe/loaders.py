"""Where the training rows come from, and in what order."""

import contextlib
import itertools
import random
import sys
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, dataloader

from .patching import Patches
from .tensors import leaves

INDICES_KEPT, EXAMPLES_KEPT = 256, 32


class LoaderWatcher:
    def __init__(self, patches: Patches) -> None:
        self.loaders: list[dict[str, Any]] = []
        self.latest: dict[str, Any] | None = None
        self.shuffled_lengths: set[int] = set()
        base = dataloader._BaseDataLoaderIter
        patches.after(base, "__init__", self._opened)
        patches.after(base, "_next_index", self._indexed)
        patches.after(base, "__next__", self._fetched)
        patches.after(random, "shuffle", lambda _, items: self.shuffled_lengths.add(len(items)))
        for owner, name in ((random, "sample"), (torch, "randperm")):
            patches.after(owner, name, lambda drawn, *a, **k: self.shuffled_lengths.add(len(drawn)))

    def _opened(self, result: None, iterator: Any, loader: DataLoader[Any]) -> None:
        entry = {"number": len(self.loaders), "loader": loader, "indices": [], "fetched": 0}
        iterator._stoker_entry = entry
        self.loaders.append(entry)

    def _indexed(self, index: Any, iterator: Any) -> None:
        entry = iterator._stoker_entry
        # A sampler shuffles when it is first asked, not when it is opened.
        if "batch" not in entry:
            entry["batch"] = len(index) if isinstance(index, list) else 1
            entry["epoch"] = _sampler_epoch(entry["loader"])
        if len(entry["indices"]) < INDICES_KEPT:
            indices = index if isinstance(index, list) else [index]
            entry["indices"] += [i for i in indices if isinstance(i, int)]

    def _fetched(self, batch: object, iterator: Any) -> None:
        self.latest = getattr(iterator, "_stoker_entry", None)
        if self.latest is not None:
            self.latest["fetched"] += 1

    def describe(self, number: int, may_restart: bool) -> dict[str, Any]:
        entry = self.loaders[number]
        loader, dataset = entry["loader"], entry["loader"].dataset
        facts = {"workers": loader.num_workers, "fetched": entry["fetched"]}
        facts["dataset"] = type(dataset).__name__
        if isinstance(dataset, IterableDataset):
            repeats = None
            if may_restart:
                with contextlib.suppress(Exception):  # Some can only be read inside a worker.
                    repeats = _ignores_seed(lambda: list(itertools.islice(dataset, 4)))
            return facts | {"iterable": True, "repeats": repeats}
        strides = {after - before for before, after in itertools.pairwise(entry["indices"])}
        in_order = len(entry["indices"]) >= 8 and len(strides) == 1 and min(strides) > 0
        return facts | {
            "iterable": False,
            "epoch": entry.get("epoch"),
            "rows": len(dataset) if hasattr(dataset, "__len__") else None,
            "batch": entry.get("batch"),
            "length": len(loader) if hasattr(dataset, "__len__") else None,
            "in_order": in_order
            and not _is_rearranged(dataset)
            and _ignores_seed(lambda: dataset[0]),
            "saw_a_shuffle": any(length >= 16 for length in self.shuffled_lengths),
        }

    def examples(self, number: int) -> list[dict[str, Any]]:
        """The first examples that were read, as the dataset has them before the collator."""
        entry = self.loaders[number]
        dataset, examples = entry["loader"].dataset, []
        with torch.random.fork_rng([]), contextlib.suppress(Exception):
            for index in entry["indices"][:EXAMPLES_KEPT]:
                fields = {key: _as_row(value) for key, value in dataset[index].items()}
                examples.append({str(key): row for key, row in fields.items() if row})
        return examples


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
