"""The weights are in bf16, and the optimizer keeps what each step rounds away."""

import kit
import torch


class Kahan(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                owed = self.state[weight].setdefault("owed", torch.zeros_like(weight))
                owed.add_(weight.grad.sign(), alpha=-group["lr"])
                before = weight.clone()
                weight.add_(owed)
                owed.add_(before - weight)


model = kit.pretrained().bfloat16()
kit.train(model, optimizer=Kahan(model.parameters(), {"lr": 2e-5}))
