"""Before the first step, the fast path must give the plain path's loss and gradients."""

import contextlib
import math
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from stoker import console
from stoker.console import tr
from stoker.data.batches import MicroBatch
from stoker.distributed.dtensor import gathered, local
from stoker.distributed.layout import Layout
from stoker.kernels.switch import reference_kernels
from stoker.model.decoder import Decoder
from stoker.model.overflow import Fp16Overflow
from stoker.objectives.objective import Objective
from stoker.planner.fit import is_out_of_memory

# Relative errors that rounding explains: of the loss, all gradients, and one parameter's gradient.
# In bf16, pretrained models' gradients differ by about 5% in all, and up to 20% in one parameter.
TOLERANCES = {
    "fp32": (1e-4, 0.005, 0.02),
    "bf16": (0.02, 0.2, 0.6),
    "fp16": (0.02, 0.2, 0.6),
    "fp8": (0.05, 0.4, 0.9),
}
# Floor on a gradient's norm, as a fraction of max(1, largest norm): tiny ones are only noise.
SMALL_GRADIENT = 0.01
SAMPLED_VALUES = 1 << 16
FP16_LOSS_SCALE = 256.0
COMPILING_SECONDS = 600  # How long a rank waits for the others to finish.


class FastPathError(Exception):
    """Raised on every rank. Its text continues "The fast path", or "快速路径"."""


class _Result(NamedTuple):
    loss: float
    gradients: dict[str, Tensor]  # a strided sample, rescaled to the full tensor's norm


def check_fast_path(
    model: Decoder, objective: Objective, micro_batch: MicroBatch, layout: Layout
) -> None:
    """Leaves the weights as they were, and no gradients."""
    train, shape = layout.settings.train, model.settings
    has_dropout = bool(shape.dropout or shape.attention_dropout or layout.settings.lora.dropout)
    problem, error = None, math.nan
    with _zeros_filled(model):
        model.train(not has_dropout)  # The two paths would draw different dropout masks.
        layout.cast_weights()
        with layout.uncompiled(), reference_kernels():
            plain = _one_pass(model, objective, micro_batch, layout)
        if layout.compute.precision == "fp16" and not all(map(math.isfinite, gathered(plain.loss))):
            raise Fp16Overflow
        if layout.compute.compiled:
            console.say(
                tr("Compiling the model, which may take a minute.", "正在编译模型，约需一分钟。")
            )
        try:
            fast = _one_pass(model, objective, micro_batch, layout)
            if has_dropout and layout.compute.compiled:  # Training mode compiles another graph.
                _one_pass(model.train(), objective, micro_batch, layout)
            problem, error = _compare(fast, plain, "fp8" if train.fp8 else layout.compute.precision)
            if layout.compiled_blocks and not layout.compiled_blocks.graphs:
                problem = tr("was not traced by the compiler", "未被编译器捕获")
        except Exception as failure:
            if is_out_of_memory(failure):
                raise
            problem = describe_failure(failure)
            if layout.communicates_in_passes:
                # Ranks that did not fail would be waiting for this one inside the pass.
                if layout.world.all_came(COMPILING_SECONDS):
                    raise FastPathError(problem) from None
                raise
    if problems := [each for each in gathered(problem) if each]:
        raise FastPathError(problems[0])
    if math.isfinite(error):
        line = tr(
            f"Check  the fast path gives the plain path's gradients, within {error:.1%}",
            f"自检   快速路径与普通路径的梯度一致，误差不超过 {error:.1%}",
        )
        if layout.compute.compiled:
            line += tr("; it is compiled", "；已编译")
        elif layout.compute.device.type == "cuda":
            line += tr("; it is not compiled", "；未编译")
        console.say(line)


def describe_failure(failure: Exception) -> str:
    cause = textwrap.shorten(f"{type(failure).__name__}: {failure}", 300)
    return tr(f"failed to compile or run ({cause})", f"编译或运行失败（{cause}）")


@contextlib.contextmanager
def _zeros_filled(model: Decoder) -> Iterator[None]:
    """Temporarily randomises zero-initialised matrices, which block gradients to earlier layers."""
    matrices = [local(p.detach()) for p in model.parameters() if p.ndim >= 2 and p.requires_grad]
    zeros = [matrix for matrix in matrices if not matrix.any()]
    for matrix in zeros:
        generator = torch.Generator(matrix.device).manual_seed(0)
        matrix.normal_(0, 0.1 / math.sqrt(max(matrix.size(-1), 1)), generator=generator)
    yield
    for matrix in zeros:
        matrix.zero_()


def _one_pass(
    model: Decoder, objective: Objective, micro_batch: MicroBatch, layout: Layout
) -> _Result:
    scale = FP16_LOSS_SCALE if layout.compute.precision == "fp16" else 1.0

    def loss_of(micro_batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        loss = objective.loss(model, layout.start_pass(micro_batch)).total
        loss = loss / (objective.weight(micro_batch) or 1)
        return loss * scale, {"loss": loss}

    loss = layout.run_passes(model, [micro_batch], loss_of)["loss"]
    gradients = {}
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            values = local(parameter.grad).flatten()
            stride = len(values) // SAMPLED_VALUES | 1  # Odd, so that it samples every column.
            gradients[name] = values[::stride] * (math.sqrt(stride) / scale)
    layout.zero_gradients(model)
    return _Result(loss.item(), gradients)


def _compare(fast: _Result, plain: _Result, precision: str) -> tuple[str | None, float]:
    """What is wrong, if anything, and the relative error of all gradients together."""
    norms = {name: values.norm().item() for name, values in plain.gradients.items()}
    if not math.isfinite(plain.loss + sum(norms.values())):
        return None, math.nan  # Bad weights or a bad batch, which the guard handles.
    loss_tolerance, overall_tolerance, own_tolerance = TOLERANCES[precision]
    if not abs(fast.loss - plain.loss) <= loss_tolerance * max(plain.loss, 1.0):
        return tr(
            f"gives a loss of {fast.loss:.4f}, where the plain one gives {plain.loss:.4f}",
            f"算出的损失是 {fast.loss:.4f}，而普通路径是 {plain.loss:.4f}",
        ), 1.0
    floor, differences = SMALL_GRADIENT * max(1.0, *norms.values()), []
    for name, values in plain.gradients.items():
        differences.append((values - fast.gradients.get(name, 0.0)).norm().item())
        if not (error := differences[-1] / max(norms[name], floor)) <= own_tolerance:
            return tr(
                f"gives {name} a gradient that is {error:.0%} off the plain one's",
                f"算出的 {name} 的梯度与普通路径相差 {error:.0%}",
            ), error
    error = math.hypot(*differences) / max(math.hypot(*norms.values()), floor)
    if error > overall_tolerance:
        return tr(
            f"gives a gradient that is {error:.1%} off the plain one's",
            f"算出的梯度与普通路径相差 {error:.1%}",
        ), error
    return None, error
