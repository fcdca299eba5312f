"""untrained-parameters: the block's forward has lost the line of its MLP."""

import kit


class Block(kit.Block):
    def forward(self, x, allowed):  # here
        return x + self.attend(x, allowed)


kit.train(kit.GPT(block=Block))
