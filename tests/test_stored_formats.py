"""What a release stored opens in every later one. The files in stored/ are never made again."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from support import metric

from stoker.config.parsing import CONFIG_VERSION, read_config
from stoker.data.pretrain.store import STORE_VERSION, Store
from stoker.data.tokenizer import open_tokenizer
from stoker.data.tokenizer.base import TOKENIZER_VERSION
from stoker.outputs import MANIFEST_VERSION
from stoker.runs.checkpoints import CHECKPOINT_VERSION
from stoker.runs.folder import DATA_VERSION


def loss_of(stoker, model, data):
    stoker("eval", model, "--data.path", data, "--max_new_tokens", 0, "--json", "scores.json")
    return json.loads(Path("scores.json").read_text())["loss"]


@pytest.mark.parametrize(
    ("file", "key", "version"),
    [
        ("run/config.yaml", "version", CONFIG_VERSION),
        ("run/data.json", "version", DATA_VERSION),
        ("run/checkpoints/step-00000002/state.json", "version", CHECKPOINT_VERSION),
        ("run/tokenizer/tokenizer_config.json", "stoker_version", TOKENIZER_VERSION),
        ("store.json", "version", STORE_VERSION),
        ("export/stoker_export.json", "version", MANIFEST_VERSION),
    ],
)
def test_every_version_has_a_sample(file, key, version):
    samples = Path(__file__).parent.glob(f"stored/*/{file}")
    assert {yaml.safe_load(path.read_bytes())[key] for path in samples} == {*range(1, version + 1)}


def test_the_store_holds_its_text(stored):
    store, tokenizer = Store(stored / "store"), open_tokenizer(stored / "store.tokenizer")
    texts = map(json.loads, (stored / "corpus.jsonl").read_text("utf-8").splitlines())
    assert tokenizer.decode(store.tokens.tolist()) == "".join(t + "<|endoftext|>" for t in texts)
    assert store.info.tokenizer_fingerprint == tokenizer.fingerprint


@pytest.mark.parametrize(
    ("model", "run", "data"),
    [
        ("run", "run", "corpus.jsonl"),
        ("export", "run", "corpus.jsonl"),
        ("pangu", "pangu-run", "corpus.jsonl"),
        ("lora-run", "lora-run", "chats.jsonl"),
    ],
)
def test_a_model_scores_as_it_did(stoker, stored, model, run, data):
    expected = json.loads((stored / "losses.json").read_text())[run]
    assert loss_of(stoker, model, data) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["run", "lora-run"])
def test_a_run_resumes_on_its_curve(stoker, stored, name):
    """It was cut off after step 4, with its last checkpoint at step 2."""
    logged = dict(metric(stored / name, "loss"))
    assert "Resuming after step 2" in stoker("train", "--out", name).out
    assert dict(metric(stored / name, "loss")) == pytest.approx(logged, abs=1e-4)
    assert "step" in stoker("doctor", name).out


def test_a_config_starts_the_same_run(stoker, stored):
    assert read_config(stored / "run" / "config.yaml")["model.width"] == 8
    stoker("train", "--config", "run/config.yaml", "--out", "again")
    assert dict(metric(stored / "again", "loss")) == pytest.approx(
        dict(metric(stored / "run", "loss")), abs=1e-4
    )


def test_an_export_is_still_known_as_ours(stoker, stored):
    assert "Exported" in stoker("export", "run", "--out", "export").out


@pytest.mark.parametrize("stored", ["0.2", "0.3"], indirect=True)
@pytest.mark.parametrize("name", ["dpo-run", "grpo-run"])
def test_a_run_on_rewards_resumes_on_its_curve_without_its_base(stoker, stored, name):
    """The one has its reference's file, and the other the samples of an unfinished round."""
    logged = dict(metric(stored / name, "grad_norm"))
    shutil.rmtree(stored / "export")
    assert "Resuming after step 2" in stoker("train", "--out", name).out
    assert dict(metric(stored / name, "grad_norm")) == pytest.approx(logged, abs=1e-4)
