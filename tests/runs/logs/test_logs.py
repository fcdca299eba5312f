"""From other trainers' logs to curves."""

import json
import math
import subprocess
import sys
from math import nan

import pytest
from numpy.testing import assert_allclose

from stoker.errors import StokerError
from stoker.runs.log_writer import RunLog
from stoker.runs.logs import read_log


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        (tmp_path / "log").write_bytes(text.encode())
        return read_log(tmp_path / "log")

    return read_text


def check(curves, tag, expected):
    assert curves.series[tag].steps.tolist() == list(expected)
    assert_allclose(curves.series[tag].values, list(expected.values()))


@pytest.mark.parametrize(
    "text",
    [
        "step,loss\n10,3.5\n2000,2.25",
        "\ufeffMy run\r\n\r\nStep;Train Loss\r\n10;3,5\r\n;\r\n2.000;2,25\r\n",
        'global_step\ttrain/loss\tnote\n"2,000"\t2.25\tb\n10\t3.5\ta\n',
        "步数,损失\n10,3.5\n2000,2.25\n",
        '"Step","a - train/loss","a - train/loss__MIN"\n"10","3.5","1"\n"2000","2.25","1"\n',
        "| Step | Training Loss |\n|---|---|\n| 10 | 3.5 |\n| 2000 | 2.25 |\n",
        '{"iter": 10, "train": {"loss": 3.5}}\n\n{"iter": 2000, "train": {"loss": "2.25"}}\n',
        '[{"step": 10, "loss": 3.5}, {"step": 2000, "loss": 2.25}]',
        '{"step": [10, 2000], "loss": [3.5, 2.25]}',
        "iter 10: loss 3.5000, time 41.27ms, mfu -100.00%\niter 2000: loss 2.2500, time 4ms\n",
        "10 train 3.500000\n10 hella 0.25\n2000 train 2.250000\n",
        "s:10 trl:3.5000 lr:0.000001 norm:15.37\ns:2000 trl:2.2500 lr:0.000002 norm:1.24\n",
        "step   10/9000 | loss 3.500000 (+nanz)| norm 1.2 (+nanz)| lr 8e-07 | 9 ms | 7 tok/s\n"
        "step 2000/9000 | loss 2.250000 (+0.1z)| norm 1.2 (+nanz)| lr 8e-07 | 9 ms | 7 tok/s\n",
        "[rank0]: \x1b[32mstep: 10 \x1b[0m loss: 3.5\n[rank0]: \x1b[32mstep: 2000 loss: 2.25\n",
        "Epoch 1, Step 10/1990, Loss: 3.5\nEpoch 2, Step 10/1990, Loss: 2.25\n",
        "{ Epoch:[  1/  2], step:[   10/ 1000], loss: 3.500, lr: 4e-05, global_norm: [1.92]\n"
        "Epoch:[  1/  2], step:[   10/ 1000] device_local_norm: 2.31\n"
        "{ Epoch:[  2/  2], step:[ 1000/ 1000], loss:[2.250/3.000], overflow cond: False\n",
        " 8/9000 [00:01<10:00]\r{'loss': 3.5}\n 10/9000 [00:01<10:00]\r{'loss': 2.25}\n"
        " 2000/9000 [00:09<10:00]\r",
        " 10/9000 [00:01<10:00]\r{'loss': 3.5, 'epoch': 0.1}\n 4/4 [00:01<00:00]\n"
        " 2000/9000 [00:09<10:00]\r\r{'loss': '2.25', 'grad_norm': 'nan', 'epoch': '0.2'}\n",
    ],
)
def test_the_same_losses_in_every_form(read, text):
    curves = read(text)
    check(curves, "loss", {10: 3.5, 2000: 2.25})
    assert all("above the header" in note or "without numbers" in note for note in curves.notes)


def test_lightnings_sparse_rows(read):
    curves = read(
        "epoch,lr-AdamW,step,train_loss_epoch,train_loss_step,val_loss\n"
        ",0.001,49,,,\n0,,49,,3.0,\n0,,99,,nan,\n0,,99,,,2.5\n0,,99,2.8,,\n"
    )
    check(curves, "loss", {49: 3, 99: nan})
    check(curves, "val_loss", {99: 2.5})
    check(curves, "lr", {49: 0.001})


