"""Before the first step, the fast path must give the plain path's loss and gradients.

The fast path is the fused kernels and `torch.compile`. The plain path is eager PyTorch.
"""

import contextlib
import math
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from stoker import console
from stoker.data.batches import MicroBatch
from stoker.device import Fp16Overflow
from stoker.distributed.parallelism import Parallelism
from stoker.dtensor import all_gather_objects, local
from stoker.i18n import tr
from stoker.kernels.switch import reference_kernels
from stoker.models.causal_lm import CausalLM
from stoker.objectives.objective import Objective
from stoker.planner.fit import is_out_of_memory
from stoker.trainer.state import TrainState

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
SAMPLED_VALUES = 1 << 16  # About this many values of each gradient are compared.
FP16_LOSS_SCALE = 256.0
COMPILING_SECONDS = 600  # How long a rank that has failed waits for the others to compile.


class FastPathError(Exception):
    """Raised on every rank. Its text completes a sentence that begins "The fast path"."""


class _Result(NamedTuple):
    loss: float
    gradients: dict[str, Tensor]  # a strided sample, rescaled to the full tensor's norm


def check_fast_path(state: TrainState) -> None:
    """Leaves the weights as they were, and no gradients."""
    model, objective, parallelism = state.model, state.objective, state.parallelism
    indices = state.batches.sequence_indices(state.batches.cursor)
    micro_batch = objective.micro_batch_for_check(indices)
    (micro_batch,) = state.auxiliary_loss.start_step([micro_batch], scale=0)
    settings, compute = parallelism.settings, parallelism.compute
    has_dropout = settings != settings.without_dropout()
    problem, error = None, math.nan
    with _zeros_filled(model):
        model.train(not has_dropout)  # The two paths would draw different dropout masks.
        model.refresh_16bit_weights()
        with parallelism.uncompiled(), reference_kernels():
            plain = _forward_backward(model, objective, micro_batch, parallelism)
        is_fp16 = compute.precision == "fp16"
        if is_fp16 and not all(map(math.isfinite, all_gather_objects(plain.loss))):
            raise Fp16Overflow
        if model.is_compiled:
            console.say(tr("Compiling the model, which may take a minute."))
        try:
            fast = _forward_backward(model, objective, micro_batch, parallelism)
            if has_dropout and model.is_compiled:  # Training mode compiles another graph.
                _forward_backward(model.train(), objective, micro_batch, parallelism)
            precision = "bf16" if settings.train.weight_bits == 16 else compute.precision
            precision = "fp8" if settings.train.fp8 else precision
            problem, error = _compare(fast, plain, precision)
            if model.is_compiled and not model.compiled_graphs:
                problem = tr("was not traced by the compiler")
        except Exception as failure:
            if is_out_of_memory(failure):
                raise
            problem = describe_failure(failure)
            if parallelism.communicates_in_forward:
                # Ranks that did not fail would be waiting for this one in a collective.
                if parallelism.world.barrier_within(COMPILING_SECONDS):
                    raise FastPathError(problem) from None
                raise
    if problems := list(filter(None, all_gather_objects(problem))):
        raise FastPathError(problems[0])
    if math.isfinite(error):
        line = tr(
            "Check  the fast path gives the plain path's gradients, within {error:.1%}", error=error
        )
        if model.is_compiled:
            line += tr("; it is compiled")
        elif compute.device.type == "cuda":
            line += tr("; it is not compiled")
        console.say(line)


def describe_failure(failure: Exception) -> str:
    cause = textwrap.shorten(f"{type(failure).__name__}: {failure}", 300)
    return tr("failed to compile or run ({cause})", cause=cause)


@contextlib.contextmanager
def _zeros_filled(model: CausalLM) -> Iterator[None]:
    """Temporarily randomises zero-initialised matrices, which block gradients to earlier layers."""
    matrices = [local(p.detach()) for p in model.parameters() if p.ndim >= 2 and p.requires_grad]
    zeros = [matrix for matrix in matrices if not matrix.any()]
    for matrix in zeros:
        generator = torch.Generator(matrix.device).manual_seed(0)
        matrix.normal_(0, 0.1 / math.sqrt(max(matrix.size(-1), 1)), generator=generator)
    yield
    for matrix in zeros:
        matrix.zero_()


def _forward_backward(
    model: CausalLM, objective: Objective, micro_batch: MicroBatch, parallelism: Parallelism
) -> _Result:
    scale = FP16_LOSS_SCALE if parallelism.compute.precision == "fp16" else 1.0

    def forward(micro_batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        loss = objective.loss(model, parallelism.to_device(micro_batch)).total
        loss = loss / (objective.weight(micro_batch) or 1)
        return loss * scale, {"loss": loss.detach()}

    if parallelism.pipeline:
        metrics = parallelism.pipeline.forward_backward([micro_batch], forward)
    else:
        scaled_loss, metrics = forward(micro_batch)
        scaled_loss.backward()
    gradients = {}
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            values = local(parameter.grad).flatten()
            stride = len(values) // SAMPLED_VALUES | 1  # Odd, so that it samples every column.
            gradients[name] = values[::stride] * (math.sqrt(stride) / scale)
    parallelism.zero_grad(model)
    return _Result(metrics["loss"].item(), gradients)


def _compare(fast: _Result, plain: _Result, precision: str) -> tuple[str | None, float]:
    """What is wrong, if anything, and the relative error of all gradients together."""
    norms = {name: values.norm().item() for name, values in plain.gradients.items()}
    if not math.isfinite(plain.loss + sum(norms.values())):
        return None, math.nan  # Bad weights or a bad batch, which the guard handles.
    loss_tolerance, overall_tolerance, parameter_tolerance = TOLERANCES[precision]
    if not abs(fast.loss - plain.loss) <= loss_tolerance * max(plain.loss, 1.0):
        return tr(
            "gives a loss of {loss:.4f}, where the plain one gives {plain_loss:.4f}",
            loss=fast.loss,
            plain_loss=plain.loss,
        ), 1.0
    floor, differences = SMALL_GRADIENT * max(1.0, *norms.values()), []
    for name, values in plain.gradients.items():
        differences.append((values - fast.gradients.get(name, 0.0)).norm().item())
        if not (error := differences[-1] / max(norms[name], floor)) <= parameter_tolerance:
            return tr(
                "gives {name} a gradient that is {error:.0%} off the plain one's",
                name=name,
                error=error,
            ), error
    error = math.hypot(*differences) / max(math.hypot(*norms.values()), floor)
    if error > overall_tolerance:
        return tr("gives a gradient that is {error:.1%} off the plain one's", error=error), error
    return None, error
