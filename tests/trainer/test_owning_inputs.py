"""A run keeps, pins or keys all that it depends on."""

import functools
import json
import math
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import metric, slow, tune_words

import stoker as api
from stoker.cli import main
from stoker.config.parsing import parse_settings
from stoker.convert.hf.model import write_model_folder
from stoker.data.tokenizer import open_tokenizer
from stoker.models.loading import open_model
from stoker.runs.checkpoints import Checkpoints
from stoker.runs.folder import RunFolder

GRPO = {"grpo.group_size": 2, "grpo.max_new_tokens": 2, "train.batch_size": 4, "eval.tokens": 16}
REWARD = """from helper import LEVEL
open("ran", "w").close()
def score(completions, **columns):
    return [LEVEL + n % 2 for n in range(len(completions))]
"""


@pytest.fixture(scope="module")
def exported(base, tmp_path_factory):
    out = tmp_path_factory.mktemp("hf")
    assert main(["export", str(base), "--out", str(out)]) == 0
    return out


@pytest.fixture(autouse=True)
def model(exported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(exported, Path("model"))


@pytest.fixture
def tune(stoker, run):
    def call(source, data, steps, changes=None, verb="finetune", status=0, out=run):
        changes = {"train.steps": steps, "log.sample_tokens": 0} | (changes or {})
        return stoker(*tune_words(source, data, out, changes, verb), status=status)

    return call


def retrain(folder):
    """Changes the weights in place."""
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    tensors["model.norm.weight"] *= 2
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def publish(monkeypatch, tmp_path):
    """Makes a folder the newest revision of `org/tiny`, in a hub cache that is used offline."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def call(folder, revision):
        shutil.copytree(folder, tmp_path / "hub/models--org--tiny/snapshots" / revision)
        (refs := tmp_path / "hub/models--org--tiny/refs").mkdir(exist_ok=True)
        (refs / "main").write_text(revision)

    return call


def test_a_false_start_leaves_no_reference_behind(tune, run, model, preferences, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("stoker.trainer.loop.Trainer.run", killed)
        tune(model, preferences, 1, verb="dpo", status=130)
    stale = (run / "reference.safetensors").read_bytes()
    tune(retrain(model), preferences, 1, verb="dpo")
    assert metric(run, "loss") == [(1, pytest.approx(math.log(2), abs=1e-5))]
    (run / "reference.safetensors").write_bytes(stale)
    shutil.rmtree(run / "checkpoints/step-00000001")
    tune(model, preferences, 1, verb="dpo")
    assert metric(run, "loss") == [(1, pytest.approx(math.log(2), abs=1e-5))]


def test_a_base_that_was_replaced_in_place_is_not_read(tune, model, exported, preferences):
    tune(model, preferences, 1, verb="dpo")
    assert "has changed since" in tune(retrain(model), preferences, 2, verb="dpo", status=2).err
    assert "Resuming after step 1" in tune(exported, preferences, 2, verb="dpo").out


@pytest.mark.slow
def test_a_change_anywhere_in_a_large_file_is_noticed(tune, pairs, decoder, model):
    write_model_folder(Path("large"), decoder(vocab_size=9000), open_tokenizer(model), None)
    tune("large", pairs, 1)
    path = shutil.copytree("large", Path("other")) / "model.safetensors"
    content = bytearray(path.read_bytes())
    content[20_000] ^= 1
    path.write_bytes(content)
    assert "names another model" in tune("other", pairs, 2, status=2).err


@pytest.mark.slow
def test_a_hub_name_stays_at_its_revision(stoker, tune, run, model, preferences, publish):
    publish(model, "a" * 40)
    steady = {"schedule.name": "constant", "schedule.warmup": 0}
    tune("org/tiny", preferences, 2, steady, "dpo", out="unbroken")
    tune("org/tiny", preferences, 1, steady, "dpo")
    tune("org/tiny", preferences, 1, {"lora.rank": 2}, "dpo", out="lora")
    publish(retrain(model), "b" * 40)
    tune("org/tiny", preferences, 2, steady, "dpo")
    assert dict(metric(run, "loss")) == pytest.approx(dict(metric(Path("unbroken"), "loss")))
    stoker("export", "lora", "--adapters", "--out", "adapters")
    config = json.loads(Path("adapters/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/tiny", "a" * 40)


@pytest.mark.parametrize("case", [slow("unchanged"), slow("replaced"), slow("run"), slow("nf4")])
def test_peft_loads_exported_adapters_onto_the_weights_they_knew(
    stoker, train, tune, run, model, pairs, case
):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    lora = {"lora.rank": 2, "optim.lr": 0.01, "lora.quantize": "nf4" if case == "nf4" else None}
    if case == "run":
        train({"train.steps": 2}, out="first")
    tune("first" if case == "run" else model, pairs, 2, lora)
    if case == "run":
        train({"train.steps": 6}, out="first")
    elif case == "replaced":
        retrain(model)
    stoker("export", run, "--adapters", "--out", "adapters")
    named = json.loads(Path("adapters/adapter_config.json").read_text())["base_model_name_or_path"]
    assert named == ("model" if case == "unchanged" else "adapters/base")
    ours = open_model(str(run)).model
    stoker("export", run, "--out", "merged")
    ids = torch.arange(20)[None]
    expected = AutoModelForCausalLM.from_pretrained("merged")(ids).logits
    found = AutoPeftModelForCausalLM.from_pretrained("adapters")(ids).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    moved = open_model(shutil.move("adapters", "moved")).model
    torch.testing.assert_close(moved.state_dict(), ours.state_dict())


def test_rows_in_memory_outlive_the_cache_and_a_move(model):
    rows = [{"source": f"The cat {n}", "target": "小猫"} for n in range(12)]
    tuned = functools.partial(api.finetune, model={"init_from": model}, log={"sample_tokens": 0})
    with pytest.raises(api.StokerError):
        tuned(out="a", data={"path": rows, "source": "absent"})
    assert not Path("a").exists()
    tuned(out="a", data={"path": rows}, train={"steps": 1})
    with pytest.raises(api.StokerError, match="not what the run"):
        tuned(out="a", data={"path": rows[1:]}, train={"steps": 2})
    assert len(list(Path("a/rows").iterdir())) == 1
    shutil.rmtree("stoker-cache")
    assert api.train(out=shutil.move("a", "b"), train={"steps": 2}).metrics[-1]["step"] == 2


def test_a_reward_runs_only_if_named_and_its_change_restarts_best(
    stoker, tune, run, model, prompts, monkeypatch
):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.setattr("sys.path", sys.path[:])
    Path("reward.py").write_text(REWARD)
    Path("helper.py").write_text("LEVEL = 10")
    named = GRPO | {"grpo.reward": "reward.py:score"}
    tune(model, prompts, 1, named, "grpo")
    Path("ran").unlink()
    for verb in ("train", "grpo"):
        assert "--grpo.reward reward.py:score" in stoker(verb, "--out", run, status=2).err
    assert not Path("ran").exists()

    Path("reward.py").write_text(f"# Only a comment is new.\n{REWARD}")
    resumed = stoker("grpo", "--config", run / "config.yaml", "--out", run, "--train.steps", 2)
    assert "has changed" not in resumed.err
    Path("helper.py").write_text("LEVEL = 0")
    del sys.modules["helper"]
    assert "has changed" in tune(model, prompts, 3, named, "grpo").err
    del sys.modules["helper"]
    assert Checkpoints(run / "checkpoints").best().step == 3


def test_a_function_is_known_by_its_code_and_constants():
    from stoker.objectives.rewards.fingerprint import reward_fingerprint

    def made(level):
        calls = 0

        def reward(completions):
            nonlocal calls
            calls += 1
            return [level for _ in completions]

        return reward

    called = made(1)
    called([])
    functions = [made(1), called, made(2), functools.partial(made, 1), functools.partial(made, 2)]
    first, same, *others = (reward_fingerprint([], [function]) for function in functions)
    assert first == same and len({first, *others}) == 4


@pytest.mark.parametrize("first", [{"eval.patience": 1}, slow({"lora.rank": 2})])
def test_tuning_starts_from_the_best_checkpoint(tune, run, model, pairs, preferences, first):
    tune(model, pairs, 3, {"eval.every": 1, "optim.lr": 0.0} | first, out="first")
    said = tune("first", preferences, 1, verb="dpo").out
    assert "step 1 of first, its best checkpoint" in said and "tunes all weights fully" in said
    assert RunFolder(run).base_record()["source"].endswith("step-00000001")


@pytest.mark.parametrize("words", [[], slow(["none"]), slow(["[]"])])
def test_trackers_can_be_dropped_on_a_resume(stoker, base, run, words):
    folder = RunFolder(shutil.copytree(base, run))
    folder.write_settings(folder.settings().changed({"log.trackers": ["mlflow"]}))
    stoker("train", "--out", run, "--train.steps", 21, "--log.trackers", *words)
    assert not folder.settings().log.trackers and not (run / "trackers").exists()


def test_any_list_can_be_emptied():
    given = {"eval.benchmark": "[]", "data.weights": "none", "monitor.local_norm_format": "none"}
    assert list(parse_settings(given, "").values()) == [[], [], ["none"]]
