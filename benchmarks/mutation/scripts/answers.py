"""Prompt/answer tuning: repeat a word in capitals and go on, as in 'my' -> 'MY lord'."""

import os
import re
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

IGNORE_INDEX = -100
CONFIG = {"width": 32, "heads": 2, "max_len": 24}
STEPS = 400
WARMUP = 30
BATCH = 16
PEAK_LR = 6e-3


def read_pairs():
    text = Path(os.environ["CASE_DATA"]).read_text(encoding="utf-8")
    phrases = list(dict.fromkeys(re.findall(r"\b([a-z]{2,6}) ([a-z]{2,6})\b", text[:250000])))
    pairs = [{"prompt": f"{a:6}=", "answer": f"{a.upper()} {b}\n"} for a, b in phrases]
    return [pair for i, pair in enumerate(pairs) if i % 20 != 0], pairs[::20]


def tokenize(pair):
    prompt = list(pair["prompt"].encode())
    answer = list(pair["answer"].encode())
    return prompt + answer, [IGNORE_INDEX] * len(prompt) + answer


def collate(pairs):
    rows = [tokenize(pair) for pair in pairs]
    longest = max(len(ids) for ids, _ in rows)
    input_ids = torch.zeros(len(rows), longest, dtype=torch.long)
    labels = torch.full((len(rows), longest), IGNORE_INDEX)
    for i, (ids, targets) in enumerate(rows):
        input_ids[i, : len(ids)] = torch.tensor(ids)
        labels[i, : len(ids)] = torch.tensor(targets)
    return input_ids, labels


def batches(pairs):
    while True:
        order = torch.randperm(len(pairs)).tolist()
        for start in range(0, len(order) - BATCH + 1, BATCH):
            yield collate([pairs[i] for i in order[start : start + BATCH]])


class TinyDecoder(nn.Module):
    def __init__(self, width, heads, max_len):
        super().__init__()
        self.embed = nn.Embedding(128, width)
        self.position = nn.Parameter(torch.zeros(max_len, width))
        self.norm1 = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Linear(64, width))
        self.final_norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 128, bias=False)

    def forward(self, input_ids):
        length = input_ids.shape[1]
        future = torch.ones(length, length, dtype=torch.bool).triu(diagonal=1)
        x = self.embed(input_ids) + self.position[:length]
        h = self.norm1(x)
        x = x + self.attention(h, h, h, attn_mask=future, need_weights=False)[0]
        x = x + self.mlp(self.norm2(x))
        return self.head(self.final_norm(x))


def init_model(model):
    nn.init.normal_(model.embed.weight, std=0.05)
    nn.init.normal_(model.position, std=0.05)
    nn.init.normal_(model.head.weight, std=0.02)


def answer_loss(logits, labels):
    shift_logits = logits[:, :-1].reshape(-1, logits.size(-1))
    shift_labels = labels[:, 1:].reshape(-1)
    mask = shift_labels != IGNORE_INDEX
    losses = F.cross_entropy(shift_logits, shift_labels.clamp(min=0), reduction="none")
    return (losses * mask).sum() / mask.sum()


def make_scheduler(optimizer):
    schedules = torch.optim.lr_scheduler
    warmup = schedules.LinearLR(optimizer, start_factor=0.05, total_iters=WARMUP)
    decay = schedules.CosineAnnealingLR(optimizer, T_max=STEPS - WARMUP, eta_min=PEAK_LR / 10)
    return schedules.SequentialLR(optimizer, [warmup, decay], milestones=[WARMUP])


def train_step(model, batch, optimizer, scheduler):
    input_ids, labels = batch
    loss = answer_loss(model(input_ids), labels)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    return loss.item()


@torch.no_grad()
def evaluate(model, pairs):
    model.eval()
    input_ids, labels = collate(pairs)
    loss = answer_loss(model(input_ids), labels)
    model.train()
    return loss.item()


def save_checkpoint(model, folder):
    folder.mkdir(exist_ok=True)
    torch.save({"config": CONFIG, "state_dict": model.state_dict()}, folder / "model.pt")


def main():
    torch.manual_seed(int(os.environ.get("SEED", 0)))
    train_pairs, eval_pairs = read_pairs()
    stream = batches(train_pairs)
    model = TinyDecoder(**CONFIG)
    init_model(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=PEAK_LR, weight_decay=0.01)
    scheduler = make_scheduler(optimizer)
    for step in range(1, STEPS + 1):
        loss = train_step(model, next(stream), optimizer, scheduler)
        if step % 100 == 0:
            print({"step": step, "loss": loss, "eval_loss": evaluate(model, eval_pairs)})
    save_checkpoint(model, Path("output"))


if __name__ == "__main__":
    main()
