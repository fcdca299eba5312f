"""loss-precision: the logits leave autocast in bf16, and the loss is computed outside it."""

import kit
import torch
import torch.nn.functional as F


def loss(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        scores = kit.logits(model, batch)
    return F.cross_entropy(scores[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())  # here


kit.train(kit.GPT(), kit.loader(batch=4), loss)
