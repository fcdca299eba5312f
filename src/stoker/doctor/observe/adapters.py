"""How much a step changes a layer with an adapter, whatever the adapter's scale and form."""

import contextlib
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .routers import layouts_of
from .tensors import is_sharded, without_dropout

PROBED_LAYERS, PROBE_ROWS = 8, 16


def _frozen_matrix(module: nn.Module) -> Tensor | None:
    """The one frozen matrix of a module that also has weights to train."""
    matrices = [p for p in module.parameters() if p.ndim == 2]
    frozen = [p for p in matrices if not p.requires_grad]
    return frozen[0] if len(frozen) == 1 < len(matrices) and not is_sharded(frozen[0]) else None


def _is_frozen_router(module: nn.Module, matrix: Tensor) -> bool:
    routers = (name for layout in layouts_of(module) for name in layout.routers)
    return any(module.get_parameter(name) is matrix for name in routers)


class Adapters:
    """Measures adapted layers by giving them the same random input before and after a step."""

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        self._probes: list[tuple[nn.Module, Tensor]] = []
        layers = [
            (module, matrix)
            for root in roots
            for module in root.modules()
            if (matrix := _frozen_matrix(module)) is not None
            and all(_frozen_matrix(child) is None for child in module.children())
            and not any(isinstance(part, nn.Embedding) for part in module.modules())
            and not _is_frozen_router(module, matrix)
        ]
        self.weights = {p for module, _ in layers for p in module.parameters() if p.requires_grad}
        generator = torch.Generator().manual_seed(0)
        for module, matrix in layers[:: len(layers) // PROBED_LAYERS + 1]:
            width = getattr(module, "in_features", matrix.size(1))
            dtype = matrix.dtype if matrix.is_floating_point() else torch.float32
            probe = torch.randn(PROBE_ROWS, width, generator=generator).to(matrix.device, dtype)
            self._probes.append((module, probe))

    @torch.no_grad()
    def outputs(self) -> list[Tensor]:
        results = []
        for module, probe in self._probes:
            with without_dropout(module), contextlib.suppress(Exception):  # Not every layer fits.
                results.append(module(probe).float())
        return results

    def size(self) -> float | None:
        """Returns how far the layers' outputs are from those with the adapters zeroed."""
        factors = {p: p.data for module, _ in self._probes for p in module.parameters()}
        factors = {p: data for p, data in factors.items() if p.requires_grad and p.ndim == 2}
        try:
            for factor, data in factors.items():
                factor.data = torch.zeros_like(data)
            without = self.outputs()
        finally:
            for factor, data in factors.items():
                factor.data = data
        return self.change_since(without)

    def change_since(self, before: list[Tensor]) -> float | None:
        """Returns the relative change of the output in the median layer."""
        changes = sorted(
            ((new - old).norm() / old.norm().clamp_min(1e-30)).item()
            for old, new in zip(before, self.outputs(), strict=False)
        )
        return changes[len(changes) // 2] if changes else None
