"""lost-updates: autocast is around the whole loop, so its copies of the weights never change."""

import kit
import torch

with torch.autocast("cpu", torch.bfloat16):
    kit.train(kit.GPT())
