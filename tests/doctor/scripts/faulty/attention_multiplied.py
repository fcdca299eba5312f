"""attention: the scores are multiplied by the root of a head's width, and not divided."""

import kit
import torch.nn.functional as F


class Block(kit.Block):
    def mix(self, q, k, v, allowed):
        return F.scaled_dot_product_attention(q, k, v, allowed, scale=q.size(-1) ** 0.5)  # here


kit.train(kit.GPT(block=Block))
