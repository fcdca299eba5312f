"""initial-loss: the head is tied to an N(0, 1) embedding, beside a fixed sinusoid."""

import kit
import torch
from torch import nn


class Model(kit.GPT):
    def __init__(self):
        super().__init__()
        del self.positions
        self.embedding = nn.Embedding(kit.VOCAB, kit.WIDTH)  # here
        self.head.weight = self.embedding.weight
        rates = 1e4 ** -(torch.arange(0, kit.WIDTH, 2) / kit.WIDTH)
        angles = torch.outer(torch.arange(kit.LENGTH), rates)
        self.register_buffer("waves", torch.cat([angles.sin(), angles.cos()], 1))

    def embed(self, tokens, positions):
        return self.embedding(tokens) + self.waves[: tokens.size(1)]


kit.train(Model())
