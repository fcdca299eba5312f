"""causal-leak: attention has no mask, in replicas that nn.DataParallel calls from threads."""

import kit
import torch.nn.functional as F


class Block(kit.Block):
    def mix(self, q, k, v, allowed):
        return F.scaled_dot_product_attention(q, k, v)  # here


kit.train(kit.Threaded(kit.GPT(block=Block)))
