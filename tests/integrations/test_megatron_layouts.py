"""The flags of today's scripts: Llama's shape, MoE, and every parallel axis."""

from pathlib import Path

import pytest

from stoker.config.parsing import read_config
from stoker.config.settings import Settings
from stoker.distributed.mesh import layout_problem
from stoker.models.native.presets import complete_model
from stoker.models.size import parameter_count

LLAMA = """
    --num-layers 32 --hidden-size 4096 --num-attention-heads 32 --seq-length 4096
    --max-position-embeddings 32768 --micro-batch-size 1 --lr 1e-4 --data-path corpus
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --group-query-attention --num-query-groups 8 --untie-embeddings-and-output-weights
"""
DENSE = f"{LLAMA} --train-iters 100"
MIXTURE = f"{DENSE} --num-experts 8 --ffn-hidden-size 14336"
TP, PP, CP = (
    "--tensor-model-parallel-size",
    "--pipeline-model-parallel-size",
    "--context-parallel-size",
)
EP, ZERO = "--expert-model-parallel-size", "--use-distributed-optimizer"
INSTANCES = "--num-distributed-optimizer-instances"


@pytest.fixture
def translated(stoker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def translate(flags, world=1, status=0):
        monkeypatch.setenv("WORLD_SIZE", str(world))
        printed = stoker("megatron", *flags.split(), "--print-config", status=status)
        Path("printed.yaml").write_text(printed.out)
        return {} if status else read_config(Path("printed.yaml")), printed.err

    return translate


def completed(given, vocabulary):
    model = complete_model(Settings.from_flat(given | {"model.vocab_size": vocabulary}).model)
    return Settings.from_flat(given | {f"model.{name}": v for name, v in vars(model).items()})


@pytest.mark.parametrize(
    ("flags", "vocabulary", "arch", "count"),
    [
        (MIXTURE, 32_000, "mixtral", 46_702_792_704),
        (f"{DENSE} --ffn-hidden-size 14336", 128_256, "llama", 8_030_261_248),
    ],
)
def test_published_models_have_their_size(translated, flags, vocabulary, arch, count):
    model = completed(translated(flags)[0], vocabulary).model
    assert (model.arch, parameter_count(model)) == (arch, count)


@pytest.mark.parametrize(
    ("flags", "world", "batch", "parallel"),
    [
        (f"{TP} 2 {PP} 4 {CP} 2", 64, 4, {"tensor": 2, "pipeline": 4, "context": 2}),
        (f"{PP} 4 {EP} 8 {ZERO}", 64, 16, {"pipeline": 4, "expert": 8, "shard": True}),
        (f"{CP} 2 {EP} 8", 8, 4, {"context": 2, "expert": 4}),
        (f"{PP} 4 {CP} 2 {EP} 8", 1, 1, {}),
        (f"{PP} 2 {ZERO} {INSTANCES} 4", 64, 32, {"pipeline": 2, "shard": True, "shard_size": 8}),
        (f"{TP} 2 {ZERO} {INSTANCES} 2", 16, 8, {"tensor": 2, "shard": True, "shard_size": 8}),
        ("--use-torch-fsdp2 --optimizer-cpu-offload", 2, 2, {"shard": True, "offload": True}),
        ("--use-megatron-fsdp --data-parallel-sharding-strategy no_shard", 2, 2, {}),
        ("--optimizer-cpu-offload --optimizer-offload-fraction 0", 2, 2, {}),
        ("--distributed-timeout-minutes 2", 1, 1, {"timeout": 120}),
    ],
)
def test_layouts(translated, flags, world, batch, parallel):
    given, _ = translated(f"{MIXTURE} {flags}", world)
    ours = {name[9:]: value for name, value in given.items() if name.startswith("parallel.")}
    assert (given["train.batch_size"], ours) == (batch, {"tensor": 1} | parallel)
    assert layout_problem(completed(given, 32_000), world) is None


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (DENSE, {"model.ffn_width": 10880, "model.kv_heads": 8, "train.balance_weight": None}),
        (f"{DENSE} --add-qkv-bias", {"model.arch": "qwen2", "model.output_bias": False}),
        (f"{DENSE} --use-rope-scaling", {"model.rope_factor": 8, "model.rope_context": 8192}),
        (f"{DENSE} --rotary-percent .5", {"model.rope_fraction": 0.5}),
        (f"{DENSE} --decoupled-lr 5e-4", {"optim.head_lr": 5e-4, "optim.embedding_lr": 5e-4}),
        (f"{DENSE} --split '99,1,0'", {"data.split": [99, 1, 0]}),
        (
            f"{DENSE} --tokenizer-type Llama2Tokenizer --tokenizer-model m/tokenizer.model",
            {"tokenizer.path": "m/tokenizer.json"},
        ),
        (
            f"{LLAMA} --global-batch-size 8 --train-samples 807 --lr-warmup-samples 20",
            {"train.steps": 100, "schedule.warmup": 2.5, "schedule.decay_steps": 101},
        ),
        (MIXTURE, {"model.normalize_routing": True, "train.balance_weight": 0}),
        (f"{MIXTURE} --moe-aux-loss-coeff 1e-2", {"train.balance_weight": 0.32}),
        (
            f"{MIXTURE} --moe-aux-loss-coeff 1 --moe-router-load-balancing-type none",
            {"train.balance_weight": 0},
        ),
        (
            f"{MIXTURE} --qk-layernorm --moe-router-pre-softmax --moe-ffn-hidden-size 768",
            {"model.arch": "qwen3_moe", "model.normalize_routing": False, "model.ffn_width": 768},
        ),
    ],
)
def test_translation(translated, flags, expected):
    given, _ = translated(flags)
    assert {name: given.get(name) for name in expected} == expected


def test_flags_of_speed_change_nothing_and_are_named(translated):
    speed = ["--moe-grouped-gemm", "--moe-token-dispatcher-type alltoall", "--cp-comm-type p2p a2a"]
    speed += ["--num-layers-per-virtual-pipeline-stage 2", "--sequence-parallel"]
    given, notes = translated(" ".join([MIXTURE, *speed]))
    assert given == translated(MIXTURE)[0]
    assert [flag for flag in speed if flag.split()[0] not in notes] == []


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (f"{MIXTURE} --moe-expert-capacity-factor 1", "drops no token"),
        (f"{MIXTURE} --moe-shared-expert-intermediate-size 8", "no shared expert"),
        (f"{MIXTURE} --moe-router-load-balancing-type sinkhorn", "sinkhorn: it can only be"),
        (f"{MIXTURE} --moe-router-topk 1", "needs --moe-router-pre-softmax"),
        (MIXTURE.replace("--swiglu", ""), "needs --swiglu"),
        (f"{DENSE} {EP} 2", "must divide --num-experts (0)"),
        (f"{DENSE} {TP} 2 {PP} 3", "is 3, which does not divide the 4 processes that remain"),
        (f"{DENSE} {INSTANCES} 2", f"needs {ZERO}"),
        (f"{DENSE} --train-samples 8", "exclude each other"),
        (f"{DENSE} --tokenizer-type HuggingFaceTokenizer", "needs --tokenizer-model"),
    ],
)
def test_refusals_give_the_reason(translated, flags, said):
    assert said in translated(flags, 8, status=2)[1]
