"""Decides from the doctor's findings whether it found a mutant's fault, and located it."""

import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.mutation.examining import SCRIPT, Finding, NoReport
from benchmarks.mutation.labels import Row, read_rows, source_path

Examine = Callable[[Path, bool], list[Finding]]  # Takes a source, and whether to `--prove`.


@dataclass(frozen=True)
class Verdict:
    row: Row
    alarms: list[Finding]  # Errors and warnings, of the original's codes too.
    new: list[Finding]
    proved: bool = False
    failure: str = ""

    @property
    def found(self) -> bool:
        return bool(self.new)

    @property
    def located(self) -> bool:
        return any(points_at(finding, self.row) for finding in self.new)

    @property
    def located_first(self) -> bool:
        return self.found and points_at(self.new[0], self.row)


@dataclass(frozen=True)
class Score:
    originals: dict[str, list[Finding]]
    harmful: list[Verdict]
    equivalent: list[Verdict]


def alarms(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding["severity"] in ("error", "warning")]


def points_at(finding: Finding, row: Row) -> bool:
    if (finding.get("evidence") or {}).get("part") == row.part:
        return True
    where = finding.get("where")
    if not where or Path(where["file"]).name != SCRIPT:
        return False
    return row.first_line <= where["line"] <= row.last_line


def judge(row: Row, out: Path, examine: Examine, prove: bool) -> Verdict:
    for proved in (False, True) if prove else (False,):
        try:
            raised = alarms(examine(source_path(out, row.script, row.number), proved))
        except NoReport as failure:
            return Verdict(row, [], [], proved, str(failure))
        # A code that the healthy script gets too says nothing about the mutation.
        usual = {each["code"] for each in alarms(examine(source_path(out, row.script), proved))}
        new = [finding for finding in raised if finding["code"] not in usual]
        if new:
            break
    return Verdict(row, raised, new, proved)


def score(
    scripts: Sequence[str],
    out: Path,
    examine: Examine,
    *,
    prove: bool,
    sample: int,
    limit: int | None,
    jobs: int,
) -> Score:
    harmful: list[Row] = []
    equivalent: list[Row] = []
    for script in scripts:
        if not (rows := read_rows(out, script)):
            raise SystemExit(f"{out} has no labels for {script}. Run `label` first.")
        harmful += [row for row in rows if row.label == "harmful"][:limit]
        equivalent += [row for row in rows if row.label == "equivalent"]
    random.Random(0).shuffle(equivalent)

    def examine_original(script: str) -> list[Finding]:
        source = source_path(out, script)
        plain = examine(source, False)
        return alarms(examine(source, True) if prove else plain)

    def judge_row(row: Row) -> Verdict:
        return judge(row, out, examine, prove)

    with ThreadPoolExecutor(jobs) as pool:
        # The originals come first, so that no two threads examine the same one.
        originals = dict(zip(scripts, pool.map(examine_original, scripts), strict=True))
        verdicts = list(pool.map(judge_row, harmful))
        return Score(originals, verdicts, list(pool.map(judge_row, equivalent[:sample])))
