"""From Megatron's flags to the settings that train the same run, in the same parallel layout."""

import math
import re
from typing import Any

from stoker.config.parsing import parse_settings
from stoker.errors import StokerError
from stoker.i18n import Message
from stoker.integrations.megatron.flags import (
    DIRECT,
    SWITCHES,
    Flags,
    every_spelling,
    notes_on_unused,
)
from stoker.integrations.megatron.model import is_sentencepiece, model_settings, tokenizer_settings

# The flags in each pair cannot be given together.
EXCLUSIVE = (
    ("--fp16", "--bf16"),
    ("--lr-warmup-fraction", "--lr-warmup-iters"),
    ("--loss-scale", "--initial-loss-scale"),
    ("--swiglu", "--openai-gelu"),
    ("--lr-warmup-fraction", "--lr-warmup-samples"),
    *(("--train-samples", f"--{name}-iters") for name in ("train", "lr-decay", "lr-warmup")),
    *(("--train-iters", f"--{name}-samples") for name in ("lr-decay", "lr-warmup")),
)

FSDP = ("--use-torch-fsdp2", "--use-megatron-fsdp", "--use-custom-fsdp")
# Each kind of parallelism -> (its flag, its name in a note).
AXES = {
    "tensor": ("--tensor-model-parallel-size", Message("model-parallel size")),
    "pipeline": ("--pipeline-model-parallel-size", Message("pipeline-parallel size")),
    "context": ("--context-parallel-size", Message("context-parallel size")),
}


def translate(
    flags: Flags, arch: str, version: str, world_size: int, notes: list[str]
) -> dict[str, Any]:
    """Returns settings by name, and adds to `notes` what the user should know about them."""
    _require_consistent(flags)
    parallel = layout(flags, world_size, notes)
    flags = _in_steps(flags, parallel["train.batch_size"])
    settings = {name: flags.get(flag, default) for flag, (name, default) in DIRECT.items()}
    settings |= {name: on if flag in flags else off for flag, (name, on, off) in SWITCHES.items()}
    settings |= _data(flags, version)
    settings["train.sampled_softmax"] = False  # A run is to follow Megatron's own curve.
    settings |= {"optim.name": "adamw", "optim.clip": max(flags.get("--clip-grad", 1.0), 0.0)}
    settings |= _schedule(flags, version)
    settings |= _precision(flags) | parallel | model_settings(flags, arch, notes)
    settings |= _decoupled_lr(flags, settings, notes)
    multiple = flags.get("--make-vocab-size-divisible-by", 1 if arch == "pangu" else 128)
    recompute = "--checkpoint-activations" in flags or "--recompute-granularity" in flags
    batch_tokens = settings["train.batch_size"] * settings["train.seq_len"]
    settings |= {
        "model.vocab_multiple": multiple * settings["parallel.tensor"],
        "train.activation_checkpointing": recompute,
        "log.trackers": ["wandb"] if flags.get("--wandb-project") else None,
        "eval.tokens": flags.get("--eval-iters", 100) * batch_tokens,
        "eval.fresh": True,
    }
    if is_sentencepiece(settings["tokenizer.path"]) and settings.pop("tokenizer.merges"):
        notes.append(Message("--merge-file is not used with a SentencePiece vocabulary."))
    settings |= tokenizer_settings(flags, notes)
    notes += notes_on_unused(flags)
    return {name: value for name, value in settings.items() if value is not None}


def _require_consistent(flags: Flags) -> None:
    for first, second in EXCLUSIVE:
        if first in flags and second in flags:
            raise StokerError(
                "{first} and {second} exclude each other. Give one of them.",
                first=first,
                second=second,
            )
    for low, high in (("--min-lr", "--lr"), ("--seq-length", "--max-position-embeddings")):
        if flags.get(low, 0) > flags[high]:
            raise StokerError(
                "{low} ({low_value}) must be at most {high} ({high_value}).",
                low=low,
                low_value=flags[low],
                high=high,
                high_value=flags[high],
            )
    width, heads = flags["--hidden-size"], flags["--num-attention-heads"]
    if width % heads and "--kv-channels" not in flags:
        raise StokerError(
            "--num-attention-heads ({heads}) must divide --hidden-size ({width}).",
            heads=heads,
            width=width,
        )


