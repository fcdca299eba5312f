"""Ranks end together, and a restarted job carries on."""

import os
import signal
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import events, metric, train_words

from stoker.distributed.watchdog import Heartbeat, describe_stuck_ranks

LONG_RUN = {"train.steps": 120, "optim.name": "adamw", "checkpoint.every": 5, "eval.every": 60}
ENDLESS = LONG_RUN | {"train.steps": 9999}
RESTARTING = ["-m", "torch.distributed.run", "--max-restarts=1", "--local-addr=127.0.0.1"]
STUCK_AT_STEP_3 = """
import os, sys, time
sys.path.insert(0, sys.argv[1])
import faults
from stoker.cli import main

def sleep(model):
    time.sleep(600)

if os.environ["RANK"] == "1":
    faults.once_before(setattr, 3, sleep)
sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture
def start(tmp_path):
    """Starts Python processes, and leaves none of them or their children behind."""
    started = []

    def start(*words, **environment):
        with (tmp_path / f"output-{len(started)}").open("w") as output:
            command, env = [sys.executable, *words], os.environ | environment
            started.append(psutil.Popen(command, env=env, stdout=output, stderr=output))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            for descendant in [*process.children(recursive=True), process]:
                descendant.kill()


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def wait_for_checkpoint(run):
    deadline = time.monotonic() + 200
    while not any(run.glob("checkpoints/step-*")):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def output(folder):
    return "".join(path.read_text() for path in sorted(folder.glob("output-*")))


def start_ranks(start, words, program=("-m", "stoker")):
    """With no launcher to end the others."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    return [start(*program, *words, RANK=str(rank), **meeting) for rank in range(2)]


