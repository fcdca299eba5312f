"""These tests need a process of their own for each card: `make test-cuda` runs them."""

import os

import pytest

CARD = os.environ.get("STOKER_STANDIN")
collect_ignore_glob = [] if CARD else ["test_*.py"]


@pytest.fixture(scope="session", autouse=True)
def card():
    """The precision that the card is for."""
    import bitsandbytes  # noqa: F401  (Later it would look for its CUDA library.)
    from standin.cards import install

    install(CARD)
    return CARD


@pytest.fixture
def gpu():
    """What the stand-in has counted during this test."""
    from standin.tensors import gpu

    for counts in gpu.waits, gpu.kernels, gpu.graphs:
        counts.clear()
    return gpu


@pytest.fixture
def runs(tmp_path):
    from benchmarks.gpu.verbs import Runs

    return Runs(tmp_path, "cuda")
