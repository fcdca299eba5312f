"""initial-loss: the head is tied to an N(0, 1) embedding, beside an N(0, 1) position table."""

import kit
from torch import nn

model = kit.GPT()
model.embedding = nn.Embedding(kit.VOCAB, kit.WIDTH)  # here
model.positions = nn.Embedding(kit.LENGTH, kit.WIDTH)
model.head.weight = model.embedding.weight
kit.train(model)
