"""residual-path: a position table of unit variance is added to a small embedding."""

import kit
from torch import nn

model = kit.GPT()
nn.init.normal_(model.positions.weight)
kit.train(model)