@pytest.mark.slow
def test_two_nodes_restart_after_a_kill_and_finish_on_the_curve(corpus, stoker, start, tmp_path):
    stoker(*train_words(corpus, tmp_path / "alone", LONG_RUN))
    run = tmp_path / "run"
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3"]
    launcher += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    launcher += ["--local-addr=127.0.0.1", "-m", "stoker"]
    words = train_words(corpus, run, LONG_RUN | {"parallel.shard": True})
    nodes = [start(*launcher, *words) for _ in range(2)]
    wait_for_checkpoint(run)
    nodes[1].children()[0].kill()

    assert [node.wait(timeout=300) for node in nodes] == [0, 0]
    assert "Resuming after step" in output(tmp_path)
    assert dict(metric(run, "loss")) == pytest.approx(
        dict(metric(tmp_path / "alone", "loss")), abs=1e-4
    )
    assert [step for step, _ in metric(run, "loss")] == list(range(1, 121))


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_dead_rank_ends_the_other(corpus, start, tmp_path, victim):
    ranks = start_ranks(
        start, train_words(corpus, tmp_path / "run", LONG_RUN | {"train.steps": 9999})
    )
    wait_for_checkpoint(tmp_path / "run")
    ranks[victim].kill()
    assert ranks[1 - victim].wait(timeout=60) in (1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_one_rank_saves_and_stops_all(corpus, start, tmp_path, number):
    run = tmp_path / "run"
    ranks = start_ranks(start, train_words(corpus, run, LONG_RUN | {"train.steps": 9999}))
    wait_for_checkpoint(run)
    ranks[1].send_signal(number)
    assert [rank.wait(timeout=60) for rank in ranks] == [128 + number] * 2
    assert (run / "checkpoints" / f"step-{metric(run, 'loss')[-1][0]:08}").is_dir()


@pytest.mark.slow
def test_a_mistake_is_reported_once_and_leaves_nothing(corpus, torchrun, tmp_path):
    words = train_words(corpus, tmp_path / "run", {"parallel.tensor": 2, "model.kv_heads": 1})
    printed = torchrun(2, words, succeeds=False)
    assert printed.stderr.count("does not divide model.kv_heads") == 1
    assert printed.stdout.count("Training a tokenizer") <= 1
    assert not (tmp_path / "run").exists()


def test_only_a_rank_that_waits_blames_and_only_those_furthest_behind():
    beats = [Heartbeat(9, 100, "a"), Heartbeat(7, 100, "b"), Heartbeat(8, 100, "c")]
    assert (
        describe_stuck_ranks(beats, 0, 10)
        == describe_stuck_ranks(beats, 2, 10)
        == "rank 1, which is at b"
    )
    assert describe_stuck_ranks(beats, 1, 10) is None
    assert describe_stuck_ranks([Heartbeat(9, 100, "a")] * 2, 0, 10) is None


def test_a_stuck_rank_is_named_with_its_line(corpus, start, tmp_path):
    words = train_words(corpus, tmp_path / "run", ENDLESS | {"parallel.timeout": 6})
    ranks = start_ranks(start, words, ("-c", STUCK_AT_STEP_3, str(Path(__file__).parents[1])))
    assert [rank.wait(timeout=200) for rank in ranks] == [1, 1]
    assert "(parallel.timeout) for rank 1, which is at <string>:8" in output(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_frozen_rank_is_named(corpus, start, tmp_path, victim):
    run = tmp_path / "run"
    ranks = start_ranks(start, train_words(corpus, run, ENDLESS | {"parallel.timeout": 6}))
    wait_for_checkpoint(run)
    ranks[victim].suspend()
    assert ranks[1 - victim].wait(timeout=60) == 1
    assert f"(parallel.timeout) for rank {victim}" in output(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "meeting"), [(1, "--standalone"), (2, "--standalone"), (2, "--master-port={}")]
)
def test_a_stop_stays_stopped_under_restarts(corpus, start, tmp_path, ranks, meeting):
    run = tmp_path / "run"
    flags = [meeting.format(free_port()), f"--nproc-per-node={ranks}", "-m", "stoker"]
    launcher = start(*RESTARTING, *flags, *train_words(corpus, run, ENDLESS))
    wait_for_checkpoint(run)
    launcher.children()[-1].send_signal(signal.SIGTERM)
    assert launcher.wait(timeout=120) != 0
    assert len(events(run, "start")) == len(events(run, "stop")) == 1


@pytest.mark.slow
def test_a_run_that_gave_up_is_not_restarted(corpus, start, tmp_path):
    run = tmp_path / "run"
    stuck = {"train.precision": "fp16", "loss_scale.dynamic": False, "loss_scale.initial": 2**32}
    flags = ["--standalone", "--nproc-per-node=2", "-m", "stoker"]
    launcher = start(*RESTARTING, *flags, *train_words(corpus, run, ENDLESS | stuck))
    assert launcher.wait(timeout=200) != 0
    assert len(events(run, "start")) == 1


@pytest.mark.slow
def test_the_warning_of_slurm_passes_through_torchrun(corpus, start, tmp_path):
    script = (Path(__file__).parents[2] / "examples/slurm.sh").read_text().split()
    flags = ["--signals-to-handle", script[script.index("--signals-to-handle") + 1]]
    flags += ["--standalone", "--nproc-per-node=2", "-m", "stoker"]
    run = tmp_path / "run"
    launcher = start(*RESTARTING, *flags, *train_words(corpus, run, ENDLESS))
    wait_for_checkpoint(run)
    launcher.send_signal(signal.SIGUSR1)
    launcher.wait(timeout=60)
    assert [row["signal"] for row in events(run, "stop")] == ["SIGUSR1"]


def start_tasks(start, words, **environment):
    """As srun does."""
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2(x1)", **environment}
    return [start("-m", "stoker", *words, SLURM_PROCID=n, SLURM_LOCALID=n, **step) for n in "01"]


@pytest.mark.slow
def test_the_tasks_of_srun_join_one_run_at_the_master_address(corpus, start, tmp_path):
    run, meeting = tmp_path / "run", {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    tasks = start_tasks(start, train_words(corpus, run), **meeting)
    assert [task.wait(timeout=200) for task in tasks] == [0, 0]
    assert [row["ranks"] for row in events(run, "start")] == [2]


@pytest.mark.slow
def test_without_that_address_they_are_told_how_to_join(corpus, start, tmp_path):
    tasks = start_tasks(start, train_words(corpus, tmp_path / "run", ENDLESS))
    wait_for_checkpoint(tmp_path / "run")
    (refused,), _ = psutil.wait_procs(tasks, timeout=15)
    assert refused.returncode == 2
    assert "Another task of srun" in output(tmp_path) and "MASTER_ADDR" in output(tmp_path)
