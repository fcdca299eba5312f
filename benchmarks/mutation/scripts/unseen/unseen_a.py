"""A byte-level mixture-of-experts language model with ALiBi, trained on packed paragraphs."""

import os
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

VOCAB = 128
WIDTH = 32
QUERY_HEADS = 4
EXPERTS = 3
CONTEXT = 16
ROWS = 32
TOTAL_STEPS = 300
BASE_LR = 0.012
BALANCE_WEIGHT = 0.01


def read_documents(path):
    paragraphs = Path(path).read_bytes().split(b"\n\n")
    documents = [paragraph + b"\n\n" for paragraph in paragraphs if paragraph]
    return documents[:-300], documents[-300:]


def pack(documents):
    """Join the documents and cut them into rows of equal length, without padding."""
    stream = torch.frombuffer(bytearray(b"".join(documents)), dtype=torch.uint8)
    return stream.unfold(0, CONTEXT + 1, CONTEXT).long()


def alibi(length):
    slopes = 2.0 ** -torch.arange(QUERY_HEADS)
    distance = torch.arange(length)[:, None] - torch.arange(length)[None, :]
    bias = -slopes[:, None, None] * distance
    return bias.masked_fill(distance < 0, float("-inf"))


class MultiQueryAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.head_dim = WIDTH // QUERY_HEADS
        self.to_q = nn.Linear(WIDTH, WIDTH, bias=False)
        self.to_kv = nn.Linear(WIDTH, 2 * self.head_dim, bias=False)
        self.to_out = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        batch, length, _ = x.shape
        q = self.to_q(x).view(batch, length, QUERY_HEADS, self.head_dim)
        k, v = self.to_kv(x).chunk(2, dim=-1)
        sim = torch.einsum("bihd,bjd->bhij", q, k) * self.head_dim**-0.5
        attn = torch.softmax(sim + alibi(length), dim=-1)
        out = torch.einsum("bhij,bjd->bihd", attn, v)
        return self.to_out(out.reshape(batch, length, WIDTH))


class Experts(nn.Module):
    """Every expert runs on every token, which is faster than dispatching at this size."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.up = nn.Linear(WIDTH, EXPERTS * WIDTH, bias=False)
        self.down = nn.Linear(EXPERTS * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        tokens = x.reshape(-1, WIDTH)
        probs = self.router(tokens).softmax(dim=-1)
        chosen = torch.zeros_like(probs).scatter(1, probs.topk(2).indices, 1.0)
        hidden = F.relu(self.up(tokens)).view(-1, EXPERTS, WIDTH)
        mixed = self.down((hidden * (probs * chosen).unsqueeze(-1)).flatten(1))
        balance = EXPERTS * torch.dot(chosen.mean(dim=0), probs.mean(dim=0))
        return mixed.view_as(x), balance


class MoeForCausalLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.attention = MultiQueryAttention()
        self.experts = Experts()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(3))
        self.unembedding = nn.Linear(WIDTH, VOCAB)
        self.post_init()

    def post_init(self):
        nn.init.trunc_normal_(self.embedding.weight, std=0.3)
        nn.init.normal_(self.experts.router.weight, std=0.02)
        nn.init.constant_(self.unembedding.bias, 0.0)

    def forward(self, input_ids, labels=None):
        states = self.embedding(input_ids)
        states = states + self.attention(self.norms[0](states))
        update, balance = self.experts(self.norms[1](states))
        logits = self.unembedding(self.norms[2](states + update))
        loss = None if labels is None else F.cross_entropy(logits.view(-1, VOCAB), labels.flatten())
        return SimpleNamespace(logits=logits, loss=loss, aux_loss=balance)


def warmup_stable_decay(step):
    if step < 15:
        return (step + 1) / 15
    return min(1.0, (TOTAL_STEPS - step) / (0.4 * TOTAL_STEPS))


def perplexity(model, rows):
    model.eval()
    with torch.inference_mode():
        loss = model(rows[:, :-1], labels=rows[:, 1:]).loss
    model.train()
    return loss.exp().item()


def pretrain(model, rows, held_out):
    opt = torch.optim.AdamW(model.parameters(), BASE_LR, weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(opt, warmup_stable_decay)
    order = torch.randperm(len(rows))
    global_step = 0
    while global_step < TOTAL_STEPS:
        batch = rows[order[global_step * ROWS : (global_step + 1) * ROWS]]
        outputs = model(batch[:, :-1], labels=batch[:, 1:])
        objective = outputs.loss + BALANCE_WEIGHT * outputs.aux_loss
        objective.backward()
        opt.step()
        schedule.step()
        model.zero_grad()
        global_step += 1
        if global_step % 100 == 0:
            ppl = perplexity(model, held_out[:128])
            print(f"[{global_step}/{TOTAL_STEPS}] loss={outputs.loss.item():.3f} ppl={ppl:.2f}")


def run():
    torch.manual_seed(int(os.environ.get("SEED", 0)))
    train_docs, test_docs = read_documents(os.environ["CASE_DATA"])
    model = MoeForCausalLM()
    pretrain(model, pack(train_docs), pack(test_docs))
    export(model)


def export(model):
    torch.save(model.state_dict(), "pytorch_model.bin")


if __name__ == "__main__":
    run()
