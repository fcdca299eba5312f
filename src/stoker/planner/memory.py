"""What a run needs of memory and disk, worked out from its settings."""

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from stoker.config.presets import parameter_count, table_parameter_count
from stoker.config.settings import Settings
from stoker.device import Compute
from stoker.distributed.launcher import local_ranks
from stoker.distributed.mesh import BATCH_AXES, MeshShape, is_sharded
from stoker.inference.generate import CPU_BATCH_TOKENS, GPU_BATCH_TOKENS
from stoker.kernels.cross_entropy import default_chunk_rows
from stoker.kernels.nf4 import BYTES_A_WEIGHT as NF4_BYTES_A_WEIGHT
from stoker.model.lora import adapter_parameter_count
from stoker.optim.muon import batch_elements
from stoker.planner.stages import Stage, stages_of

CPU_MICRO_BATCH_TOKENS = 2048
GPU_MICRO_BATCH_TOKENS = 65_536
PASSES_A_STAGE = 4
CPU_RUNTIME_BYTES, GPU_RUNTIME_BYTES = 400_000_000, 1_000_000_000


@dataclass(frozen=True)
class Machine:
    """The devices that a run has, or is planned for."""

    devices: int
    memory: int  # of one device; ranks on one CPU share its memory
    is_cpu: bool
    value_bytes: int  # of an activation

    @classmethod
    def of(cls, compute: Compute, devices: int) -> "Machine":
        is_cpu = compute.device.type == "cpu"
        memory = compute.memory // (local_ranks() if is_cpu else 1)
        return cls(devices, memory, is_cpu, 4 if compute.precision == "fp32" else 2)


class Memory(NamedTuple):
    """Bytes on one device, at the peak of a step."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    other: int  # PyTorch itself, gathered weights, and scratch space


def trained_count(settings: Settings) -> int:
    return adapter_parameter_count(settings.model, settings.lora) or parameter_count(settings.model)


def frozen_bytes(settings: Settings, value_bytes: int) -> int:
    """LoRA's base, or the reference of GRPO's KL term, in the precision of the computation."""
    has_reference = settings.train.objective == "grpo" and settings.grpo.beta
    count = parameter_count(settings.model) * bool(settings.lora.rank or has_reference)
    if settings.lora.quantize == "none":
        return value_bytes * count
    tables = table_parameter_count(settings.model)
    return value_bytes * tables + round((count - tables) * NF4_BYTES_A_WEIGHT)


def sampling_bytes(settings: Settings, machine: Machine) -> int:
    """GRPO's KV cache, which doubles as it grows; and under FSDP, the gathered model."""
    model, tensor = settings.model, settings.parallel.tensor
    tokens = sequences_a_rank(settings, machine) * settings.train.seq_len
    tokens = min(tokens, CPU_BATCH_TOKENS if machine.is_cpu else GPU_BATCH_TOKENS)
    values = 2 * tokens * model.layers * 2 * model.kv_heads * model.head_size
    if is_sharded(settings.parallel) and machine.devices > tensor:
        values += parameter_count(model)
    return machine.value_bytes * values // (tensor * settings.parallel.pipeline)


def optimizer_bytes(settings: Settings) -> int:
    """Two moments a parameter under AdamW, and one under Muon."""
    tables = 0 if settings.lora.rank else table_parameter_count(settings.model)
    total = trained_count(settings)
    return 4 * (total + (total if settings.optim.name == "adamw" else tables))


def checkpoint_bytes(settings: Settings) -> int:
    return 4 * trained_count(settings) + optimizer_bytes(settings)


def saves_left(settings: Settings, step: int = 0) -> int:
    interval = min(settings.checkpoint.every, settings.eval.every)
    return (settings.train.steps - 1) // interval - step // interval + 1


def disk_bytes(
    settings: Settings, machine: Machine, step: int = 0, checkpoints_now: int = 0
) -> int:
    """How much more the checkpoints will take: the newest few, the best, and one being written."""
    more = min(saves_left(settings, step), max(settings.checkpoint.keep + 2 - checkpoints_now, 1))
    frozen = 0 if checkpoints_now else frozen_bytes(settings, machine.value_bytes)
    return more * checkpoint_bytes(settings) + frozen


