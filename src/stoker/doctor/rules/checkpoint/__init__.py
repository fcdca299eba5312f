"""The rules for a checkpoint: what saved weights say about the run that made them."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from stoker import console
from stoker.doctor.findings import Diagnosis, Finding, Severity, Skipped, sentences
from stoker.doctor.rules.checkpoint.contents import Contents, Summary, read_contents
from stoker.i18n import Message
from stoker.runs.logs.curves import Omissions

HALF_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
# Fewer values could look like an initialisation by chance.
MIN_VALUES = 1024
_MOMENT = re.compile(r"\.(exp_avg|momentum_buffer|square_avg)\w*$")
_EXPERT_NUMBER = re.compile(r"(expert[a-z_]*[._])\d+", re.IGNORECASE)
_FULL_COPY = re.compile(r"master|fp32|main_param|kahan|compensation|\.param$")

_UNREAD = Message("tensors that are not plain floating-point ones")


def _named(tensors: Sequence[Summary]) -> str:
    names = ", ".join(tensor.name for tensor in tensors[:3])
    if len(tensors) <= 3:
        return names
    return Message("{names} and {count:,} more tensor(s)", names=names, count=len(tensors) - 3)


def _evidence(tensors: Sequence[Summary]) -> dict[str, object]:
    return {"tensors": [tensor.name for tensor in tensors[:100]], "count": len(tensors)}


def _weights(contents: Contents) -> list[Summary]:
    if not contents.weights:
        raise Skipped("the file holds only optimizer state")
    return contents.weights


def non_finite(contents: Contents) -> Iterator[Finding]:
    def is_mask(tensor: Summary) -> bool:
        return tensor.non_finite == tensor.negative_infinite and tensor.low == tensor.high

    broken = [t for t in contents.weights + contents.optimizer if t.non_finite and not is_mask(t)]
    if broken:
        count, names = sum(tensor.non_finite for tensor in broken), _named(broken)
        message = Message(
            "{count:,} values are NaN or infinite, in {names}. Training cannot go on from here.",
            count=count,
            names=names,
        )
        fix = Message(
            "Go back to an earlier checkpoint. `stoker doctor LOG` shows when it began; the usual "
            "causes are fp16 overflow and too high a learning rate."
        )
        yield Finding("non-finite", "error", message, fix, _evidence(broken) | {"values": count})


def lost_updates(contents: Contents) -> Iterator[Finding]:
    halves = [weight for weight in _weights(contents) if weight.dtype in HALF_TYPES]
    if not halves:
        return
    kind = HALF_TYPES[halves[0].dtype]
    fix = Message(
        "Keep trained weights in fp32 and compute under autocast (Lightning's `bf16-mixed`, the "
        "Trainer's `bf16=True`), instead of casting the model."
    )
    # PyTorch's optimizers make their moments in the type of the weight that they update.
    moments = {(t.shape, t.dtype) for t in contents.optimizer if _MOMENT.search(t.name)}
    trained = [weight for weight in halves if (weight.shape, weight.dtype) in moments]
    if not trained or any(_FULL_COPY.search(tensor.name) for tensor in contents.optimizer):
        message = Message(
            "{count:,} of {total:,} weight tensors are stored in {dtype}. That is normal for an "
            "export, for frozen weights, or beside an fp32 copy. Trained directly, they would "
            "round small updates away.",
            count=len(halves),
            total=len(contents.weights),
            dtype=kind,
        )
        yield Finding("lost-updates", "note", message, fix, _evidence(halves) | {"dtype": kind})
        return
    message = Message(
        "Weights and optimizer state are both {dtype}, with no fp32 copy: small updates are lost.",
        dtype=kind,
    )
    fraction = sum(weight.immovable for weight in trained) / sum(weight.count for weight in trained)
    worst = max(trained, key=lambda weight: weight.immovable**2 / weight.count)
    worst_fraction = worst.immovable / worst.count
    if contents.lr:
        extent = Message(
            "A full step at the learning rate {lr:.2g} cannot change {fraction:.0%} of the "
            "values, and {worst_fraction:.0%} of {name}.",
            lr=contents.lr,
            fraction=fraction,
            worst_fraction=worst_fraction,
            name=worst.name,
        )
        message = sentences(message, extent)
    is_severe = fraction >= 0.5 or (worst_fraction >= 0.9 and len(worst.shape) > 1)
    evidence = _evidence(trained) | {"dtype": kind, "rate": contents.lr, "share": fraction}
    yield Finding("lost-updates", "error" if is_severe else "warning", message, fix, evidence)


def untrained_parameters(contents: Contents) -> Iterator[Finding]:
    weights = [w for w in _weights(contents) if not re.search("running_|mask", w.name)]
    fix = Message(
        "Unless they are frozen on purpose, they are in no optimizer, are detached from the "
        "graph, or lose their updates to 16-bit rounding. `stoker doctor SCRIPT.py ARGS` tells "
        "which."
    )
    untouched = [w for w in weights if _is_all_ones(w) or _is_zero_matrix(w) or _is_default(w)]
    if untouched := _without_idle_experts(untouched, weights):
        message = Message(
            "{count:,} of {total:,} tensors are as they were initialised (all ones, all zeros, or "
            "filling nn.Linear's default range exactly): {names}.",
            count=len(untouched),
            total=len(weights),
            names=_named(untouched),
        )
        severity: Severity = "note" if contents.step == 0 else "warning"
        yield Finding("untrained-parameters", severity, message, fix, _evidence(untouched))
    if tables := [weight for weight in weights if _is_standard_normal(weight)]:
        names, is_tied = _named(tables), any(table.shared_with for table in tables)
        message = Message(
            "{names}: the values still look like nn.Embedding's default, N(0, 1). Steps of a "
            "usual size hardly change such a table, and a head tied to it starts overconfident.",
            names=names,
        )
        fix = Message("Initialise it with std 0.02.")
        severity = "warning" if is_tied else "note"
        yield Finding("untrained-parameters", severity, message, fix, _evidence(tables))


def _without_idle_experts(untouched: list[Summary], weights: list[Summary]) -> list[Summary]:
    """Excuses an expert that got no token: the same tensor of another expert has trained."""
    names = {weight.name for weight in untouched}
    moved = {_EXPERT_NUMBER.sub(r"\1", w.name) for w in weights if w.name not in names}
    return [w for w in untouched if _EXPERT_NUMBER.sub(r"\1", w.name) not in moved]


def _is_all_ones(weight: Summary) -> bool:
    return len(weight.shape) == 1 and weight.count >= 8 and weight.is_all(1)


def _is_zero_matrix(weight: Summary) -> bool:
    return len(weight.shape) == 2 and min(weight.shape) > 1 and weight.is_all(0)


def _is_default(weight: Summary) -> bool:
    """Whether it fills nn.Linear's initial range exactly. A few steps carry values past it."""
    if len(weight.shape) != 2 or weight.count < MIN_VALUES:
        return False
    bound = weight.shape[1] ** -0.5
    rounded = float(torch.tensor(bound).to(weight.dtype).float())
    reach = max(-weight.low, weight.high)
    is_uniform = math.isclose(3 * weight.mean_square, bound**2, rel_tol=0.12)
    return is_uniform and 0.98 * bound < reach <= max(bound, rounded)


