"""Trains mutants in their drawn order until enough of them are harmful."""

import hashlib
import json
import math
import statistics
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from benchmarks.mutation.case import Case
from benchmarks.mutation.labels import LABELS, Baseline, Row, read_rows, rows_path, source_path
from benchmarks.mutation.mutate import Mutant, mutants
from benchmarks.mutation.training import train

SEEDS = 5
SLOWDOWN = 3  # A mutant that takes this many times longer than the original has timed out.


def label(case: Case, data: Path, out: Path, harmful: int) -> str:
    drawn = mutants(case.source, case.part_of)
    baseline = measure_baseline(case, drawn, data, out)
    counts = Counter(row.label for row in read_rows(out, case.name))
    cpu_seconds = math.ceil(SLOWDOWN * baseline.seconds)
    for number in range(counts.total(), len(drawn)):
        if counts["harmful"] >= harmful:
            break
        fields = asdict(drawn[number])
        source = fields.pop("source")
        outcome = train(case, source, data, 0, cpu_seconds)
        verdict = baseline.judge(outcome.loss, outcome.fingerprint)
        gap = None if outcome.loss is None else outcome.loss - baseline.mean
        row = Row(case.name, number, verdict, gap, outcome.error, **fields)
        source_path(out, case.name, number).write_text(source, encoding="utf-8")
        with rows_path(out, case.name).open("a") as file:
            print(json.dumps(asdict(row)), file=file)
        counts[verdict] += 1
    tally = ", ".join(f"{counts[each]} {each}" for each in LABELS)
    return (
        f"{case.name}: {tally} ({counts.total()} of {len(drawn)} drawn); "
        f"loss {baseline.mean:.3f} ± {baseline.deviation:.3f} in {baseline.seconds:.1f} s"
    )


def measure_baseline(case: Case, drawn: list[Mutant], data: Path, out: Path) -> Baseline:
    inputs = hashlib.sha256(repr(drawn).encode() + data.read_bytes()).hexdigest()
    path = out / case.name / "baseline.json"
    if path.exists():
        baseline = Baseline(**json.loads(path.read_text()))
        if baseline.inputs != inputs:
            raise SystemExit(f"{path.parent} is of other mutants or data. Delete it first.")
        return baseline
    # Seed 0 runs twice: without exact repeats, no mutant could be called equivalent.
    *runs, repeat = (train(case, case.source, data, seed, 60) for seed in (*range(SEEDS), 0))
    if errors := [run.error for run in (*runs, repeat) if run.error]:
        raise SystemExit(f"{case.name} itself fails: {errors[0]}")
    if repeat.fingerprint != runs[0].fingerprint:
        raise SystemExit(f"{case.name} does not repeat bit for bit.")
    seconds = statistics.median(run.seconds for run in runs)
    baseline = Baseline([run.loss for run in runs], repeat.fingerprint, seconds, inputs)
    path.parent.mkdir(parents=True, exist_ok=True)
    source_path(out, case.name).write_text(case.source, encoding="utf-8")
    path.write_text(json.dumps(asdict(baseline)))
    return baseline
