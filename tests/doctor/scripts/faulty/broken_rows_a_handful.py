"""broken-rows: a slice from a trial run is still in place."""

import kit
from torch.utils.data import DataLoader

data = DataLoader(kit.packed()[:20], 10, shuffle=True, collate_fn=kit.collate)  # here
kit.train(kit.GPT(), data)
