"""What the CUDA path depends on. What needs a GPU is in benchmarks/gpu/checks.py."""

import collections
import functools
import json

import pytest
import torch
from support import metric, train_words, tune_words
from torch.overrides import TorchFunctionMode

from stoker.kernels.cross_entropy import stable_chunk_loss
from stoker.model.linear import Head
from stoker.trainer.loop import Trainer


@pytest.fixture
def graphs(monkeypatch):
    """Traces without generating code. Holds the step in which each graph was traced."""
    traced, step, train_step = [], [0], Trainer.train_step

    def backend(graph, inputs):
        traced.append(step[0])
        return graph

    def counted(trainer, batch):
        step[0] += 1
        return train_step(trainer, batch)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    monkeypatch.setattr(Trainer, "train_step", counted)
    return traced


def test_one_graph_serves_every_block_and_batch(stoker, corpus, tmp_path, graphs):
    changes = {"monitor.health_interval": 3, "eval.every": 5}
    stoker(*train_words(corpus, tmp_path / "eager", changes | {"train.compile": "never"}))
    stoker(*train_words(corpus, tmp_path / "traced", changes | {"train.compile": "always"}))
    assert len(graphs) == 1
    assert dict(metric(tmp_path / "traced", "loss")) == pytest.approx(
        dict(metric(tmp_path / "eager", "loss")), abs=1e-4
    )


@pytest.fixture
def pairs(tmp_path):
    rows = [{"source": f"The cat {n}" + " a" * (n % 20), "target": "the moon."} for n in range(40)]
    (path := tmp_path / "pairs.json").write_text(json.dumps(rows))
    return path


@pytest.mark.parametrize("lora_rank", [0, pytest.param(4, marks=pytest.mark.slow)])
def test_fine_tuning_is_one_graph(stoker, corpus, pairs, tmp_path, graphs, monkeypatch, lora_rank):
    monkeypatch.setattr("stoker.kernels.cpu.HAS_BF16", True)
    stoker(*train_words(corpus, tmp_path / "base", {"train.steps": 1}))
    changes = {"train.compile": "always", "train.precision": "bf16", "lora.rank": lora_rank}
    printed = stoker(*tune_words(tmp_path / "base", pairs, tmp_path / "run", changes))
    assert "the fast path gives" in printed.out
    # A frozen embedding spares the first block its input's gradient, which is another graph.
    assert len(graphs) == (2 if lora_rank else 1)


class Readbacks(TorchFunctionMode):
    """Counts the calls that would wait for a device."""

    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        waiting = "item tolist numpy cpu nonzero masked_select __bool__ __float__ __int__ __index__"
        if function.__name__ in waiting.split():
            self.calls[function.__name__] += 1
        return function(*args, **kwargs or {})


def watch_step(monkeypatch, step, context):
    train_step = Trainer.train_step

    def watched(trainer, batch):
        if trainer.state.step + 1 != step:
            return train_step(trainer, batch)
        with context:
            return train_step(trainer, batch)

    monkeypatch.setattr(Trainer, "train_step", watched)


def test_a_step_reads_from_the_device_once(stoker, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(Head, "chunk_loss", staticmethod(stable_chunk_loss))  # as on a GPU
    watch_step(monkeypatch, 5, readbacks := Readbacks())
    stoker(
        *train_words(
            corpus, tmp_path / "run", {"train.micro_batch_size": 2, "log.sample_tokens": 0}
        )
    )
    assert readbacks.calls == {"tolist": 1}
