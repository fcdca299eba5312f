"""Quotas, GPUs that cannot be used, and hubs that cannot be reached."""

import os
import socket

import pytest
import torch
from huggingface_hub import constants

from stoker import environment, hub
from stoker.config.settings import TrainSettings
from stoker.device import choose_compute
from stoker.errors import StokerError

V2 = {"pod/cpu.max": "250000 100000", "pod/job/cpu.max": "max 100000", "pod/memory.max": "4096"}
V1 = {"cpu/cpu.cfs_quota_us": "250000", "cpu/cpu.cfs_period_us": "100000"}
V1 |= {"memory/memory.limit_in_bytes": "4096"}


@pytest.mark.parametrize(
    ("membership", "limits"),
    [("0::/pod/job", V2), ("4:cpu,cpuacct:/docker/a\n5:memory:/docker/a", V1)],
)
def test_threads_and_memory_follow_the_container(tmp_path, monkeypatch, membership, limits):
    for name, content in (limits | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(environment, "CGROUPS", tmp_path)
    monkeypatch.setattr(environment, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(128), raising=False)
    monkeypatch.setattr(os, "environ", {"RAYON_NUM_THREADS": "7"})
    environment.follow_cpu_quota()
    assert (os.environ["OMP_NUM_THREADS"], os.environ["RAYON_NUM_THREADS"]) == ("2", "7")
    assert environment.memory_bytes() == 4096


@pytest.mark.skipif(torch.cuda.is_available(), reason="this GPU works")
def test_a_gpu_that_pytorch_cannot_use_is_an_error(tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA A100'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(StokerError, match=r"has an NVIDIA GPU .* --train.device cpu"):
        choose_compute(TrainSettings())
    assert choose_compute(TrainSettings(device="cpu")).device.type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_compute(TrainSettings()).device.type != "cuda"


@pytest.fixture(params=["silent", "offline"])
def no_hub(request, monkeypatch, tmp_path):
    """A port of our own that never answers. Yields the download cache."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", request.param == "offline")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 0.2)
        yield tmp_path


def test_an_unreachable_hub_names_the_remedies(no_hub, stoker, corpus, tmp_path):
    preparing = ["prepare", "--data.path", corpus, "--out", tmp_path / "store", "--tokenizer.path"]
    for words in ["generate"], preparing:
        message = stoker(*words, "someone/model", status=2).err
        assert all(
            remedy in message for remedy in ("HF_ENDPOINT", "HF_HUB_OFFLINE", "local folder")
        )


def test_an_earlier_download_serves_without_the_hub(no_hub, stoker, stored):
    entry, commit = no_hub / "models--someone--model", "0" * 40
    (entry / "refs").mkdir(parents=True)
    (entry / "refs" / "main").write_text(commit)
    stoker("export", stored / "run", "--out", entry / "snapshots" / commit)
    words = ["--prompt", "The", "--temperature", 0, "--max_new_tokens", 5]
    assert (
        stoker("generate", "someone/model", *words).out
        == stoker("generate", stored / "run", *words).out
    )
