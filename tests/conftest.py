import contextlib
import gc
import os
import shutil
import sys
from pathlib import Path

import pytest
from support import write_corpus

# Tests run side by side, and threads that spin while they wait would starve each other.
os.environ["OMP_NUM_THREADS"] = "1"
sys.path.append(str(Path(__file__).parents[1]))  # for benchmarks

pytest_plugins = ["shared_fixtures"]

STORED = Path(__file__).with_name("stored")

with contextlib.suppress(ImportError):  # test_versions.py runs where there is only pytest.
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, max_examples=50, deadline=None, database=None
    )
    settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the oracles makes millions of objects, which every collection would walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """The same for what earlier tests have imported late."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def strict_checks(monkeypatch):
    """The doctor skips a check that raises, which in a test would hide the bug."""

    def reraise(error):
        raise error

    monkeypatch.setattr("stoker.doctor.findings.failure", reraise)


@pytest.fixture(scope="session")
def shared():
    """The folder of real corpora and logs."""
    if "STOKER_TEST_DATA" not in os.environ:
        pytest.skip("STOKER_TEST_DATA is not set")
    return Path(os.environ["STOKER_TEST_DATA"])


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus") / "corpus.jsonl")


@pytest.fixture(params=sorted(path.name for path in STORED.iterdir()))
def stored(request, tmp_path, monkeypatch):
    """A copy of what one release stored, as the current folder."""
    copy = shutil.copytree(STORED / request.param, tmp_path / "stored")
    monkeypatch.chdir(copy)
    return copy


@pytest.fixture
def stoker(capsys):
    """Runs the command line in this process, checks its status, and returns what it printed."""
    from stoker.cli import main

    def run(*words, status=0):
        capsys.readouterr()
        actual = main([str(word) for word in words])
        printed = capsys.readouterr()
        assert status in (actual, None), printed.err or printed.out
        return printed

    return run
