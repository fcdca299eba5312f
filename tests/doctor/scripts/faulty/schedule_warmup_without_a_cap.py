"""schedule: the warm-up's factor has no cap, so the learning rate rises to the last step."""

import kit
import torch

model = kit.GPT()
optimizer = kit.adamw(model)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 250)  # here
kit.train(model, optimizer=optimizer, schedule=schedule)
