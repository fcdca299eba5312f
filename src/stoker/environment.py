"""The process's surroundings: its launcher (torchrun, srun), its container, and `malloc`.

Nothing here imports torch.
"""

import contextlib
import ctypes
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
THREAD_VARIABLES = ("OMP_NUM_THREADS", "RAYON_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")

# Whether `keep_freed_memory` may tune malloc. That cannot be undone, so only the command line,
# which owns its process, allows it.
may_tune_malloc = False
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h


def launched_ranks() -> int:
    """Returns the world size, which is known before any process group exists."""
    return _from_launcher("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", 1)


def launched_rank() -> int:
    return _from_launcher("RANK", "SLURM_PROCID", 0)


def local_rank() -> int:
    return _from_launcher("LOCAL_RANK", "SLURM_LOCALID", 0)


def local_ranks() -> int:
    return _from_launcher("LOCAL_WORLD_SIZE", "SLURM_STEP_TASKS_PER_NODE", 1)


def restarts_on_failure() -> bool:
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0


def separate_srun_tasks() -> int:
    """Counts srun's tasks if they are separate runs, as in a sweep. Otherwise it returns 0."""
    return 0 if "MASTER_ADDR" in os.environ else _plain_srun_tasks()


def _plain_srun_tasks() -> int:
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    return tasks if tasks > 1 and "RANK" not in os.environ else 0


def _from_launcher(torchrun_name: str, slurm_name: str, default: int) -> int:
    if _plain_srun_tasks() and "MASTER_ADDR" in os.environ:
        # SLURM_STEP_TASKS_PER_NODE looks like "8(x3),4", of which this takes the 8.
        first = os.environ.get(slurm_name, str(default)).replace("(", ",").partition(",")[0]
        return int(first)
    return int(os.environ.get(torchrun_name, default))


def follow_cpu_quota() -> None:
    """Limits threads to the container's CPU quota, beyond which they would be throttled.

    It must be called before PyTorch is imported.
    """
    quotas = [
        int(quota) / int(period)
        for quota, period in (
            *_cgroup_limits("", "cpu.max"),
            *_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
        )
        if quota.isdecimal()
    ]
    if quotas and min(quotas) < len(os.sched_getaffinity(0)):
        for name in THREAD_VARIABLES:
            os.environ.setdefault(name, str(max(math.floor(min(quotas)), 1)))


def memory_bytes() -> int:
    limits = (*_cgroup_limits("", "memory.max"), *_cgroup_limits("memory", "memory.limit_in_bytes"))
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([host, *(int(limit) for (limit,) in limits if limit.isdecimal())])


def _cgroup_limits(controller: str, *names: str) -> Iterator[list[str]]:
    """Yields these files' fields in our cgroup and each ancestor. In v2 `controller` is empty."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (CGROUPS / controller / ancestor for ancestor in (group, *group.parents)):
                with contextlib.suppress(OSError):
                    yield [word for name in names for word in (folder / name).read_text().split()]


def keep_freed_memory() -> None:
    """Stops glibc from returning large blocks to the OS, which costs page faults every step."""
    if may_tune_malloc and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
