"""Faults to inject into our trainer. `setattr` is that of a pytest monkeypatch."""

import torch

from stoker.data.batches import BatchStream
from stoker.dtensor import local
from stoker.kernels.norms import _CpuRMSNorm
from stoker.trainer.loop import Trainer


def once_before(setattr, step, damage):
    original, pending = Trainer.train_step, [step]

    def train_step(trainer, batch):
        if trainer.state.step + 1 in pending:
            pending.clear()
            damage(trainer.state.model)
        return original(trainer, batch)

    setattr(Trainer, "train_step", train_step)


def nan_gradient(setattr, step):
    def poison_next_backward(model):
        def on_output(module, inputs, output):
            hook.remove()
            output.register_hook(lambda grad: grad * torch.nan)

        hook = model.all_blocks()[-1].mlp.down.register_forward_hook(on_output)

    once_before(setattr, step, poison_next_backward)


def nan_in_last_block(setattr, step):
    once_before(
        setattr, step, lambda model: model.all_blocks()[-1].mlp.down.weight.data.fill_(torch.nan)
    )


def _overwrite(model, std):
    for weight in (model.blocks[0].mlp.down.weight, model.head.weight):
        values = local(weight.detach())
        values.copy_(std * torch.randn(values.shape, generator=torch.Generator().manual_seed(0)))


def corrupted_weights(setattr, step, std=10.0):
    once_before(setattr, step, lambda model: _overwrite(model, std))


def garbage_batches(setattr, first, count):
    original = BatchStream.batch

    def batch(stream, number):
        made = original(stream, number)
        if first <= number < first + count:
            chance = torch.Generator().manual_seed(number)
            for micro_batch in made.micro_batches:
                micro_batch.targets.random_(
                    stream.make.__self__.tokenizer.vocab_size, generator=chance
                )
        return made

    setattr(BatchStream, "batch", batch)


def out_of_memory(setattr, most_tokens):
    """In the second step of any run whose micro-batches are larger."""
    original = Trainer.train_step

    def train_step(trainer, batch):
        if trainer.state.step and batch.micro_batches[0].tokens.numel() > most_tokens:
            torch.empty(2**60, dtype=torch.int8)
        return original(trainer, batch)

    setattr(Trainer, "train_step", train_step)


def wrong_fast_gradient(setattr, factor):
    original = _CpuRMSNorm.backward
    setattr(_CpuRMSNorm, "backward", lambda ctx, grad: original(ctx, factor * grad))


def bad_update(setattr, step, std=10.0):
    """The step's own loss and gradients are sound, so a checkpoint after it looks healthy."""
    original, pending = Trainer.train_step, [step]

    def train_step(trainer, batch):
        result = original(trainer, batch)
        if trainer.state.step in pending:
            pending.clear()
            _overwrite(trainer.state.model, std)
        return result

    setattr(Trainer, "train_step", train_step)


# Runs the command line, and kills it just after the given call of the given function.
DYING = """
import itertools, os, pkgutil, signal, sys
from stoker.cli import main

owner, name, fatal, *words = sys.argv[1:]
owner, calls = pkgutil.resolve_name(owner), itertools.count(1)
original = getattr(owner, name)

def dying(*args, **kwargs):
    result = original(*args, **kwargs)
    if next(calls) == int(fatal):
        os.kill(os.getpid(), signal.SIGKILL)
    return result

setattr(owner, name, dying)
main(words)
"""
