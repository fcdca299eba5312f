import subprocess
import sys
from pathlib import Path

import pytest
from support import snapshot

from stoker.config.migrations import CONFIG_VERSION
from stoker.config.parsing import read_config
from stoker.config.settings import Settings
from stoker.integrations.megatron.flags import KNOWN
from stoker.models.native.presets import complete_model
from stoker.models.size import parameter_count

COMMON = """
    --num-layers 31 --hidden-size 2560 --num-attention-heads 32 --seq-length 1024
    --max-position-embeddings 1024 --train-iters 500000 --lr 1.5e-4 --data-path corpus
"""
REST = """
    --lr-decay-iters 320000 --lr-decay-style cosine --min-lr 1e-5 --weight-decay 1e-2
    --clip-grad 1.0 --fp16 --save run --save-interval 300 --load run --split 949,50,1
    --vocab-file bpe/vocab --merge-file merges.txt --distributed-backend nccl --log-interval 100
    --eval-interval 1000 --eval-iters 10 --reset-attention-mask
"""
OLD = f"""{COMMON} {REST} --model-parallel-size 1 --batch-size 4 --warmup .01
    --checkpoint-activations --data-impl mmap"""
CURRENT = f"""{COMMON} {REST} --tensor-model-parallel-size 1 --micro-batch-size 4
    --lr-warmup-fraction .01 --recompute-granularity full --recompute-method uniform
    --recompute-num-layers 1"""
LEAST = f"{COMMON} --micro-batch-size 4"

