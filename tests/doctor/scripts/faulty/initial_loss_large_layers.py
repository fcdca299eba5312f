"""initial-loss: the MLPs start at unit variance, and the last norm hides it from the loss."""

import kit
from torch import nn

model = kit.GPT()
for block in model.blocks:
    nn.init.normal_(block.up.weight)  # here
kit.train(model)
