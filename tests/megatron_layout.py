"""Checkpoints laid out as Megatron 1.1 and its PanGu fork save them, and what they compute.

Nothing here uses Stoker, so that the two can be compared.
"""

import argparse
import math
import random
import sys
import types
from collections import OrderedDict
from unittest import mock

import numpy as np
import torch

LAYERS, WIDTH, HEADS, POSITIONS, ROWS = 2, 24, 4, 32, 288
SIZE = WIDTH // HEADS


def random_shards(pangu, count, dtype=torch.float32):
    """For each rank, {name: tensor}. Any values are a valid model, whatever their order means."""
    generator = torch.Generator().manual_seed(0)
    shards = [{} for _ in range(count)]

    def add(name, *shape, split=None, mean=0.0):
        whole = (mean + 0.3 * torch.randn(shape, generator=generator)).to(dtype)
        parts = [whole] * count if split is None else whole.chunk(count, split)
        for shard, part in zip(shards, parts, strict=True):
            shard[name] = part.clone()

    def add_norm(name):
        add(f"{name}.weight", WIDTH, mean=1.0)
        add(f"{name}.bias", WIDTH)

    add("embedding.word_embeddings.weight", ROWS, WIDTH, split=0)
    add("embedding.position_embeddings.weight", POSITIONS, WIDTH)
    add_norm("transformer.final_layernorm")
    if pangu:
        add("topQueryEmbedding.top_query_embeddings.weight", POSITIONS, WIDTH)
    inputs = {"query": 1, "key": 1, "value": 1} if pangu else {"query_key_value": 3}
    columns = {f"attention.{name}": n for name, n in inputs.items()} | {"mlp.dense_h_to_4h": 4}
    for layer in [f"layers.{n}" for n in range(LAYERS)] + ["topQueryLayer"] * pangu:
        at = f"transformer.{layer}"
        add_norm(f"{at}.input_layernorm")
        add_norm(f"{at}.post_attention_layernorm")
        for name, times in columns.items():
            add(f"{at}.{name}.weight", times * WIDTH, WIDTH, split=0)
            add(f"{at}.{name}.bias", times * WIDTH, split=0)
        for name, times in (("attention.dense", 1), ("mlp.dense_4h_to_h", 4)):
            add(f"{at}.{name}.weight", WIDTH, times * WIDTH, split=1)
            add(f"{at}.{name}.bias", WIDTH)
    return shards


def save_checkpoint(folder, shards, version=2.0, args=(), latest="7", legacy=False, **entries):
    """`args` changes the saved arguments; None leaves them out, as the merging tool does."""
    scaler_module = types.ModuleType("fp16.loss_scaler")
    scaler_module.Scaler = type("Scaler", (), {"__module__": scaler_module.__name__})
    scaler = scaler_module.Scaler()
    scaler.cur_scale = 2**32
    saved = {
        "iteration": 7,
        "optimizer": {"loss_scaler": scaler, "state": [torch.nn.Parameter(torch.ones(3))]},
        "random_rng_state": random.getstate(),
        "np_rng_state": np.random.get_state(),
        "torch_rng_state": torch.get_rng_state(),
    }
    if version is not None:
        saved["checkpoint_version"] = version
    if args is not None:
        defaults = {"num_layers": LAYERS, "num_attention_heads": HEADS, "params_dtype": torch.half}
        defaults |= {
            "layernorm_epsilon": 1e-5,
            "vocab_file": str(folder / "gone"),
            "merge_file": None,
        }
        saved["args"] = argparse.Namespace(**defaults | dict(args))
    inner = folder / (latest if latest == "release" else f"iter_{int(latest):07}")
    modules = {"fp16": types.ModuleType("fp16"), scaler_module.__name__: scaler_module}
    for rank, shard in enumerate(shards):
        (path := inner / f"mp_rank_{rank:02}").mkdir(parents=True)
        content = saved | entries | {"model": {"language_model": _nested(shard)}}
        # The scaler's module exists only while saving, as on a machine without Megatron.
        with mock.patch.dict(sys.modules, modules):
            torch.save(
                content, path / "model_optim_rng.pt", _use_new_zipfile_serialization=not legacy
            )
    (folder / "latest_checkpointed_iteration.txt").write_text(latest)
    return inner


def _nested(shard):
    tree = {}
    for name, tensor in shard.items():
        top, rest = name.split(".", 1)
        if top == "transformer":
            tree.setdefault(top, OrderedDict())[rest] = tensor
        else:
            table, kind = rest.split(".")
            tree.setdefault(top, {}).setdefault(table, OrderedDict())[kind] = tensor
    return tree


def logits(shards, tokens, version=2.0, eps=1e-5):
    """For one sequence, in float64. Each rank computes its share, and the shares are summed."""
    shards = [{name: tensor.double() for name, tensor in shard.items()} for shard in shards]
    first, length = shards[0], len(tokens)
    heads = HEADS // len(shards)
    future = torch.ones(length, length).triu(1).bool()

    def norm(x, name):
        x = x - x.mean(-1, keepdim=True)
        x = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
        return x * first[f"{name}.weight"] + first[f"{name}.bias"]

    def linear(x, shard, name):
        return x @ shard[f"{name}.weight"].T + shard[f"{name}.bias"]

    def project(x, asking, shard, at, head, part):
        if f"{at}.query.weight" in shard:
            out = linear(x if part else asking, shard, f"{at}.{('query', 'key', 'value')[part]}")
            return out[:, head * SIZE : (head + 1) * SIZE]
        place = {
            0: lambda i: (part * heads + head) * SIZE + i,
            1: lambda i: (head * SIZE + i) * 3 + part,
            2: lambda i: (head * 3 + part) * SIZE + i,
        }[version or 0]
        return linear(x, shard, f"{at}.query_key_value")[:, [place(i) for i in range(SIZE)]]

    def attention(x, asking, shard, at):
        mixed = []
        for head in range(heads):
            query, key, value = (project(x, asking, shard, at, head, part) for part in range(3))
            scores = (query @ key.T / math.sqrt(SIZE)).masked_fill(future, -10000.0)
            mixed.append(scores.softmax(-1) @ value)
        return torch.cat(mixed, 1) @ shard[f"{at}.dense.weight"].T

    def mlp(x, shard, at):
        x = linear(x, shard, f"{at}.dense_h_to_4h")
        return (x * (1 + torch.erf(x / math.sqrt(2))) / 2) @ shard[f"{at}.dense_4h_to_h.weight"].T

    def layer(x, at, queries=None):
        normed = norm(x, f"{at}.input_layernorm")
        asking = normed if queries is None else queries
        x = x + sum(attention(normed, asking, shard, f"{at}.attention") for shard in shards)
        x = x + first[f"{at}.attention.dense.bias"]
        normed = norm(x, f"{at}.post_attention_layernorm")
        x = x + sum(mlp(normed, shard, f"{at}.mlp") for shard in shards)
        return x + first[f"{at}.mlp.dense_4h_to_h.bias"]

    words = torch.cat([shard["embedding.word_embeddings.weight"] for shard in shards])
    x = words[tokens] + first["embedding.position_embeddings.weight"][:length]
    for number in range(LAYERS):
        x = layer(x, f"transformer.layers.{number}")
    x = norm(x, "transformer.final_layernorm")
    if (table := first.get("topQueryEmbedding.top_query_embeddings.weight")) is not None:
        x = layer(x, "transformer.topQueryLayer", table[:length])
    return (x @ words.T).float()
