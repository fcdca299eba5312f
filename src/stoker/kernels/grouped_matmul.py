"""One product for all the experts of a layer, each with its own matrix and its own rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker import torch_compat
from stoker.kernels.switch import is_fast

ALIGNMENT_BYTES = 16


def grouped_linear(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """The first `counts[0]` rows go through `weights[0]`, and so on. A count may be 0."""
    if is_fast("matmul") and torch_compat.grouped_mm and _suits_grouped_mm(rows, weights):
        return torch_compat.grouped_mm(rows, weights.mT, offs=counts.cumsum(0, dtype=torch.int32))
    parts = zip(rows.split(counts.tolist()), weights.unbind(), strict=True)
    return torch.cat([F.linear(own, weight) for own, weight in parts])


def _suits_grouped_mm(rows: Tensor, weights: Tensor) -> bool:
    is_aligned = not any(side * rows.element_size() % ALIGNMENT_BYTES for side in weights.shape[1:])
    if rows.is_cuda:
        has_kernel = torch.cuda.get_device_capability(rows.device)[0] >= 8
        return is_aligned and len(rows) > 0 and has_kernel and rows.dtype == torch.bfloat16
    return is_aligned and len(rows) > 0 and rows.is_cpu and rows.dtype != torch.float16
