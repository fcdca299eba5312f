"""Name what is wrong with a training script, a log, a run or a checkpoint."""

import json
import re
import shlex
from argparse import Namespace
from collections.abc import Sequence

from rich.cells import cell_len, chop_cells

from stoker import console
from stoker.cli.flags import Parser, path
from stoker.config.parsing import number
from stoker.doctor.findings import Diagnosis
from stoker.doctor.running.scratch import launched_rank
from stoker.errors import StokerError
from stoker.output_marks import TextOutput
from stoker.outputs import require_writable

STYLES = {
    "verdict": "bold",
    "error": "bold red",
    "warning": "bold yellow",
    "note": "bold cyan",
    "fix": "green",
    "aside": "dim",
}
FINDINGS_FILE = TextOutput("the findings of an earlier examination")
WIDEST = 100
SWITCHES = ("-h", "--help", "--", "--prove", "--resume")
# Chinese may break after any character, but not before its punctuation.
_WORDS = re.compile(r"(?:[\u4e00-\u9fff]|[^\s\u4e00-\u9fff]+)[，。；：、？）]*\s*")


def add_flags(parser: Parser) -> None:
    parser.usage = f"{parser.prog} [options] SCRIPT.py [ITS ARGS] | LOG | RUN | CHECKPOINT"
    parser.add_argument("target", type=path, help="All that follows a script is passed to it.")
    parser.add_argument("--json", type=path, metavar="FILE", help="Also write the findings here.")
    parser.add_lang("Language of the findings.")
    parser.add_argument("--python", metavar="EXE", help="Run the script with this interpreter.")
    parser.add_argument(
        "--timeout",
        type=number(float, above=0),
        default=300,
        metavar="SECONDS",
        help="Stop the script after this many seconds. Default: 300.",
    )
    parser.add_argument(
        "--fast_forward",
        type=number(float, at_least=0),
        default=8,
        metavar="SECONDS",
        help="Let the loop run on for this long without the model. 0 turns it off. Default: 8.",
    )
    parser.add_argument(
        "--prove",
        action="store_true",
        help="Train short twins of the script: as it is, mended, and with Stoker's own model.",
    )
    parser.add_argument(
        "--steps",
        type=number(int, at_least=1),
        metavar="N",
        help="With --prove: each twin's steps. Default: 300, or fewer if they are slow.",
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="Launch the script again on its first save, and compare with the unbroken run.",
    )
    parser.add_argument(
        "--resume-args",
        metavar="ARGS",
        help='With --resume: more arguments for the second launch, such as "--resume last.pt".',
    )
    parser.add_argument(
        "--vocab_size",
        type=number(int, at_least=2),
        metavar="N",
        help="For a log: places the loss against uniform guessing.",
    )
    parser.add_argument(
        "--unigram_entropy",
        type=number(float, above=0),
        metavar="X",
        help="For a log: the corpus's, in nats a token.",
    )
    parser.add_settings("data.encoding", from_file=False)


def split_after_script(words: Sequence[str]) -> tuple[Sequence[str], Sequence[str] | None]:
    """Splits the arguments into the doctor's own and those for the examined script."""
    at = 0
    while at < len(words) and words[at].startswith("-"):
        at += 1 if "=" in words[at] or words[at] in SWITCHES else 2
    if at < len(words) and words[at].lower().endswith(".py"):
        own = list(words[: at + 1])
        # argparse would take a value such as "--resume" for a flag.
        if "--resume-args" in own[:-2]:
            flag = own.index("--resume-args")
            own[flag : flag + 2] = ["=".join(own[flag : flag + 2])]
        return own, words[at + 1 :]
    return words, None


def run(arguments: Namespace) -> int:
    if arguments.json and not arguments.json.parent.is_dir():
        raise StokerError(f"--json: there is no folder {arguments.json.parent}.")
    if arguments.json:
        inputs = {"what is examined": [arguments.target]}
        require_writable(arguments.json, FINDINGS_FILE.kind, inputs, "--json")
    diagnosis = _examine(arguments)
    if launched_rank():
        return 0
    if arguments.json:
        report = json.dumps(diagnosis.to_json(arguments.lang), indent=2, ensure_ascii=False)
        FINDINGS_FILE.write(arguments.json, report)
    for role, text in diagnosis.lines(arguments.lang):
        for line in console.printable(text).split("\n"):
            console.say(_wrapped(line) if console.stdout.is_terminal else line, STYLES.get(role))
    return 1 if diagnosis.errors else 0 if diagnosis.checked else 2


def _examine(arguments: Namespace) -> Diagnosis:
    if arguments.steps and not arguments.prove:
        raise StokerError("--steps is for --prove. A script's own flags go after the script.")
    if arguments.resume_args is not None and not arguments.resume:
        raise StokerError("--resume-args is for --resume.")
    if arguments.script_args is None:
        for name in ("python", "prove", "resume"):
            if getattr(arguments, name):
                raise StokerError(
                    f"--{name} is for a script, and {arguments.target} is no .py file."
                )
        from stoker.doctor.files import examine_file

        encoding = arguments.given.get("data.encoding", "utf-8")
        return examine_file(
            arguments.target, arguments.vocab_size, arguments.unigram_entropy, encoding
        )
    for name in ("vocab_size", "unigram_entropy", "data.encoding"):
        if getattr(arguments, name) is not None:
            raise StokerError(f"--{name} is for a log. A script's own flags go after the script.")
    with console.language(arguments.lang):
        return _examine_script(arguments)


def _examine_script(arguments: Namespace) -> Diagnosis:
    from stoker.doctor.live import examine
    from stoker.doctor.running.script import Script
    from stoker.doctor.running.stopped import describe_stops

    if (arguments.prove or arguments.resume) and launched_rank() is not None:
        raise StokerError("--prove and --resume need one process. Run them without a launcher.")
    try:
        more_args = shlex.split(arguments.resume_args or "")
    except ValueError as error:
        raise StokerError(f"--resume-args cannot be split into words: {error}.") from None
    script = Script.checked(
        arguments.target, arguments.script_args, arguments.python, arguments.timeout
    )
    diagnosis, record = examine(script, arguments.fast_forward)
    if arguments.resume and record.get("steps"):
        from stoker.doctor.resume import try_resuming

        try_resuming(script, more_args, record["ranks"], diagnosis)
    if arguments.prove and record.get("steps"):
        from stoker.doctor.proof import prove
        from stoker.trainer.reference import train_reference

        prove(script, record, diagnosis, arguments.steps, train_reference)
    diagnosis.context += describe_stops(script.stops)
    return diagnosis


def _wrapped(line: str) -> str:
    text = line.lstrip(" ")
    if text.startswith("| "):  # The script's own output.
        return line
    indent = line.removesuffix(text)
    width = max(20, min(console.stdout.width, WIDEST) - len(indent))
    rows = [""]
    for word in _WORDS.findall(text):
        if rows[-1] and cell_len(rows[-1] + word.rstrip()) > width:
            rows.append("")
        rows[-1] += word
    return "\n".join(indent + part for row in rows for part in chop_cells(row.rstrip(), width))
