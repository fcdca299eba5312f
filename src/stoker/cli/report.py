"""Draw runs or other trainers' logs, overlaid, on an HTML page that works offline."""

from argparse import Namespace

from stoker import console
from stoker.cli.flags import Parser, path
from stoker.extras import note_missing


def add_flags(parser: Parser) -> None:
    parser.usage = f"{parser.prog} RUN... [--out FILE.html]"
    parser.add_argument(
        "runs", type=path, nargs="+", metavar="RUN", help="A run's folder, or a log."
    )
    parser.add_lang("Language of the findings.")
    parser.add_argument(
        "--out",
        dest="page",
        type=path,
        metavar="FILE.html",
        help="Default: report.html, inside a single run or else in the current folder.",
    )
    parser.add_settings("data.encoding", from_file=False)


def run(arguments: Namespace) -> None:
    from stoker.report.page import write_report

    encoding = arguments.given.get("data.encoding", "utf-8")
    page = write_report(arguments.runs, arguments.page, arguments.lang, encoding)
    with console.language(arguments.lang):
        note_missing("plotly")
    console.say(f"Wrote {page}.")
