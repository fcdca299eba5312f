"""What the CUDA path depends on. Tests that need no GPU run on any device."""

import collections
import functools
import json
import warnings

import pytest
import torch
from support import metric, train_words, tune_words
from torch.overrides import TorchFunctionMode

from stoker.model.loss import Head, _loss_and_gradient, chunked_cross_entropy
from stoker.train.loop import Trainer

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
DEVICE = {"train.device": "cuda" if torch.cuda.is_available() else "cpu"}
ISOLATED = {"data.isolate_documents": True, "model.width": 64, "model.kv_heads": 2}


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
    changes = ISOLATED | {"monitor.health_interval": 3, "eval.tokens": 0}
    stoker(*train_words(corpus, tmp_path / "eager", changes))
    stoker(*train_words(corpus, tmp_path / "traced", changes | {"train.compile": "always"}))
    assert len(graphs) == 1
    assert dict(metric(tmp_path / "traced", "loss")) == pytest.approx(
        dict(metric(tmp_path / "eager", "loss")), abs=1e-4
    )


@pytest.mark.slow
def test_examples_of_any_length_are_traced_once(stoker, corpus, tmp_path, graphs):
    rows = [{"source": "The cat sees" + " a" * n, "target": "the moon."} for n in range(20)]
    (pairs := tmp_path / "pairs.json").write_text(json.dumps(rows))
    stoker(*train_words(corpus, tmp_path / "base", {"train.steps": 1}))
    changes = {"train.compile": "always", "eval.tokens": 0}
    stoker(*tune_words(tmp_path / "base", pairs, tmp_path / "run", changes))
    assert set(graphs) == {2}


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
    as_on_a_gpu = functools.partial(chunked_cross_entropy, loss_and_gradient=_loss_and_gradient)
    monkeypatch.setattr(
        Head, "forward", lambda head, x, targets: as_on_a_gpu(x, head.weight, targets)
    )
    watch_step(monkeypatch, 5, readbacks := Readbacks())
    stoker(
        *train_words(
            corpus, tmp_path / "run", {"train.micro_batch_size": 2, "log.sample_tokens": 0}
        )
    )
    assert readbacks.calls == {"tolist": 1}


class Synchronisations(warnings.catch_warnings):
    def __enter__(self):
        self.seen = super().__enter__()
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")

    def __exit__(self, *error):
        torch.cuda.set_sync_debug_mode("default")
        super().__exit__(*error)


@needs_gpu
def test_a_step_waits_for_the_gpu_once(stoker, corpus, tmp_path, monkeypatch):
    watch_step(monkeypatch, 5, waits := Synchronisations(record=True))
    stoker(*train_words(corpus, tmp_path / "run", DEVICE | ISOLATED))
    assert sum("called a synchronizing" in str(each.message) for each in waits.seen) == 1


@needs_gpu
@pytest.mark.parametrize(
    "changes",
    [ISOLATED, {"model.arch": "gpt2"}, {"train.precision": "fp16", "loss_scale.initial": 256}],
)
def test_the_gpu_follows_the_cpu(stoker, corpus, tmp_path, changes):
    stoker(*train_words(corpus, tmp_path / "cpu", changes | {"train.precision": "fp32"}))
    stoker(*train_words(corpus, tmp_path / "gpu", changes | DEVICE))
    for name in "loss", "val_loss":
        on_gpu, on_cpu = (dict(metric(tmp_path / run, name)) for run in ("gpu", "cpu"))
        assert on_gpu == pytest.approx(on_cpu, abs=0.05)


@needs_gpu
def test_lora_tunes_and_answers_on_the_gpu(stoker, corpus, tmp_path):
    rows = [{"source": f"The cat {n}", "target": "the moon."} for n in range(40)]
    (pairs := tmp_path / "pairs.json").write_text(json.dumps(rows))
    stoker(*train_words(corpus, tmp_path / "base"))
    changes = DEVICE | {"lora.rank": 8, "optim.lr": 0.01, "train.steps": 60}
    stoker(*tune_words(tmp_path / "base", pairs, run := tmp_path / "run", changes))
    assert metric(run, "loss")[-1][1] < metric(run, "loss")[0][1] - 0.5
    stoker("eval", run, "--data.path", pairs, "--json", tmp_path / "scores.json")
    loss = json.loads((tmp_path / "scores.json").read_text())["loss"]
    assert loss == pytest.approx(metric(run, "val_loss")[-1][1], abs=0.3)
