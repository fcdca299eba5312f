"""Finding, from an embedding or a head alone, the tokens that a model never learned.

Tokens that never occur all get the same updates, so their rows end up alike, or decay to zero. A
row that was added later starts as zero, as the mean, or as a copy. So an untrained row has a twin.
"""

import torch
from torch import Tensor

# As a share of a typical row's distance from the mean. Unused tokens of GPT-2 and SmolLM2 are
# within 0.07 of a twin, and ordinary ones beyond 0.4; SmolLM2-Instruct's chat tokens are at 0.17.
TWIN_DISTANCE = 0.1
SKETCH_WIDTH = 24
ROWS_AT_ONCE = 256


@torch.no_grad()
def untrained_rows(table: Tensor, ids: list[int]) -> set[int]:
    """Those of `ids` whose row can hardly be told from another row, from zero or from the mean."""
    if not ids:
        return set()
    sample = table[:: max(len(table) // 4096, 1)].float()
    mean = sum(part.float().sum(0) for part in table.split(ROWS_AT_ONCE)) / torch.tensor(len(table))
    limit = TWIN_DISTANCE * (sample - mean).norm(dim=1).median()
    # Neighbours are looked for in a random projection, which is far cheaper and keeps twins close.
    projection = torch.randn(len(mean), SKETCH_WIDTH, generator=torch.Generator().manual_seed(0))
    sketch = torch.cat([(part.float() - mean) @ projection for part in table.split(ROWS_AT_ONCE)])
    squares, found = sketch.square().sum(1), set()
    for chosen in torch.tensor(ids).split(ROWS_AT_ONCE):
        distances = torch.addmm(squares, sketch[chosen], sketch.T, alpha=-2)  # less a constant
        distances[torch.arange(len(chosen)), chosen] = torch.inf
        rows, nearest = table[chosen].float(), table[distances.argmin(1)].float()
        gaps = torch.stack([rows - nearest, rows - mean, rows]).norm(dim=2).amin(0)
        found.update(chosen[gaps <= limit].tolist())
    return found
