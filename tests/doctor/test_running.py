"""`stoker doctor SCRIPT`: starting the script, stopping it, and saying how it went."""

import fcntl
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from textwrap import dedent

import pytest

from stoker.cli import doctor
from stoker.doctor.findings import Diagnosis, Finding
from stoker.i18n import Message

# Stands in for the observer, which would cost each test an import of torch.
RECORD = """
import json, os, sys, time

def record(finished, rank=0, steps=3):
    path = f"{os.environ['STOKER_DOCTOR_DIR']}/record-{os.getpid()}.json"
    step = {"backwards": [], "clips": [], "ticks": None, "seconds": {}}
    with open(f"{path}.partial", "w") as file:
        json.dump({"finished": finished, "rank": rank, "steps": [step] * steps}, file)
    os.rename(f"{path}.partial", path)
"""
# The lock is shared by the script and a daemon, and is free only when both are dead.
DAEMON = """
import fcntl, signal
fcntl.flock(lock := open("train.py"), fcntl.LOCK_EX)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not os.fork():
    os.setsid()
    if not os.fork():
        time.sleep(600)
    os._exit(0)
os.wait()
"""


@pytest.fixture(autouse=True)
def judged(tmp_path, monkeypatch):
    """Works in an empty folder, and finds fault with a record of exactly two steps."""
    monkeypatch.chdir(tmp_path)
    records = []

    def judge(record):
        records.append(record)
        message = Message("[red]") + Message("the targets are shifted")
        finding = Finding("label-shift", "error", message, Message("Shift."))
        return Diagnosis([finding] * (len(record.steps) == 2), ["label-shift"])

    monkeypatch.setattr("stoker.doctor.rules.live.judge", judge)
    return records


def write(*parts):
    Path("train.py").write_text("".join(map(dedent, (RECORD, *parts))))
    return "train.py"


def is_running():
    with Path("train.py").open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_finished_record_stops_the_script_and_its_daemons(stoker):
    printed = stoker("doctor", write(DAEMON, "print('noise'); record(True); time.sleep(600)"))
    assert printed.out == "No error in 1 check(s); 0 warning(s).\n"
    assert not is_running()


def test_killing_the_doctor_ends_the_script_and_removes_its_files(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    script = write(DAEMON, "open('ready', 'w'); time.sleep(600)")
    command = [sys.executable, "-m", "stoker", "doctor", script]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(temporary)}) as process:
        try:
            eventually(lambda: any("ready" in names for _, _, names in os.walk(temporary)))
            assert is_running()
        finally:
            process.kill()
    eventually(lambda: not any(temporary.iterdir()))
    assert not is_running()


def test_an_error_in_json_and_in_chinese(stoker):
    script = write("record(True, steps=2)")
    assert "[red]the targets are shifted" in stoker("doctor", script, status=1).out
    assert (
        "[red]目标被平移了"
        in stoker("doctor", "--lang=zh", "--json", "a.json", script, status=1).out
    )
    report = json.loads(Path("a.json").read_bytes())
    assert [(f["code"], f["message"]) for f in report["findings"]] == [
        ("label-shift", "[red]目标被平移了")
    ]


def test_all_that_follows_the_script_is_its_own(stoker):
    script = write("print(sys.argv, repr(sys.stdin.read()), sys.path[0] == os.getcwd())")
    printed = stoker("doctor", "--timeout", 99, script, "--json", "a", "--", "-h", status=2)
    assert "['train.py', '--json', 'a', '--', '-h'] '' True" in printed.out
    assert "No optimizer stepped before the script ended" in printed.out


def test_a_crash_shows_the_error_and_what_was_learned(stoker):
    script = write("import atexit; atexit.register(time.sleep, 1); record(True, steps=2); 1 / 0")
    printed = stoker("doctor", "--json", "a.json", script, status=1)
    assert "  | Traceback" in printed.out
    cause, crash = json.loads(Path("a.json").read_bytes())["findings"]
    assert (cause["code"], crash["code"]) == ("label-shift", "crash")
    assert crash["message"].endswith("2 optimizer step(s): ZeroDivisionError: division by zero")


