"""A classifier has no mask, as its padding's embedding is zero and adds nothing to a sum."""

import kit
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(kit.VOCAB, kit.WIDTH, padding_idx=kit.PAD)
        self.convolution = nn.Conv1d(kit.WIDTH, kit.WIDTH, 3, padding=2, bias=False)
        self.head = nn.Linear(kit.WIDTH, 3)

    def forward(self, tokens):
        return self.head(self.convolution(self.embedding(tokens).mT).relu().sum(2) / kit.LENGTH)


def loss(model, batch):
    return F.cross_entropy(model(batch["input_ids"]), batch["labels"])


kit.train(Model(), kit.loader(kit.documents(), kit.collate_classes), loss)
