"""evaluation: no_grad is taken to switch dropout off."""

import kit
import torch

model, validation = kit.GPT(dropout=0.1), kit.collate(kit.packed(kit.documents(16, seed=11)))
for step in kit.steps(model):
    if step % 20 == 0:
        with torch.no_grad():
            model(validation["input_ids"])  # here
