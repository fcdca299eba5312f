"""Every fault in the collection is named, and no healthy script gets an error or a warning."""

import ast
import json
import linecache
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from stoker.doctor.live import examine as examine_script
from stoker.doctor.observe.record import Record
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
# Words that tell which branch of a rule has fired.
SAYS = {
    "advantages_no_baseline": "is pushed up",
    "advantages_one_baseline": "The 4 samples of one prompt",
    "attention_multiplied": "are 4 times the product",
    "attention_to_itself": "changing other tokens",
    "broken_rows_a_handful": "only 20 rows",
    "broken_rows_batched_map": "A batched map",
    "evaluation_dropout_stays_on": "In eval mode",
    "evaluation_in_training_mode": "evaluated in training mode",
    "evaluation_on_trained_rows": "100% of the evaluated rows",
    "gradient_sum_clipped_midway": "Between the 2 micro-batches",
    "gradient_sum_maximised": "raises the loss",
    "gradient_sum_two_owners": "1 tensor(s) are updated twice",
    "ignored_setting_decay": "weight decay to 0.1, but the optimizer has 0.01",
    "ignored_setting_late_clip": "or after step()",
    "ignored_setting_new_optimizer": "built anew",
    "inert_layer_no_activation": "no activation",
    "inert_layer_norm": "blocks.1.before_mlp does not normalise",
    "initial_loss_wrong_keys": "used only 0 of",
    "loss_mask_one_id": "Id 7 stands",
    "loss_mask_pairs_inverted": "Nearly every target is id 0",
    "lost_updates_cached_casts": "old copies of the weights",
    "position_table_rotation": "both move by one position",
    "position_table_unused": "no position reaches the attention",
    "reference_teacher_never_loaded": "what it teaches is noise",
    "reference_teacher_without_effect": "Nothing of the teacher",
    "residual_path_cut": "No residual path",
    "residual_path_dropout": "Dropout removes 90%",
    "residual_path_drowned": "drowns them",
    "unsaved_weights_aliased": "is kept while training goes on",
    "unsaved_weights_earlier_copy": "as they were before training",
    "unsaved_weights_filtered": "Training changes 5 tensor(s)",
    "unshuffled_data_same_epochs": "the same 40 batches",
    "untrained_both_factors_zero": "exactly zero in every step",
    "untrained_part_of_a_matrix": "large parts",
    "untrained_unused_layers": "never calls their layers",
}
TASKS = {
    "masked": {"bert_masked", "visible_targets", "position_table_no_order"},
    "seq2seq": {"t5", "label_shift_decoder", "special_tokens_no_decoder_start"},
    "classification": {"bert_classifier", "padding_mask_encoder", "no_gradient_first_position"}
    | {"width_of_the_vocabulary", "answer_spans", "head_outside_the_model", "wrong_loss_broadcast"}
    | {"convolution_over_padding"},
    "preference": {"preference", "trl_dpo", "preference_pairs_same_column"}
    | {
        "reference_dropout",
        "reference_is_the_policy",
        "loss_mask_pairs",
        "loss_mask_pairs_inverted",
    },
    "policy": {"policy", "trl_grpo", "no_gradient_equal_rewards", "loss_mask_sampled_prompt"}
    | {"advantages_no_baseline", "advantages_one_baseline"},
    "unknown": {"no_tokens", "no_gradient_rewrapped_loss"}
    | {"non_finite_norm", "token_range_past_table"},  # These two stop before any gradient.
}


def code_of(script):
    return ast.get_docstring(ast.parse(script.read_text())).split(":")[0]


def read(folder):
    (record,) = folder.glob("record-*.json")
    return Record.from_json(record.read_text())


def assert_points_to_the_users_code(script, findings):
    """Where a script marks a line with `# here`, that is the one."""
    for finding in findings:
        assert finding.where and SCRIPTS in Path(finding.where.file).parents, finding
        assert linecache.getline(*finding.where).strip(), finding
    for number, line in enumerate(script.read_text().splitlines(), 1):
        if line.endswith("# here"):
            assert findings[0].where == (str(script), number)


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
        findings = [finding for finding in diagnosis.findings if finding.code == code]
        assert_points_to_the_users_code(script, findings)
        assert SAYS.get(script.stem, "") in findings[0].message, str(diagnosis)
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


@pytest.fixture
def record_of(request):
    def find(name):
        is_quick = any(script.stem == name for script in QUICK)
        return read(request.getfixturevalue("records" if is_quick else "other_records") / name)

    return find


@pytest.mark.xdist_group("collection")
@pytest.mark.parametrize(
    "script",
    [pytest.param(s, id=s.stem, marks=[pytest.mark.slow] * (s not in QUICK)) for s in ALONE],
)
def test_script(record_of, script):
    assert_is_read_rightly(script, judge(record_of(script.stem)))


