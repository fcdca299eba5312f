"""Kills `prepare`, `train` and `export` at random moments, and checks that nothing is lost.

python tests/kills.py --kills 100
"""

import argparse
import collections
import importlib
import json
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from support import metric, prepare_words, snapshot, train_words

from stoker.cli import main
from stoker.runs.checkpoints import Checkpoints

RUN = {"train.steps": 24, "checkpoint.every": 2, "checkpoint.keep": 1, "eval.every": 6}
RUN |= {"model.dropout": 0.1, "tokenizer.vocab_size": None}
# Loaded once before forking, so that the kills fall on the work and not on imports.
SLOW_IMPORTS = [
    "torch._dynamo",
    "stoker.api",
    "stoker.convert.export",
    "stoker.data.pretrain.standalone",
]


def attempt(words, log, seconds=None):
    """Runs the command in a child, for so long. Returns whether it had to be killed."""
    if (child := os.fork()) == 0:
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(output, 1)
        os.dup2(output, 2)
        try:
            os._exit(main(list(map(str, words))))
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    if seconds is not None:
        time.sleep(seconds)
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), log.read_text()
    return status != 0


def commands(corpus, folder):
    store, run = folder / "store", folder / "run"
    return {
        "prepare": prepare_words(corpus, store),
        "train": train_words(store, run, RUN),
        "export": ["export", run, "--out", folder / "model"],
    }


def newest_checkpoint(run):
    """All that are there must be whole."""
    checkpoints = Checkpoints(run / "checkpoints").all()
    assert not any(checkpoint.find_damage() for checkpoint in checkpoints)
    return max((checkpoint.step for checkpoint in checkpoints), default=0)


def announced_checkpoint(run):
    lines = (
        (run / "events.jsonl").read_text().split("\n")[:-1]
        if (run / "events.jsonl").exists()
        else []
    )
    return max((e["step"] for e in map(json.loads, lines) if e["event"] == "checkpoint"), default=0)


def outcome(folder):
    curves = [metric(folder / "run", name) for name in ("loss", "grad_norm", "tokens", "val_loss")]
    model = {path.name: content for path, content in snapshot(folder / "model").items()}
    return curves, model, (folder / "store.bin").read_bytes()


def torture(root, kills, chance):
    words = ["the", "cat", "sees", "a", "moon", "小猫", "看见", "月亮", "。"]
    corpus, log, seconds = root / "corpus.jsonl", root / "log", {}
    documents = (" ".join(chance.choices(words, k=60)) for _ in range(1000))
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    for verb, command in commands(corpus, root / "whole").items():
        began = time.monotonic()
        attempt(command, log)
        seconds[verb] = time.monotonic() - began

    done = collections.Counter()
    while done.total() < kills:
        folder, newest = Path(tempfile.mkdtemp(dir=root)), 0
        for verb, command in commands(corpus, folder).items():
            # Training resumes, so it can take many kills. The others start anew each time.
            for _ in range(min(8 if verb == "train" else 2, kills - done.total())):
                if not attempt(
                    command, log, chance.uniform(0, seconds[verb] * (0.5 if verb == "train" else 1))
                ):
                    break
                done[verb] += 1
                before, newest = newest, newest_checkpoint(folder / "run")
                assert newest >= max(before, announced_checkpoint(folder / "run"))
            attempt(command, log)
        assert outcome(folder) == outcome(root / "whole")
    return done


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name in SLOW_IMPORTS:
        importlib.import_module(name)
    with tempfile.TemporaryDirectory() as scratch:
        done = torture(Path(scratch), arguments.kills, random.Random(arguments.seed))
    counts = ", ".join(f"{count} in {verb}" for verb, count in done.items())
    print(f"{done.total()} kills ({counts}) lost nothing.")
