"""fp8 and fused projections, applied to a model from outside."""

from stoker import console
from stoker.config.settings import Settings, TrainSettings
from stoker.console import tr
from stoker.device import Compute
from stoker.errors import StokerError
from stoker.kernels.fp8 import SIDE_MULTIPLE, fp8_matmul
from stoker.kernels.nf4 import bitsandbytes
from stoker.model.decoder import MLP, Decoder
from stoker.model.linear import Linear


def require_usable_switches(settings: Settings, compute: Compute) -> None:
    train = settings.train
    for name in ("fp8", "fuse_projections"):
        if getattr(train, name) and (settings.lora.rank or settings.parallel.tensor > 1):
            raise StokerError(f"train.{name} works neither with LoRA nor with parallel.tensor.")
    if settings.lora.quantize != "none":
        bitsandbytes()
    if train.fp8:
        fp8_matmul(compute.device)
        if settings.model.width % SIDE_MULTIPLE:
            raise StokerError(f"train.fp8 needs a width that is a multiple of {SIDE_MULTIPLE}.")
        if compute.device.type != "cuda":
            console.note(
                tr(
                    "Without a GPU, fp8 is emulated: the same rounding, and slower.",
                    "没有 GPU，fp8 只能模拟：舍入结果相同，但速度更慢。",
                )
            )
    if train.cuda_graphs and not (compute.compiled and compute.device.type == "cuda"):
        console.note(
            tr(
                "train.cuda_graphs does nothing here: it needs compiled blocks on a GPU.",
                "train.cuda_graphs 在这里不起作用：它需要在 GPU 上编译模型的各层。",
            )
        )


def apply_fast_path(model: Decoder, train: TrainSettings, compute: Compute) -> None:
    matmul = fp8_matmul(compute.device) if train.fp8 else None
    for block in model.all_blocks():
        block.attention.fuse_projections = train.fuse_projections
        if isinstance(block.mlp, MLP):
            block.mlp.fuse_projections = train.fuse_projections
        for layer in block.modules():
            if isinstance(layer, Linear) and not any(n % SIDE_MULTIPLE for n in layer.weight.shape):
                layer.fp8_matmul = matmul