@pytest.mark.xdist_group("collection")
def test_a_real_record_is_written_as_it_was_read(records):
    for path in records.glob("*/record-*.json"):
        text = path.read_text()
        assert json.loads(Record.from_json(text).to_json(), parse_constant=str) == json.loads(
            text, parse_constant=str
        )


@pytest.mark.slow
@pytest.mark.xdist_group("collection")
@pytest.mark.parametrize(
    ("name", "steps"), [("output_with_extra_key", 300), ("two_files_in_turn", 100)]
)
def test_the_fast_forward_reaches_the_true_end(record_of, name, steps):
    later = record_of(name).fast_forward
    assert (later.ended, later.error, len(later.lrs)) == ("exit", None, steps)


@pytest.mark.slow
@pytest.mark.xdist_group("collection")
@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("averaged_weights", "unsaved-weights"),
        ("convolution_over_padding", "padding-mask"),
        ("kahan_summation", "lost-updates"),
        ("merged_adapters", "unsaved-weights"),
        ("own_random_draws", "unshuffled-data"),
        ("own_random_stream", "unshuffled-data"),
        ("replicas_in_threads", "causal-leak"),
        ("warmup_times_cosine", "schedule"),
    ],
)
def test_what_only_looks_like_a_fault_gets_not_even_a_note(record_of, name, code):
    diagnosis = judge(record_of(name))
    assert code not in [finding.code for finding in diagnosis.findings], str(diagnosis)
    assert code in diagnosis.checked, diagnosis.skipped[code]


@pytest.mark.slow
@pytest.mark.xdist_group("collection")
def test_an_inverted_mask_does_not_make_a_pretrained_model_look_new(record_of):
    diagnosis = judge(record_of("loss_mask_pairs_inverted"))
    assert "; pretrained;" in str(diagnosis) and "nn.init" not in str(diagnosis)
    assert diagnosis.errors[0].fix.startswith("Invert the mask")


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
    "clips_each_micro_batch": ["gradient-sum"],
    "collator_overwrites_labels": ["loss-mask"],
    "data_parallel_leak": ["causal-leak"],
    "dpo_beta_zero": ["no-gradient"],
    "dpo_mask_inverted": ["loss-mask"],
    "dpo_pairs_cut_alike": ["preference-pairs"],
    "dpo_unshifted": ["label-shift"],
    "dropout_in_evaluation": ["evaluation"],
    "finite_causal_mask": ["learning-rate", "causal-leak"],
    "format_whole_batch": ["broken-rows"],
    "healthy_cosine_warmup": [],
    "healthy_seq2seq": [],
    "healthy_token_types": [],
    "lora_rate_too_high": ["learning-rate"],
    "loraplus_ignores_decay": ["ignored-setting"],
    "loss_in_bfloat16": ["loss-precision"],
    "loss_mask_off_by_one": ["loss-mask"],
    "mlm_nothing_masked": ["visible-targets"],
    "own_optimizer_loses_updates": ["lost-updates"],
    "progress_counts_micro_batches": ["schedule", "learning-rate"],
    "rope_frequencies_in_bf16": ["position-table"],
    "sft_trains_on_user": ["loss-mask"],
    "trained_embeddings_not_saved": ["unsaved-weights"],
}


@pytest.mark.slow
def test_the_shared_cases_and_their_twins(shared, tmp_path, monkeypatch):
    monkeypatch.setenv("CASE_DATA", str(shared / "data/tinyshakespeare.txt"))
    scripts = [shared / f"cases/doctor/{name}.py" for name in CASES]
    staged = [script for script in scripts if "CASE_STATE" in script.read_text()]

    def with_twins(scripts):
        return [f"{script}{flag}" for script in scripts for flag in ("", "::--fixed")]

    examine(tmp_path, with_twins(script for script in scripts if script not in staged), steps=1100)
    for script in staged:  # A first launch leaves the base model, which differs between them.
        (state := tmp_path / f"{script.stem}-state").mkdir()
        monkeypatch.setenv("CASE_STATE", str(state))
        subprocess.run([sys.executable, script], check=True, cwd=state)
        examine(tmp_path, with_twins([script]))

    def serious(name):
        findings = judge(read(tmp_path / name)).findings
        return [finding.code for finding in findings if finding.severity != "note"]

    assert {name: serious(name) for name in CASES} == CASES
    assert [code for name in CASES for code in serious(f"{name}--fixed")] == []


@pytest.mark.xdist_group("collection")
def test_fused_heads_hide_no_check_and_rows_are_shown(records):
    diagnosis = judge(read(records / "trl_dpo"))
    wanted = {"label-shift", "wrong-loss", "loss-mask", "eos-untrained", "reference-model"}
    assert wanted <= set(diagnosis.checked)
    rows = [line for line in diagnosis.context if line.startswith("  A row")]
    assert len(rows) == 2
    for line in rows:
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
