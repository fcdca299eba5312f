"""Tests the CUDA path and measures it, on one GPU, with no download: python -m benchmarks.gpu"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.contest import ROOT, Contest, mean_of, spread
from benchmarks.training import matrix_product_speeds
from stoker.train.timing import flops_per_token, peak_flops

CASES = {
    "gpt2-124m": {"model.vocab_size": 50_257, "train.seq_len": 1024, "train.batch_size": 512},
    "gqa-0.7b": {"model.vocab_size": 150_000, "train.seq_len": 2048, "train.batch_size": 128},
}
REHEARSAL = {"tiny": {"train.seq_len": 64, "train.batch_size": 4}}

parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--rehearse", action="store_true", help="Run a tiny case, on any device.")
arguments = parser.parse_args()
sys.stdout.reconfigure(line_buffering=True)
if not (torch.cuda.is_available() or arguments.rehearse):
    sys.exit(f"PyTorch {torch.__version__} finds no CUDA GPU.")

tests = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", "tests/train/test_gpu_path.py"]
status = subprocess.run(tests, cwd=ROOT).returncode

device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
fastest, _ = matrix_product_speeds()
print(f"{device}, PyTorch {torch.__version__}: best matrix product {fastest / 1e12:.3g} TFLOP/s")
with tempfile.TemporaryDirectory() as scratch:
    arguments.scratch = Path(scratch)
    # Speed does not depend on the text, so any that is at hand will do.
    sources = sorted(Path(np.__file__).parent.rglob("*.py"))
    (corpus := Path(scratch, "corpus.txt")).write_bytes(b"".join(map(Path.read_bytes, sources)))
    for preset, settings in (REHEARSAL if arguments.rehearse else CASES).items():
        data = {"data.path": corpus, "tokenizer.vocab_size": 2048, "model.preset": preset}
        contest = Contest(arguments, data | settings)
        turns = contest.in_turns(["Stoker"], 2)["Stoker"]
        speeds = [contest.step_tokens / mean_of(turn) for turn in turns]
        flops = np.median(speeds) * flops_per_token(contest.settings)
        line = f"{preset}: {spread(speeds, ',.0f')} tokens/s, "
        line += f"{turns[-1][-1]['peak_bytes'] / 1e9:.1f} GB, {flops / fastest:.0%} of that product"
        print(line + (f", {flops / peak:.0%} of the peak" if (peak := peak_flops(device)) else ""))
sys.exit(status)