SCRIPT_SETTINGS = {
    "data.path": ["corpus"],
    "data.split": [949, 50, 1],
    "data.split_rounding": "separate",
    "data.isolate_documents": True,
    "data.reset_positions": False,
    "data.mask_after_end": False,
    "tokenizer.path": "bpe/vocab",
    "model.arch": "pangu",
    "model.layers": 31,
    "model.width": 2560,
    "model.heads": 32,
    "model.vocab_multiple": 1,
    "model.context": 1024,
    "model.norm_eps": 1e-5,
    "model.activation": "gelu",
    "model.tied": True,
    "model.dropout": 0.1,
    "model.attention_dropout": 0.1,
    "model.init_std": 0.02,
    "train.steps": 500_000,
    "train.seq_len": 1024,
    "train.batch_size": 4,
    "train.micro_batch_size": 4,
    "train.seed": 1234,
    "train.precision": "fp16",
    "train.activation_checkpointing": True,
    "train.sampled_softmax": False,
    "optim.name": "adamw",
    "optim.lr": 1.5e-4,
    "optim.weight_decay": 0.01,
    "optim.beta1": 0.9,
    "optim.beta2": 0.999,
    "optim.eps": 1e-8,
    "optim.clip": 1,
    "schedule.name": "cosine",
    "schedule.warmup": 3200,
    "schedule.warmup_unit": "steps",
    "schedule.decay_steps": 320_000,
    "schedule.formula": "megatron-1.1",
    "schedule.floor": pytest.approx(1 / 15),
    "loss_scale.initial": 2**32,
    "loss_scale.window": 1000,
    "loss_scale.hysteresis": 2,
    "loss_scale.minimum": 1,
    "parallel.tensor": 1,
    "parallel.backend": "nccl",
    "checkpoint.every": 300,
    "eval.every": 1000,
    "eval.tokens": 10 * 4 * 1024,
    "eval.fresh": True,
    "log.every": 100,
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def translated(stoker):
    """The settings that `stoker train` reads from the printed YAML, and the notes."""

    def translate(flags):
        printed = stoker("megatron", *flags.split(), "--print-config")
        Path("printed.yaml").write_text(printed.out)
        return read_config(Path("printed.yaml")), printed.err

    return translate


@pytest.fixture
def refusal(stoker):
    return lambda flags: stoker("megatron", *flags.split(), status=2).err


def touch(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("1")


def test_the_pangu_script(translated):
    given, notes = translated(OLD)
    assert given == SCRIPT_SETTINGS
    model = Settings.from_flat(given | {"model.vocab_size": 40_000}).model
    assert parameter_count(complete_model(model)) == 2_625_295_360
    for said in ("--arch pangu", "version 1.1", "--merge-file is not used", "prunes"):
        assert said in notes
    assert not Path("run").exists()


def test_current_spelling_changes_only_the_curve_and_the_rounding(translated):
    newer = {"schedule.formula": "megatron", "data.split_rounding": "cumulative"}
    assert translated(CURRENT)[0] == SCRIPT_SETTINGS | newer
    assert translated(f"{CURRENT} --megatron-version 1.1")[0] == SCRIPT_SETTINGS
    assert translated(f"{OLD} --megatron-version current")[0] == SCRIPT_SETTINGS | newer


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"schedule.name": "linear", "schedule.warmup": 0, "train.precision": "fp32"}),
        ("", {"data.split": [969, 30, 1], "eval.tokens": 409_600, "schedule.floor": 0}),
        ("--min-scale 2", {"loss_scale.minimum": 2, "schedule.warmup": 5000}),
        ("--data-impl mmap", {"schedule.formula": "megatron", "data.split_rounding": "separate"}),
        ("--lr-warmup-iters 7", {"schedule.warmup": 7}),
        ("--warmup .01 --lr-decay-iters 250", {"schedule.warmup": 2.5}),
        ("--lr-decay-style inverse-square-root", {"schedule.name": "inverse_sqrt"}),
        ("--global-batch-size 32", {"train.batch_size": 32, "train.micro_batch_size": 4}),
        ("--data-path 0.3 a .7 b", {"data.path": ["a", "b"], "data.weights": [0.3, 0.7]}),
        ("--data-path a b", {"data.path": ["a", "b"], "data.weights": None}),
        ("--split 98/2", {"data.split": [98, 2, 0]}),
        ("--clip-grad -1", {"optim.clip": 0}),
        ("--eval-iters 0", {"eval.tokens": 0}),
        ("--bf16", {"train.precision": "bf16"}),
        ("--loss-scale 128", {"loss_scale.initial": 128, "loss_scale.dynamic": False}),
        ("--reset-position-ids", {"data.reset_positions": True, "data.isolate_documents": False}),
        ("--eod-mask-loss --openai-gelu", {"data.mask_after_end": True}),
        ("--layernorm-epsilon 1e-6", {"model.norm_eps": 1e-6}),
        ("--vocab-file v.json --merge-file m", {"model.arch": "gpt2", "tokenizer.merges": "m"}),
        ("--vocab-file v.json", {"model.vocab_multiple": 128, "model.activation": "gelu"}),
        ("--vocab-file v.json --arch pangu", {"model.arch": "pangu"}),
        ("--vocab-file v --arch gpt2", {"model.arch": "gpt2", "model.vocab_multiple": 128}),
        ("--local_rank=0 --pipeline-model-parallel-size 1", {"parallel.tensor": 1}),
        ("--checkpoint.keep 9 --parallel.shard", {"checkpoint.keep": 9, "parallel.shard": True}),
        ("--finetune --load weights --save run", {"model.init_from": "weights"}),
    ],
)
def test_translation(translated, flags, expected):
    given, _ = translated(f"{LEAST} {flags}")
    assert {name: given.get(name) for name in expected} == expected


def test_files_decide_the_arch_before_names_do(translated):
    touch("encoder", "pieces.json.model")
    assert translated(f"{LEAST} --vocab-file encoder")[0]["model.arch"] == "gpt2"
    assert translated(f"{LEAST} --vocab-file pieces.json")[0]["model.arch"] == "pangu"


@pytest.mark.parametrize(("world", "tensor", "batch"), [(1, 1, 4), (2, 2, 4), (8, 4, 8)])
def test_layout_follows_the_world_size(translated, monkeypatch, world, tensor, batch):
    monkeypatch.setenv("WORLD_SIZE", str(world))
    given, notes = translated(f"{LEAST} --model-parallel-size 4")
    assert (given["parallel.tensor"], given["train.batch_size"]) == (tensor, batch)
    assert given["model.vocab_multiple"] == 128 * tensor
    assert ("capped" in notes) == (tensor < 4)


