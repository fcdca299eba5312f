"""8-bit optimizer state and 16-bit weights on two ranks."""

import shutil

import pytest
from support import curves, metric, train_words

pytestmark = pytest.mark.slow

LEAN = {"optim.state_bits": 8, "train.weight_bits": 16, "train.precision": "bf16"}
LEAN |= {"tokenizer.vocab_size": 321, "model.tied": True, "train.steps": 6}
LEAN |= {"checkpoint.every": 3, "eval.every": 3, "monitor.replica_interval": 1}
LEAN |= {"monitor.optimizer_state_format": "log", "monitor.target": "embedding"}
ADAMW = {"optim.name": "adamw"}
LAYOUTS = {
    "replicated": ({}, {"train.micro_batch_size": 2}),
    "sharded": (ADAMW, {"parallel.shard": True, "train.micro_batch_size": 2}),
    "sharded-experts": ({"model.experts": 3}, {"parallel.shard": True, "parallel.offload": True}),
    "experts": ({"model.experts": 4}, {"parallel.expert": 2}),
    "pipeline": (ADAMW, {"parallel.pipeline": 2}),
    "tensor": (
        ADAMW
        | {"model.heads": 4, "model.kv_heads": 2, "model.head_size": 128, "model.ffn_width": 512},
        {"parallel.tensor": 2},
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_two_ranks_follow_one_and_resume_as_one(two_ranks, stoker, corpus, tmp_path, name):
    model, layout = LAYOUTS[name]
    alone, split = tmp_path / "alone", tmp_path / "split"
    stoker(*train_words(corpus, alone, LEAN | model))
    two_ranks(train_words(corpus, split, LEAN | model | layout))
    assert curves(split, "loss") == pytest.approx(curves(alone, "loss"), abs=0.05)
    assert curves(split, "drifted_parameters") == [0] * 6
    moment = "adam_m_norm/embedding.weight"
    assert dict(metric(split, moment)) == pytest.approx(dict(metric(alone, moment)), rel=0.1)

    shutil.rmtree(split / "checkpoints" / "step-00000006")
    assert "Resuming after step 3" in stoker("train", "--out", split).out
    assert curves(split, "loss") == pytest.approx(curves(alone, "loss"), abs=0.05)


def test_a_layout_that_cuts_through_blocks_is_refused(torchrun, corpus, run):
    done = torchrun(2, train_words(corpus, run, LEAN | {"parallel.tensor": 2}), succeeds=False)
    assert "a multiple of 256 values" in done.stderr
