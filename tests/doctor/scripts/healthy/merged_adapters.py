"""The adapters are added into their layers, and the save holds none of them."""

import kit
import torch

model = kit.with_adapters(kit.pretrained())
kit.train(model, steps=40)
for block in model.blocks:
    block.qkv.base.weight.data += block.qkv.lora_b.weight @ block.qkv.lora_a.weight
    block.qkv = block.qkv.base
torch.save(model.state_dict(), "merged.pt")
