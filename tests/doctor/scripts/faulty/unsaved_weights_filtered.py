"""unsaved-weights: the whole model is trained, and only its blocks are saved."""

import kit
import torch

model = kit.GPT()
kit.train(model, steps=40)
blocks = {name: value for name, value in model.state_dict().items() if "blocks" in name}
torch.save(blocks, "model.pt")  # here
