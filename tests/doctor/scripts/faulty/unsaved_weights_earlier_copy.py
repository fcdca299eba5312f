"""unsaved-weights: a copy from before training is saved."""

import copy

import kit
import torch

model = kit.GPT()
original = copy.deepcopy(model)
kit.train(model, steps=40)
torch.save(original.state_dict(), "model.pt")  # here
