"""What 8-bit optimizer state and 16-bit weights save in memory, and what they cost in loss.

python -m benchmarks.lean_memory memory CORPUS    the peak memory of a model of 0.5B; it needs 17 GB
python -m benchmarks.lean_memory loss EXAMPLES    the validation loss of a tuned SmolLM2-135M
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from stoker.models.size import parameter_count
from stoker.runs.folder import RunFolder

PEAK = Path(__file__).with_name("peak.py")
ON_CPU = {"train.device": "cpu", "train.precision": "bf16", "log.sample_tokens": 0}
BITS = {
    "leanest": {"optim.state_bits": 8, "train.weight_bits": 16},
    "default": {"optim.state_bits": 32, "train.weight_bits": 32},
}

QWEN_0_5B = {"model.arch": "qwen2", "model.layers": 24, "model.width": 896, "model.heads": 14}
QWEN_0_5B |= {"model.kv_heads": 2, "model.ffn_width": 4864, "model.vocab_size": 151_936}
QWEN_0_5B |= {"model.tied": True}
TINY = {"model.layers": 1, "model.width": 32}
# So few tokens that activations hardly count. It saves in the middle of the run, and at its end.
SHORT_RUN = {"train.steps": 3, "checkpoint.every": 2, "train.seq_len": 32, "train.batch_size": 2}
SHORT_RUN |= {"train.activation_checkpointing": True, "optim.name": "adamw", "eval.tokens": 64}
SHORT_RUN |= {"tokenizer.vocab_size": 512}


def run_stoker(verb, settings):
    """Runs in a process of its own. Returns its peak resident bytes, settings and val losses."""
    flags = [str(word) for name, value in settings.items() for word in (f"--{name}", value)]
    with tempfile.TemporaryDirectory() as folder:
        run = RunFolder(Path(folder, "run"))
        printed = subprocess.check_output([sys.executable, PEAK, verb, *flags, "--out", run.path])
        rows = [*run.events("baseline"), *run.metrics()]
        losses = [row["val_loss"] for row in rows if "val_loss" in row]
        return int(printed.split()[-1]), run.settings(), losses


def measure_memory(arguments):
    common = ON_CPU | SHORT_RUN | {"data.path": arguments.data}
    bare, _, _ = run_stoker("train", common | TINY | BITS["leanest"])
    print(f"The same run with a tiny model, which is subtracted: {bare / 1e9:.2f} GB")
    for name in arguments.only:
        peak, settings, _ = run_stoker("train", common | QWEN_0_5B | BITS[name])
        used, parameters = peak - bare, parameter_count(settings.model)
        print(f"{name}: {used / 1e9:.2f} GB, {used / parameters:.2f} bytes a parameter", flush=True)


def measure_loss(arguments):
    common = ON_CPU | {"model.init_from": arguments.model, "data.path": arguments.data}
    common |= {"train.steps": arguments.steps, "train.batch_size": 4, "train.seq_len": 256}
    common |= {"eval.every": arguments.steps}
    for name in arguments.only:
        _, _, losses = run_stoker("finetune", common | BITS[name])
        print(f"{name}: validation loss from {losses[0]:.4f} to {losses[-1]:.4f}", flush=True)


if __name__ == "__main__":
    measures = {"memory": measure_memory, "loss": measure_loss}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--only", nargs="+", choices=BITS, default=list(BITS))
    arguments = parser.parse_args()
    measures[arguments.measure](arguments)
