"""A fault never gives a silently wrong result, and never destroys good data."""

import contextlib
import errno
import fcntl
import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import faults
import pytest
from support import metric, prepare_words, snapshot, train_words
from tensorboard.summary.writer.record_writer import RecordWriter

SAVING = {"checkpoint.every": 5}


@contextlib.contextmanager
def files_of_at_most(size):
    """Writing past it fails, as on a full disk."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def without_last_checkpoint(run):
    whole = metric(run, "loss")
    shutil.rmtree(run / "checkpoints" / "step-00000010")
    return whole


def test_a_full_disk_stops_a_save_and_the_run_resumes(train, run):
    train(SAVING)
    whole = without_last_checkpoint(run)
    with files_of_at_most(100_000):
        assert "could not be saved" in train(SAVING, status=2).err
    assert "Resuming after step 5" in train(SAVING).out
    assert metric(run, "loss") == whole


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    ("limit", "changes", "path"),
    [
        (1_000, {}, "stoker-cache"),
        (20_000, {"monitor.health_interval": 1}, "run/"),
        (100_000, {}, "run/checkpoints"),
    ],
)
def test_a_full_disk_gives_one_message_with_the_path(train, tmp_path, limit, changes, path):
    if path != "stoker-cache":
        train({"train.steps": 1}, tmp_path / "fills-the-cache")
    with files_of_at_most(limit):
        printed = train(changes | {"train.steps": 40}, status=2).err
    (message,) = [line for line in printed.splitlines() if "File too large" in line]
    assert message.startswith("Error: ") and str(tmp_path / path) in message


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_disk_that_fills_under_tensorboard_gives_one_message(train, run, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill(model):
        monkeypatch.setattr(RecordWriter, "write", full)
        monkeypatch.setattr(Path, "write_text", full)

    faults.once_before(monkeypatch.setattr, 3, fill)
    printed = train(status=2).err
    assert printed.count("No space left") == 1
    assert f"Cannot write {run / 'tensorboard'}" in printed


def test_a_full_disk_keeps_the_earlier_export_and_store(stoker, train, corpus, run, tmp_path):
    train()
    out = tmp_path / "out"
    preparing = ["prepare", "--data.path", corpus, "--tokenizer.path", run, "--out", out / "store"]
    for words in ["export", run, "--out", out / "model"], preparing:
        stoker(*words)
        before = snapshot(out)
        with files_of_at_most(20_000):
            assert "too large" in stoker(*words, status=2).err
        assert snapshot(out) == before


@pytest.mark.parametrize("fatal", [1, 2])
def test_a_crash_while_an_export_is_replaced_leaves_a_whole_one(
    stoker, train, run, tmp_path, monkeypatch, fatal
):
    train()
    stoker("export", run, "--out", out := tmp_path / "out" / "model")
    before, rename, renamed = snapshot(out.parent), Path.rename, []

    def crashing(path, target):
        renamed.append(rename(path, target))
        if len(renamed) == fatal:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", crashing)
        stoker("export", run, "--out", out, status=130)
    assert set(snapshot(out.parent).values()) == set(before.values())
    stoker("export", run, "--out", out)
    assert snapshot(out.parent) == before


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b[:999] + bytes([b[999] ^ 1]) + b[1000:]]
)
def test_a_truncated_or_flipped_checkpoint_gives_way_to_the_one_before(stoker, train, run, damage):
    train(SAVING)
    whole, (shard,) = metric(run, "loss"), run.glob("checkpoints/step-00000010/*.distcp")
    shard.write_bytes(damage(shard.read_bytes()))
    assert "step-00000010, which is damaged" in stoker("generate", run).err
    printed = train(SAVING)
    assert "which is damaged" in printed.err and "Resuming after step 5" in printed.out
    assert metric(run, "loss") == whole


def test_a_flipped_version_is_damage_for_latest_and_best(stoker, train, run):
    train(SAVING | {"eval.every": 5})
    state = run / "checkpoints/step-00000010/state.json"
    state.write_text(state.read_text().replace('"version": 1', '"version": 3'))
    for which in "latest", "best":
        assert (
            "step 5"
            in stoker("export", run, "--checkpoint", which, "--out", run.parent / which).out
        )


@pytest.mark.parametrize("name", ["config.yaml", "data.json", "checkpoints"])
def test_a_run_that_has_lost_a_part_is_not_taken_over(train, run, tmp_path, name):
    train()
    (run / name).rename(tmp_path / name)
    before = snapshot(run)
    assert f"has lost its {name}" in train(status=2).err
    assert snapshot(run) == before


def test_eval_never_writes_over_its_data(stoker, stored):
    words = ["eval", "run", "--data.path", "chats.jsonl", "--json", stored / "chats.jsonl"]
    assert "would be overwritten" in stoker(*words, status=2).err


def test_a_moved_run_resumes_without_its_cache(stoker, train, run, tmp_path):
    train(SAVING)
    whole = without_last_checkpoint(run)
    shutil.rmtree(tmp_path / "stoker-cache")
    moved = shutil.move(run, tmp_path / "别处 (2)" / "run")
    stoker("train", "--out", moved)
    assert metric(moved, "loss") == whole


def test_a_changed_tokenizer_is_refused_or_not_used(stoker, train, run, tmp_path):
    def swap_two_tokens(path):
        saved = json.loads(path.read_bytes())
        vocab = saved["model"]["vocab"]
        vocab["a"], vocab["e"] = vocab["e"], vocab["a"]
        path.write_text(json.dumps(saved))

    train(out=tmp_path / "first")
    named = SAVING | {"tokenizer.path": tmp_path / "first", "tokenizer.vocab_size": None}
    train(named)
    whole = without_last_checkpoint(run)
    swap_two_tokens(tmp_path / "first" / "tokenizer" / "tokenizer.json")
    train(named)
    assert metric(run, "loss") == whole
    train(named, tmp_path / "new")
    assert metric(tmp_path / "new", "loss") != whole
    assert "has changed since the run began" in stoker("generate", tmp_path / "first", status=2).err


def test_a_store_is_only_read(stoker, train, corpus, tmp_path):
    stoker(*prepare_words(corpus, tmp_path / "shelf/store"))
    (shelf := tmp_path / "shelf").chmod(0o555)
    # Root may write anyway, so the folder is compared too.
    before = snapshot(shelf), shelf.stat().st_mtime_ns
    train({"data.path": shelf / "store"})
    assert (snapshot(shelf), shelf.stat().st_mtime_ns) == before


def test_a_file_system_without_locks_gets_a_note(train, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert "without locks" in train().err


def test_a_model_far_too_large_is_refused_before_anything_is_allocated(train, run):
    assert "A layout that fits" in train({"model.layers": 100, "model.width": 16384}, status=2).err
    assert not run.exists()


@pytest.mark.slow
def test_two_runs_fill_one_cache_at_once(corpus, tmp_path):
    runs = tmp_path / "a", tmp_path / "b"
    started = [
        subprocess.Popen([sys.executable, "-m", "stoker", *train_words(corpus, r)]) for r in runs
    ]
    assert [process.wait() for process in started] == [0, 0]
    assert metric(runs[0], "loss") == metric(runs[1], "loss")
    assert len(list(tmp_path.glob("stoker-cache/*.bin"))) == 1


@pytest.mark.slow
def test_kills_at_random_moments_lose_nothing():
    script = Path(__file__).parents[1] / "kills.py"
    printed = subprocess.check_output([sys.executable, script, "--kills", "100"], text=True)
    assert printed.startswith("100 kills") and printed.endswith("lost nothing.\n")
