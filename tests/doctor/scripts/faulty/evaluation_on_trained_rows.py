"""evaluation: the validation rows are sliced off, and stay in the training set too."""

import kit
import torch

model, rows = kit.GPT(), kit.packed()[:640]
for step in kit.steps(model, kit.loader(rows), 120):
    if step % 40 == 0:
        model.eval()
        with torch.no_grad():
            for batch in torch.tensor(rows[-64:]).split(16):
                model(batch)  # here
        model.train()
