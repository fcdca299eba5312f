"""Every fault in the collection is named, and no healthy script gets an error or a warning."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from stoker.doctor.live import examine as examine_script
from stoker.doctor.rules.live import CHECKS, judge
from stoker.doctor.sandbox.script import Script

SCRIPTS = Path(__file__).with_name("scripts")
IMPORT_PATH = os.pathsep.join(map(str, [SCRIPTS, Path(__file__).parents[2] / "src"]))
ALL = sorted(SCRIPTS.glob("*/*.py"))
WITH_RANKS = {"duplicate_data_ranks", "replica_drift", "causal_leak_sharded"}
WITH_RANKS |= {"two_ranks", "two_lightning_devices"}
ADVICE = {"unshuffled-data", "padding-waste", "truncation", "small-batch"}
# A fault's true consequences. Any other finding beside the planted one is a false alarm.
SYMPTOMS = {
    "learning_rate_negative": {"schedule"},
    "learning_rate_too_high": {"non-finite"},
}
TASKS = {
    "masked": {"bert_masked", "visible_targets", "position_table_no_order"},
    "seq2seq": {"t5", "label_shift_decoder", "special_tokens_no_decoder_start"},
    "classification": {"bert_classifier", "padding_mask_encoder", "no_gradient_first_position"}
    | {"width_of_the_vocabulary", "answer_spans", "head_outside_the_model", "wrong_loss_broadcast"},
    "preference": {"preference", "trl_dpo", "preference_pairs_same_column"}
    | {"reference_dropout", "reference_is_the_policy", "loss_mask_pairs"},
    "policy": {"policy", "trl_grpo", "no_gradient_equal_rewards", "loss_mask_sampled_prompt"}
    | {"wrong_loss_no_baseline"},
    "unknown": {"no_tokens", "no_gradient_rewrapped_loss"}
    | {"non_finite_norm", "token_range_past_table"},  # These two stop before any gradient.
}


def code_of(script):
    return ast.get_docstring(ast.parse(script.read_text())).split(":")[0]


def assert_is_read_rightly(script, diagnosis):
    serious = {finding.code for finding in diagnosis.findings if finding.severity != "note"}
    task = next((name for name, stems in TASKS.items() if script.stem in stems), "causal")
    assert diagnosis.checked and diagnosis.to_json()["task"] == task
    assert not any("observation failed" in line for line in diagnosis.context), str(diagnosis)
    if script.parent.name == "healthy":
        assert serious == set(), str(diagnosis)
        assert bool(diagnosis.gaps) == (task == "unknown"), str(diagnosis)
        assert diagnosis.verdict().startswith("Only partly" if diagnosis.gaps else "No error")
    else:
        code = code_of(script)
        named = {finding.code for finding in diagnosis.findings} if code in ADVICE else serious
        assert code in named, str(diagnosis)
        assert serious <= {code, *SYMPTOMS.get(script.stem, ())}, str(diagnosis)
    for finding in diagnosis.findings:
        assert finding.code not in ADVICE or finding.severity != "error"
        assert all(text.in_language("zh") != text for text in (finding.message, finding.fix))


ALONE = [script for script in ALL if script.stem not in WITH_RANKS]
FAULTY = [script for script in ALONE if script.parent.name == "faulty"]
# The first script of each code, unless its fault only shows after many steps.
QUICK = {code_of(s): s for s in FAULTY[::-1] if not s.stem.startswith("schedule_by_hand")}.values()
HEALTHY = [script for script in ALONE if script.parent.name == "healthy"]
QUICK_HEALTHY = {"accumulation_by_tokens", "compiled", "left_padding", "no_tokens", "t5", "trl_dpo"}
QUICK = [*QUICK, *(s for s in HEALTHY if s.stem in QUICK_HEALTHY)]


def examine(folder, scripts, steps=320):
    command = [sys.executable, Path(__file__).with_name("forking.py"), folder, *scripts]
    settings = {"PYTHONPATH": IMPORT_PATH, "FAST_FORWARD_STEPS": str(steps)}
    subprocess.run(command, env=os.environ | settings, check=True, timeout=1500)
    return folder


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return examine(tmp_path_factory.mktemp("records"), QUICK, steps=16)


@pytest.fixture(scope="module")
def other_records(tmp_path_factory):
    return examine(tmp_path_factory.mktemp("records"), [s for s in ALONE if s not in QUICK])


@pytest.mark.xdist_group("collection")
@pytest.mark.parametrize(
    "script",
    [pytest.param(s, id=s.stem, marks=[pytest.mark.slow] * (s not in QUICK)) for s in ALONE],
)
def test_script(request, script):
    folder = request.getfixturevalue("records" if script in QUICK else "other_records")
    (record,) = (folder / script.stem).glob("record-*.json")
    assert_is_read_rightly(script, judge(json.loads(record.read_text())))


@pytest.mark.parametrize(
    "name",
    [
        "faulty/replica_drift",
        pytest.param("faulty/duplicate_data_ranks", marks=pytest.mark.slow),
        pytest.param("faulty/causal_leak_sharded", marks=pytest.mark.slow),
        pytest.param("healthy/two_ranks", marks=pytest.mark.slow),
        pytest.param("healthy/two_lightning_devices", marks=pytest.mark.slow),
    ],
)
def test_script_that_starts_its_own_ranks(name, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", IMPORT_PATH)
    monkeypatch.chdir(tmp_path)
    script = SCRIPTS / f"{name}.py"
    diagnosis, _ = examine_script(Script.checked(script, [], sys.executable, 200), fast_forward=8)
    assert_is_read_rightly(script, diagnosis)


def test_every_code_has_a_script():
    assert {code_of(script) for script in SCRIPTS.glob("faulty/*.py")} == CHECKS.keys() - {"resume"}


CASES = {
    "accelerate_zero_grad_first": ["stale-gradients"],
    "adapter_loaded_frozen": ["untrained-parameters"],
    "chunked_head_no_eos": ["eos-untrained"],
    "collator_overwrites_labels": ["loss-mask"],
    "dpo_beta_zero": ["no-gradient"],
    "dpo_pairs_cut_alike": ["preference-pairs"],
    "dpo_unshifted": ["label-shift"],
    "finite_causal_mask": ["learning-rate", "causal-leak"],
    "healthy_seq2seq": [],
    "healthy_token_types": [],
    "lora_rate_too_high": ["learning-rate"],
    "loss_mask_off_by_one": ["loss-mask"],
    "mlm_nothing_masked": ["visible-targets"],
    "progress_counts_micro_batches": ["schedule", "learning-rate"],
    "rope_frequencies_in_bf16": ["position-table"],
    "sft_trains_on_user": ["loss-mask"],
}


@pytest.mark.slow
def test_the_shared_cases_and_their_twins(shared, tmp_path, monkeypatch):
    monkeypatch.setenv("CASE_DATA", str(shared / "data/tinyshakespeare.txt"))
    monkeypatch.setenv("CASE_STATE", str(tmp_path))
    cases = shared / "cases/doctor"
    subprocess.run([sys.executable, cases / "lora_rate_too_high.py"], check=True)
    examine(tmp_path, [f"{cases / name}.py{flag}" for name in CASES for flag in ("", "::--fixed")])

    def serious(name):
        (record,) = (tmp_path / name).glob("record-*.json")
        findings = judge(json.loads(record.read_text())).findings
        return [finding.code for finding in findings if finding.severity != "note"]

    assert {name: serious(name) for name in CASES} == CASES
    assert [code for name in CASES for code in serious(f"{name}--fixed")] == []


@pytest.mark.xdist_group("collection")
def test_fused_heads_hide_no_check_and_rows_are_shown(records):
    (record,) = (records / "trl_dpo").glob("record-*.json")
    diagnosis = judge(json.loads(record.read_text()))
    wanted = {"label-shift", "wrong-loss", "loss-mask", "eos-untrained", "reference-model"}
    assert wanted <= set(diagnosis.checked)
    for line in diagnosis.context[-2:]:
        assert re.search(r": w318 [^⟦]+ <eos> w319⟦(w\d+ )+<eos>⟧", line), line


def test_the_stalled_run(stoker, shared, tmp_path):
    script = shared / "cases/stalled_pretraining.py"
    stoker("doctor", "--fast_forward", 0.5, "--json", tmp_path / "d.json", script, status=1)
    found = {
        each["code"]: each for each in json.loads((tmp_path / "d.json").read_text())["findings"]
    }
    errors = [code for code, finding in found.items() if finding["severity"] == "error"]
    assert errors == ["initial-loss", "lost-updates", "position-table"]
    assert found["initial-loss"]["evidence"]["tensor"] == "embedding.weight"
    assert found["padding-mask"]["severity"] == found["unshuffled-data"]["severity"] == "note"


@pytest.mark.slow
def test_the_repaired_run(stoker, shared):
    printed = stoker("doctor", shared / "cases/stalled_pretraining.py", "--repaired").out
    assert "0 warning(s)" in printed
