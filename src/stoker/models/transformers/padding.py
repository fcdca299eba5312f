"""A packed row as batches with padding on the right, for a model that cannot be packed.

A causal model needs no mask for such padding, since no real token comes after it.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from stoker.kernels.attention import Documents
from stoker.models.padding import group_by_length


def run_padded(
    run: Callable[[Tensor, Tensor | None], Tensor],
    tokens: Tensor,
    documents: Documents,
    in_lockstep: bool,
) -> Tensor:
    """Returns [1, time, n] for the packed `tokens`, [1, time].

    `run` takes tokens and their weights in a MoE's balancing loss, both [batch, time], and returns
    [batch, time, n]. With `in_lockstep`, all ranks call it equally often, as FSDP needs.
    """
    device, row, weights = tokens.device, tokens[0], documents.token_weights
    if documents.shared_prefixes is not None:  # Each answer gets its own copy of the prompt.
        expand, _ = documents.shared_prefixes
        row, weights = row[expand], None if weights is None else weights[expand]
    lengths = documents.lengths(len(row))
    ends = torch.tensor(lengths).cumsum(0)
    groups, outputs, places = group_by_length(lengths), [], []
    passes = len(groups)
    if in_lockstep:
        dist.all_reduce(most := torch.tensor(passes, device=device), dist.ReduceOp.MAX)
        passes = int(most)
    for group in groups:
        group_ends = ends[group, None]
        index = group_ends - torch.tensor(lengths)[group, None] + torch.arange(lengths[group[0]])
        is_real = index < group_ends  # [documents, longest]. The padding repeats the last token.
        places.append(index[is_real])
        real = is_real.flatten().nonzero()[:, 0].to(device, non_blocking=True)
        index = index.minimum(group_ends - 1).to(device, non_blocking=True)
        group_weights = (
            None if weights is None else weights[index] * is_real.to(device, non_blocking=True)
        )
        outputs.append(run(row[index], group_weights).flatten(0, 1).index_select(0, real))
    order = torch.cat(places).argsort().to(device, non_blocking=True)
    if documents.shared_prefixes is not None:
        order = order[documents.shared_prefixes[1]]
    result = torch.cat(outputs).index_select(0, order)[None]
    for _ in range(passes - len(groups)):  # Adding it makes the backward pass run too.
        result = result + 0 * run(tokens[:, :2], None).sum()
    return result
