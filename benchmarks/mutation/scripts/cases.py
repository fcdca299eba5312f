"""The scripts that the doctor may be developed on, each with its yardstick and its parts."""

import os
from pathlib import Path
from types import ModuleType

import torch
import torch.nn.functional as F

from benchmarks.mutation.case import Case
from benchmarks.mutation.yardsticks import prefix_loss, windows

HERE = Path(__file__).parent


def nanogpt_loss(model: torch.nn.Module, script: ModuleType) -> float:
    rows = windows(script.load_data()[1], script.block_size + 1)
    return prefix_loss(lambda tokens: model(tokens)[:, -1], rows)


def llama_loss(model: torch.nn.Module, script: ModuleType) -> float:
    held_out = script.build_loaders(script.Config())[1].dataset
    rows = windows(held_out.tokens, held_out.seq_len + 1)
    return prefix_loss(lambda tokens: model(tokens)[:, -1], rows)


def classifier_loss(model: torch.nn.Module, script: ModuleType) -> float:
    script.random.seed(0)
    batch = script.collate(script.load_examples()[1])
    # A mutant with a shorter position table reads what fits.
    length = type(model).forward.__globals__["MAX_LEN"]
    logits = model(batch["input_ids"][:, :length], batch["padding"][:, :length])
    return F.cross_entropy(logits, batch["labels"]).item()


def answers_loss(model: torch.nn.Module, script: ModuleType) -> float:
    rows, labels = script.collate(script.read_pairs()[1])
    return prefix_loss(lambda tokens: model(tokens)[:, -1], rows, labels != script.IGNORE_INDEX)


def lstm_loss(model: torch.nn.Module, script: ModuleType) -> float:
    # The script numbers the symbols that it has read, so a mutant that reads more or less text
    # has other numbers for them. Both are sorted, but only the mutant knows its own.
    path = os.environ["CASE_DATA"]
    corpus = script.Corpus(path)
    symbols = type(model).forward.__globals__["Corpus"](path).symbols
    renumber = torch.tensor([symbols.index(s) if s in symbols else 0 for s in corpus.symbols])
    rows = windows(renumber[corpus.valid], 17)
    return prefix_loss(lambda tokens: model(tokens.t())[0][-1], rows)


def seq2seq_loss(model: torch.nn.Module, script: ModuleType) -> float:
    source, prefix, gold = script.make_batch(script.load_words()[1][:512])
    logits = [model(source, prefix[:, : end + 1])[:, -1] for end in range(prefix.shape[1])]
    return F.cross_entropy(torch.stack(logits, dim=2), gold, ignore_index=script.PAD).item()


DEVELOPMENT = (
    Case(
        HERE / "nanogpt.py",
        "GPT",
        nanogpt_loss,
        {
            "initialisation": "GPT._init_weights",
            "optimizer": "max_iters warmup_iters learning_rate min_lr configure_optimizer get_lr "
            "train main",
            "loss": "compute_loss train:loss",
            "data": "batch_size block_size load_data get_batch train:x main:train_data",
            "model": "n_embd n_head n_layer CausalSelfAttention Block GPT main:model",
            "evaluation": "estimate_loss",
        },
    ),
    Case(
        HERE / "llama.py",
        "Llama",
        llama_loss,
        {
            "initialisation": "Llama.reset_parameters RMSNorm.__init__",
            "optimizer": "Config:accumulation Config:max_steps Config:warmup_steps Config:lr "
            "build_optimizer train",
            "loss": "lm_loss train:loss",
            "data": "Config:seq_len Config:micro_batch TextDataset build_loaders "
            "train:train_loader",
            "model": "Config RMSNorm apply_rope DecoderLayer Llama train:model",
            "evaluation": "evaluate",
        },
    ),
    Case(
        HERE / "classifier.py",
        "LineClassifier",
        classifier_loss,
        {
            "initialisation": "LineClassifier.init_weights",
            "optimizer": "EPOCHS LR make_optimizer train_one_epoch main",
            "loss": "train_one_epoch:loss main:criterion",
            "data": "MAX_LEN BATCH_SIZE scramble encode load_examples collate main:train_set "
            "main:train_loader",
            "model": "HIDDEN LineClassifier main:model train_one_epoch:logits",
            "evaluation": "accuracy main:test_loader",
        },
    ),
    Case(
        HERE / "answers.py",
        "TinyDecoder",
        answers_loss,
        {
            "initialisation": "init_model",
            "optimizer": "STEPS WARMUP PEAK_LR make_scheduler train_step main",
            "loss": "IGNORE_INDEX answer_loss train_step:loss",
            "data": "BATCH read_pairs tokenize collate batches main:train_pairs main:stream",
            "model": "CONFIG TinyDecoder main:model",
            "evaluation": "evaluate save_checkpoint",
        },
    ),
    Case(
        HERE / "lstm.py",
        "RNNModel",
        lstm_loss,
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
        HERE / "seq2seq.py",
        "Seq2Seq",
        seq2seq_loss,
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
