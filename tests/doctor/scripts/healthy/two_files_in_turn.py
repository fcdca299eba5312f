"""Each data file gets a loader of its own, and one schedule spans both."""

import kit
import torch

rows = kit.packed()
for number in (0, 1):
    torch.save(rows[number * 800 : (number + 1) * 800], f"part{number}.pt")
model = kit.GPT()
optimizer = kit.adamw(model)
schedule = kit.cosine(optimizer, 100)
for name in ("part0.pt", "part1.pt"):
    for batch in kit.loader(torch.load(name)):
        kit.loss(model, batch).backward()
        kit.update(model, optimizer, schedule)
