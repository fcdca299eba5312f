"""Where the computation runs, and in which precision."""

import contextlib
import gc
import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from stoker import console, environment, torch_compat
from stoker.config.settings import TrainSettings
from stoker.environment import launched_ranks, local_ranks
from stoker.errors import StokerError
from stoker.i18n import Message, tr
from stoker.kernels import switch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_GPU_ADVICE = Message(
    "Install a PyTorch that fits the GPU and the driver that nvidia-smi shows, or add "
    "--train.device cpu to use the CPU on purpose."
)


@dataclass
class Compute:
    """The device, the precision to compute in, and whether the model is compiled."""

    device: torch.device
    precision: str
    compiled: bool
    # Stoker chose fp16, not the user, so it may fall back to fp32 if the model overflows.
    may_fall_back_to_fp32: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def muon_dtype(self) -> torch.dtype:
        fast = self.precision == "bf16" and (self.device.type != "cpu" or switch.HAS_BF16)
        return torch.bfloat16 if fast else torch.float32

    @property
    def memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return environment.memory_bytes()

    def describe(self) -> str:
        name = self.device.type.upper()
        if self.device.type == "cuda":
            name = torch.cuda.get_device_name(self.device)
        elif self.device.type == "cpu":
            name = Message("CPU with {threads} thread(s)", threads=torch.get_num_threads())
        return Message("{name}, computing in {precision}", name=name, precision=self.precision)


def choose_compute(settings: TrainSettings, training: bool = False) -> Compute:
    """`train.compile auto` compiles only for `training`, where it repays the compile time."""
    device_type = _choose_device_type(settings)
    precision = _choose_precision(settings, device_type)
    if device_type == "mps" and launched_ranks() > 1:
        raise StokerError("MPS runs one process only. Start one, or add --train.device cpu.")
    if device_type == "cuda" and local_ranks() > torch.cuda.device_count():
        raise StokerError(
            "{processes} processes were started on a node with {gpus} visible GPU(s). Start one "
            "for each GPU.",
            processes=local_ranks(),
            gpus=torch.cuda.device_count(),
        )
    pays_off = settings.compile == "auto" and device_type == "cuda" and training
    compiled = settings.fast_path and (
        settings.compile == "always" or (pays_off and _can_compile())
    )
    name = f"cuda:{torch.cuda.current_device()}" if device_type == "cuda" else device_type
    may_fall_back_to_fp32 = precision == "fp16" and settings.precision == "auto"
    return Compute(torch.device(name), precision, compiled, may_fall_back_to_fp32)


def _choose_device_type(settings: TrainSettings) -> str:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    device_type: str = settings.device
    if device_type == "auto":
        device_type = next(name for name in available if available[name])
    if not available[device_type]:
        raise StokerError(
            "train.device is {kind}, but PyTorch {version} finds no such device.",
            kind=device_type,
            version=torch.__version__,
        )
    if device_type == "cuda":
        _require_working_gpu()
    elif settings.device == "auto" and _has_nvidia_gpu():
        build = Message("has no CUDA")
        if torch.version.cuda:
            build = Message("is built for CUDA {version}", version=torch.version.cuda)
        raise StokerError(
            "This machine has an NVIDIA GPU that PyTorch {version}, which {build}, cannot use. "
            "{advice}",
            version=torch.__version__,
            build=build,
            advice=_GPU_ADVICE,
        )
    return device_type


def _choose_precision(settings: TrainSettings, device_type: str) -> str:
    precision: str = settings.precision
    if precision == "auto":
        use_cpu_bf16 = device_type == "cpu" and settings.cpu_bf16 and switch.HAS_BF16
        precision = "bf16" if use_cpu_bf16 else default_precision(device_type)
    if precision == "bf16" and device_type != "cpu" and default_precision(device_type) != "bf16":
        raise StokerError("This device has no bf16. Leave train.precision at auto.")
    if device_type == "cpu" and (
        precision == "fp16" or (precision == "bf16" and not switch.HAS_BF16)
    ):
        console.note(
            tr("On this CPU, {precision} may be many times slower than fp32.", precision=precision)
        )
    return precision


def seed_device(device: torch.device, seed: int) -> None:
    """Seeds one device. `torch.manual_seed` would seed all, which the caller may be using."""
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


def on_device(values: Sequence[Any], device: torch.device) -> torch.Tensor:
    """Copies values to the device without waiting for queued kernels, as `torch.tensor` would."""
    return torch.tensor(values).to(device, non_blocking=True)


def copy_to_cpu_async(values: torch.Tensor) -> Callable[[], list[float]]:
    """Starts an async copy to the CPU, and returns a function that waits for only that copy."""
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


def _has_nvidia_gpu() -> bool:
    """Asks the system and not PyTorch, whose build may not fit the GPU."""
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
    except OSError:  # Some hosts leave an empty `nvidia-smi` when no GPU is rented.
        return False
    lists_gpu = bool(listing.stdout.strip()) and b"No dev" not in listing.stdout
    return listing.returncode == 0 and lists_gpu


def _require_working_gpu() -> None:
    """A GPU that is newer than the build is listed as available, and fails at its first kernel."""
    try:
        torch.ones(1, device="cuda").sum().item()
    except RuntimeError as error:
        raise StokerError(
            "PyTorch cannot compute on the GPU: {cause}. {advice}",
            cause=str(error).splitlines()[0],
            advice=_GPU_ADVICE,
        ) from None


def default_precision(device_type: str) -> str:
    if device_type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device_type == "mps" and torch.backends.mps.is_macos_or_newer(14, 0):
        return "bf16"
    return "fp32"


class Fp16Overflow(Exception):
    """Raised on every rank. The run starts again from its last checkpoint, in fp32."""


def note_overflow() -> None:
    console.note(tr("This model overflows in fp16, so it computes in fp32, which is slower."))