def _data(flags: Flags, version: str) -> dict[str, Any]:
    return {
        **_data_mixture(flags["--data-path"]),
        "data.split": _split(flags.get("--split", "969,30,1")),
        "data.split_rounding": "cumulative" if version == "current" else "separate",
    }


def _data_mixture(words: list[str]) -> dict[str, Any]:
    if len(words) == 1 or not any(map(_is_number, words)):
        return {"data.path": words}
    if len(words) % 2 or not all(map(_is_number, words[::2])):
        raise StokerError("--data-path needs a weight before every prefix, or no weights at all.")
    mixture = {"data.weights": words[::2], "data.path": words[1::2]}
    return parse_settings(mixture, Message("--data-path, as "))


def _is_number(word: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", word))


def _split(text: str) -> list[float]:
    shares = re.split("[,/]", text.strip("'"))  # Scripts that keep flags in arrays leave quotes in.
    origin = Message("{flag}, which is ", flag="--split")
    weights = parse_settings({"data.split": shares}, origin)["data.split"]
    if len(weights) > 3 or not weights[0]:
        raise StokerError(
            "--split takes up to three shares, of which the first is above 0, not {text!r}.",
            text=text,
        )
    return [*weights, 0.0, 0.0][:3]


def _schedule(flags: Flags, version: str) -> dict[str, Any]:
    is_v1 = version == "1.1"
    style = flags.get("--lr-decay-style", "linear")
    if is_v1 and style == "inverse-square-root":
        raise StokerError(
            "Megatron 1.1 has no --lr-decay-style {style}. Add --megatron-version current.",
            style=style,
        )
    decay_steps = flags.get("--lr-decay-iters", flags["--train-iters"])
    fraction = flags.get("--lr-warmup-fraction", 0.01 if is_v1 else 0.0)
    return {
        "schedule.name": "inverse_sqrt" if style == "inverse-square-root" else style,
        "schedule.formula": "megatron-1.1" if is_v1 else "megatron",
        "schedule.warmup": flags.get("--lr-warmup-iters", fraction * decay_steps),
        "schedule.warmup_unit": "steps",
        "schedule.floor": flags["--min-lr"] / flags["--lr"] if flags.get("--min-lr") else 0.0,
    }


def _precision(flags: Flags) -> dict[str, Any]:
    precision = "fp16" if "--fp16" in flags else "bf16" if "--bf16" in flags else "fp32"
    settings: dict[str, Any] = {"train.precision": precision}
    if "--fp8-format" in flags:
        settings["train.fp8"] = True
    if "--loss-scale" in flags:
        settings |= {"loss_scale.initial": flags["--loss-scale"], "loss_scale.dynamic": False}
    return settings


def _in_steps(flags: Flags, batch_size: int) -> Flags:
    """Converts the lengths that are given in sequences (`--*-samples`) to `--*-iters`."""
    if "--train-samples" not in flags:
        return flags
    if (samples := flags["--train-samples"]) < batch_size:
        raise StokerError(
            "--train-samples ({samples}) is less than a batch of {batch_size}.",
            samples=samples,
            batch_size=batch_size,
        )
    steps = {
        "--train-iters": samples // batch_size,
        "--lr-decay-iters": max(1, round(flags.get("--lr-decay-samples", samples) / batch_size)),
    }
    if "--lr-warmup-samples" in flags:
        steps["--lr-warmup-iters"] = flags["--lr-warmup-samples"] / batch_size
    return {**flags, **steps}


def _decoupled_lr(flags: Flags, settings: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    if not (lr := flags.get("--decoupled-lr")):
        return {}
    if not settings["model.tied"] and settings.get("model.positions") != "rope":
        raise StokerError(
            "--decoupled-lr with an untied head needs RoPE: Stoker has one learning rate for the "
            "token and position embeddings. Leave it out."
        )
    lowest = settings["schedule.floor"] * lr
    requested = flags.get("--decoupled-min-lr", flags.get("--min-lr", 0.0))
    if not math.isclose(lowest, requested):
        notes.append(
            Message(
                "--decoupled-lr decays to {lowest:.3g} and not to {requested:.3g}: all of "
                "Stoker's learning rates fall by one factor.",
                lowest=lowest,
                requested=requested,
            )
        )
    return {"optim.head_lr": lr, "optim.embedding_lr": None if settings["model.tied"] else lr}


def layout(flags: Flags, world_size: int, notes: list[str]) -> dict[str, Any]:
    """Returns the `parallel` settings, and the global batch size that follows from them."""
    sizes = {}
    dp_size = world_size  # The data-parallel size is what the other axes leave.
    for axis, (flag, name) in AXES.items():
        requested = flags.get(flag, 1)
        sizes[axis] = size = min(requested, dp_size)
        if size < requested:
            notes.append(
                Message(
                    "The {name} {requested} is capped at {size}, by the world size.",
                    name=name,
                    requested=requested,
                    size=size,
                )
            )
        if dp_size % size:
            processes = Message("{count} processes", count=dp_size)
            if dp_size < world_size:
                processes = Message("{count} processes that remain", count=dp_size)
            raise StokerError(
                "{flag} is {size}, which does not divide the {processes}.",
                flag=every_spelling(flag),
                size=size,
                processes=processes,
            )
        dp_size //= size
    sizes["expert"] = _expert_size(flags, dp_size, notes)
    settings: dict[str, Any] = {
        f"parallel.{axis}": size for axis, size in sizes.items() if size > 1
    }
    settings |= _sharding(flags, world_size // sizes["pipeline"], dp_size // sizes["expert"], notes)
    if "--distributed-timeout-minutes" in flags:
        settings["parallel.timeout"] = 60.0 * flags["--distributed-timeout-minutes"]
    return settings | {
        "parallel.tensor": sizes["tensor"],
        "parallel.offload": _offloads(flags, notes) or None,
        "train.batch_size": flags.get("--global-batch-size", flags["--micro-batch-size"] * dp_size),
    }


def _expert_size(flags: Flags, dp_size: int, notes: list[str]) -> int:
    requested, experts = flags.get("--expert-model-parallel-size", 1), flags.get("--num-experts", 0)
    if (experts or 1) % requested:
        raise StokerError(
            "--expert-model-parallel-size ({requested}) must divide --num-experts ({experts}).",
            requested=requested,
            experts=experts,
        )
    # Megatron also spreads experts over context and tensor ranks. Fewer ranks give the same result.
    if (size := math.gcd(requested, dp_size)) < requested:
        notes.append(
            Message(
                "The expert-parallel size {requested} is capped at {size}: Stoker splits experts "
                "over data-parallel ranks only, and has {ranks}.",
                requested=requested,
                size=size,
                ranks=dp_size,
            )
        )
    return size


def _sharding(
    flags: Flags, stage_ranks: int, max_replicas: int, notes: list[str]
) -> dict[str, Any]:
    """`max_replicas` is how many full copies of its weights a pipeline stage has ranks for."""
    requested = flags.get("--num-distributed-optimizer-instances", 1)
    if fsdp := [flag for flag in FSDP if flag in flags]:
        strategy = flags.get("--data-parallel-sharding-strategy")
        if strategy == "no_shard" and fsdp != ["--use-torch-fsdp2"]:
            return {}
    elif "--use-distributed-optimizer" in flags:
        notes.append(
            Message("--use-distributed-optimizer shards the weights too, as parallel.shard.")
        )
    elif requested > 1:
        raise StokerError(
            "--num-distributed-optimizer-instances needs --use-distributed-optimizer."
        )
    else:
        return {}
    if (instances := math.gcd(requested, max_replicas)) < requested:
        notes.append(
            Message(
                "The {requested} optimizer instances are capped at {size}, by the layout.",
                requested=requested,
                size=instances,
            )
        )
    shard_size = stage_ranks // instances if instances > 1 else None
    return {"parallel.shard": True, "parallel.shard_size": shard_size}


def _offloads(flags: Flags, notes: list[str]) -> bool:
    fraction = flags.get("--optimizer-offload-fraction", 1.0)
    if "--optimizer-cpu-offload" not in flags or not fraction:
        return False
    if fraction < 1:
        notes.append(
            Message("--optimizer-offload-fraction is taken as 1: all the state is offloaded.")
        )
    return True
