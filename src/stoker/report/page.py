"""Putting the page together, and writing it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path

import jinja2
from markupsafe import Markup

from stoker import __version__, console
from stoker.doctor.logs import read_log
from stoker.doctor.logs.curves import Curves
from stoker.doctor.symptoms import diagnose_log
from stoker.extras import is_usable
from stoker.output_marks import TextOutput
from stoker.outputs import RUN_REPORT, Kind, require_writable
from stoker.report import rewards
from stoker.report.charts import chart_data
from stoker.report.tables import Tables

PAGE = TextOutput("a Stoker report")
OPENING = "<!doctype html>\n<!-- stoker report, version 2 -->\n"
OPENING_OF_VERSION_1 = b"<!doctype html>\n<!-- stoker report -->\n"  # It has no checksum.


def write_report(
    paths: Sequence[Path], out: Path | None = None, lang: str = "en", encoding: str = "utf-8"
) -> Path:
    """Returns where the page is: by default inside a single run, or else in the current folder."""
    if out is None:
        out = (paths[0] if len(paths) == 1 and paths[0].is_dir() else Path()) / RUN_REPORT
    kind = Kind(_objection, is_passed_over=True, name_in_run=RUN_REPORT)
    require_writable(out, kind, {"the logs": paths}, "file with `stoker report --out`")
    runs = [read_log(path, encoding) for path in paths]
    PAGE.write(out, render(_told_apart(runs, paths), lang))
    return out


def render(runs: Sequence[Curves], lang: str = "en") -> str:
    """`lang` is the language of the findings, and of the parts that only DPO and GRPO have."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("stoker.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    templates.filters["grouped"] = "{:,}".format
    shown = [rewards.as_shown(run) for run in runs]
    panels = rewards.panel_data(shown, lang)
    noisy = {curve["tag"] for panel in panels for curve in panel["curves"] if not curve["dots"]}
    tables, charts = [Tables.of(run, lang) for run in shown], chart_data(shown, noisy)
    for table, chart in zip(tables, charts, strict=True):
        chart["marks"] = [{"step": e.step, "kind": e.kind, "label": e.label} for e in table.events]
    return OPENING + templates.get_template("page.html").render(
        runs=tables,
        diagnoses=[diagnose_log(run) for run in runs],
        lang=lang,
        tr=lambda en, zh: zh if lang == "zh" else en,
        charts=charts,
        panels=panels,
        version=__version__,
        style=_asset("stoker.report", "templates/page.css"),
        script=_asset("stoker.report", "templates/page.js"),
        plotly=_asset("plotly", "package_data/plotly.min.js") if is_usable("plotly") else None,
    )


def _visible(value: object) -> object:
    """An early model samples control characters, and a folder's name need not be UTF-8."""
    return (
        console.printable(value)
        if isinstance(value, str) and not isinstance(value, Markup)
        else value
    )


def _asset(package: str, name: str) -> Markup:
    return Markup(resources.files(package).joinpath(name).read_text(encoding="utf-8"))


def _told_apart(runs: list[Curves], paths: Sequence[Path]) -> list[Curves]:
    """Runs that share a name go by the part of their paths that differs."""
    names, whole = [run.name for run in runs], [path.resolve() for path in paths]
    shared = os.path.commonpath([path.parent for path in whole])
    return [
        replace(run, name=str(path.relative_to(shared))) if names.count(run.name) > 1 else run
        for run, path in zip(runs, whole, strict=True)
    ]


def _objection(out: Path) -> str | None:
    if out.is_file():
        with out.open("rb") as file:
            if file.read(len(OPENING_OF_VERSION_1)) == OPENING_OF_VERSION_1:
                return None
    return PAGE.objection(out)
