"""The cosine is already falling during the warm-up, so the declared rate is never reached."""

import math

import kit
import torch


def factor(step):
    return min((step + 1) / 45, 1) * (1 + math.cos(math.pi * step / kit.STEPS)) / 2


model = kit.GPT()
optimizer = kit.adamw(model)
kit.train(model, optimizer=optimizer, schedule=torch.optim.lr_scheduler.LambdaLR(optimizer, factor))
