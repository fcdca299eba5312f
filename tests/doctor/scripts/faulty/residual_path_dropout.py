"""residual-path: dropout is given the share to keep."""

import kit
from torch import nn

model = kit.GPT()
model.blocks[0].dropout = nn.Dropout(0.9)  # here
kit.train(model)
