import signal
import subprocess
import sys

import pytest
from faults import DYING
from support import metric, slow, train_words

from stoker.trainer.loop import Trainer

RUN = {"model.dropout": 0.1, "checkpoint.every": 2, "checkpoint.keep": 1, "eval.every": 3}
# Removing a checkpoint stops with one of its files gone.
HALF_REMOVED = """
from stoker import files
files.remove_folder = lambda path: (path.replace(files.partial_path(path)) / ".metadata").unlink()
"""


def curves(run):
    return [metric(run, name) for name in ("loss", "grad_norm", "lr", "tokens", "val_loss")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_saves_and_exits(train, run, tmp_path, monkeypatch, number):
    train(RUN, tmp_path / "whole")
    original = Trainer.train_step

    def signalled(trainer, batch):
        if trainer.state.step == 4:
            signal.raise_signal(number)
        return original(trainer, batch)

    monkeypatch.setattr(Trainer, "train_step", signalled)
    # Under nohup SIGHUP is ignored, and SIGUSR1 is left to a caller who handles it.
    usual = signal.SIG_DFL if number == signal.SIGUSR1 else signal.default_int_handler
    previous = signal.signal(number, usual)
    try:
        assert "saved step 5" in train(RUN, status=128 + number).out
    finally:
        signal.signal(number, previous)
    assert "Resuming after step 5" in train(RUN).out
    assert curves(run) == curves(tmp_path / "whole")


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        ("torch.distributed.checkpoint", "save", 3),
        slow("torch.distributed.checkpoint", "save", 1),
        slow("stoker.runs.folder:RunFolder", "create", 1),
        slow("stoker.optim.muon:Muon", "step", 6),
        slow("stoker.files", "remove_folder", 2),
    ],
)
def test_a_killed_run_resumes_bit_for_bit(train, corpus, run, tmp_path, owner, name, call):
    train(RUN, tmp_path / "whole")
    script = HALF_REMOVED * (name == "remove_folder") + DYING
    command = [sys.executable, "-c", script, owner, name, str(call), *train_words(corpus, run, RUN)]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    train(RUN)
    assert curves(run) == curves(tmp_path / "whole")
    kept = [{p.name for p in (r / "checkpoints").iterdir()} for r in (run, tmp_path / "whole")]
    assert kept[0] == kept[1]
