"""ignored-setting: the weight decay on the command line never reaches the optimizer."""

import argparse

import kit
import torch

args = argparse.Namespace(lr=kit.RATE, weight_decay=0.1)
model = kit.GPT()
optimizer = torch.optim.AdamW(model.parameters(), args.lr)  # here
kit.train(model, optimizer=optimizer)
