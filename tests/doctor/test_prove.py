"""`stoker doctor --prove`."""

import json
import math
import os
from pathlib import Path

import pytest
from rich.cells import cell_len

from stoker.doctor.experiments.twins import Comparison, Twin, lines

SCRIPTS = Path(__file__).with_name("scripts")


@pytest.fixture
def prove(stoker, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SCRIPTS), prepend=os.pathsep)
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)

    def run(script, *args, steps=None, fast_forward=8):
        flags = ["--prove", "--json", tmp_path / "d.json", *(["--steps", steps] if steps else [])]
        printed = stoker(
            "doctor", "--fast_forward", fast_forward, *flags, script, *args, status=None
        ).out
        assert not any(folder.iterdir())
        found = json.loads((tmp_path / "d.json").read_text())
        return found["proof"], {each["code"]: each for each in found["findings"]}, printed

    return run


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("initial_loss_tied", "initial-loss"),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("lost_updates_bf16", "lost-updates"),
                ("learning_rate_zero", "learning-rate"),
                ("learning_rate_too_low", "learning-rate"),
                ("learning_rate_lora_scale", "learning-rate"),
                ("schedule_by_hand_too_short", "schedule"),
                ("stale_gradients_micro_batches", "stale-gradients"),
                ("untrained_replaced_head", "untrained-parameters"),
                ("untrained_all_frozen", "untrained-parameters"),
            ]
        ),
    ],
)
def test_a_fix_wins(prove, name, code):
    size = {"steps": 12, "fast_forward": 0} if name == "initial_loss_tied" else {"steps": 60}
    proof, _, printed = prove(SCRIPTS / f"faulty/{name}.py", **size)
    assert proof["mends"] == [code], printed
    assert proof["mended"] < proof["as_is"] - proof["noise"], printed
    assert f"With {code} fixed" in printed
    assert (proof["reference"] is None) == ("pretrained" in printed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "code", "advice"),
    [
        ("initial_loss_two_tables", "initial-loss", ["embedding.weight, positions.weight small"]),
        ("initial_loss_tied_sinusoid", "initial-loss", ["embedding.weight small", "sqrt(width)"]),
        ("initial_loss_large_layers", "initial-loss", ["blocks.0.up.weight, blocks.1.up.weight"]),
        ("position_table_complex", "position-table", ["Keep this table in fp32"]),
        ("untrained_plain_list", "untrained-parameters", ["nn.ModuleList"]),
    ],
)
def test_a_fix_does_no_harm(prove, name, code, advice):
    """With the test above, this covers each kind of fix that `--prove` can apply."""
    proof, findings, printed = prove(SCRIPTS / f"faulty/{name}.py", steps=100, fast_forward=0)
    assert all(words in findings[code]["fix"] for words in advice), printed
    assert proof["mends"] == [code], printed
    assert proof["mended"] < proof["as_is"] + 0.01, printed


@pytest.mark.slow
def test_the_script_as_it_is_matches_plain_pytorch(prove, tmp_path, monkeypatch):
    (script := tmp_path / "train.py").write_text("import kit\nkit.train(kit.GPT())")
    proof, findings, printed = prove(script, steps=30)
    assert findings == {} and proof["mended"] is None and "Nothing was fixed" in printed

    monkeypatch.syspath_prepend(SCRIPTS)
    import kit
    import torch

    torch.manual_seed(0)
    model = kit.GPT()
    optimizer = kit.adamw(model)
    schedule, batches = kit.cosine(optimizer), list(kit.take(kit.loader(), 50))
    for batch in batches[:30]:
        kit.loss(model, batch).backward()
        kit.update(model, optimizer, schedule)
    held_out = [kit.loss(model, batch).item() for batch in batches[30:]]
    assert proof["as_is"] == pytest.approx(sum(held_out) / 20, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("part", ["initialisation", "optimizer", "loss", "data", "model"])
def test_a_fault_that_no_rule_knows_is_traced_to_its_part(prove, part):
    _, findings, printed = prove(SCRIPTS.with_name("behind.py"), part, fast_forward=60)
    assert [code for code, f in findings.items() if f["severity"] != "note"] == [
        "behind-reference"
    ], printed
    assert findings["behind-reference"]["evidence"]["part"] == part, printed
    assert Path(findings["behind-reference"]["where"]["file"]).name in ("behind.py", "kit.py")


@pytest.mark.slow
def test_a_sound_script_is_not_behind(prove):
    proof, findings, printed = prove(SCRIPTS.with_name("behind.py"), "nothing", fast_forward=60)
    assert findings == {} and proof["reference"] is not None, printed


@pytest.mark.slow
def test_what_cannot_be_fixed_is_listed_and_a_leak_has_no_reference(prove):
    proof, _, printed = prove(SCRIPTS / "faulty/causal_leak_no_mask.py", steps=10)
    assert proof["mended"] is proof["reference"] is None and proof["not_mended"] == ["causal-leak"]
    assert "Could not be fixed in memory: causal-leak" in printed


@pytest.mark.slow
def test_the_stalled_run_and_its_repair(prove, shared):
    script = shared / "cases/stalled_pretraining.py"
    proof, _, printed = prove(script)
    assert proof["mended"] < proof["as_is"] - 1, printed
    assert proof["mends"][:3] == ["initial-loss", "lost-updates", "position-table"]
    proof, findings, printed = prove(script, "--repaired")
    assert proof["mends"] == [] and "0 warning(s)" in printed and "behind-reference" not in findings


def twin(*losses):
    return Twin([5.0] * 8, dict(zip("abcd", losses, strict=True)))


@pytest.mark.parametrize(
    ("as_is", "other_seed", "said"),
    [
        (twin(4, 4, 4, 4), twin(3.1, 3.1, 3.1, 3.1), "reach a loss of 3.00 and not 4.00"),
        (twin(4, 4, 4, 4), twin(3.6, 3.6, 3.6, 3.6), "is within the noise (±1.20)"),
        (twin(1, 7, 1, 7), twin(3, 3, 3, 3), "is within the noise"),
        (twin(2, 2, 2, 2), twin(3, 3, 3, 3), "is worse"),
        (twin(*[math.nan] * 4), twin(3, 3, 3, 3), "reach a loss of 3.00 and not nan"),
    ],
)
def test_no_gain_is_claimed_within_the_noise(as_is, other_seed, said):
    found = Comparison({"as_is": as_is, "mended": twin(3, 3, 3, 3), "other_seed": other_seed})
    *table, sentence = lines(found, 8, ["schedule"], [])
    assert said in sentence and "schedule" in sentence.in_language("zh")
    chinese = [row.in_language("zh") for row in table]
    assert "修复后" in chinese[0] and "未见过" in chinese[-1]
    assert len({cell_len(row) for row in table + chinese}) == 1


@pytest.mark.slow
def test_data_that_repeats_still_gets_a_proof_and_is_said_to(prove, tmp_path):
    rows = "kit.packed()[:20] * 100"
    (script := tmp_path / "train.py").write_text(
        f"import kit\nkit.train(kit.GPT(), kit.loader({rows}))"
    )
    proof, _, printed = prove(script, steps=20)
    assert proof["as_is"] < math.log(320) and "do not show overfitting" in printed


@pytest.mark.slow
def test_a_network_without_tokens_has_its_parts_swapped_too(prove):
    proof, _, printed = prove(SCRIPTS / "healthy/no_tokens.py", steps=100)
    assert proof["gains"].keys() == {"initialisation", "optimizer"}, printed
