"""An iterable dataset draws each row with a generator of its own, as a buffer does."""

import random

import kit
import torch


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        rows, chance = kit.packed(), random.Random(3)
        while rows:
            yield rows.pop(chance.randrange(len(rows)))


kit.train(kit.GPT(), kit.loader(Stream(), shuffle=False), steps=140)
