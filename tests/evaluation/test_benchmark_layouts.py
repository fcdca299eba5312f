"""Under every layout, a run's benchmark scores are those that `eval` gives its checkpoint."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import metric, train_words, write_rows

LAYOUTS = {
    "replicated": {"parallel.shard": False},
    "sharded": {"parallel.shard": True},
    "tensor": {"parallel.tensor": 2},
}


@pytest.mark.slow
def test_layouts(stoker, corpus, exam, exam_rows, tmp_path):
    single = write_rows(tmp_path / "single.jsonl", exam_rows[:1])  # It leaves a rank with none.
    common = {"eval.benchmark": [exam, single], "model.kv_heads": 2, "model.heads": 2}
    common |= {"train.precision": "fp32", "train.micro_batch_size": 1, "eval.every": 5}
    runs = [
        train_words(corpus, tmp_path / name, common | layout) for name, layout in LAYOUTS.items()
    ]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
    launcher += ["--standalone", "--local-addr=127.0.0.1"]
    jobs = Path(__file__).parents[1] / "distributed" / "jobs.py"
    subprocess.run([*launcher, jobs, json.dumps(runs)], check=True, timeout=400)
    for run in (tmp_path / name for name in LAYOUTS):
        stoker("eval", run, "--data.path", exam, single, "--json", out := tmp_path / "scores.json")
        for file, scores in json.loads(out.read_text())["files"].items():
            for name in "accuracy", "accuracy_norm":
                assert metric(run, f"val_{name}/{file}")[-1] == (10, scores[name])