@pytest.mark.parametrize(
    ("code", "shown"),
    [("import absent", "No module named 'absent'"), ("os.kill(os.getpid(), 9)", "signal 9")],
)
def test_a_crash_before_any_model_examines_nothing(stoker, code, shown):
    assert shown in stoker("doctor", write(code), status=2).out


def test_a_script_that_never_steps_meets_the_time_limit(stoker):
    script = write("record(False, steps=0); time.sleep(600)")
    printed = stoker("doctor", "--timeout", 1, script, status=2)
    assert "No optimizer stepped within the time limit of 1 s" in printed.out


def test_the_lowest_rank_speaks_for_the_run(stoker, judged):
    script = write("""
        if os.fork():
            record(True, rank=1)
        else:
            time.sleep(0.6)
            record(True, rank=0)
        time.sleep(600)
    """)
    stoker("doctor", script)
    assert [record.rank for record in judged] == [0]


def test_another_environment_keeps_its_sitecustomize_and_sees_nothing_of_ours(stoker, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    Path("theirs").mkdir()
    Path("theirs/sitecustomize.py").write_text("mark = 'theirs'")
    monkeypatch.setenv("PYTHONPATH", str(Path("theirs").resolve()))
    script = write("""
        import importlib.util, sitecustomize
        print(sitecustomize.mark, *map(importlib.util.find_spec, ("stoker", "rich")))
    """)
    printed = stoker("doctor", "--python", "env/bin/python", script, status=2)
    assert "| theirs None None" in printed.out


def test_an_interpreter_that_ignores_the_boot_never_gets_the_script(stoker):
    Path("isolated").write_text(f'#!/bin/sh\nexec "{sys.executable}" -I "$@"\n')
    Path("isolated").chmod(0o755)
    printed = stoker("doctor", "--python", "./isolated", write("open('ran', 'w')"), status=2)
    assert "did not load the doctor" in printed.err
    printed = stoker("doctor", "--lang=zh", "--python", "./isolated", "train.py", status=2)
    assert "没有加载 doctor" in printed.err
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("absent.py", "no script absent.py"),
        ("--python absent train.py", "absent is not a program"),
        ("--json absent/a.json train.py", "no folder absent"),
        ("--json train.py train.py", "train.py is part of what is examined"),
        ("--timeout 0 train.py", "must be above 0"),
    ],
)
def test_mistakes_on_the_command_line(stoker, words, shown):
    write()
    assert shown in stoker("doctor", *words.split(), status=2).err


def test_flags_may_follow_a_log(stoker, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "stoker.doctor.files.examine_file", lambda *args: calls.append(args) or Diagnosis()
    )
    stoker("doctor", "--vocab_size", 50, "log.txt", "--unigram_entropy", 2.5, status=2)
    assert calls == [(Path("log.txt"), 50, 2.5, "utf-8")]


def test_wrapping_keeps_the_indent_and_counts_wide_characters(monkeypatch):
    monkeypatch.setattr(doctor, "MAX_LINE_WIDTH", 22)
    assert doctor._wrapped("  one two three four five") == "  one two three four\n  five"
    assert doctor._wrapped("  " + "字" * 10 + "。好") == "  " + "字" * 9 + "\n  字。好"


@pytest.mark.slow
def test_under_torchrun_ranks_share_their_files_and_one_reports():
    script = write("""
        import torch
        from torch import distributed, nn
        distributed.init_process_group("gloo")
        if distributed.get_rank() == 0:
            torch.save(torch.randint(64, (2, 400, 17)), "rows.pt")
        distributed.barrier()
        model = nn.Sequential(nn.Embedding(64, 16), nn.Linear(16, 64))
        model = nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in torch.load("rows.pt")[distributed.get_rank()].split(4):
            logits = model(batch[:, :-1]).transpose(1, 2)
            nn.functional.cross_entropy(logits, batch[:, 1:]).backward()
            optimizer.step()
            optimizer.zero_grad()
    """)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [*torchrun, "--standalone", "--local-addr=127.0.0.1", "-m", "stoker", "doctor"]
    printed = subprocess.check_output([*command, "--json", "a.json", script], text=True)
    assert printed.count("No error in") == 1
    assert "replica-drift" in json.loads(Path("a.json").read_bytes())["checked"]
    assert not Path("rows.pt").exists()
