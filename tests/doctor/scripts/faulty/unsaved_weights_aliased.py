"""unsaved-weights: the best weights are kept as a state_dict(), which goes on changing."""

import kit
import torch

model = kit.GPT()
for step in kit.steps(model, count=12):
    if step == 5:
        best = model.state_dict()  # here
torch.save(best, "best.pt")
