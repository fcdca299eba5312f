"""What is saved is a moving average of the weights."""

import kit
import torch
from torch.optim import swa_utils

model = kit.GPT()
average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
for _ in kit.steps(model, count=40):
    average.update_parameters(model)
torch.save(average.module.state_dict(), "average.pt")
