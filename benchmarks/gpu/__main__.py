"""Tests the CUDA path and measures it, on one GPU, in ten minutes with no download."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import stoker
from benchmarks import ROOT
from benchmarks.contest import Contest, mean_of
from stoker.planner.gpus import peak_flops
from stoker.trainer.timing import flops_per_token

SECONDS, TEST_SECONDS = 570, 200
TESTS = ["tests/trainer/test_gpu_path.py", "tests/kernels/test_attention.py"]
WARM_UP_STEPS, TIMED_STEPS = 3, 5
# Peers keep full logits, which take about this much for each token and vocabulary entry.
PEER_BYTES_A_LOGIT = 40

WORKS = {
    "gpt2-124m": {
        "model.preset": "gpt2-124m",
        "model.vocab_size": 50_257,
        "train.seq_len": 1024,
        "train.batch_size": 128,
    },
    "gqa-0.7b": {
        "model.preset": "gqa-0.7b",
        "model.vocab_size": 150_000,
        "train.seq_len": 2048,
        "train.batch_size": 64,
    },
    "Fine-tuning base": {
        "model.preset": "base",
        "model.vocab_size": 32_768,
        "train.seq_len": 1024,
        "train.batch_size": 32,
        "optim.name": "adamw",
        "data.source": "source",
        "data.target": "target",
    },
}
REHEARSAL = {"model.layers": 1, "model.width": 32, "model.heads": 2, "model.ffn_width": 64}
REHEARSAL |= {"model.vocab_size": 2048, "train.seq_len": 64, "train.batch_size": 4}
# The most telling first, in case time runs out.
ROWS = [
    ("gpt2-124m", "Stoker"),
    ("gpt2-124m", "Trainer"),
    ("Fine-tuning base", "Stoker"),
    ("Fine-tuning base", "Trainer"),
    ("gqa-0.7b", "Stoker"),
    ("gpt2-124m", "Plain loop, compiled"),
    ("Fine-tuning base", "Plain loop, compiled"),
    ("gpt2-124m", "Stoker, train.fuse_projections=true"),
    ("gpt2-124m", "Stoker, train.cuda_graphs=true"),
    ("gpt2-124m", "Stoker, train.fp8=true"),
    ("gpt2-124m", "Stoker, train.compile=never"),
]


def run_tests(rehearse):
    # `make test` has run these on the CPU already.
    chosen = ["-k", "every_verb"] if rehearse else ["-k", "gpu or every_verb", "-n", "4"]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", *chosen, *TESTS]
    try:
        failed = subprocess.run(command, cwd=ROOT, timeout=TEST_SECONDS).returncode
    except subprocess.TimeoutExpired:
        return "ran out of time"
    return "FAILED" if failed else "passed"


def make_contests(arguments):
    # Speed does not depend on the text, so any that is at hand will do.
    text = "".join(p.read_text("utf-8") for p in sorted(Path(np.__file__).parent.rglob("*.py")))
    (corpus := arguments.scratch / "corpus.txt").write_text(text, "utf-8")
    # Lengths as in chat data: most are short, and a few are long.
    lengths = np.random.default_rng(0).lognormal(6.3, 0.8, 1000).clip(40, 2400).astype(int)
    pieces = (
        text[2400 * n :][: size // (1 + 9 * arguments.rehearse)] for n, size in enumerate(lengths)
    )
    rows = [
        {"source": piece[: len(piece) // 2], "target": piece[len(piece) // 2 :]} for piece in pieces
    ]
    (pairs := arguments.scratch / "pairs.json").write_text(json.dumps(rows))

    contests = {}
    for work, settings in WORKS.items():
        data = {"data.path": corpus, "tokenizer.vocab_size": 2048}
        if "data.source" in settings:
            data = {"data.path": pairs, "tokenizer.path": contests["gpt2-124m"].tokenizer_folder}
        contest = Contest(arguments, data | settings | (REHEARSAL if arguments.rehearse else {}))
        if torch.cuda.is_available():
            logits = contest.settings.train.seq_len * contest.settings.model.vocab_size
            room = torch.cuda.get_device_properties(0).total_memory // (PEER_BYTES_A_LOGIT * logits)
            most = 1 << max(room.bit_length() - 1, 0)
            contest.peer_micro_batch_size = min(contest.peer_micro_batch_size, most)
        contests[work] = contest
    return contests


def measure(contest, name, seconds):
    """Seconds a step and peak bytes, or why there are none. It has the GPU to itself."""
    if seconds <= 0:
        return "no time was left"
    began = time.monotonic()
    process = contest.start(name, 2 * (WARM_UP_STEPS + TIMED_STEPS), seconds=seconds)
    try:
        steps = process.take(WARM_UP_STEPS + TIMED_STEPS)[WARM_UP_STEPS:]
        process.log.seek(0)
        if "goes on with the plain one" in (said := process.log.read()):
            raise ChildProcessError(said)
        return mean_of(steps), steps[-1]["peak_bytes"]
    except (ChildProcessError, BrokenPipeError) as error:
        print(error, file=sys.stderr)
        return "no time was left" if time.monotonic() - began >= seconds else "FAILED"
    finally:
        process.close()


def table_row(contest, work, name, results, peak):
    result, ours = results[work, name], results[work, "Stoker"]
    if isinstance(result, str):
        return f"| {work} | {name} | {result} | | | |"
    seconds, peak_bytes = result
    speed, of_peak = f"{contest.step_tokens / seconds:,.0f} tokens/s", ""
    if contest.has_examples:
        speed = f"{contest.settings.train.batch_size / seconds:,.1f} examples/s"
    elif peak:
        of_peak = f"{contest.step_tokens / seconds * flops_per_token(contest.settings) / peak:.0%}"
    ratio = "" if name == "Stoker" or isinstance(ours, str) else f"{seconds / ours[0]:.2f}x"
    return f"| {work} | {name} | {speed} | {of_peak} | {ratio} | {peak_bytes / 1e9:.1f} GB |"


def main():
    parser = argparse.ArgumentParser("make gpu-check", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="Tiny models, on any device.")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="Leave out what is later.")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    if not (torch.cuda.is_available() or arguments.rehearse):
        sys.exit(f"PyTorch {torch.__version__} finds no CUDA GPU.")
    deadline, tests, results = (
        time.monotonic() + arguments.seconds,
        run_tests(arguments.rehearse),
        {},
    )
    if arguments.rehearse:
        os.environ["TORCH_COMPILE_DISABLE"] = "1"  # It takes minutes on a CPU.
    with tempfile.TemporaryDirectory() as scratch:
        arguments.scratch = Path(scratch)
        contests = make_contests(arguments)
        for work, name in ROWS:
            print(f"Timing {work}: {name}")
            results[work, name] = measure(contests[work], name, deadline - time.monotonic())

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    title = (
        f"{device}, PyTorch {torch.__version__}, Stoker {stoker.__version__}. The tests {tests}."
    )
    print(f"\n{'A rehearsal, whose figures mean nothing. ' if arguments.rehearse else ''}{title}\n")
    print(
        "| Work | Contender | Speed | Of the peak | Stoker's speed | Memory |\n" + "|---" * 6 + "|"
    )
    for work, name in sorted(ROWS, key=lambda row: list(WORKS).index(row[0])):
        print(table_row(contests[work], work, name, results, peak_flops(device)))
    sys.exit(tests != "passed" or "FAILED" in results.values())


if __name__ == "__main__":
    main()
