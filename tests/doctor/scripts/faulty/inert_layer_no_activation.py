"""inert-layer: the activation's result is thrown away."""

import kit
import torch.nn.functional as F


class Block(kit.Block):
    def forward(self, x, allowed):
        x = x + self.attend(x, allowed)
        hidden = self.up(self.before_mlp(x))
        F.gelu(hidden)
        return x + self.down(hidden)  # here


kit.train(kit.GPT(block=Block))
