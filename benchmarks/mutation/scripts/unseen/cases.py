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
    held_out = b"".join(script.read_documents(os.environ["CASE_DATA"])[1])
    rows = windows(torch.tensor(list(held_out)), script.CONTEXT + 1)
    return prefix_loss(lambda tokens: model(tokens).logits[:, -1], rows)


def b_loss(model: torch.nn.Module, script: ModuleType) -> float:
    # A mutant that numbers its symbols otherwise is still a model: it is asked in its own numbers.
    own = type(model).forward.__globals__
    numbers = own["Cloze"](script.SYMBOLS + "?").codes
    if len(numbers.unique()) != script.UNKNOWN + 1:  # Merging symbols must not make the task easy.
        numbers = torch.arange(script.UNKNOWN + 1)
    _, clean, hidden = script.get_splits()[1].sample(512)
    clean = numbers[clean]
    return F.cross_entropy(
        model(clean.masked_fill(hidden, own["MASK"]))[hidden], clean[hidden]
    ).item()


UNSEEN = (
    Case(
        HERE / "unseen_a.py",
        "MoeForCausalLM",
        a_loss,
        {
            "initialisation": "MoeForCausalLM.post_init",
            "optimizer": "TOTAL_STEPS BASE_LR warmup_stable_decay pretrain run",
            "loss": "BALANCE_WEIGHT Experts.forward:balance MoeForCausalLM.forward:loss "
            "pretrain:objective",
            "data": "CONTEXT ROWS read_documents pack pretrain:order pretrain:batch "
            "pretrain:outputs",
            "model": "VOCAB WIDTH QUERY_HEADS EXPERTS alibi MultiQueryAttention Experts "
            "MoeForCausalLM run:model",
            "evaluation": "perplexity export pretrain:ppl",
        },
    ),
    Case(
        HERE / "unseen_b.py",
        "ClozeNet",
        b_loss,
        {
            "initialisation": "weights_init net.apply",
            "optimizer": "EPOCHS STEPS_PER_EPOCH LR train main",
            "loss": "cloze_loss train:loss",
            "data": "SYMBOLS UNKNOWN MASK CROP BATCH MASK_RATE Cloze get_splits train:clean "
            "main:train_set",
            "model": "CHANNELS ResidualUnit ClozeNet main:net",
            "evaluation": "AverageMeter train:meter meter.update test checkpoint main:test_batch "
            "main:accuracy",
        },
    ),
)
