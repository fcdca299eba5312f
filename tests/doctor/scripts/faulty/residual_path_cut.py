"""residual-path: each branch replaces its input, where it should be added to it."""

import kit
import torch.nn.functional as F


class Block(kit.Block):
    def forward(self, x, allowed):  # here
        x = self.attend(x, allowed)
        return self.down(F.gelu(self.up(self.before_mlp(x))))


kit.train(kit.GPT(block=Block))
