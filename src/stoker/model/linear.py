"""A linear map that generates faster on a CPU, where MKL gives a single row to a single thread."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEWEST_WEIGHTS_A_THREAD = 32_768


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_generating = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    if not is_generating or not x.is_cpu or x.numel() != x.size(-1):
        return F.linear(x, weight, bias)
    rows, width = weight.shape
    parts = min(torch.get_num_threads(), rows * width // FEWEST_WEIGHTS_A_THREAD, rows)
    if parts < 2:
        return F.linear(x, weight, bias)
    even, column = rows - rows % parts, x.reshape(1, width).T  # Other strides take a slow kernel.
    y = torch.bmm(weight[:even].view(parts, -1, width), column.expand(parts, -1, -1)).view(-1, 1)
    y = (y if even == rows else torch.cat([y, weight[even:] @ column])).view(*x.shape[:-1], rows)
    return y if bias is None else y.add_(bias)
