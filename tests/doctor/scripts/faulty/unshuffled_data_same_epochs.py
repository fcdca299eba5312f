"""unshuffled-data: the sampler is never told the epoch, so each has the same batches."""

import kit
import torch
from torch.utils.data import DataLoader

rows = kit.packed()[:640]
sampler = torch.utils.data.DistributedSampler(rows, 1, 0)
data = DataLoader(rows, kit.BATCH, sampler=sampler, collate_fn=kit.collate)  # here
model = kit.GPT()
optimizer = kit.adamw(model)
for _ in range(4):
    for batch in data:
        kit.loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
