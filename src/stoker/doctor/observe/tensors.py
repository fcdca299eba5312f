"""Small questions about tensors, asked without copying large ones."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

SAMPLED_ELEMENTS = 4096
SIXTEEN_BITS = (torch.bfloat16, torch.float16)


def leaves(value: Any, depth: int = 4) -> Iterator[Tensor]:
    """The tensors in arguments or outputs: tuples, mappings and plain objects."""
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, (torch.nn.Module, str, type)):
        if isinstance(value, Mapping):
            value = list(value.values())
        elif not isinstance(value, (list, tuple)):
            value = list(getattr(value, "__dict__", {}).values()) or _fields(value)
        for item in value[:64]:
            yield from leaves(item, depth - 1)


def _fields(value: Any) -> list[Any]:
    names = [f.name for f in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    return [getattr(value, name) for name in names]


def mapped(function: Callable[[Tensor], Any], value: Any, depth: int = 4) -> Any:
    """Copies a model's output, of any class and with any extra keys, with its tensors replaced."""
    if isinstance(value, Tensor):
        return function(value)
    if not depth or isinstance(value, torch.nn.Module) or next(leaves(value, depth), None) is None:
        return value
    if isinstance(value, (list, tuple)):
        items = [mapped(function, item, depth - 1) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    result = copy.copy(value)
    if isinstance(value, Mapping):
        for key, item in value.items():
            result[key] = mapped(function, item, depth - 1)
    elif dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        for name, item in getattr(value, "__dict__", {}).items():
            vars(result)[name] = mapped(function, item, depth - 1)
    return result


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def is_layer(module: torch.nn.Module | None) -> bool:
    has_weight = isinstance(getattr(module, "weight", None), Tensor)
    return module is not None and has_weight and next(module.children(), None) is None


def is_sharded(tensor: Tensor) -> bool:
    return any(hasattr(tensor, mark) for mark in ("to_local", "_fsdp_flattened", "ds_tensor"))


def whole(tensor: Tensor) -> Tensor:
    """Returns the full tensor. All ranks must call this together, since shards are gathered."""
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def plain(tensor: Tensor) -> Tensor:
    """Returns the values that this rank holds, as an ordinary dense tensor."""
    tensor = tensor.detach()
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    if tensor.is_sparse:
        return tensor.coalesce().values()
    # FSDP frees a gathered weight's memory, and keeps its shape.
    is_freed = type(tensor) is Tensor and not tensor.untyped_storage().nbytes()
    return tensor.new_empty(0) if is_freed else tensor


def sample(tensor: Tensor) -> Tensor:
    """Evenly spaced elements, as an fp32 copy. The stride is coprime to the last dimension."""
    tensor = plain(tensor)
    stride = max(tensor.numel() // SAMPLED_ELEMENTS, 1)
    while tensor.ndim > 1 and tensor.numel() and math.gcd(stride, tensor.size(-1)) > 1:
        stride += 1
    return tensor.reshape(-1)[::stride].to(torch.float32, copy=True)


def on_host(vectors: Iterable[Tensor]) -> list[Tensor]:
    """Copies vectors of one dtype to the host, with one synchronisation per device."""
    fetched = list(vectors)
    for device in {vector.device for vector in fetched}:
        on_device = {n: vector for n, vector in enumerate(fetched) if vector.device == device}
        lengths = [len(vector) for vector in on_device.values()]
        parts = torch.cat(list(on_device.values())).cpu().split(lengths)
        for n, part in zip(on_device, parts, strict=True):
            fetched[n] = part
    return fetched


def samples(tensors: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """Returns each tensor's `sample`, on the host."""
    tensors = list(tensors)
    return dict(zip(tensors, on_host(map(sample, tensors)), strict=True))


def rms(tensor: Tensor) -> float:
    return sample(tensor).double().square().mean().sqrt().item()


def peaks(tensors: Iterable[Tensor | None]) -> list[float]:
    """Returns each tensor's largest magnitude, or NaN if it holds one. It makes no large copy."""
    return [extremes.abs().max().item() for extremes in on_host(map(_extremes, tensors))]


def peak(tensor: Tensor | None) -> float:
    return peaks([tensor])[0]


def norm(tensors: Iterable[Tensor | None]) -> float:
    """Returns the norm of all the tensors together, as clipping takes it."""
    parts = (plain(tensor) for tensor in tensors if tensor is not None)
    norms = on_host(torch.linalg.vector_norm(part).float().view(1) for part in parts)
    return math.hypot(*(value.item() for value in norms))


def change(old: Tensor, new: Tensor) -> float:
    """Returns the largest difference, over the largest old value."""
    return peak(new - old) / max(peak(old), 1e-30)


def _extremes(tensor: Tensor | None) -> Tensor:
    if tensor is None or not (tensor := plain(tensor)).numel() or tensor.is_complex():
        return torch.zeros(1, dtype=torch.float32, device="cpu")
    return torch.stack(torch.aminmax(tensor)).float()


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def widened(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float32 if value in SIXTEEN_BITS else value
    return value.float() if isinstance(value, Tensor) and value.dtype in SIXTEEN_BITS else value


def current_autocast(device: torch.device) -> Callable[[], Any]:
    """Captures the current autocast state, to enter again later."""
    kind = "cpu" if device.type == "cpu" else "cuda"
    if hasattr(torch, "get_autocast_dtype"):
        enabled, dtype = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    elif kind == "cpu":
        enabled, dtype = torch.is_autocast_cpu_enabled(), torch.get_autocast_cpu_dtype()
    else:
        enabled, dtype = torch.is_autocast_enabled(), torch.get_autocast_gpu_dtype()
    return lambda: torch.autocast(kind, dtype) if enabled else contextlib.nullcontext()


@contextlib.contextmanager
def without_dropout(module: torch.nn.Module) -> Iterator[None]:
    """Turns dropout off without eval(), at which some adapters merge into their layers."""
    modes = {part: part.training for part in module.modules()}
    try:
        for part in modes:
            part.training = False
        yield
    finally:
        for part, training in modes.items():
            part.training = training


def grad_scaler() -> Any:
    """Returns the GradScaler class, which moved in PyTorch 2.3."""
    return getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
