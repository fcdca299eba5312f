"""untrained-parameters: both factors of each adapter start at zero, so neither gets a gradient."""

import kit
from torch import nn

model = kit.with_adapters(kit.pretrained())
for block in model.blocks:
    nn.init.zeros_(block.qkv.lora_a.weight)  # here
model.norm.requires_grad_()
kit.train(model)