def sequences_a_rank(settings: Settings, machine: Machine) -> int:
    ranks = MeshShape.of(settings.parallel, machine.devices).size(*BATCH_AXES)
    return -(-settings.train.batch_size // ranks)


def micro_batch_count(settings: Settings, machine: Machine, micro_batch_size: int) -> int:
    return -(-sequences_a_rank(settings, machine) // micro_batch_size)


def activation_bytes_per_token(
    settings: Settings, machine: Machine, blocks: int, passes: int = 1
) -> int:
    """On one rank with so many blocks, and so many micro-batches between forward and backward."""
    model, train = settings.model, settings.train
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    attention = 2 * (queries + keys) + model.qk_norm * (queries + keys)
    if model.attention_dropout and machine.is_cpu:
        attention += 3 * model.heads * train.seq_len  # The CPU's fused kernel has no dropout.
    active = model.active_experts or 0
    mlp = model.ffn_width * (4 if model.is_gated else 2) * (active or 1)
    residual = machine.value_bytes * model.width
    split = (attention + mlp) // settings.parallel.tensor
    copies = 4 + bool(model.dropout) + 2 * bool(model.post_norms) + 2 * active  # of the residual
    block = residual * copies + machine.value_bytes * split
    if train.activation_checkpointing:
        return (passes * blocks * residual + 2 * block) // settings.parallel.context
    return (passes * blocks + 1) * block // settings.parallel.context


def estimate_memory(settings: Settings, machine: Machine, micro_batch_size: int) -> Memory:
    """Of the stage that needs most."""
    stages = stages_of(settings, machine.devices)
    return max(
        (stage_memory(settings, machine, micro_batch_size, each) for each in stages), key=sum
    )


def stage_memory(
    settings: Settings, machine: Machine, micro_batch_size: int, stage: Stage
) -> Memory:
    model, shape = settings.model, MeshShape.of(settings.parallel, machine.devices)
    share = Fraction(stage.kept, parameter_count(model))
    trained = int(4 * trained_count(settings) * share)
    weights = trained + int(frozen_bytes(settings, machine.value_bytes) * share)
    optimizer = 2 * trained
    if settings.optim.name == "muon":
        optimizer = trained + (0 if settings.lora.rank else 4 * stage.tables // stage.shards)
    saved = trained + optimizer
    if settings.parallel.offload and not machine.is_cpu:
        largest = max(stage.tables, (stage.in_blocks + stage.in_experts) // stage.blocks)
        optimizer = min(optimizer, 8 * largest // stage.shards)

    tokens = min(micro_batch_size, sequences_a_rank(settings, machine)) * settings.train.seq_len
    if settings.train.objective == "dpo":  # A pair is never split.
        tokens = max(tokens, 2 * settings.train.seq_len)
    vocabulary = model.vocab_size // shape.tensor
    rows = default_chunk_rows(vocabulary, model.width, machine.is_cpu, machine.value_bytes)
    # A GPU takes the softmax of 16-bit logits in fp32.
    logit_bytes = 8 if machine.value_bytes == 2 and not machine.is_cpu else machine.value_bytes
    scratch = min(rows, tokens // shape.context) * vocabulary * logit_bytes * stage.has_head
    if stage.tables and not settings.lora.rank:
        scratch += 4 * vocabulary * model.width  # an embedding's new and accumulated gradient
    if settings.lora.token_ids and stage.has_head:  # the head with those rows, and its gradient
        scratch += (4 + 2 * machine.value_bytes) * vocabulary * model.width
    if settings.optim.name == "muon":
        batch = min(
            batch_elements(machine.is_cpu), 2 * model.layers * model.width * model.ffn_width
        )
        stack = stage.in_experts // (3 * stage.blocks) * shape.tensor  # gathered, at worst
        scratch = max(scratch, 4 * 4 * max(batch, stack))
    if machine.is_cpu and saves_left(settings) > 1:
        scratch = max(scratch, saved)  # saved in the background
    other = scratch + (CPU_RUNTIME_BYTES if machine.is_cpu else GPU_RUNTIME_BYTES)
    if machine.value_bytes == 2:
        other += trained // 2  # the working weights
    if stage.shards > 1:  # gathered: the tables and two blocks, and their gradients
        other += 2 * 4 * (stage.tables + 2 * (stage.in_blocks + stage.in_experts) // stage.blocks)

    count = micro_batch_count(settings, machine, micro_batch_size)
    passes = min(shape.pipeline - stage.number, count)  # under 1F1B
    activations = tokens * activation_bytes_per_token(settings, machine, stage.blocks, passes)
    row = tokens * model.width * machine.value_bytes
    if shape.pipeline > 1:  # PyTorch keeps a buffer for each message of a step, and its gradient.
        activations += (
            count * row * (2 * (stage.number > 0) + (not stage.has_head)) // shape.context
        )
    if shape.context > 1:
        activations += 2 * row * stage.has_head
    if settings.train.objective == "grpo":
        activations = max(activations, sampling_bytes(settings, machine))
    return Memory(weights, trained, optimizer, activations, other)


def default_micro_batch_size(settings: Settings, machine: Machine) -> int:
    """The largest power of two that leaves half of the free memory unused."""
    free = machine.memory - sum(estimate_memory(settings, machine, 1))
    enough = CPU_MICRO_BATCH_TOKENS if machine.is_cpu else GPU_MICRO_BATCH_TOKENS
    model, stages = settings.model, settings.parallel.pipeline
    per_token = activation_bytes_per_token(settings, machine, model.layers + model.query_layer)
    most = max(min(free // 2 // per_token, enough) // settings.train.seq_len, 1)
    if stages > 1:  # The more micro-batches, the less of the time that stages wait.
        most = min(most, max(sequences_a_rank(settings, machine) // (PASSES_A_STAGE * stages), 1))
    return min(1 << (most.bit_length() - 1), settings.train.batch_size)
