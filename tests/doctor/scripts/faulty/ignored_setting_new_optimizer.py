"""ignored-setting: the optimizer is built inside the loop, and so has no memory."""

import kit
import torch

model = kit.GPT()
for batch in kit.take(kit.loader()):
    optimizer = torch.optim.AdamW(model.parameters(), kit.RATE)  # here
    kit.loss(model, batch).backward()
    optimizer.step()
    optimizer.zero_grad()
