"""lost-updates: the script's own optimizer class adds small steps to bf16 weights."""

import kit
import torch


class Sign(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.add_(weight.grad.sign(), alpha=-group["lr"])


model = kit.pretrained().bfloat16()  # here
kit.train(model, optimizer=Sign(model.parameters(), {"lr": 1e-5}))
