"""Tell real lines of text from lines whose letters were shuffled within each word."""

import os
import random
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

SEED = int(os.environ.get("SEED", 0))
MAX_LEN = 20
HIDDEN = 32
BATCH_SIZE = 32
EPOCHS = 2
LR = 5e-3


def scramble(line):
    return " ".join("".join(random.sample(word, len(word))) for word in line.split())


def encode(line):
    return torch.tensor(list(line.encode("ascii", "replace")))


def load_examples():
    lines = Path(os.environ["CASE_DATA"]).read_text(encoding="utf-8").lower().splitlines()
    lines = [line[:MAX_LEN].rsplit(" ", 1)[0] for line in lines if len(line) > 24]
    lines = list(dict.fromkeys(lines))[:6800]
    examples = []
    for i, line in enumerate(lines):
        label = i % 2
        examples.append((encode(scramble(line) if label == 1 else line), label))
    return examples[800:], examples[:800]


def collate(examples):
    ids = pad_sequence([tokens for tokens, _ in examples], batch_first=True, padding_value=0)
    labels = torch.tensor([label for _, label in examples])
    return {"input_ids": ids, "padding": ids == 0, "labels": labels}


class LineClassifier(nn.Module):
    def __init__(self, num_classes=2):
        super().__init__()
        self.tokens = nn.Embedding(128, HIDDEN, padding_idx=0)
        self.positions = nn.Embedding(MAX_LEN, HIDDEN)
        self.local = nn.Conv1d(HIDDEN, HIDDEN, kernel_size=3, padding=1)
        layer = nn.TransformerEncoderLayer(
            HIDDEN, nhead=2, dim_feedforward=64, dropout=0.0, batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(
            layer, num_layers=1, norm=nn.LayerNorm(HIDDEN), enable_nested_tensor=False
        )
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(HIDDEN, num_classes)
        self.init_weights()

    def init_weights(self):
        nn.init.normal_(self.positions.weight, std=0.1)
        nn.init.normal_(self.head.weight, std=0.02)
        nn.init.zeros_(self.head.bias)

    def pool(self, hidden, padding):
        real = (~padding).unsqueeze(-1).float()
        return (hidden * real).sum(dim=1) / real.sum(dim=1).clamp(min=1.0)

    def forward(self, input_ids, padding):
        x = self.tokens(input_ids)
        x = x + self.local(x.transpose(1, 2)).relu().transpose(1, 2)
        x = x + self.positions(torch.arange(input_ids.size(1)))
        hidden = self.encoder(x, src_key_padding_mask=padding)
        return self.head(self.dropout(self.pool(hidden, padding)))


def make_optimizer(model, total_steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, weight_decay=0.01)
    warmup = total_steps // 10
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup, 1 - step / total_steps)
    )
    return optimizer, scheduler


def train_one_epoch(model, loader, criterion, optimizer, scheduler):
    model.train()
    running = 0.0
    for batch in loader:
        optimizer.zero_grad()
        logits = model(batch["input_ids"], batch["padding"])
        loss = criterion(logits, batch["labels"])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        optimizer.step()
        scheduler.step()
        running += loss.item()
    return running / len(loader)


def accuracy(model, loader):
    model.eval()
    correct = 0
    with torch.no_grad():
        for batch in loader:
            predictions = model(batch["input_ids"], batch["padding"]).argmax(dim=-1)
            correct += (predictions == batch["labels"]).sum().item()
    return correct / len(loader.dataset)


def main():
    random.seed(SEED)
    torch.manual_seed(SEED)
    train_set, test_set = load_examples()
    train_loader = DataLoader(train_set, batch_size=BATCH_SIZE, shuffle=True, collate_fn=collate)
    test_loader = DataLoader(test_set, batch_size=200, collate_fn=collate)
    model = LineClassifier()
    criterion = nn.CrossEntropyLoss()
    optimizer, scheduler = make_optimizer(model, EPOCHS * len(train_loader))
    for epoch in range(EPOCHS):
        loss = train_one_epoch(model, train_loader, criterion, optimizer, scheduler)
        print(f"epoch {epoch + 1}: loss {loss:.4f}, accuracy {accuracy(model, test_loader):.3f}")
    torch.save(model.state_dict(), "classifier.pt")


if __name__ == "__main__":
    main()
