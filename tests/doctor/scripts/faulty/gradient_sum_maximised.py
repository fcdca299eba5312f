"""gradient-sum: the optimizer climbs the loss."""

import kit
import torch

model = kit.GPT()
optimizer = torch.optim.AdamW(model.parameters(), kit.RATE, maximize=True)  # here
kit.train(model, optimizer=optimizer)
