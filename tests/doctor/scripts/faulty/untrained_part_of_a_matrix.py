"""untrained-parameters: the keys are passed as the values too."""

import kit


class Block(kit.Block):
    def mix(self, q, k, v, allowed):
        return super().mix(q, k, k, allowed)


kit.train(kit.GPT(block=Block))
