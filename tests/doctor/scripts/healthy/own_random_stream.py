"""An iterable dataset shuffles its rows with a generator of its own."""

import random

import kit
import torch


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        rows = kit.packed()
        random.Random(3).shuffle(rows)
        yield from rows


kit.train(kit.GPT(), kit.loader(Stream(), shuffle=False), steps=140)