def test_empty_losses_to_the_end_are_nan(read):
    curves = read("step,loss\n1,3\n2,2\n3,\n4,\n5,\n")
    check(curves, "loss", {1: 3, 2: 2, 3: nan, 4: nan, 5: nan})


def test_megatron_drops_the_loss_of_nan_and_of_skipped_steps(read):
    line = (
        "0: [2026-03-04 10:15:42] iteration {}/  500 | consumed samples: 4 | learning rate: 5.0E-05"
        " |{} number of skipped iterations: {} | number of nan iterations:   0 |\n"
    )
    curves = read(
        " > padded vocab (size: 1000) with 24 dummy tokens (new size: 1024)\n"
        + line.format(10, "", 10)
        + line.format(20, " lm loss: 6.1E+00 |", 2)
        + " validation loss at iteration 20 | lm loss value: 6.25E+00 | lm loss PPL: 5.1E+02 |\n"
        + line.format(30, "", 0)
        + line.format(40, "", 0)[:90]
    )
    check(curves, "loss", {20: 6.1, 30: nan})
    check(curves, "val_loss", {20: 6.25})
    assert (curves.planned_steps, curves.baselines) == (500, {"uniform_loss": math.log(1000)})
    assert curves.notes == ["Left out (1): unfinished or damaged lines, first at line 6."]


def test_a_restart_replaces_the_steps_after_it(read):
    curves = read(
        "iter 1: loss 5.0,\niter 2: loss 4.0,\niter 3: loss 9.0,\niter 4: loss 9.0,\n"
        "step 4: train loss 9.0, val loss 9.0\nstep 2: train loss 4.0, val loss 4.2\n"
        "iter 2: loss 4.1,\niter 3: loss 3.0,\n"
    )
    check(curves, "loss", {1: 5, 2: 4.1, 3: 3})
    check(curves, "val_loss", {2: 4.2})


def test_what_cannot_be_read_is_counted(read):
    curves = read("step,loss\n1,3.25\n2,high\ntotal,9\n3,2.75\n4,2.")
    check(curves, "loss", {1: 3.25, 3: 2.75})
    assert [note[:12] for note in curves.notes] == ["Left out (1)"] * 3


def test_the_newest_trainer_state_though_half_written(tmp_path):
    history = [{"step": 5, "loss": 2}, {"step": 5, "eval_loss": nan}, {"step": 10, "loss": 1}]
    for step, cut in ((900, 0), (1000, -8)):
        (tmp_path / f"checkpoint-{step}").mkdir()
        state = json.dumps({"log_history": history})[:cut]
        (tmp_path / f"checkpoint-{step}/trainer_state.json").write_text(state)
    curves = read_log(tmp_path)
    check(curves, "loss", {5: 2})
    check(curves, "val_loss", {5: nan})
    assert len(curves.notes) == 1


def test_event_files_of_a_restart_that_is_still_writing(tmp_path):
    for start, losses in ((0, [5, 4, 9]), (2, [3, 2, 1])):
        log = RunLog(tmp_path, start)
        for step, loss in enumerate(losses, start + 1):
            log.metrics(step, {"lm loss": loss, "lm loss vs samples": 0})
        log.close()
    newest = max((tmp_path / "tensorboard").iterdir(), key=lambda path: path.stat().st_mtime_ns)
    newest.write_bytes(newest.read_bytes()[:-5])
    curves = read_log(tmp_path / "tensorboard")
    check(curves, "loss", {1: 5, 2: 4, 3: 3, 4: 2})
    assert "Left out (1): unfinished or damaged records." in curves.notes


@pytest.mark.parametrize("text", ["", "hello\n", "a,b\n1,2\n", '{"log_history": []}', "\0\1\2"])
def test_other_files_are_refused(read, text):
    with pytest.raises(StokerError, match="holds no loss"):
        read(text)


def test_a_log_needs_no_torch(tmp_path):
    (tmp_path / "log").write_text("step,loss\n1,3\n")
    code = (
        "import pathlib, sys; from stoker.doctor.files import examine_file;"
        "examine_file(pathlib.Path(sys.argv[1]), None, None); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "log"]) == b"False\n"
