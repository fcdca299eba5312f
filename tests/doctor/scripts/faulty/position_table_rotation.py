"""position-table: the rotation has lost its minus sign."""

import kit
import torch


class Model(kit.RotaryGPT):
    def rotate(self, x):
        cos, sin = self.table[: x.size(2)].cos(), self.table[: x.size(2)].sin()
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos + b * sin, a * sin + b * cos], -1)


kit.train(Model())
