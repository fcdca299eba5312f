"""The scripts that are kept unseen. Whoever writes the doctor's rules must not read this folder."""

import os
from pathlib import Path
from types import ModuleType

import torch
import torch.nn.functional as F

from benchmarks.mutation.case import Case
from benchmarks.mutation.yardsticks import prefix_loss, windows

HERE = Path(__file__).parent


def a_loss(model: torch.nn.Module, script: ModuleType) -> float:
    # The script numbers the symbols that it has read, so a mutant that reads more or less text
    # has other numbers for them. Both are sorted, but only the mutant knows its own.
    path = os.environ["CASE_DATA"]
    corpus = script.Corpus(path)
    symbols = type(model).forward.__globals__["Corpus"](path).symbols
    renumber = torch.tensor([symbols.index(s) if s in symbols else 0 for s in corpus.symbols])
    rows = windows(renumber[corpus.valid], 17)
    return prefix_loss(lambda tokens: model(tokens.t())[0][-1], rows)


def b_loss(model: torch.nn.Module, script: ModuleType) -> float:
    source, prefix, gold = script.make_batch(script.load_words()[1][:512])
    logits = [model(source, prefix[:, : end + 1])[:, -1] for end in range(prefix.shape[1])]
    return F.cross_entropy(torch.stack(logits, dim=2), gold, ignore_index=script.PAD).item()


UNSEEN = (
    Case(
        HERE / "unseen_a.py",
        "RNNModel",
        a_loss,
        {
            "initialisation": "RNNModel.init_weights",
            "optimizer": "LR CLIP EPOCHS build_optimizer train_epoch main",
            "loss": "sequence_loss train_epoch:loss",
            "data": "BATCH_SIZE BPTT MAX_CHARS Corpus batchify chunks main:train_data",
            "model": "EMSIZE NHID DROPOUT RNNModel main:model train_epoch:hidden",
            "evaluation": "parse_args evaluate validate_and_save main:val_data main:best",
        },
    ),
    Case(
        HERE / "unseen_b.py",
        "Seq2Seq",
        b_loss,
        {
            "initialisation": "initialise",
            "optimizer": "Trainer main",
            "loss": "Trainer.loss Trainer.fit:loss",
            "data": "ALPHABET PAD load_words pad make_batch Trainer:batch_size Trainer.fit:words "
            "main:train",
            "model": "D_MODEL HEADS sinusoids Attention Seq2Seq main:model",
            "evaluation": "Trainer.validate save",
        },
    ),
)
