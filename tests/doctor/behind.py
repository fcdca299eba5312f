"""python behind.py PART    trains with a fault in that part, which no rule has a name for."""

import random
import sys

import kit
import torch.nn.functional as F
from torch import nn

part = sys.argv[1]
STEPS, LENGTH = 240, 16
model, rows, lr = kit.GPT(length=LENGTH), kit.packed(length=LENGTH), 6e-3

if part == "initialisation":  # The tables are too large for any step to matter.
    nn.init.normal_(model.embedding.weight, std=25)
    nn.init.normal_(model.positions.weight, std=150)
if part == "optimizer":
    lr = 1e-4
if part == "data":  # Each source has words of its own, and the last batches hold all of them.
    rows = [[4 + token % 79 + 79 * (n % 4) for token in row] for n, row in enumerate(rows)]
    random.Random(0).shuffle(rows)
    rows = sorted(rows[: 16 * 220], key=lambda row: (row[0] - 4) // 79) + rows[16 * 220 :]
if part == "model":  # The logits are far too small for any token to become likely.
    model.head.register_forward_hook(lambda _, __, scores: scores / 300)


def loss(model, batch):
    scores, targets = kit.shifted(kit.logits(model, batch), batch["labels"])
    return F.cross_entropy(scores, targets) + (part == "loss") * 2 * scores.square().mean()


if part != "data":
    random.Random(0).shuffle(rows)
batches = [kit.collate(rows[at : at + 16]) for at in range(0, 16 * STEPS, 16)]
optimizer = kit.adamw(model, lr)
schedule = kit.cosine(optimizer, STEPS)
for step in range(STEPS):
    loss(model, batches[step]).backward()
    kit.update(model, optimizer, schedule)
