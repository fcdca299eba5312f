"""Checkpoints that megatron-core itself wrote, against the logits of the model that wrote them."""

import argparse
import json
import os
import pickle
import shutil
import subprocess
import sys

import megatron_core_model as oracle
import pytest
import torch
from support import snapshot
from torch.testing import assert_close
from vocabularies import write_gpt2_vocabulary

pytestmark = pytest.mark.slow
INNER = "iter_0000007"


def write(folder, ranks, *cases):
    command = [sys.executable, oracle.__file__, folder, *cases]
    shared = os.environ | {"WORLD_SIZE": str(ranks), "TORCHDYNAMO_DISABLE": "1"}
    started = [subprocess.Popen(command, env=shared | {"RANK": str(n)}) for n in range(ranks)]
    try:
        assert [process.wait(300) for process in started] == [0] * ranks
    finally:
        for process in started:
            process.kill()
    return folder


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return write(tmp_path_factory.mktemp("megatron"), 1)


@pytest.fixture
def altered(written, saved):
    """A copy of one case's checkpoint, with other saved arguments."""

    def alter(case, **changes):
        shutil.copytree(written / case, saved)
        args = argparse.Namespace(**oracle.CASES[case] | changes)
        torch.save({"args": args}, saved / INNER / "common.pt")
        return saved / INNER

    return alter


def assert_same_logits(model, folder):
    theirs = torch.load(folder / "logits.pt")
    assert theirs.std() > 0.5
    assert_close(model(oracle.TOKENS), theirs, atol=2e-5, rtol=0)


@pytest.mark.parametrize("case", oracle.CASES)
def test_import_gives_megatrons_logits(imported, written, out, case):
    before = snapshot(written / case)
    assert_same_logits(imported(folder=written / case).model, written / case)
    assert json.loads((out / "stoker_export.json").read_text())["step"] == 7
    assert snapshot(written / case) == before


def test_tensor_parallel_chunks_are_joined(imported, tmp_path):
    folder = write(tmp_path, 2, "qwen2") / "qwen2"
    assert_same_logits(imported(folder=folder / INNER).model, folder)


@pytest.mark.parametrize(
    ("case", "changes", "said"),
    [
        ("llama", {"rotary_interleaved": True}, "with --rotary-interleaved, which"),
        ("llama", {"position_embedding_type": "yarn"}, "--position-embedding-type yarn"),
        ("mixtral", {"moe_router_score_function": "sigmoid"}, "score-function sigmoid"),
        ("mixtral", {"moe_layer_freq": [0, 1]}, "--moe-layer-freq [0, 1]"),
        ("mixtral", {"moe_shared_expert_intermediate_size": 8}, "--moe-shared-expert"),
        ("mixtral", {"num_experts": 2}, "[2, 4, 32], and its arguments call for [2, 2, 32]"),
        ("llama", {"num_layers": 1}, "[2, 32], and its arguments call for [1, 32]"),
        ("llama", {"hidden_size": None}, "lack hidden_size"),
        ("llama", {"add_qkv_bias": True}, "lacks decoder.layers.self_attention.linear_qkv.bias"),
        ("qwen3", {"qk_layernorm": False}, "cannot use: decoder.layers.self_attention.k_layernorm"),
    ],
)
def test_what_we_cannot_reproduce_is_named(altered, refusal, case, changes, said):
    altered(case, **changes)
    assert said in refusal()


@pytest.mark.parametrize(
    ("pattern", "keep", "said"),
    [
        (".metadata", None, "has no .metadata"),
        (".metadata", 100, "cannot be loaded"),
        ("common.pt", None, "does not hold Megatron's saved arguments"),
        ("*.distcp", None, "A shard is missing"),
        ("*.distcp", 100, "is truncated"),
    ],
)
def test_damage_is_explained(altered, refusal, pattern, keep, said):
    for path in altered("llama").glob(pattern):
        path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
    assert said in refusal()


def test_nothing_is_executed(altered, imported, stoker, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    inner = altered("llama", trap=Trap())
    assert imported().settings.kv_heads == 2
    (inner / ".metadata").write_bytes(pickle.dumps(Trap()))
    assert "not allowed" in stoker("import", inner, "--out", tmp_path / "other", status=2).err
    assert not (tmp_path / "sprung").exists()


def test_a_script_trains_on_from_its_imported_checkpoint(
    imported, written, stoker, corpus, out, tmp_path
):
    vocab, merges = write_gpt2_vocabulary(tmp_path / "words")
    imported("--tokenizer.path", vocab, "--tokenizer.merges", merges, folder=written / "mixtral")
    stoker("prepare", "--data.path", corpus, "--tokenizer.path", out, "--out", tmp_path / "store")
    flags = f"""
        --num-layers 2 --hidden-size 32 --num-attention-heads 4 --max-position-embeddings 32
        --norm-epsilon 1e-3 --swiglu --normalization RMSNorm --disable-bias-linear
        --position-embedding-type rope --rotary-base 500 --group-query-attention
        --num-query-groups 2 --untie-embeddings-and-output-weights --num-experts 4
        --moe-ffn-hidden-size 24 --moe-aux-loss-coeff 0.01 --use-distributed-optimizer
        --tokenizer-type HuggingFaceTokenizer --tokenizer-model {out} --seq-length 32
        --micro-batch-size 4 --train-samples 40 --lr 1e-2 --log-interval 1 --eval-iters 0
        --data-path {tmp_path}/store --train.device cpu --load {out} --save {tmp_path}/run
    """
    stoker("megatron", *flags.split())
    rows = map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    losses = [row["loss"] for row in rows if "balance_loss" in row]
    assert len(losses) == 10
    assert losses[-1] < losses[0] - 0.5
