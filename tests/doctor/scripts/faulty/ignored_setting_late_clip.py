"""ignored-setting: the gradient is clipped after the step has used it."""

import kit
from torch import nn

model = kit.GPT()
optimizer = kit.adamw(model)
for batch in kit.take(kit.loader()):
    kit.loss(model, batch).backward()
    optimizer.step()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # here
    optimizer.zero_grad()
