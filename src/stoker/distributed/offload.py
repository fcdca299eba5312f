"""Optimizer state in the host's memory. It visits the device a layer at a time, for the update."""

from typing import Any

import torch

from stoker.distributed.dtensor import local


def offload(optimizer: torch.optim.Optimizer) -> None:
    """For an optimizer whose state exists already. Its step counts stay on the device.

    The copies do not block, so the host must wait for the device before it touches the state.
    """
    # A non-blocking copy from a GPU lands in pinned memory, which copies at the bus's full speed.
    on_host = [
        (weight, state, key, tensor.to("cpu", copy=True, non_blocking=True))
        for weight, state in optimizer.state.items()
        for key, tensor in state.items()
        if tensor.ndim
    ]

    def fetch(*_: Any) -> None:
        for weight, state, key, kept in on_host:
            state[key] = torch.empty_like(weight)
            local(state[key]).copy_(local(kept), non_blocking=True)

    def put_back(*_: Any) -> None:
        for _weight, state, key, kept in on_host:
            local(kept).copy_(local(state[key]), non_blocking=True)
            state[key] = kept

    put_back()
    optimizer.register_step_pre_hook(fetch)
    optimizer.register_step_post_hook(put_back)
