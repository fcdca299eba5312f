"""Draw runs or other trainers' logs, overlaid, on an HTML page that works offline."""

from argparse import Namespace

from stoker import console
from stoker.cli.flags import Parser, path
from stoker.extras import note_missing
from stoker.i18n import tr


def add_flags(parser: Parser) -> None:
    parser.usage = f"{parser.prog} RUN... [--out FILE.html]"
    parser.add_argument(
        "runs",
        type=path,
        nargs="+",
        metavar="RUN",
        help="The runs to draw. Each is a run's folder, or another trainer's log.",
    )
    parser.add_argument(
        "--out",
        dest="page",
        type=path,
        metavar="FILE.html",
        help="The page to write. The default is report.html, inside the run if there is only one, "
        "or else in the current folder.",
    )
    parser.add_settings("data.encoding", from_file=False)


def run(arguments: Namespace) -> None:
    from stoker.report.page import write_report

    encoding = arguments.settings.get("data.encoding", "utf-8")
    page = write_report(arguments.runs, arguments.page, arguments.lang, encoding)
    note_missing("plotly")
    console.say(tr("Wrote {page}.", page=page))
