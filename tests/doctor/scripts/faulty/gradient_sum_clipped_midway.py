"""gradient-sum: the partial sum is clipped after every micro-batch."""

import kit
from torch import nn

model = kit.GPT()
optimizer = kit.adamw(model)
for count, batch in enumerate(kit.take(kit.loader(batch=8)), 1):
    (kit.loss(model, batch) / 2).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # here
    if count % 2 == 0:
        optimizer.step()
        optimizer.zero_grad()
