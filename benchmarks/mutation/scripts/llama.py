"""Pretrain a tiny Llama on ASCII text."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


@dataclass
class Config:
    vocab_size: int = 128
    dim: int = 32
    n_heads: int = 2
    hidden_dim: int = 96
    seq_len: int = 16
    micro_batch: int = 16
    accumulation: int = 2
    max_steps: int = 300
    warmup_steps: int = 20
    lr: float = 1e-2


class TextDataset(Dataset):
    def __init__(self, tokens, seq_len):
        self.tokens = tokens
        self.seq_len = seq_len

    def __len__(self):
        return (len(self.tokens) - 1) // self.seq_len

    def __getitem__(self, index):
        start = index * self.seq_len
        chunk = self.tokens[start : start + self.seq_len + 1]
        return chunk[:-1], chunk[1:]


def build_loaders(cfg):
    raw = Path(os.environ["CASE_DATA"]).read_text(encoding="utf-8").encode("ascii", "replace")
    tokens = torch.frombuffer(bytearray(raw), dtype=torch.uint8).long()
    train = TextDataset(tokens[20000:], cfg.seq_len)
    valid = TextDataset(tokens[:20000], cfg.seq_len)
    return DataLoader(train, cfg.micro_batch, shuffle=True), DataLoader(valid, batch_size=128)


class RMSNorm(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * self.weight


def apply_rope(x):
    length, dim = x.shape[-2:]
    inv_freq = 1.0 / 1000.0 ** (torch.arange(0, dim, 2) / dim)
    angles = torch.outer(torch.arange(length), inv_freq)
    cos, sin = angles.cos(), angles.sin()
    x1, x2 = x.chunk(2, dim=-1)
    return torch.cat((x1 * cos - x2 * sin, x2 * cos + x1 * sin), dim=-1)


class DecoderLayer(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.n_heads = cfg.n_heads
        self.attn_norm, self.mlp_norm = RMSNorm(cfg.dim), RMSNorm(cfg.dim)
        self.qkv_proj = nn.Linear(cfg.dim, 3 * cfg.dim, bias=False)
        self.o_proj = nn.Linear(cfg.dim, cfg.dim, bias=False)
        self.gate_proj = nn.Linear(cfg.dim, cfg.hidden_dim, bias=False)
        self.up_proj = nn.Linear(cfg.dim, cfg.hidden_dim, bias=False)
        self.down_proj = nn.Linear(cfg.hidden_dim, cfg.dim, bias=False)

    def attention(self, x):
        q, k, v = self.qkv_proj(x).unflatten(-1, (3, self.n_heads, -1)).permute(2, 0, 3, 1, 4)
        out = F.scaled_dot_product_attention(apply_rope(q), apply_rope(k), v, is_causal=True)
        return self.o_proj(out.transpose(1, 2).reshape(x.shape))

    def forward(self, x):
        x = x + self.attention(self.attn_norm(x))
        h = self.mlp_norm(x)
        return x + self.down_proj(F.silu(self.gate_proj(h)) * self.up_proj(h))


class Llama(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.embed_tokens = nn.Embedding(cfg.vocab_size, cfg.dim)
        self.layer = DecoderLayer(cfg)
        self.norm = RMSNorm(cfg.dim)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.embed_tokens.weight, std=0.05)
        nn.init.normal_(self.layer.o_proj.weight, std=0.02)
        nn.init.normal_(self.layer.down_proj.weight, std=0.02)

    def forward(self, input_ids):
        hidden = self.layer(self.embed_tokens(input_ids))
        return F.linear(self.norm(hidden), self.embed_tokens.weight)


def lm_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def build_optimizer(model, cfg):
    def factor(step):
        warmup = min(1.0, (step + 1) / cfg.warmup_steps)
        return warmup * (0.55 + 0.45 * math.cos(math.pi * step / cfg.max_steps))

    optimizer = torch.optim.AdamW(model.parameters(), cfg.lr, betas=(0.9, 0.95), weight_decay=0.05)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    total = sum(lm_loss(model(x), y).item() * len(x) for x, y in loader)
    model.train()
    return total / len(loader.dataset)


def train(cfg):
    train_loader, valid_loader = build_loaders(cfg)
    model = Llama(cfg)
    optimizer, scheduler = build_optimizer(model, cfg)
    for i, (inputs, labels) in enumerate(train_loader, start=1):
        loss = lm_loss(model(inputs), labels)
        (loss / cfg.accumulation).backward()
        if i % cfg.accumulation == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if i % 200 == 0:
            print(f"batch {i} loss {loss.item():.4f} valid {evaluate(model, valid_loader):.4f}")
        if i >= cfg.max_steps * cfg.accumulation:
            break
    torch.save(model.state_dict(), "llama.pt")


if __name__ == "__main__":
    torch.manual_seed(int(os.environ.get("SEED", 0)))
    train(Config())
