"""inert-layer: a norm divides by the mean square, and not by its root."""

import kit
import torch
from torch import nn


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(kit.WIDTH))

    def forward(self, x):  # here
        return self.weight * x / (x.square().mean(-1, keepdim=True) + 1e-6)


model = kit.GPT()
model.blocks[1].before_mlp = Norm()
kit.train(model)
