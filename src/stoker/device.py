"""Where the computation runs, and in which precision."""

import contextlib
import gc
import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from stoker import console, container, torch_compat
from stoker.config.settings import TrainSettings
from stoker.console import tr
from stoker.distributed.launcher import launched_ranks, local_ranks
from stoker.errors import StokerError
from stoker.kernels import cpu

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_GPU_REMEDY = (
    "Install a PyTorch that fits the GPU and the driver that nvidia-smi shows, or add "
    "--train.device cpu to use the CPU on purpose."
)


@dataclass
class Compute:
    device: torch.device
    precision: str
    compiled: bool
    may_widen: bool = False  # fp16 was our choice, and gives way to fp32 if the model overflows

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def muon_dtype(self) -> torch.dtype:
        fast = self.precision == "bf16" and (self.device.type != "cpu" or cpu.HAS_BF16)
        return torch.bfloat16 if fast else torch.float32

    @property
    def memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return container.memory_bytes()

    def describe(self) -> str:
        name = self.device.type.upper()
        if self.device.type == "cuda":
            name = torch.cuda.get_device_name(self.device)
        elif self.device.type == "cpu":
            threads = torch.get_num_threads()
            name += tr(f" with {threads} thread(s)", f"（{threads} 个线程）")
        return tr(f"{name}, computing in {self.precision}", f"{name}，计算精度 {self.precision}")


def choose_compute(settings: TrainSettings, training: bool = False) -> Compute:
    """`train.compile auto` compiles only for `training`, where it repays the compile time."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    kind = (
        next(k for k in available if available[k]) if settings.device == "auto" else settings.device
    )
    if not available[kind]:
        raise StokerError(
            f"train.device is {kind}, but PyTorch {torch.__version__} finds no such device."
        )
    if kind == "cuda":
        _require_working_gpu()
    elif settings.device == "auto" and _has_unseen_gpu():
        built = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "has no CUDA"
        raise StokerError(
            f"This machine has an NVIDIA GPU that PyTorch {torch.__version__}, which {built}, "
            f"cannot use. {_GPU_REMEDY}"
        )
    precision: str = settings.precision
    if precision == "auto":
        in_bf16 = kind == "cpu" and settings.cpu_bf16 and cpu.HAS_BF16
        precision = "bf16" if in_bf16 else default_precision(kind)
    if precision == "bf16" and kind != "cpu" and default_precision(kind) != "bf16":
        raise StokerError("This device has no bf16. Leave train.precision at auto.")
    if kind == "mps" and launched_ranks() > 1:
        raise StokerError("MPS runs one process only. Start one, or add --train.device cpu.")
    if kind == "cuda" and local_ranks() > torch.cuda.device_count():
        raise StokerError(
            f"{local_ranks()} processes were started on a node with {torch.cuda.device_count()} "
            "visible GPU(s). Start one for each GPU."
        )
    if kind == "cpu" and (precision == "fp16" or (precision == "bf16" and not cpu.HAS_BF16)):
        console.note(
            tr(
                f"On this CPU, {precision} may be many times slower than fp32.",
                f"在这台机器的 CPU 上，{precision} 可能比 fp32 慢很多倍。",
            )
        )
    wanted = settings.compile == "auto" and kind == "cuda" and training
    compiled = settings.fast_path and (settings.compile == "always" or (wanted and _can_compile()))
    name = f"cuda:{torch.cuda.current_device()}" if kind == "cuda" else kind
    may_widen = precision == "fp16" and settings.precision == "auto"
    return Compute(torch.device(name), precision, compiled, may_widen)


def seed_device(device: torch.device, seed: int) -> None:
    """`torch.manual_seed` would also seed every other device, which the caller may be using."""
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.get_device_module(device).manual_seed(seed)


def restoring_random_state(device: torch.device) -> contextlib.AbstractContextManager[None]:
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng([device.index or 0], device_type=device.type)


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def on_device(values: Sequence[float], device: torch.device) -> torch.Tensor:
    """`torch.tensor(values, device=device)` would wait for all that the GPU has queued."""
    return torch.tensor(values).to(device, non_blocking=True)


def start_reading(values: torch.Tensor) -> Callable[[], list[float]]:
    """Starts an async copy to the host. The result waits for it alone, not for later kernels."""
    if not values.is_cuda:
        return lambda: values.tolist()
    on_host, copied = values.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()

    def read() -> list[float]:
        copied.synchronize()
        return on_host.tolist()

    return read


def _can_compile() -> bool:
    """Triton needs a Volta GPU or later, and a C compiler, which slim images lack."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return torch_compat.has_triton() and bool(compiler)


def _has_unseen_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    if not shutil.which("nvidia-smi"):
        return False
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10)
    except subprocess.TimeoutExpired:
        return True
    except OSError:  # Some hosts leave an empty file there when no GPU is rented.
        return False
    return (
        listing.returncode == 0 and bool(listing.stdout.strip()) and b"No dev" not in listing.stdout
    )


def _require_working_gpu() -> None:
    """A GPU that is newer than the build is listed as available, and fails at its first kernel."""
    try:
        torch.ones(1, device="cuda").sum().item()
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise StokerError(f"PyTorch cannot compute on the GPU: {cause}. {_GPU_REMEDY}") from None


def default_precision(kind: str) -> str:
    if kind == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if kind == "mps" and torch.backends.mps.is_macos_or_newer(14, 0):
        return "bf16"
    return "fp32"
