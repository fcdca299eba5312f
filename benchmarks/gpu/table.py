"""The results as Markdown. A timing is named WORK.CONTENDER."""

MACHINE = "machine"


def _outcome(result):
    reason = " ".join(result.get("reason", "").split()).replace("|", "/")[:200]
    return f"{result['status']}: {reason}" if reason else result["status"]


def _timing(name, cases):
    (work, contender), result = name.rsplit(".", 1), cases[name]
    if "rate" not in result:
        return work, contender, _outcome(result), "", "", ""
    ours = cases.get(f"{work}.stoker", {}).get("rate")
    speed = f"{result['rate']:,.{0 if result['rate'] >= 1000 else 1}f} {result['unit']}/s"
    return (
        work,
        contender,
        speed if result["status"] == "passed" else f"{speed} ({_outcome(result)})",
        f"{result['of_peak']:.0%}" if "of_peak" in result else "",
        f"{ours / result['rate']:.2f}x" if ours and contender != "stoker" else "",
        f"{result['peak_bytes'] / 1e9:.1f} GB",
    )


def _markdown(heading, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *rows])


def table(cases):
    checks = [(name, _outcome(result)) for name, result in cases.items() if "." not in name]
    timings = [_timing(name, cases) for name in cases if "." in name]
    timings.sort(key=lambda row: row[0])
    heading = "Work", "Contender", "Speed", "Of the peak", "Stoker's speed", "Memory"
    parts = [
        cases.get(MACHINE, {}).get("title", ""),
        _markdown(("Check", "Result"), checks),
        _markdown(heading, timings) if timings else "",
    ]
    return "\n\n".join(filter(None, parts))
