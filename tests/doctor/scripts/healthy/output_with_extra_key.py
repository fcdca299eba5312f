"""The loop reads a key that the model has added to its ModelOutput."""

import kit
import torch.nn.functional as F
from transformers.modeling_outputs import CausalLMOutput


class Model(kit.GPT):
    def forward(self, input_ids):
        output = CausalLMOutput(logits=super().forward(input_ids))
        output["spread"] = output.logits.detach().std()
        return output


def loss(model, batch):
    output = model(batch["input_ids"])
    spreads.append(output["spread"].item())
    return F.cross_entropy(*kit.shifted(output.logits, batch["labels"]))


spreads = []
kit.train(Model(), loss=loss)
