"""Builds one rank of a large job on the meta device, and prints what it holds.

python dry_run.py RANKS RANK 'SETTINGS AS JSON'
"""

import json
import sys
import time
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from stoker.device import Compute
from stoker.distributed.build_model import build_meta_model
from stoker.distributed.parallelism import Parallelism
from stoker.dtensor import local
from stoker.optim.groups import Optimizers
from stoker.planner.memory import Machine, stage_memory, stages_of
from stoker.trainer.plan import Hardware, make_plan

if __name__ == "__main__":
    ranks, rank, overrides = map(json.loads, sys.argv[1:])
    settings = make_plan(overrides, ranks, 80, Hardware(None, 8, 400)).settings
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    began = time.perf_counter()
    compute = Compute(torch.device("cpu"), "bf16", compiled=False)
    parallelism = Parallelism(settings, compute, SimpleNamespace(size=ranks, rank=rank))
    model = build_meta_model(parallelism)
    state = Optimizers(model, settings.optim, torch.bfloat16).state_dict()
    stage = stages_of(settings, ranks)[parallelism.coordinate("pipeline")]
    planned = stage_memory(settings, Machine(ranks, 0, False, 2), 1, stage)
    held = [
        sum(local(tensor).nbytes for tensor in part)
        for part in (model.parameters(), state.values())
    ]
    seconds = time.perf_counter() - began
    print(
        json.dumps(
            {"held": held, "planned": [planned.weights, planned.optimizer], "seconds": seconds}
        )
    )
