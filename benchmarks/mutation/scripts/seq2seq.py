"""A small encoder-decoder that puts the vowels back into words: 'spk' -> 'speak'."""

import math
import os
import random
import re
import string
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

SEED = int(os.environ.get("SEED", 0))
ALPHABET = "_^$" + string.ascii_lowercase
PAD = ALPHABET.index("_")
D_MODEL = 32
HEADS = 2


def load_words():
    text = Path(os.environ["CASE_DATA"]).read_text(encoding="utf-8")
    words = re.findall(r"\b[a-z]{3,7}\b", text[:150000].lower())
    held_out = len(words) // 10
    return words[held_out:], words[:held_out]


def pad(strings):
    longest = max(len(s) for s in strings)
    return torch.tensor([[ALPHABET.index(c) for c in s.ljust(longest, "_")] for s in strings])


def make_batch(words):
    source = pad([re.sub("[aeiou]", "", word) + "$" for word in words])
    target = pad(["^" + word + "$" for word in words])
    return source, target[:, :-1], target[:, 1:]


def sinusoids(length, width):
    rates = torch.exp(-math.log(100.0) * torch.arange(0, width, 2) / width)
    angles = torch.arange(length).unsqueeze(1) * rates
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(D_MODEL, D_MODEL, bias=False)
        self.key_value = nn.Linear(D_MODEL, 2 * D_MODEL, bias=False)
        self.norm = nn.LayerNorm(D_MODEL)

    def forward(self, x, memory, allowed):
        k, v = self.key_value(memory).chunk(2, dim=-1)
        q, k, v = (t.unflatten(-1, (HEADS, -1)).transpose(1, 2) for t in (self.query(x), k, v))
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
        weights = scores.masked_fill(~allowed, -1e9).softmax(dim=-1)
        return self.norm(x + (weights @ v).transpose(1, 2).flatten(2))


class Seq2Seq(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(len(ALPHABET), D_MODEL)
        self.encoder = Attention()
        self.decoder = Attention()
        self.cross = Attention()
        self.expand = nn.Linear(D_MODEL, 2 * D_MODEL)
        self.contract = nn.Linear(2 * D_MODEL, D_MODEL, bias=False)
        self.generator = nn.Linear(D_MODEL, len(ALPHABET))
        self.register_buffer("positions", sinusoids(16, D_MODEL))

    def represent(self, tokens):
        return self.embed(tokens) * math.sqrt(D_MODEL) + self.positions[: tokens.size(1)]

    def forward(self, source, prefix):
        real = (source != PAD)[:, None, None, :]
        steps = torch.arange(prefix.size(1))
        earlier = steps.unsqueeze(0) <= steps.unsqueeze(1)
        memory = self.represent(source)
        memory = self.encoder(memory, memory, real)
        x = self.represent(prefix)
        x = self.decoder(x, x, earlier)
        x = self.cross(x, memory, real)
        x = x + self.contract(F.relu(self.expand(x)))
        return self.generator(x)


def initialise(model):
    for parameter in model.parameters():
        if parameter.dim() > 1:
            nn.init.xavier_uniform_(parameter, gain=0.7)
    nn.init.normal_(model.embed.weight, std=D_MODEL**-0.5)


class Trainer:
    steps = 300
    warmup = 30
    peak_lr = 0.012
    batch_size = 24

    def __init__(self, model):
        self.model = model
        self.optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.98), fused=True)

    def rate(self, step):
        return self.peak_lr * min(step / self.warmup, 1.0) * (1 - 0.95 * step / self.steps)

    def loss(self, words):
        source, prefix, gold = make_batch(words)
        logits = self.model(source, prefix)
        return F.cross_entropy(logits.transpose(1, 2), gold, ignore_index=PAD, label_smoothing=0.02)

    def fit(self, train, valid):
        for step in range(1, self.steps + 1):
            words = random.sample(train, self.batch_size)
            loss = self.loss(words)
            loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), max_norm=1.0)
            self.optimizer.param_groups[0]["lr"] = self.rate(step)
            self.optimizer.step()
            self.optimizer.zero_grad()
            if step % 100 == 0:
                print(f"step {step}: loss {loss.item():.4f}, valid {self.validate(valid):.4f}")

    @torch.no_grad()
    def validate(self, words):
        self.model.eval()
        loss = self.loss(words[:256]).item()
        self.model.train()
        return loss


def main():
    random.seed(SEED)
    torch.manual_seed(SEED)
    train, valid = load_words()
    model = Seq2Seq()
    initialise(model)
    Trainer(model).fit(train, valid)
    save(model)


def save(model):
    torch.save({"model": model.state_dict(), "alphabet": ALPHABET}, "vowels.pt")


if __name__ == "__main__":
    main()
