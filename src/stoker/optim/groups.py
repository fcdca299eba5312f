"""Which optimizer and rate each parameter gets."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stoker.config.settings import OptimSettings
from stoker.distributed.offload import offload
from stoker.monitor.selection import layer_of
from stoker.optim.muon import Muon

FIRST_MOMENTUM, FINAL_MOMENTUM, MOMENTUM_RAMP_STEPS = 0.85, 0.95, 300


def role(name: str, parameter: Tensor, tied: bool) -> str:
    if parameter.ndim < 2:
        return "vector"
    if name.startswith("head.") or (tied and name.startswith("embedding.")):
        return "head"
    return "embedding" if "embedding" in name else "matrix"


class Optimizers:
    """Muon or AdamW for the blocks' matrices and AdamW for the rest, stepped as one."""

    def __init__(
        self,
        model: nn.Module,
        settings: OptimSettings,
        tied: bool,
        muon_dtype: torch.dtype,
        offloaded: bool = False,
    ) -> None:
        self.names: dict[Tensor, str] = {
            p: name for name, p in model.named_parameters() if p.requires_grad
        }
        self.optimizers: list[torch.optim.Optimizer] = []
        # Offloaded, each layer has optimizers of its own, so that only its state is on the device.
        parts = defaultdict(list)
        for parameter, name in self.names.items():
            parts[layer_of(name) if offloaded else ""].append(parameter)
        for parameters in parts.values():
            for optimizer in self._optimizers_of(parameters, settings, tied, muon_dtype):
                _create_state(optimizer)
                if offloaded:
                    offload(optimizer)
                self.optimizers.append(optimizer)
        self.offloaded = offloaded
        self._wait_for_offloading()

    def _wait_for_offloading(self) -> None:
        if self.offloaded and (device := next(iter(self.names)).device).type != "cpu":
            torch.get_device_module(device).synchronize()

    def _optimizers_of(
        self, weights: list[Tensor], settings: OptimSettings, tied: bool, muon_dtype: torch.dtype
    ) -> Iterator[torch.optim.Optimizer]:
        # A fused kernel takes tensors of one device mesh at a time.
        alike = defaultdict(list)
        for parameter in weights:
            mesh = getattr(parameter, "device_mesh", None)
            alike[role(self.names[parameter], parameter, tied), mesh].append(parameter)
        for_muon: list[dict[str, Any]] = []
        for_adamw: list[dict[str, Any]] = []
        for (kind, _), parameters in alike.items():
            peak = settings.lr if kind == "matrix" else getattr(settings, f"{kind}_lr")
            # With Muon, the embeddings' rate is so high that weight decay would erase them.
            decays = kind == "matrix" or (kind != "vector" and settings.name == "adamw")
            decay = settings.weight_decay if decays else 0.0
            groups = for_muon if kind == "matrix" and settings.name == "muon" else for_adamw
            groups.append({"params": parameters, "peak_lr": peak, "weight_decay": decay})
        if for_muon:
            yield Muon(for_muon, iteration_dtype=muon_dtype)
        if for_adamw:
            betas = settings.beta1, settings.beta2
            yield torch.optim.AdamW(for_adamw, betas=betas, eps=settings.eps, fused=True)

    def step(self, step: int, rate_factor: float, skip: Tensor) -> None:
        """`skip` stays on the device, so that the update needs no GPU sync."""
        if skip.is_mps and skip:  # Its fused AdamW is not known to honour `found_inf`.
            return
        ramp = min(step / MOMENTUM_RAMP_STEPS, 1.0)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * rate_factor
                if isinstance(optimizer, Muon):
                    group["momentum"] = FIRST_MOMENTUM + ramp * (FINAL_MOMENTUM - FIRST_MOMENTUM)
            optimizer.found_inf = skip.float()  # type: ignore[attr-defined]
            optimizer.step()
        self._wait_for_offloading()

    def state_dict(self) -> dict[str, Tensor]:
        """The live tensors, by parameter name, so that no layout shows in a checkpoint."""
        return {
            f"{self.names[parameter]}.{key}": tensor
            for optimizer in self.optimizers
            for parameter, state in optimizer.state.items()
            for key, tensor in state.items()
        }


def _create_state(optimizer: torch.optim.Optimizer) -> None:
    """Allocated up front, so that a checkpoint has tensors to load into and OOM comes early."""
    for weight in (p for group in optimizer.param_groups for p in group["params"]):
        state = optimizer.state[weight]
        if isinstance(optimizer, Muon):
            state["momentum"] = torch.zeros_like(weight)
        else:
            state["step"] = torch.zeros((), device=weight.device)
            state["exp_avg"] = torch.zeros_like(weight)
            state["exp_avg_sq"] = torch.zeros_like(weight)
