"""Our scores, and our model inside lm-eval, against its own Hugging Face back end."""

import json
import sys
from types import SimpleNamespace

import pytest

from stoker.data.batches import Collator
from stoker.evaluation.likelihood import LikelihoodScorer
from stoker.models.loading import open_model

SMOL = "HuggingFaceTB/SmolLM2-135M"


def hugging_face(model):
    from lm_eval.models.huggingface import HFLM

    return HFLM(str(model), dtype="float32", device="cpu", batch_size=16)


def requests(*all_args):
    return [SimpleNamespace(args=args) for args in all_args]


@pytest.fixture
def export(stoker, base, tmp_path):
    stoker("export", base, "--out", tmp_path / "hf")
    return tmp_path / "hf"


def test_a_missing_lm_eval_gives_the_line_that_installs_it(stoker, base, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert "stoker[lm-eval]" in stoker("eval", base, "--tasks", "arc_easy", status=2).err


@pytest.mark.slow
def test_each_kind_of_request(base, export):
    from stoker.evaluation.lm_eval import StokerLM

    trained, theirs = open_model(str(base)), hugging_face(export)
    scorer = LikelihoodScorer(trained.model, Collator(trained.tokenizer.vocab_size, 1), 64)
    ours = StokerLM(scorer, trained.tokenizer, 32)
    # No two windows are alike: lm-eval's cache of logits would mix them up.
    long = "".join(f"The cat sees {number} moons. " for number in range(9))
    prompts = "The cat sees", "小猫", "That bird likes a", long
    for until in ["zzz"], ["moon", "."]:
        asked = requests(*((prompt, {"until": until, "max_gen_toks": 9}) for prompt in prompts))
        assert ours.generate_until(asked) == theirs.generate_until(asked)
    (greedy,) = theirs.generate_until(requests((prompts[0], {"until": [], "max_gen_toks": 1})))
    pairs = [(prompts[0], greedy), (prompts[0], " 月亮"), ("A dog ", "sees"), ("", "A dog")]
    asked = requests(*pairs, (long, "A dog"))
    (log_probs, is_greedy), expected = (
        tuple(zip(*lm.loglikelihood(asked), strict=True)) for lm in (ours, theirs)
    )
    assert log_probs == pytest.approx(expected[0], abs=1e-4)
    assert is_greedy == expected[1]
    assert is_greedy[:2] == (True, False)
    asked = requests((long,), ("小猫",))
    assert ours.loglikelihood_rolling(asked) == pytest.approx(theirs.loglikelihood_rolling(asked))


@pytest.mark.slow
def test_a_local_task(stoker, base, export, exam, tmp_path):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    files = {"data_files": {"test": str(exam)}, "cache_dir": str(tmp_path / "datasets")}
    config = {"task": "quiz", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    config |= {"output_type": "multiple_choice", "doc_to_text": "{{query}}"}
    config |= {"doc_to_choice": "choices", "doc_to_target": "gold"}
    (folder := tmp_path / "tasks").mkdir()
    (task := folder / "mine.yaml").write_text(json.dumps(config))

    def scores(*words):
        stoker("eval", base, "--json", out := tmp_path / "scores.json", *words)
        return json.loads(out.read_text())

    by_task, by_file = scores("--tasks", task), scores("--data.path", exam)
    for name in "accuracy", "accuracy_norm", "accuracy_stderr", "shortened":
        assert by_task[name] == pytest.approx(by_file[name])
    ours = scores("--tasks", "quiz", "--include_path", folder, "--limit", 7, "--eval.shots", 1)
    manager = TaskManager(include_path=folder, include_defaults=False)
    theirs = simple_evaluate(
        hugging_face(export), tasks=["quiz"], limit=7, num_fewshot=1, task_manager=manager
    )
    assert (ours["tasks"], ours["shots"]) == (theirs["results"], {"quiz": 1})

    task.write_text(json.dumps(config | {"doc_to_text": "{{absent}}"}))
    assert "could not prepare" in stoker("eval", base, "--tasks", task, status=2).err
    assert "arc_easy" in stoker("eval", base, "--tasks", "arc_eazy", status=2).err


@pytest.mark.slow
def test_smollm2_on_arc_easy(stoker, shared, tmp_path):
    data, out = shared / "data/benchmarks/arc_easy.jsonl", tmp_path / "answers.jsonl"
    words = "--limit", 100, "--train.precision", "fp32", "--predictions", out
    stoker("eval", SMOL, "--data.path", data, *words)
    rows = map(json.loads, data.read_text("utf-8").splitlines()[:100])
    asked = requests(*((row["query"], f" {choice}") for row in rows for choice in row["choices"]))
    answers = map(json.loads, out.read_text("utf-8").splitlines())
    ours = [value for answer in answers for value in answer["log_likelihoods"]]
    theirs = [log_prob for log_prob, _ in hugging_face(SMOL).loglikelihood(asked)]
    assert ours == pytest.approx(theirs, abs=1e-3)
