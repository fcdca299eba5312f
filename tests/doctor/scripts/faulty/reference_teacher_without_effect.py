"""reference-model: the distillation term is computed from the student's detached logits."""

import kit
import torch
import torch.nn.functional as F

teacher = kit.pretrained().eval()


def loss(model, batch):
    with torch.no_grad():
        taught = teacher(batch["input_ids"]).softmax(-1)
    scores = kit.logits(model, batch)
    distilled = -(taught * scores.detach().log_softmax(-1)).sum(-1).mean()
    return F.cross_entropy(*kit.shifted(scores, batch["labels"])) + distilled


kit.train(kit.GPT(), loss=loss)
