"""What lets an optimizer keep its moments in 8 bits, and update weights that are in bf16.

The arithmetic is always in fp32, on a few rows at a time. Only the stored result is rounded.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from stoker.dtensor import local
from stoker.errors import StokerError
from stoker.optim.quantization import BLOCK, dequantize, padded, quantize, round_to_bf16

# Quantising stores this moment's square root, which spans half as many orders of magnitude.
SECOND_MOMENT = "exp_avg_sq"


def max_piece_elements(on_cpu: bool) -> int:
    """The most elements updated at once. On a CPU they should fit in the cache."""
    return 1 << 18 if on_cpu else 1 << 24


def as_rows(tensor: Tensor) -> Tensor:
    """A view of this rank's shard as a matrix. A vector is one column."""
    return local(tensor).view(-1, local(tensor).size(-1) if tensor.ndim > 1 else 1)


def pieces(weight: Tensor) -> Iterator[slice]:
    """Divides `as_rows(weight)` into runs of rows."""
    rows, columns = as_rows(weight).shape
    size = max(max_piece_elements(weight.is_cpu) // columns, 1)
    return (slice(start, start + size) for start in range(0, rows, size))


class LeanOptimizer(torch.optim.Optimizer, ABC):
    """A moment KEY is in the state as KEY in fp32, or in 8 bits as KEY_codes and KEY_scales."""

    moments: tuple[str, ...]

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any], state_bits: int) -> None:
        super().__init__(params, defaults)
        self.state_bits = state_bits
        # As in PyTorch's fused optimizers, the step changes nothing when this tensor is 1.
        self.found_inf = torch.zeros(())
        # Seeds the rounding of a weight and its moments. It must be new at each step.
        self.seed_of: Callable[[Tensor], int] = lambda _: int(torch.randint(1 << 62, ()))
        self._generators: dict[Tensor, torch.Generator] = {}
        weights = [weight for group in self.param_groups for weight in group["params"]]
        self.rounds_stochastically = any(weight.dtype == torch.bfloat16 for weight in weights)
        for weight in weights:
            self.state[weight] = self._new_state(weight)

    def _new_state(self, weight: Tensor) -> dict[str, Tensor]:
        if not self.is_quantized(weight):
            return {key: torch.zeros_like(weight, dtype=torch.float32) for key in self.moments}
        codes = {
            f"{key}_codes": torch.zeros_like(weight, dtype=torch.uint8) for key in self.moments
        }
        return codes | {f"{key}_scales": _zero_scales(weight) for key in self.moments}

    def is_quantized(self, weight: Tensor) -> bool:
        """Vectors are too small to matter."""
        return self.state_bits == 8 and weight.ndim > 1

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            self.update([weight for weight in group["params"] if weight.grad is not None], group)
        self._generators.clear()

    @abstractmethod
    def update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        """Steps those weights of a group that have a gradient."""

    def read_moment(self, weight: Tensor, key: str, rows: slice) -> Tensor:
        """Returns these rows in fp32. Do not change them in place: they may be the state itself."""
        state = self.state[weight]
        if not self.is_quantized(weight):
            return as_rows(state[key])[rows]
        codes, scales = (as_rows(state[f"{key}_{part}"])[rows] for part in ("codes", "scales"))
        values = dequantize(codes, scales, signed=key != SECOND_MOMENT)
        return values.square_() if key == SECOND_MOMENT else values

    def write_moment(self, weight: Tensor, key: str, rows: slice, values: Tensor) -> None:
        state = self.state[weight]
        if not self.is_quantized(weight):
            self._write_unless_skipped(state[key], rows, values)
            return
        values = values.sqrt() if key == SECOND_MOMENT else values
        codes, scales = quantize(values, key != SECOND_MOMENT, self._generator(weight))
        self._write_unless_skipped(state[f"{key}_codes"], rows, codes)
        self._write_unless_skipped(state[f"{key}_scales"], rows, scales)

    def add_to_weight(
        self, weight: Tensor, rows: slice, change: Tensor, decay: float | Tensor
    ) -> None:
        """Shrinks these rows by the fraction `decay`, and adds `change`."""
        values = (as_rows(weight)[rows].float() * (1 - decay)).add_(change)
        if weight.dtype == torch.bfloat16:
            values = round_to_bf16(values, self._generator(weight))
        self._write_unless_skipped(weight, rows, values)

    def _write_unless_skipped(self, tensor: Tensor, rows: slice, values: Tensor) -> None:
        old = as_rows(tensor)[rows]
        old.copy_(old.where(self.found_inf.bool(), values))

    def _generator(self, weight: Tensor) -> torch.Generator:
        """Each weight has its own, so that its replicas round alike whatever else a rank holds."""
        if weight not in self._generators:
            generator = torch.Generator(weight.device).manual_seed(self.seed_of(weight))
            self._generators[weight] = generator
        return self._generators[weight]

    def moments_for_norms(self, weight: Tensor) -> dict[str, Tensor]:
        """For the monitor: each moment, or if it is quantised, the norms of its blocks."""
        if weight not in self.state or not self.is_quantized(weight):
            return self.state.get(weight, {})
        norms = {key: torch.empty_like(self.state[weight][f"{key}_scales"]) for key in self.moments}
        for key, block_norms in norms.items():
            for rows in pieces(weight):
                blocks = padded(self.read_moment(weight, key, rows)).unflatten(1, (-1, BLOCK))
                as_rows(block_norms)[rows] = blocks.norm(dim=2)
        return norms


def _zero_scales(weight: Tensor) -> Tensor:
    """One scale for each block of each row, sharded as `weight` is."""

    def shape_for(tensor: Tensor) -> tuple[int, ...]:
        return *tensor.shape[:-1], -(-tensor.size(-1) // BLOCK)

    shard = local(weight)
    if isinstance(weight, DTensor) and shard.size(-1) < weight.size(-1) and shard.size(-1) % BLOCK:
        raise StokerError(
            "optim.state_bits 8 needs each rank's part of a row to be a multiple of {block} "
            "values, and this layout leaves {columns}. Use another layout, or a new run with "
            "--optim.state_bits 32.",
            block=BLOCK,
            columns=shard.size(-1),
        )
    scales = shard.new_zeros(shape_for(shard), dtype=torch.float32)
    if not isinstance(weight, DTensor):
        return scales
    whole = torch.empty(shape_for(weight), device="meta")
    return DTensor.from_local(
        scales, weight.device_mesh, weight.placements, shape=whole.shape, stride=whole.stride()
    )
