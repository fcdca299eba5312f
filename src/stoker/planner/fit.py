"""Finding a layout that fits, and advice for when a run does not."""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from stoker import console
from stoker.config.settings import Settings
from stoker.distributed.mesh import layout_problem
from stoker.environment import local_ranks
from stoker.errors import StokerError
from stoker.i18n import Message, tr
from stoker.planner.memory import (
    Machine,
    default_micro_batch_size,
    estimate_memory,
    sequences_per_rank,
)

USABLE_FRACTION = 0.9
TENSOR_SIZES = (1, 2, 4, 8)  # Tensor parallelism pays only within a node.
MAX_DEVICES = 4096


class Fit(NamedTuple):
    """A layout that fits in memory. Its fields are the keys of "layout" in the plan's JSON."""

    devices: int
    tensor: int
    shard: bool
    activation_checkpointing: bool
    micro_batch_size: int
    memory: int

    def describe(self) -> Message:
        flags = [f"--parallel.tensor {self.tensor}"] if self.tensor > 1 else []
        if self.shard:
            flags.append("--parallel.shard true")
        if self.activation_checkpointing:
            flags.append("--train.activation_checkpointing true")
        flags.append(f"--train.micro_batch_size {self.micro_batch_size}")
        return Message(
            "{devices} device(s) with {flags} ({memory} each)",
            devices=self.devices,
            flags=" ".join(flags),
            memory=console.size(self.memory),
        )


def fits(needed: int, machine: Machine) -> bool:
    return needed <= USABLE_FRACTION * machine.memory


def find_fit(settings: Settings, machine: Machine) -> Fit | None:
    """Returns the simplest layout that fits. If none does, it tries twice as many devices."""
    while machine.devices <= MAX_DEVICES:
        layouts = itertools.product(TENSOR_SIZES, (False, True), (False, True))
        for tensor, recompute, shard in layouts:
            candidate = settings.changed(
                {
                    "parallel.tensor": tensor,
                    "parallel.shard": shard,
                    "train.activation_checkpointing": recompute,
                }
            )
            if layout_problem(candidate, machine.devices):
                continue
            size = default_micro_batch_size(candidate, machine)
            needed = sum(estimate_memory(candidate, machine, size))
            if fits(needed, machine):
                return Fit(machine.devices, tensor, shard, recompute, size, needed)
        machine = replace(machine, devices=2 * machine.devices)
    return None


def describe_fit(fit: Fit | None) -> Message:
    if fit:
        return fit.describe()
    return Message("none, on up to {devices:,} such devices", devices=MAX_DEVICES)


def check_machine(settings: Settings, machine: Machine) -> None:
    """Warns if the run may not fit, or leaves GPUs idle. Raises if it certainly cannot fit."""
    estimate = estimate_memory(settings, machine, settings.train.micro_batch_size)
    if not fits(sum(estimate), machine):
        message = Message(
            "This run needs about {needed} a device, and each has {memory}. A layout that fits: "
            "{fit}.",
            needed=console.size(sum(estimate)),
            memory=console.size(machine.memory),
            fit=describe_fit(find_fit(settings, machine)),
        )
        # Only these three parts are exact. Refuse now: on a CPU, the OOM killer gives no message.
        if estimate.weights + estimate.gradients + estimate.optimizer > machine.memory:
            raise StokerError(message)
        console.note(message)
    visible = 0 if machine.is_cpu else torch.cuda.device_count()
    if local_ranks() < visible:
        console.note(
            tr(
                "{visible} GPUs are visible, and only {local_ranks} process(es) were started "
                "here. To use them all: torchrun --nproc_per_node {visible} -m stoker ...",
                visible=visible,
                local_ranks=local_ranks(),
            )
        )


def is_out_of_memory(error: Exception) -> bool:
    """Goes by the message, since only CUDA has an exception class for it."""
    if isinstance(error.__cause__, Exception):  # A pipeline stage wraps the errors that it meets.
        return is_out_of_memory(error.__cause__)
    phrases = "out of memory", "can't allocate memory"
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    )


def memory_saving_change(settings: Settings, machine: Machine) -> dict[str, Any]:
    """Returns the next change of settings that saves memory without changing the result, if any."""
    train = settings.train
    if half := min(train.micro_batch_size, sequences_per_rank(settings, machine)) // 2:
        return {"train.micro_batch_size": half}
    return {} if train.activation_checkpointing else {"train.activation_checkpointing": True}


def out_of_memory_error(settings: Settings, machine: Machine) -> StokerError:
    train = settings.train
    needed = sum(estimate_memory(settings, machine, train.micro_batch_size))
    remedies = []
    if train.micro_batch_size > 1:
        remedies.append(f"--train.micro_batch_size {train.micro_batch_size // 2}")
    if not train.activation_checkpointing:
        remedies.append("--train.activation_checkpointing true")
    if machine.devices > 1 and not settings.parallel.shard:
        remedies.append("--parallel.shard true")
    remedies.append(Message("more devices, with --parallel.shard true or --parallel.tensor"))
    return StokerError(
        "Out of memory. The plan was {needed} of the device's {memory}; check that nothing else "
        "is using it. These leave the result unchanged, and the run resumes with them:\n"
        "  {remedies}",
        needed=console.size(needed),
        memory=console.size(machine.memory),
        remedies=Message("\n  ").join(remedies),
    )
