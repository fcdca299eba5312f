"""Labels mutants of healthy scripts by training them, and scores the doctor on the harmful ones."""

import argparse
from pathlib import Path

from benchmarks.mutation import tables
from benchmarks.mutation.examining import Examiner, NoReport
from benchmarks.mutation.labelling import label
from benchmarks.mutation.scoring import score
from benchmarks.mutation.scripts.cases import DEVELOPMENT
from benchmarks.mutation.scripts.unseen.cases import UNSEEN

GROUPS = {"development": DEVELOPMENT, "unseen": UNSEEN}
GROUPS |= {case.name: (case,) for case in (*DEVELOPMENT, *UNSEEN)}


def absolute(text: str) -> Path:
    return Path(text).resolve()


common = argparse.ArgumentParser(add_help=False)
common.add_argument("--data", type=absolute, required=True, help="Tiny Shakespeare's text file.")
common.add_argument("--out", type=absolute, required=True, help="The folder of labels.")
common.add_argument("--scripts", nargs="+", choices=GROUPS, default=["development"])

parser = argparse.ArgumentParser("python -m benchmarks.mutation", description=__doc__)
commands = parser.add_subparsers(dest="command", required=True)
labelling = commands.add_parser("label", parents=[common], help="Train mutants.")
labelling.add_argument(
    "--harmful", type=int, help="Stop at this many a script. Default: 20, or 50 if it is unseen."
)
scoring = commands.add_parser("score", parents=[common], help="Run the doctor on them.")
scoring.add_argument(
    "--results", type=absolute, help="Default: OUT/results. A changed doctor needs a new folder."
)
scoring.add_argument("--jobs", type=int, default=1, help="Examinations at a time.")
scoring.add_argument("--no-prove", action="store_true", help="Never use --prove.")
scoring.add_argument("--sample", type=int, default=20, help="Equivalent mutants to examine.")
scoring.add_argument("--limit", type=int, help="Only each script's first N harmful mutants.")
scoring.add_argument("--misses", action="store_true", help="List each miss and mislocation.")

args = parser.parse_args()
if not args.data.is_file():
    parser.error(f"{args.data} is not a file")
cases = {case.name: case for group in args.scripts for case in GROUPS[group]}

if args.command == "label":
    for case in cases.values():
        harmful = args.harmful or (50 if case in UNSEEN else 20)
        print(label(case, args.data, args.out, harmful), flush=True)
else:
    try:
        result = score(
            list(cases),
            args.out,
            Examiner(args.data, args.results or args.out / "results"),
            prove=not args.no_prove,
            sample=args.sample,
            limit=args.limit,
            jobs=args.jobs,
        )
    except NoReport as failure:
        raise SystemExit(f"The doctor fails on a healthy script. {failure}") from None
    print(*tables.summary(result), *(tables.misses(result) if args.misses else ()), sep="\n")
