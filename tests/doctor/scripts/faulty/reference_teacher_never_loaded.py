"""reference-model: the teacher has its initial weights."""

import kit
import torch
import torch.nn.functional as F

teacher = kit.GPT().eval()


def loss(model, batch):
    with torch.no_grad():
        taught = teacher(batch["input_ids"]).softmax(-1)  # here
    scores = kit.logits(model, batch)
    distilled = -(taught * scores.log_softmax(-1)).sum(-1).mean()
    return F.cross_entropy(*kit.shifted(scores, batch["labels"])) + 0.1 * distilled


kit.train(kit.GPT(), loss=loss)
