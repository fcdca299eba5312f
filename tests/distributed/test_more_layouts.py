"""Context, pipeline and expert parallelism, hybrid sharding and offloading, over gloo."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import curves, events, train_words, tune_words

from stoker.cli import main
from stoker.config.settings import ModelSettings
from stoker.distributed.pipeline import stage_layers
from stoker.models.loading import open_model
from stoker.models.native.presets import complete_model

# Nothing here divides evenly: the vocabulary, the sequence, the layers or the batch.
COMMON = {
    "tokenizer.vocab_size": 321,
    "train.seq_len": 31,
    "train.batch_size": 7,
    "model.layers": 3,
}
COMMON |= {"train.steps": 4, "eval.every": 2, "eval.tokens": 128, "optim.clip": 0.5}
COMMON |= {"monitor.replica_interval": 2, "monitor.weight_state_format": "tensorboard"}
MODELS = {
    "tied": {"model.tied": True, "model.kv_heads": 2, "data.isolate_documents": True},
    "pangu": {"model.arch": "pangu", "optim.name": "adamw", "model.layers": 4},
    "few": {"model.experts": 2, "model.active_experts": 1},  # fewer than the ranks that shard them
    "gemma": {"model.arch": "gemma3", "model.sliding_window": 5, "model.kv_heads": 1},
    "sampled": {"model.vocab_size": 3001, "train.sampled_softmax": True},
    "moe": {
        "model.experts": 4,
        "train.balance_weight": 0.3,
        "train.activation_checkpointing": True,
    },
}
FLAGS = {
    "shard": {"parallel.shard": True},
    "hybrid": {"parallel.shard_size": 2},
    "offload": {"parallel.offload": True},
    "copies": {},
    **{name: {f"parallel.{name}": 2} for name in ("tensor", "context", "pipeline", "expert")},
    "stages": {"parallel.pipeline": 4},
}
QUICK = ["tied context", "tied pipeline", "moe expert"]
# A model and its layout, by the number of ranks.
CASES = {
    2: [
        *("gemma context", "gemma pipeline", "pangu context", "tied shard offload"),
        *("moe copies offload", "moe shard", "moe tensor", "moe context shard"),
        *("moe pipeline", "moe expert shard"),
        *("sampled tensor", "sampled context", "sampled pipeline", "sampled shard"),
    ],
    4: [
        *("tied context shard", "tied context tensor", "tied context pipeline", "tied hybrid"),
        *("tied pipeline shard", "tied pipeline tensor", "pangu pipeline copies", "pangu stages"),
        *("tied hybrid tensor offload", "moe hybrid", "moe shard tensor"),
        *("moe expert shard", "moe expert tensor", "moe expert copies"),
        *("moe expert hybrid", "moe expert context", "moe expert pipeline"),
        *("few shard", "few expert shard"),
    ],
}
NAMES = "loss", "val_loss", "grad_norm", "balance_loss", "weight_norm", "layer_grad_norm/blocks.2"

pytestmark = pytest.mark.xdist_group("two ranks")


def flags_of(*layout):
    return {"train.micro_batch_size": 1} | {k: v for name in layout for k, v in FLAGS[name].items()}


@pytest.fixture(scope="module")
def alone(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")

    def run(model):
        if not (folder / model).exists():
            assert main(train_words(corpus, folder / model, COMMON | MODELS[model])) == 0
        return folder / model

    return run


def assert_follows(run, reference, names=NAMES):
    assert curves(run, *names) == pytest.approx(curves(reference, *names), abs=1e-4, rel=1e-4), run
    assert not events(run, "rollback")


def rewound(run, copy):
    shutil.copytree(run, copy)
    shutil.rmtree(copy / "checkpoints" / "step-00000004")
    return copy


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [(2, QUICK), *(pytest.param(*case, marks=pytest.mark.slow) for case in CASES.items())],
)
def test_each_layout_follows_one_process(
    torchrun, two_ranks, corpus, alone, tmp_path, ranks, cases
):
    commands = []
    for model, *layout in map(str.split, cases):
        out = tmp_path / "-".join([model, *layout])
        commands.append(train_words(corpus, out, COMMON | MODELS[model] | flags_of(*layout)))
    stderr = two_ranks(*commands) if ranks == 2 else torchrun(ranks, *commands).stderr
    assert "Note" not in stderr
    for model, *layout in map(str.split, cases):
        assert_follows(out := tmp_path / "-".join([model, *layout]), alone(model))
        assert events(out, "sample")[0]["text"] == events(alone(model), "sample")[0]["text"]
        assert curves(out, "drifted_parameters") == [0, 0]
        # Its checkpoint goes on in one process.
        copy = rewound(out, tmp_path / f"{out.name}-on")
        assert main(["train", "--out", str(copy)]) == 0
        assert_follows(copy, alone(model))
        tokens = torch.arange(9)[None]
        logits = [open_model(str(folder)).model(tokens) for folder in (out, alone(model))]
        torch.testing.assert_close(*logits, atol=2e-3, rtol=0)


@pytest.mark.slow
def test_a_checkpoint_resumes_under_other_layouts(torchrun, corpus, alone, tmp_path):
    run = rewound(alone("moe"), tmp_path / "run")
    whole = COMMON | MODELS["moe"] | {"schedule.name": "linear"}
    first = train_words(corpus, run, whole | flags_of("pipeline", "offload"))
    second = train_words(
        corpus,
        other := rewound(alone("moe"), tmp_path / "other"),
        whole | flags_of("expert", "shard"),
    )
    tied = train_words(
        corpus,
        third := rewound(alone("tied"), tmp_path / "tied"),
        COMMON | MODELS["tied"] | flags_of("pipeline"),
    )
    torchrun(2, first, second, tied)
    for folder, model in (run, "moe"), (other, "moe"), (third, "tied"):
        assert_follows(folder, alone(model))


@pytest.mark.slow
def test_tuning_follows_one_process(torchrun, alone, pairs, preferences, prompts, tmp_path):
    common = {"train.steps": 3, "train.batch_size": 6, "optim.name": "adamw", "optim.lr": 1e-3}
    common |= {"train.seq_len": 31, "eval.tokens": 64}
    grpo = {
        "grpo.reward": "regex:[a-m]",
        "grpo.max_new_tokens": 3,
        "grpo.group_size": 3,
        "grpo.beta": 0.1,
    }
    tunings = [
        (
            "finetune",
            "moe",
            pairs,
            {"lora.rank": 4},
            ["expert", "tensor", "pipeline", "context"],
        ),
        ("dpo", "tied", preferences, {}, ["pipeline", "context"]),
        ("grpo", "tied", prompts, grpo, ["pipeline", "context"]),
    ]
    commands, compared = [], []
    for verb, model, data, changes, layouts in tunings:
        assert main(tune_words(alone(model), data, tmp_path / verb, common | changes, verb)) == 0
        for layout in layouts:
            flags = common | changes | flags_of(layout)
            commands.append(tune_words(alone(model), data, tmp_path / (verb + layout), flags, verb))
            compared.append((tmp_path / (verb + layout), tmp_path / verb))
    assert "fast path" not in torchrun(2, *commands).stderr
    for run, reference in compared:
        assert_follows(run, reference, NAMES[:4])


@pytest.mark.slow
def test_a_pipeline_skips_rolls_back_and_reads_every_stage(torchrun, corpus, tmp_path):
    flags = (
        COMMON | MODELS["tied"] | flags_of("pipeline") | {"train.steps": 8, "checkpoint.every": 1}
    )
    flags |= {"monitor.target": "blocks.2", "monitor.optimizer_state_format": "tensorboard"}
    flags |= {"monitor.max_attention_logit_format": "tensorboard", "train.precision": "bf16"}
    faults = "nan_gradient", "nan_in_last_block"
    torchrun(
        2,
        *([f"fault={fault},5", *train_words(corpus, tmp_path / fault, flags)] for fault in faults),
    )
    skipped, rolled_back = (tmp_path / fault for fault in faults)
    assert [(skip["step"], skip["where"]) for skip in events(skipped, "skip")] == [(5, "gradient")]
    assert events(rolled_back, "skip")[0]["module"] == "blocks.2.mlp.down"
    assert len(events(rolled_back, "rollback")) == 1
    for run in skipped, rolled_back:
        assert curves(run, "loss")[-1] < curves(run, "loss")[0]
        tags = {tag for row in map(json.loads, (run / "metrics.jsonl").open()) for tag in row}
        assert tags >= {"max_attention_logit/blocks.0", "momentum_norm/blocks.2.mlp.up.weight"}


def test_stages_are_balanced_with_the_head_counted():
    shape = {"layers": 12, "width": 256, "ffn_width": 1024}
    block = 4 * 256**2 + 3 * 256 * 1024
    for head_in_blocks, counts in (
        (0, [3, 3, 3, 3]),
        (3, [3, 4, 4, 1]),
        (20, [3, 4, 4, 1]),
        (2, [3, 4, 4, 1]),
    ):
        model = complete_model(
            ModelSettings(**shape, vocab_size=max(head_in_blocks * block // 256, 2))
        )
        layers = stage_layers(model, 4)
        assert [layer for stage in layers for layer in stage] == list(range(12))
        cost = max(*map(len, layers), len(layers[-1]) + head_in_blocks)
        assert cost == max(*counts, counts[-1] + head_in_blocks)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--parallel.pipeline 3", "does not divide the 8 process"),
        ("--parallel.pipeline 8", "more than model.layers"),
        ("--parallel.context 4 --parallel.tensor 2", "does not divide the 2 that a rank has"),
        ("--parallel.context 2 --model.rope_scaling dynamic", "dynamic RoPE"),
        ("--parallel.expert 2", "does not divide model.experts (0)"),
        ("--parallel.shard_size 2 --parallel.tensor 4", "be a multiple of 4"),
        ("--parallel.pipeline 2 --train.cuda_graphs true", "cuda_graphs"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(stoker, flags, cause):
    assert cause in stoker("plan", "--devices", 8, *flags.split(), status=2).err


@pytest.mark.slow
def test_two_context_ranks_each_keep_about_half_of_the_activations():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
    command = [*launcher, "--local-addr=127.0.0.1", "-m", "benchmarks.context_memory"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    whole, split = map(int, re.findall(r"(\d+) MB", printed))
    assert 0.5 <= split / whole < 0.6
