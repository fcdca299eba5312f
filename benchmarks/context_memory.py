"""The bytes that a rank keeps for the backward pass of one long sequence.

torchrun --nproc_per_node 2 -m benchmarks.context_memory
"""

import torch

from stoker.config.settings import Settings
from stoker.data.batches import MicroBatch
from stoker.device import choose_compute
from stoker.distributed.build_model import build_model
from stoker.distributed.parallelism import Parallelism
from stoker.distributed.world import join_world
from stoker.kernels.attention import Documents
from stoker.recipe.lengths import fill_shape

LENGTH = 4096


def saved_bytes(context, world):
    given = {"model.preset": "tiny", "train.seq_len": LENGTH, "parallel.context": context}
    settings = fill_shape(Settings.from_flat(given), None)
    parallelism = Parallelism(settings, choose_compute(settings.train), world)
    model = build_model(parallelism)
    model.init_weights(0, unit_variance_embedding=True)
    tokens, storages = torch.arange(LENGTH)[None], {}

    def count(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    micro_batch = parallelism.to_device(
        MicroBatch(tokens, tokens[0], None, tokens, Documents(LENGTH))
    )
    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        loss = model.next_token_loss(micro_batch)
    loss.backward()
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
    return sum(size for place, size in storages.items() if place not in weights)


if __name__ == "__main__":
    with join_world(Settings().parallel) as world:
        whole, split = saved_bytes(1, world), saved_bytes(world.size, world)
        if world.is_rank0:
            print(f"{whole / 1e6:.0f} MB on one rank; {split / 1e6:.0f} MB on each of {world.size}")