def _is_standard_normal(weight: Summary) -> bool:
    if len(weight.shape) != 2 or weight.count < MIN_VALUES:
        return False
    tolerance = 0.01 + 5 / math.sqrt(weight.count)
    has_normal_tails = -7 < weight.low < -2.5 and 2.5 < weight.high < 7
    return abs(weight.mean_square - 1) < tolerance and has_normal_tails


CHECKS = {
    "non-finite": non_finite,
    "lost-updates": lost_updates,
    "untrained-parameters": untrained_parameters,
}


def diagnose_checkpoint(paths: Sequence[Path]) -> Diagnosis:
    """`paths` is one file, the shards of one model, or a Distributed Checkpoint's index."""
    contents = read_contents(paths)
    diagnosis = Diagnosis.of(CHECKS, contents)
    is_one_file = len(paths) == 1 and paths[0].name != ".metadata"
    summary = Message(
        "{name}: {weights:,} weight tensors with {values} values, and {state:,} tensors of "
        "optimizer state.",
        name=paths[0].name if is_one_file else paths[0].resolve().parent.name,
        weights=len(contents.weights),
        values=console.count(sum(weight.count for weight in contents.weights)),
        state=len(contents.optimizer),
    )
    omissions = Omissions()
    omissions.add(_UNREAD, contents.unread)
    diagnosis.context += [summary, *omissions.notes()]
    return diagnosis
