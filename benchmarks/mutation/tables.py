"""Prints a score."""

from collections.abc import Iterator

from benchmarks.mutation.examining import Finding
from benchmarks.mutation.scoring import Score, Verdict

COLUMNS = ("harmful", "found", "by --prove", "located", "by the first")


def summary(score: Score) -> Iterator[str]:
    yield " " * 14 + "".join(f"{column:>14}" for column in COLUMNS)
    for field in "script", "kind":
        for value in sorted({getattr(verdict.row, field) for verdict in score.harmful}):
            yield figures(value, [v for v in score.harmful if getattr(v.row, field) == value])
        yield ""
    yield figures("all", score.harmful)
    yield "Found is a share of the harmful; located is a share of the found.\n"
    for script, findings in score.originals.items():
        yield f"Healthy {script}: {tally(findings)}"
    raised = [finding for verdict in score.equivalent for finding in verdict.alarms]
    new = [finding for verdict in score.equivalent for finding in verdict.new]
    yield f"{len(score.equivalent)} equivalent mutants: {tally(raised)}"
    yield f"  of codes that their originals do not get: {tally(new)}"
    if failures := sum(bool(v.failure) for v in (*score.harmful, *score.equivalent)):
        yield f"The doctor wrote no report on {failures} mutants. Score again to retry them."


def figures(title: str, verdicts: list[Verdict]) -> str:
    found = [verdict for verdict in verdicts if verdict.found]
    cells = (
        len(verdicts),
        share(len(found), len(verdicts)),
        sum(verdict.proved for verdict in found),
        share(sum(verdict.located for verdict in found), len(found)),
        share(sum(verdict.located_first for verdict in found), len(found)),
    )
    return f"{title:14}" + "".join(f"{cell:>14}" for cell in cells)


def share(count: int, total: int) -> str:
    return f"{count} ({count / total:.0%})" if total else "-"


def tally(findings: list[Finding]) -> str:
    errors = sum(finding["severity"] == "error" for finding in findings)
    codes = ", ".join(sorted({finding["code"] for finding in findings}))
    return f"{errors} errors, {len(findings) - errors} warnings" + (f" ({codes})" if codes else "")


def misses(score: Score) -> Iterator[str]:
    for verdict in score.harmful:
        if not verdict.located:
            yield miss("mislocated" if verdict.found else "missed", verdict)
    for verdict in score.equivalent:
        if verdict.new or verdict.failure:
            yield miss("equivalent", verdict)


def miss(title: str, verdict: Verdict) -> str:
    row = verdict.row
    place = f"{row.script}/{row.number:04}.py:{row.line} {row.function or 'global'} ({row.part})"
    said = ", ".join(
        f"{finding['code']}:{(finding.get('where') or {}).get('line', '-')}"
        for finding in verdict.new
    )
    remark = " ".join((verdict.failure or said).split())
    return f"{title:10} {row.gap:+8.3f} {place}  {row.change}" + (f"  [{remark}]" if remark else "")
