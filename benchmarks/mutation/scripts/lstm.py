"""Character-level LSTM language model, trained with truncated backpropagation through time."""

import argparse
import math
import os
from pathlib import Path

import torch
from torch import nn


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", default="lstm.pt")
    parser.add_argument("--seed", type=int, default=int(os.environ.get("SEED", 0)))
    return parser.parse_args()


EMSIZE = 32
NHID = 64
DROPOUT = 0.05
BATCH_SIZE = 16
BPTT = 16
EPOCHS = 2
MAX_CHARS = 42000
LR = 0.015
CLIP = 0.5


class Corpus:
    def __init__(self, path):
        text = Path(path).read_text(encoding="utf-8")[:MAX_CHARS]
        self.symbols = sorted(set(text))
        index = {symbol: i for i, symbol in enumerate(self.symbols)}
        ids = torch.tensor([index[symbol] for symbol in text])
        cut = int(len(ids) * 0.92)
        self.train = ids[:cut]
        self.valid = ids[cut:]


def batchify(ids, columns):
    """Cut the stream into parallel columns: (time, batch)."""
    length = ids.size(0) // columns
    ids = ids[: length * columns]
    return ids.view(columns, -1).t().contiguous()


def chunks(source):
    for i in range(0, source.size(0) - 1, BPTT):
        length = min(BPTT, source.size(0) - 1 - i)
        yield source[i : i + length], source[i + 1 : i + 1 + length]


class RNNModel(nn.Module):
    def __init__(self, ntokens):
        super().__init__()
        self.encoder = nn.Embedding(ntokens, EMSIZE)
        self.rnn = nn.LSTM(EMSIZE, NHID)
        self.project = nn.Linear(NHID, EMSIZE)
        self.norm = nn.LayerNorm(EMSIZE)
        self.drop = nn.Dropout(DROPOUT)
        self.decoder = nn.Linear(EMSIZE, ntokens)
        self.init_weights()

    def init_weights(self):
        nn.init.uniform_(self.encoder.weight, -0.5, 0.5)
        nn.init.uniform_(self.decoder.weight, -0.1, 0.1)
        nn.init.zeros_(self.decoder.bias)
        nn.init.orthogonal_(self.rnn.weight_hh_l0, gain=1.0)

    def forward(self, tokens, hidden=None):
        emb = self.encoder(tokens)
        output, hidden = self.rnn(emb, hidden)
        output = self.project(self.drop(output))
        output = self.norm(emb + output)
        return torch.log_softmax(self.decoder(output), dim=-1), hidden


def sequence_loss(log_probs, targets):
    picked = log_probs.gather(2, targets.unsqueeze(2))
    return -picked.sum() / targets.numel()


def build_optimizer(model, total_steps):
    optimizer = torch.optim.Adam(model.parameters(), lr=LR, betas=(0.9, 0.99), eps=1e-8)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, max_lr=LR, total_steps=total_steps, pct_start=0.1, cycle_momentum=False
    )
    return optimizer, scheduler


def train_epoch(model, source, optimizer, scheduler):
    model.train()
    hidden = None
    for batch, (inputs, targets) in enumerate(chunks(source)):
        optimizer.zero_grad()
        log_probs, hidden = model(inputs, hidden)
        hidden = tuple(state.detach() for state in hidden)
        loss = sequence_loss(log_probs, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        scheduler.step()
        if batch % 50 == 0:
            print(f"| batch {batch:3d} | loss {loss.item():.4f}")


def evaluate(model, source):
    model.eval()
    total, hidden = 0.0, None
    with torch.no_grad():
        for inputs, targets in chunks(source):
            log_probs, hidden = model(inputs, hidden)
            total += len(inputs) * sequence_loss(log_probs, targets).item()
    return total / (len(source) - 1)


def validate_and_save(model, source, best, path):
    val_loss = evaluate(model, source)
    print(f"| valid loss {val_loss:.4f} | bits per character {val_loss / math.log(2):.3f}")
    if val_loss < best:
        torch.save(model.state_dict(), path)
    return min(best, val_loss)


def main():
    args = parse_args()
    torch.manual_seed(args.seed)
    corpus = Corpus(os.environ["CASE_DATA"])
    train_data = batchify(corpus.train, BATCH_SIZE)
    val_data = batchify(corpus.valid, BATCH_SIZE)
    model = RNNModel(len(corpus.symbols))
    steps_per_epoch = math.ceil((len(train_data) - 1) / BPTT)
    optimizer, scheduler = build_optimizer(model, EPOCHS * steps_per_epoch)
    best = math.inf
    for _ in range(EPOCHS):
        train_epoch(model, train_data, optimizer, scheduler)
        best = validate_and_save(model, val_data, best, args.save)


if __name__ == "__main__":
    main()