def test_only_the_first_rank_speaks(translated, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    assert translated(OLD)[1] == ""


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--bert-load x --onnx-safe=1", "--bert-load: --help lists"),
        ("--bert-load x --onnx-safe=1", "--onnx-safe:"),
        ("--recompute-activations", "--recompute-activations: it is selective"),
        ("--num-layer 2", "did you mean --num-layers?"),
        ("pretrain_gpt2.py", "pretrain_gpt2.py: it is neither"),
        ("--checkpoint-num-layers 2", "--checkpoint-num-layers 2"),
        ("--data-impl lazy", "--data-impl lazy"),
        ("--lr-decay-style exponential", "--lr-decay-style exponential"),
        ("--warmup 0 --lr-decay-style inverse-square-root", "1.1 has no --lr-decay-style"),
        ("--batch-size 2", "--batch-size and --micro-batch-size"),
        ("--fp16 --bf16", "--fp16 and --bf16"),
        ("--num-layers 0", "--num-layers, which is model.layers: must be at least 1"),
        ("--warmup 2000", "--warmup: must be at most 1"),
        ("--min-lr 1", "--min-lr (1.0) must be at most --lr"),
        ("--seq-length 2048", "must be at most --max-position-embeddings"),
        ("--num-attention-heads 7", "must divide --hidden-size"),
        ("--split 0,1", "--split takes"),
        ("--split a,b", "--split, which is data.split: expected a number"),
        ("--data-path 1 a b", "a weight before every prefix"),
        ("--data-path 0 a 1 b", "must be above 0"),
        ("", "needs --save"),
        ("--save run --load run --finetune", "another folder as --save"),
        ("--save run --load nothing --finetune", "holds no checkpoint"),
        ("--save run --load run --exit-on-missing-checkpoint", "holds no checkpoint"),
    ],
)
def test_refusals_name_the_flag(refusal, flags, said):
    assert said in refusal(f"{LEAST} {flags}")


def test_missing_flags_are_listed_together(refusal):
    assert "--micro-batch-size (or --batch-size), --train-iters" in refusal("--num-layers 2")


@pytest.mark.parametrize(
    "flags",
    ["--load old --save old", "--load old --save new", "--save old", "--load old --finetune"],
)
def test_megatrons_own_checkpoints_are_answered_with_import(refusal, tmp_path, flags):
    touch("old/latest_checkpointed_iteration.txt", "old/iter_0000001/mp_rank_00/model_optim_rng.pt")
    before = snapshot(tmp_path)
    advice = refusal(f"{LEAST} {flags} --vocab-file v.json --merge-file m")
    assert "stoker import old --out" in advice
    assert "--tokenizer.path v.json --tokenizer.merges m\n" in advice
    assert snapshot(tmp_path) == before


def test_load_from_another_folder(translated, refusal):
    touch("model/config.json", "run/checkpoints/step-00000001/.metadata", "other/weights.ckpt")
    assert translated(f"{LEAST} --load model --save new")[0]["model.init_from"] == "model"
    assert "add --finetune" in refusal(f"{LEAST} --load run --save new")
    assert "no checkpoint that Stoker knows" in refusal(f"{LEAST} --load other --save new")
    given, notes = translated(f"{LEAST} --load gone --save run")
    assert "model.init_from" not in given
    assert "resumes" in notes


def test_printing_needs_no_torch():
    code = (
        "import sys; from stoker.cli import main; main(sys.argv[1:]);"
        "sys.exit('torch' in sys.modules)"
    )
    words = ["--local-rank=0", "megatron", *OLD.split(), "--print-config"]
    printed = subprocess.check_output([sys.executable, "-c", code, *words], text=True)
    assert printed.startswith(f"version: {CONFIG_VERSION}\n")


def test_the_docs_list_every_flag():
    page = (Path(__file__).parents[2] / "docs" / "megatron.md").read_text(encoding="utf-8")
    assert [flag for flag in KNOWN if f"`{flag}`" not in page] == []
