"""Tests the CUDA path and measures it. This process imports no PyTorch, and only starts others."""

import argparse
import os
import runpy
import signal
import sys
import time
from pathlib import Path

from benchmarks import ROOT
from benchmarks.gpu.isolation import Case, run_cases
from benchmarks.gpu.results import FAILURES, Results
from benchmarks.gpu.table import MACHINE, table

SECONDS, CHECK_SECONDS, TIMING_SECONDS = 570, 210, 150
MOST_AT_ONCE = 16
# One of each kind, since each costs an import of PyTorch.
REHEARSED = [
    "every-verb",
    "attention",
    "gpt2-124m.stoker",
    "decode-0.7b-x1.stoker",
    "gpt2-124m.plain-compiled",
    "lora-0.7b.stoker",
]
SHARING_THE_HOST = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "4"}


def parse():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--rehearse", action="store_true", help="A few cases, tiny, on any device.")
    add(
        "--out", type=Path, default=os.environ.get("OUT") or None, help="By default $OUT, or runs/."
    )
    add("--only", nargs="+", metavar="CASE", help="Run these, and keep the others' results.")
    add("--remaining", action="store_true", help="Run what has no result in --out yet.")
    add("--seconds", type=float, default=SECONDS, help="The time for all cases together.")
    add("--case_seconds", type=float, help="The time for each case.")
    add("--jobs", type=int, default=min(os.cpu_count(), MOST_AT_ONCE), help="Checks at a time.")
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs is at least 1")
    usual = ROOT / "runs" / ("gpu-rehearsal" if arguments.rehearse else "gpu-check")
    arguments.out = (arguments.out or usual).resolve()
    return arguments


def make_case(name, seconds, arguments, alone=False):
    path = filter(None, [str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")])
    environment = {"PYTHONPATH": os.pathsep.join(path), "HF_HUB_OFFLINE": "1"}
    if arguments.rehearse or not alone:
        environment |= SHARING_THE_HOST
    command = [sys.executable, "-m", "benchmarks.gpu.case", *["--rehearse"] * arguments.rehearse]
    return Case(name, [*command, name], arguments.case_seconds or seconds, environment)


def choose(names, arguments, results):
    if unknown := [name for name in arguments.only or () if name not in names]:
        sys.exit(f"There is no case {', '.join(unknown)}. The cases are: {' '.join(names)}")
    chosen = arguments.only or (REHEARSED if arguments.rehearse else names)
    results.expect([name for name in [MACHINE, *names] if name in chosen or name in results.cases])
    return [name for name in chosen if name in results.remaining() or not arguments.remaining]


def probe(arguments, results, deadline):
    """The machine's description and its cases."""
    earlier = results.cases.get(MACHINE, {})
    run_cases([make_case(MACHINE, CHECK_SECONDS, arguments)], results, deadline)
    machine = results.cases.get(MACHINE, {})
    if "title" in earlier and machine.get("title") != earlier["title"]:
        results.cases[MACHINE] = earlier
        results.write()
    if machine.get("status") != "passed":
        sys.exit(machine.get("reason", "PyTorch did not start in time."))
    if results.cases[MACHINE] is not machine:
        sys.exit(f"Give another --out. {arguments.out} holds results of: {earlier['title']}")
    return machine


def run(arguments, results):
    deadline = time.monotonic() + arguments.seconds
    machine = probe(arguments, results, deadline)
    chosen = choose(machine["checks"] + machine["timings"], arguments, results)
    checks = [make_case(n, CHECK_SECONDS, arguments) for n in chosen if n in machine["checks"]]
    timings = [
        make_case(n, TIMING_SECONDS, arguments, True) for n in chosen if n in machine["timings"]
    ]
    if arguments.rehearse:
        checks, timings = checks + timings, []
    run_cases(checks, results, deadline, arguments.jobs)
    run_cases(timings, results, deadline)


def main():
    arguments = parse()
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    for each in signal.SIGTERM, signal.SIGHUP:
        signal.signal(each, signal.default_int_handler)
    # The cases import PyTorch before Stoker could limit its threads.
    runpy.run_path(str(ROOT / "src" / "stoker" / "environment.py"))["follow_cpu_quota"]()
    results = Results(arguments.out, keep=bool(arguments.only or arguments.remaining))
    try:
        run(arguments, results)
    except KeyboardInterrupt:
        return 130
    print(
        f"\n{table(results.cases)}\n\nThe table, the results and the logs are in {arguments.out}."
    )
    if left := results.remaining():
        print(f"For the rest, add --remaining, or elsewhere --only {' '.join(left)}")
    return bool(results.with_status(*FAILURES) or (left and arguments.rehearse))


if __name__ == "__main__":
    sys.exit(main())
