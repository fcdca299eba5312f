"""evaluation: F.dropout is not told the model's mode."""

import kit
import torch.nn.functional as F


class Model(kit.GPT):
    def embed(self, tokens, positions):
        return F.dropout(super().embed(tokens, positions), 0.1)  # here


kit.train(Model())
