"""A small model, a user's loop, and what the monitor should record, worked out without it."""

import contextlib
import copy
import json
import math
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import nn

from stoker.dtensor import local

FORMATS = ["local_norm", "device_local_norm", "local_loss", "device_local_loss"]
FORMATS += ["optimizer_state", "weight_state", "max_attention_logit", "stable_rank"]
EVERYTHING = {f"{name}_format": "tensorboard" for name in FORMATS} | {
    "stable_rank_step_interval": 1,
    "power_iteration_num": 300,
    "health_interval": 1,
    "use_local_norm": True,
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24, bias=False), nn.Linear(8, 8)

    def heads(self, x):
        return self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)

    def forward(self, x):
        mixed = F.scaled_dot_product_attention(*self.heads(x), is_causal=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(16, 8)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(8, 16)

    def forward(self, tokens):
        logits = self.head(self.blocks(self.embedding(tokens[:, :-1])))
        return F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


def batches(step, count=1, rank=0):
    chance = torch.Generator().manual_seed(2 * step + rank)
    return list(torch.randint(16, (count, 4, 7), generator=chance))


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), lr=0.01, **options)


def take_step(model, optimizers, monitor, micro_batches, scaler=None, factor=1.0):
    """With clipping tight enough always to act. `factor` spoils the gradients."""
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for batch in micro_batches:
        waits = hasattr(model, "no_sync") and batch is not micro_batches[-1]
        with model.no_sync() if waits else contextlib.nullcontext():
            loss = model(batch)
            scaler.scale(loss * factor / len(micro_batches)).backward()
        if monitor:
            monitor.add_loss(loss)
    accepted = monitor and monitor.step(loss_scale=scaler.get_scale())
    for optimizer in optimizers:
        scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    model.zero_grad()
    return accepted


def norm(*tensors):
    return math.sqrt(sum(tensor.detach().double().square().sum().item() for tensor in tensors))


def expected_rows(steps, count=1, ranks=1):
    """For each rank, step and tag: Tiny under `take_step` and `adamw`, with EVERYTHING on."""
    model = Tiny()
    optimizer, weights = adamw(model), dict(model.named_parameters())
    layers = {"embedding", "blocks.0", "blocks.1", "head"}
    rows = [{} for _ in range(ranks)]
    for step in range(1, steps + 1):
        data = [batches(step, count, rank) for rank in range(ranks)]
        for rank, rank_batches in enumerate(data):
            losses = torch.stack([model(batch) for batch in rank_batches])
            gradients = torch.autograd.grad(losses.mean(), list(weights.values()))
            mine = dict(zip(weights, gradients, strict=True))
            rows[rank][step] = {f"local_norm/{name}": norm(g) for name, g in mine.items()} | {
                "device_local_norm": norm(*mine.values()),
                "embedding_local_norm": norm(mine["embedding.weight"]),
                "local_lm_loss": losses.mean().item(),
                "device_accum_local_lm_loss": losses.sum().item(),
            }
        tokens = torch.cat([batch for rank_batches in data for batch in rank_batches])
        loss = model(tokens)
        loss.backward()
        row = rows[0][step]
        row |= {"loss": loss.item(), "lr": 0.01} | _forward_readings(model, tokens)
        row["grad_norm"] = nn.utils.get_total_norm([w.grad for w in weights.values()]).item()
        for layer in layers:
            gradients = [w.grad for w in model.get_submodule(layer).parameters()]
            row[f"layer_grad_norm/{layer}"] = norm(*gradients)
        before = copy.deepcopy(model)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        for layer in ["", *layers]:
            old, new = (list(m.get_submodule(layer).parameters()) for m in (before, model))
            change = norm(*map(torch.sub, new, old))
            row[f"update_ratio/{layer}".rstrip("/")] = change / norm(*old)
            row[f"lost_updates/{layer}".rstrip("/")] = 0
        row["weight_norm"] = norm(*weights.values())
        for name, weight in weights.items():
            row[f"adam_m_norm/{name}"] = norm(optimizer.state[weight]["exp_avg"])
            row[f"adam_v_norm/{name}"] = norm(optimizer.state[weight]["exp_avg_sq"])
            if weight.ndim == 2:
                top = torch.linalg.svdvals(weight)[0].item() ** 2
                row[f"weight_eigenvalue/{name}"] = top
                row[f"weight_stable_rank/{name}"] = norm(weight) ** 2 / top
    return rows


@torch.no_grad()
def _forward_readings(model, tokens):
    row, heads, x = {}, [], model.embedding(tokens[:, :-1])
    for index, block in enumerate(model.blocks):
        query, key, _ = block.heads(x)
        seen = torch.ones(6, 6, dtype=torch.bool).tril()
        largest = (query @ key.mT / 2)[..., seen].amax((0, 2)).tolist()
        tag = f"max_attention_logit/blocks.{index}"
        row |= {tag: max(largest), f"{tag}/head_0": largest[0], f"{tag}/head_1": largest[1]}
        heads += largest
        x = block(x)
        row[f"activation_rms/blocks.{index}"] = x.square().mean().sqrt().item()
    return row | {"max_attention_logit/mean": sum(heads) / 4, "max_attention_logit/max": max(heads)}


def recorded(folder):
    """Step -> tag -> value. No tag may come twice in a step."""
    steps = defaultdict(dict)
    for row in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()):
        values = steps[row.pop("step")]
        assert not values.keys() & row.keys()
        values |= row
    return dict(steps)


def events(folder, *keys):
    path = folder / "events.jsonl"
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [tuple(row.get(key) for key in keys) for row in rows]


def bits(model, *optimizers):
    """Weights and optimizer state, to compare exactly."""
    state = [v for opt in optimizers for values in opt.state.values() for v in values.values()]
    return [local(tensor).tolist() for tensor in [*model.parameters(), *state]]
