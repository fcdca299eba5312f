"""One case, in the process that was started for it."""

import argparse
import contextlib
import json
import resource
import sys
import traceback
from importlib.metadata import version
from pathlib import Path
from unittest import SkipTest, mock

import torch

import stoker
from benchmarks.gpu.checks import CHECKS
from benchmarks.gpu.table import MACHINE
from benchmarks.gpu.timings import DEVICE, TIMINGS
from stoker.trainer import launch, startup_check


def machine(rehearse):
    """Also lists the other cases, for a parent that imports no PyTorch."""
    on_gpu = DEVICE.type == "cuda"
    if not (on_gpu or rehearse):
        raise RuntimeError(f"PyTorch {torch.__version__} finds no CUDA GPU. Try --rehearse.")
    title = (
        f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, PyTorch {torch.__version__}, "
        f"Transformers {version('transformers')}, Stoker {stoker.__version__}."
    )
    title += " A rehearsal, whose figures mean nothing." * rehearse
    return {"title": title, "checks": list(CHECKS), "timings": list(TIMINGS)}


@contextlib.contextmanager
def showing_tracebacks():
    """A run that falls back keeps only a line of the error."""
    one_pass, fall_back = startup_check._forward_backward, launch.fall_back

    def shown_pass(*args, **kwargs):
        try:
            return one_pass(*args, **kwargs)
        except Exception:
            traceback.print_exc()
            raise

    def shown_fall_back(error, *rest):
        settings = fall_back(error, *rest)
        traceback.print_exception(error)
        return settings

    with (
        mock.patch.object(startup_check, "_forward_backward", shown_pass),
        mock.patch.object(launch, "fall_back", shown_fall_back),
    ):
        yield


def run(name, folder, rehearse):
    if name == MACHINE:
        return machine(rehearse)
    with showing_tracebacks():
        if name in TIMINGS:
            return TIMINGS[name](folder, rehearse)
        CHECKS[name](folder, DEVICE.type)
        return {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("name")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump with CUDA takes minutes.
    try:
        result = {"status": "passed"} | run(**vars(arguments))
    except SkipTest as reason:
        result = {"status": "skipped", "reason": str(reason)}
    except Exception as error:
        traceback.print_exc()
        result = {"status": "failed", "reason": f"{type(error).__name__}: {error}"}
    (arguments.folder / "result.json").write_text(json.dumps(result))
    return result["status"] == "failed"


if __name__ == "__main__":
    sys.exit(main())
